"""What XLA does to calls, loops, branches and manual regions."""

import math
from itertools import compress

from spmdsim.ir import Instruction, Region, Value, inputs_of
from spmdsim.ir.edit import remove_dead, replace_uses
from spmdsim.ir.ops import has_effect
from spmdsim.propagation.rewrites.rewriter import Rewriter, is_plain
from spmdsim.sharding import Sharding


def inline_calls(main: Region) -> None:
    """In place. Without calls, more of a loop's carries and a shard_map's inputs turn out to be idle."""
    table = {"call": [inline_call], "while": [capture_invariants], "manual": [drop_unused_inputs]}
    Rewriter(main, table, folds=False).run()


def inline_call(op: Instruction, r: Rewriter) -> list[Value] | None:
    """Nothing waits at a call's boundary, and a constant argument is copied for each use inside."""
    if not is_inlineable(op):
        return None
    body = op.regions[0]
    for inner in body.instructions if op.frontend else ():
        inner.frontend = op.frontend.updated(**inner.frontend)
    return r.inline(body, op.operands)


def capture_invariants(op: Instruction, r: Rewriter) -> list[Value] | None:
    """What a loop carries unchanged, such as a scan's weights, it reads from outside instead."""
    condition, body = op.regions
    columns = list(zip(op.operands, op.results, condition.params, body.params, r.current(body.outputs)))
    varies = [
        output not in (operand, param) or any([result.sharding, tested.sharding, param.sharding])
        for operand, result, tested, param, output in columns
    ]
    if all(varies) or not any(varies):
        return None if any(varies) or has_effect(op) else op.operands
    for (operand, result, tested, param, _), is_carried in zip(columns, varies):
        if not is_carried:
            r.replaced[tested] = r.replaced[param] = operand
            r.alias(op, result, operand)
    for values in (op.operands, op.results, condition.params, body.params, body.outputs):
        values[:] = compress(values, varies)
    return op.results


def skip_loop_that_never_runs(op: Instruction, r: Rewriter) -> list[Value] | None:
    """`while False` returns its operands."""
    never = r.constants.is_all(op.regions[0].outputs[0], 0)
    return op.operands if never and is_plain(op) and not has_effect(op) else None


def take_constant_branch(op: Instruction, r: Rewriter) -> list[Value] | None:
    """`switch(0, [f, g])` is `f`, so `g` has no say in the result's sharding."""
    if (index := r.constants.splat(op.operands[0])) is None or not is_plain(op):
        return None
    return r.inline(op.regions[int(index) if 0 <= index < len(op.regions) else -1], ())


def drop_unused_inputs(op: Instruction, r: Rewriter) -> list[Value] | None:
    """The in_spec of an argument that a shard_map ignores says nothing about that argument."""
    body = op.regions[0]
    live = Region([], body.instructions, body.outputs).clone({})
    remove_dead(live)
    read = set(live.captures())
    used = [param in read for param in body.params]
    if all(used):
        return None
    remove_dead(body)
    op.attrs = op.attrs.updated(in_shardings=tuple(compress(op.attrs["in_shardings"], used)))
    op.operands, body.params = list(compress(op.operands, used)), list(compress(body.params, used))
    return op.results


def inline_unsplit_manual(op: Instruction, r: Rewriter) -> list[Value] | None:
    """A shard_map over axes of size 1 is its body, and its specs are forgotten."""
    body, sharding = op.regions[0], op.results[0].sharding if op.results else None
    if sharding is None or math.prod(sharding.mesh.sizes[name] for name in op.attrs["manual_axes"]) > 1:
        return None
    if any(inner.traits.collective or inner.traits.differs_by_device for inner in body.walk()):
        return None  # these mean something only in a manual region
    for result in op.results:
        result.sharding = None
    return r.inline(body, op.operands)


def open_loop_captures(region: Region) -> dict[Value, Instruction]:
    """A loop may shard an annotated value further than its annotation does, once, before it starts.

    In place. Returns the results of the open constraints that allow this, each with its loop.
    """
    opened: dict[Value, Instruction] = {}
    instructions = []
    for op in region.instructions:
        for inner in op.regions if op.traits.control_flow else ():
            opened |= open_loop_captures(inner)
        entering = {}
        for value in dict.fromkeys(inputs_of(op)[len(op.operands) :]) if op.op == "while" else ():
            if free := loop_opening(value.sharding):
                entering[value] = result = Value(value.type, value.name, free)
                opened[result] = op
                instructions.append(
                    Instruction("sharding_constraint", [value], [result], name=op.name, location=op.location)
                )
        for inner in op.regions if entering else ():
            replace_uses(inner, entering)
        instructions.append(op)
    region.instructions = instructions
    return opened


def loop_opening(sharding: Sharding | None) -> Sharding | None:
    """The constraint that a value with this annotation gets where a loop captures it, if any."""
    if not sharding or not sharding.dims or sharding.unreduced or sharding.manual:
        return None
    free = Sharding.whole(sharding.mesh, len(sharding.dims), open=True)
    return None if free == sharding else free


def is_inlineable(call: Instruction) -> bool:
    is_annotated = not is_plain(call) or any([param.sharding for param in call.regions[0].params])
    return not is_annotated and call.frontend.get("inlineable", "true") == "true"
