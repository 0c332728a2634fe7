"""Follow a per-device program's dataflow, to find the axes along which devices may hold different data."""

from collections.abc import Callable, Iterable
from functools import cache

from spmdsim.ir.instruction import Attrs, Instruction, Region, Value, inputs_of

Mask = int
"""A bit for each axis. The caller decides what the axes are."""

GroupAxes = Callable[[Attrs], tuple[Mask, Mask]]
"""For a collective's attributes: the axes that its groups reach along, and those that they span in full."""


def mask_of(axes: Iterable[int]) -> Mask:
    return sum([1 << axis for axis in set(axes)])


def variation(
    main: Region, params: Iterable[Mask], everywhere: Mask, group_axes: GroupAxes
) -> dict[Value, Mask]:
    """A mask for each value outside combiners. What a loop or a branch gives varies with its predicate."""
    masks, group_axes = dict(zip(main.params, params)), cache(group_axes)

    def joined(values: Iterable[Value]) -> Mask:
        mask = 0
        for value in values:
            mask |= masks.get(value, 0)
        return mask

    def transfer(op: Instruction, before: Mask) -> Mask:
        if op.traits.differs_by_device or "subgroups" in op.attrs:
            return everywhere
        if "groups" not in op.attrs:
            return before
        reached, spanned = group_axes(op.attrs)
        return (before | reached) & ~spanned if op.traits.same_for_group else before | reached

    def visit(region: Region) -> None:
        for op in region.instructions:
            if op.op == "while":
                visit_loop(op)
            elif op.op in ("case", "if"):
                for branch in op.regions:
                    visit(branch)
                for result, *outputs in zip(op.results, *(branch.outputs for branch in op.regions)):
                    masks[result] = joined([op.operands[0], *outputs])
            else:
                mask = transfer(op, joined(inputs_of(op)))
                for result in op.results:
                    masks[result] = mask

    def visit_loop(loop: Instruction) -> None:
        condition, body = loop.regions
        # Starting from an earlier visit's answer keeps nested loops from multiplying their passes.
        carried = [joined(pair) for pair in zip(loop.operands, loop.results)]
        while True:
            for region in loop.regions:
                masks.update(zip(region.params, carried))
                visit(region)
            widened = [own | joined([out, *condition.outputs]) for own, out in zip(carried, body.outputs)]
            if widened == carried:
                break
            carried = widened
        masks.update(zip(loop.results, carried))

    visit(main)
    return masks
