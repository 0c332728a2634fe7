"""The axes that were offered to a dim and lost, and why."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from spmdsim.ir import Instruction, Value
from spmdsim.propagation import Direction, Rule
from spmdsim.propagation.network import Node
from spmdsim.propagation.step import Offer, Reason, step
from spmdsim.sharding import Axes, Axis, Sharding

Shardings = tuple[Sharding | None, ...]


class Loss(NamedTuple):
    """`axis`, on `source_dim` of `source`, did not get through `op` to `dim` of `value`.

    `conflicting` are the axes in its way, and `taken_by` is the dim of `value` that has it instead.
    """

    value: Value
    dim: int
    axis: Axis
    reason: Reason
    op: Instruction | None
    source: Value
    source_dim: int
    conflicting: Axes = ()
    taken_by: int | None = None


class Refusals:
    """What each op still refuses at the end. Steps that change nothing leave no record, so ask again."""

    def __init__(self) -> None:
        self._refused = cache(_refused)

    def at(self, node: Node) -> list[Loss]:
        if node.erased or not node.rule:
            return []
        shardings = tuple([slot.sharding for slot in node.slots])
        return losses(node, shardings, self._refused(node.rule, shardings))


def losses(node: Node, shardings: Sequence[Sharding | None], refused: Sequence[Offer]) -> list[Loss]:
    """`shardings` are those of the node's tensors after the step."""
    found = []
    for offer in refused:
        sharding = shardings[offer.target]
        dims = [dim.axes for dim in sharding.dims] if sharding else []
        own = dims[offer.target_dim] if dims else ()
        axis = next((axis for axis in offer.axes if axis not in own), offer.axes[-1])
        others = (o for o in refused if (o.factor, o.target) == (offer.factor, offer.target))
        conflicting = own or next((other.axes for other in others if other.axes != offer.axes), ())
        holders = (dim for dim, axes in enumerate(dims) if any(map(axis.overlaps, axes)))
        taken_by = next((dim for dim in holders if dim != offer.target_dim), None)
        value, source = (node.slots[index].values[0] for index in (offer.target, offer.source))
        reason = offer.reason or Reason.CONFLICT
        found.append(
            Loss(
                value,
                offer.target_dim,
                axis,
                reason,
                node.op,
                source,
                offer.source_dim,
                conflicting,
                taken_by,
            )
        )
    return list(dict.fromkeys(found))


def _refused(rule: Rule, shardings: Shardings) -> tuple[Offer, ...]:
    if len({sharding.mesh for sharding in shardings if sharding and not sharding.mesh.is_placeholder}) > 1:
        return tuple(_across_meshes(rule, shardings))
    outcome = step(rule, [Direction.BOTH] * len(rule.sizes), shardings, explains=True)
    withheld = Reason.LATE if rule.only is None else Reason.BARRIER
    return (*outcome.refused, *(offer._replace(reason=withheld) for offer in outcome.accepted))


def _across_meshes(rule: Rule, shardings: Shardings) -> Iterator[Offer]:
    for source, sharding in enumerate(shardings):
        for source_dim, dim in enumerate(sharding.dims if sharding else ()):
            factor = rule.tensors[source][source_dim][0]
            for target, target_dim in linked_dims(rule, source, source_dim) if dim.axes else ():
                other = shardings[target]
                if not (other and other.dims and other.dims[target_dim].axes == dim.axes):
                    yield Offer(factor, source, source_dim, target, target_dim, dim.axes, Reason.MESH)


def linked_dims(rule: Rule, tensor: int, dim: int) -> Iterator[tuple[int, int]]:
    """The dims of the op's other tensors that share a factor with this one."""
    factors = set(rule.tensors[tensor][dim])
    for other, dims in enumerate(rule.tensors):
        if other != tensor:
            yield from ((other, index) for index, own in enumerate(dims) if not factors.isdisjoint(own))
