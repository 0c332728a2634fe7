"""Add up a batch of devices' partial results without writing each one out.

The sum of 256 devices' matrix products is one product, and that of their masked lookups is the few rows that
pass a mask. Only a collective asks for such a sum, so it is still the one place where devices' data meet.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from spmdsim.ir import Graph, Instruction, Region, Value
from spmdsim.ir.ops import is_identity_of, linear_operands
from spmdsim.runtime.numerics import sliding_windows, widen, working_type
from spmdsim.runtime.registry import KERNELS, KernelFactory

if TYPE_CHECKING:
    from spmdsim.runtime.machine import Machine

Members = Mapping[int, int]
"""For each device dim that a group runs along, how many of its members the batch has."""

Summing = Callable[..., np.ndarray]
"""Takes an op, the machine, the members and the op's operands."""

_SUMMING: dict[KernelFactory, Summing] = {}


def sums_devices(factory: KernelFactory) -> Callable[[Summing], Summing]:
    """Registers the sum of what a kernel gives. One that a plug-in puts in the kernel's place has none."""
    return lambda summing: _SUMMING.setdefault(factory, summing)


def spread(x: np.ndarray, members: Members) -> np.ndarray:
    """A view with an entry for every member, also where they hold the same."""
    shape = tuple([members.get(axis, size) for axis, size in enumerate(x.shape)])
    return x if shape == x.shape else np.broadcast_to(x, shape)


class Terms(NamedTuple):
    """A reduction's operand, as the ops that work on sums, and the `rest` of its fusion, which feeds them."""

    partial: Value
    summed: dict[Value, list[Value]]
    """What each value that is made already summed is made from."""
    rest: Region

    @staticmethod
    def of(fusion: Region, is_sum: bool, graph: Graph, is_shared: Callable[[Value], bool]) -> "Terms":
        """`is_shared` says whether all the members of a group hold the same."""
        (partial,), own = fusion.outputs, set(fusion.instructions)
        summed: dict[Value, list[Value]] = {}
        absorbed: set[Instruction | None] = set()
        fed: dict[Value, None] = {}

        def is_private(value: Value) -> bool:
            return value.producer in own and len(graph.uses(value)) == 1

        waiting = [partial]
        while waiting:
            op = (value := waiting.pop()).producer
            # A narrow type is rounded on each device, and only a lookup's rows come out the same either way.
            is_wide = working_type(value.type.numpy) == value.type.numpy
            if not (op and is_sum and is_private(value)):
                fed[value] = None
            elif (lookup := _masked_lookup(op)) and is_private(lookup.result):
                summed[value] = [op.operands[0], *lookup.operands]
                absorbed.add(lookup)
                fed.update(dict.fromkeys(summed[value]))
            elif is_wide and KERNELS.get(op.key) in _SUMMING:
                summed[value] = op.operands
                fed.update(dict.fromkeys(op.operands))
            elif is_wide and (slots := _linear_slots(op, is_shared)):
                summed[value] = [op.operands[slot] for slot in slots]
                waiting += summed[value]
                fed.update((own, None) for slot, own in enumerate(op.operands) if slot not in slots)
            else:
                fed[value] = None
        rest = [op for op in fusion.instructions if op.result not in summed and op not in absorbed]
        return Terms(partial, summed, Region([], rest, list(fed)))

    def combine(self, arrays: Mapping[Value, np.ndarray], members: Members, machine: "Machine") -> np.ndarray:
        """From the outputs of the `rest`: an entry for each member, or one that is their sum."""
        if not self.summed:
            return spread(arrays[self.partial], members)
        return self._total(self.partial, arrays, members, machine)

    def _total(
        self, value: Value, arrays: Mapping[Value, np.ndarray], members: Members, machine: "Machine"
    ) -> np.ndarray:
        if (op := value.producer) is None or (made_from := self.summed.get(value)) is None:
            return spread(arrays[value], members).sum(tuple(members), value.type.numpy, keepdims=True)
        if summing := _summed_lookup if op.op == "select" else _SUMMING.get(KERNELS[op.key]):
            return summing(op, machine, members, *[arrays[own] for own in made_from])
        operands = [
            self._total(own, arrays, members, machine) if own in made_from else arrays[own]
            for own in op.operands
        ]
        return KERNELS[op.key](op, machine)(*operands)


def _linear_slots(op: Instruction, is_shared: Callable[[Value], bool]) -> Sequence[int]:
    """The operands whose sums may stand in for them, as in `0.5 * x` and `x + y`."""
    is_plain = op.op in ("add", "subtract", "negate", "multiply", "divide", "reshape", "transpose")
    for slots in linear_operands(op) if is_plain and op.result.type.dtype != "pred" else ():
        others = [value for slot, value in enumerate(op.operands) if slot not in slots]
        if all(map(is_shared, others)) and set(others).isdisjoint(op.operands[slot] for slot in slots):
            return slots
    return ()


def _masked_lookup(op: Instruction) -> Instruction | None:
    """The gather of `where(owned[..., None], table[rows], 0)`."""
    if op.op != "select" or op.result.type.dtype == "pred":
        return None
    mask, gather, zeros = (value.producer for value in op.operands)
    if not (mask and gather and zeros) or (mask.op, gather.op, zeros.op) != (
        "broadcast_in_dim",
        "gather",
        mask.op,
    ):
        return None
    attrs, indices = gather.attrs, gather.operands[1]
    batch = tuple(range(indices.type.rank - 1))
    is_plain = attrs["index_vector_dim"] == len(batch) and not attrs["operand_batching_dims"]
    is_by_row = set(batch).isdisjoint(attrs["offset_dims"]) and mask.attrs["broadcast_dimensions"] == batch
    return gather if is_plain and is_by_row and is_identity_of(zeros.operands[0], "add") else None


def _summed_lookup(
    op: Instruction,
    machine: "Machine",
    members: Members,
    mask: np.ndarray,
    table: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    gather, lead = op.operands[1].producer, machine.lead
    assert gather is not None
    sizes, window = gather.attrs["slice_sizes"], op.result.shape[rows.ndim - lead - 1 :]
    mask = spread(mask[(slice(None),) * (rows.ndim - 1) + (0,) * len(window)], members)
    places = np.broadcast_shapes(mask.shape, rows.shape[:-1], table.shape[:lead] + (1,) * (mask.ndim - lead))
    hits = np.nonzero(np.broadcast_to(mask, places))
    vectors = np.broadcast_to(rows, (*places, rows.shape[-1]))[hits]
    starts = dict(zip(gather.attrs["start_index_map"], np.clip(vectors, 0, None).astype(np.uint64).T))
    corners = [
        np.minimum(starts.get(dim, 0), extent - size).astype(np.intp)
        for dim, (extent, size) in enumerate(zip(table.shape[lead:], sizes))
    ]
    owners = [own % count for own, count in zip(hits, table.shape[:lead])]
    taken = widen(sliding_windows(table, sizes)[(*owners, *corners)]).reshape(-1, *window)
    total = np.zeros(
        [1 if axis in members else size for axis, size in enumerate(places)] + [*window], taken.dtype
    )
    np.add.at(total, tuple(own % count for own, count in zip(hits, total.shape)), taken)
    return total
