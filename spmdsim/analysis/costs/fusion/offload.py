"""Which values of a per-device program lie in the host's memory."""

from collections.abc import Iterator

from spmdsim.analysis.layers import Layers
from spmdsim.ir import Instruction, Value
from spmdsim.ir.graph import Graph
from spmdsim.ir.ops import TO_DEVICE, TO_HOST, constant_of
from spmdsim.spmd.program import DeviceProgram


def host_values(program: DeviceProgram) -> set[Value]:
    """As in XLA's offloader, data stays on the host while it is only sliced, stacked or passed on."""
    module, kinds = program.module, program.source.buffers.param_kinds
    queue = [value for index, value in enumerate(module.main.params) if kinds.get(index, "").endswith("host")]
    for op in Layers.of(program).select(lambda own: filter(_writes_to_host, own.module.main.walk())):
        queue += op.results
    found = set(queue)
    while queue:
        fresh = set(_beside(queue.pop(), module.graph)) - found
        found |= fresh
        queue += fresh
    return found


def _writes_to_host(op: Instruction) -> bool:
    return (op.op == "custom_call" and op.key == TO_HOST) or op.frontend.get("_xla_compute_type") == "host"


def _beside(value: Value, graph: Graph) -> Iterator[Value]:
    """The values that must be in the same memory as this one."""
    if constant_of(value) is not None:  # the zeros that a stack starts as may serve on the device too
        return
    for later in graph.derived(value):
        if graph.node(later) is later or (later.producer and _passes_on(later.producer, value)):
            yield later
    if value.producer and value.producer.op == "dynamic_update_slice":
        yield value.producer.operands[0]
    elif graph.node(value) is value:  # a loop's carry is on the host from its start
        yield from graph.sources(value)


def _passes_on(op: Instruction, value: Value) -> bool:
    if op.op == "dynamic_update_slice":
        return value in op.operands[:2]
    is_move = op.traits.identity or op.traits.rearranges or op.op in ("to_local", "to_global")
    return is_move and op.key != TO_DEVICE and value is op.operands[0]
