"""Compare our propagation, value by value, with what the installed XLA hands to its partitioner."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from spmdsim.formats.hlo_text import closing_brace
from spmdsim.formats.partitioned import result_shardings
from spmdsim.ir import Location, Module, Value
from spmdsim.propagation import TracedPropagation, propagate_module
from spmdsim.sharding import Mesh, Sharding
from spmdsim.sharding.parse import Leaf, leaves_of, parse_hlo_sharding
from spmdsim.sharding.placement import Placement
from spmdsim.xla.comparison import Comparison, Difference, copies_by_scope
from spmdsim.xla.pass_dumps import TAG, dumps_around_partitioning, tagged
from spmdsim.xla.prepare import needs_gspmd

_INSTRUCTION = re.compile(r" = (?P<type>\(.*?\)|\S+) (?P<opcode>[a-z-]+)\((?P<number>\d*)")
_SHAPE = re.compile(r"\w\[([\d,]*)\]")
_COMMENT = re.compile(r"/\*.*?\*/")

_RESHARDED = ("concatenate", "dot_general", "ragged_dot")
"""Shardy's export may compute these in another sharding, and then reshard to the one that they were given."""

Key = tuple[str, tuple[tuple[int, ...], ...]]
"""An op's tag, and the shapes of its results."""


class _Dump(NamedTuple):
    params: dict[int, Leaf | None]
    ops: dict[Key, Sequence[Leaf | None]]
    """Of the instructions that XLA made of an op, the last."""
    reshards: dict[Key, list[Leaf | None]]
    """A reshard is a copy with the name of the op whose result it moves."""


def compare_with_xla(source: Module) -> Comparison:
    """Raises `XlaFailure` if XLA crashes or refuses before it has propagated."""
    module = tagged(source)
    for op in module.main.walk():
        if op.traits.control_flow:  # or its name would be put in front of those of the ops inside it
            op.location = Location("", op.location.frames)
    dumps = dumps_around_partitioning(
        module, "Lower the program for a smaller mesh, or use --against shardy."
    )
    if dumps.failure and not dumps.before:
        raise dumps.failure
    ours = propagate_module(module, as_compiled=True)
    return replace(
        Comparison.of("XLA", ours.module, _differences(ours, dumps.before)), uses_gspmd=needs_gspmd(module)
    )


def _differences(ours: TracedPropagation, dump: str) -> Iterator[Difference | None]:
    module = ours.module
    params, ops, reshards = _read(dump)
    results = result_shardings(dump)
    results *= len(module.results) if len(results) == 1 else 1
    for index, value in enumerate(module.main.params):
        if value.shape and value.type.size and index in params:
            yield _verdict([value], params[index], module.mesh)
    for value, leaf in zip(module.results, results or [None] * len(module.results)):
        if value.shape and value.type.size:
            yield _verdict([value], leaf, module.mesh)
    constants = _constants(module)
    for scope, copies in copies_by_scope(module).items():
        first = copies[0]
        key = scope, tuple(value.shape for value in first.results)
        for index, leaf in enumerate(ops.get(key, ())):
            values = [op.results[index] for op in copies if op not in ours.network.dead]
            if values and values[0].shape and values[0].type.size and values[0] not in constants:
                verdict = _verdict(values, leaf, module.mesh)
                later = reshards[key] if first.op in _RESHARDED else ()
                yield verdict if all(_verdict(values, other, module.mesh) for other in later) else None


def _read(text: str) -> _Dump:
    dump, is_entry = _Dump({}, {}, defaultdict(list)), False
    parse = cache(lambda sharding: leaves_of(parse_hlo_sharding(sharding)))
    for line in text.splitlines():
        is_entry = line.startswith("ENTRY") or (is_entry and line != "}")
        if not (found := _INSTRUCTION.search(line)) or found["opcode"] in ("get-tuple-element", "tuple"):
            continue
        rest = _COMMENT.sub("", line.partition(", sharding=")[2])
        leaves = parse(rest[: closing_brace(rest, 0)]) if rest else (None,)
        if found["opcode"] == "parameter":
            if is_entry:
                dump.params[int(found["number"])] = leaves[0]
        elif tag := TAG.search(line.partition("op_name=")[2]):
            listed = _SHAPE.findall(found["type"])
            key = tag[0], tuple(tuple(map(int, filter(None, dims.split(",")))) for dims in listed)
            if found["opcode"] == "copy":
                dump.reshards[key] += leaves
            else:
                dump.ops[key] = leaves * len(listed) if len(leaves) == 1 else leaves
    return dump


def _constants(module: Module) -> set[Value]:
    """XLA merges equal constants under one name, so these cannot be paired."""
    found: set[Value] = set()
    for op in module.main.walk():
        if not op.regions and found.issuperset(op.operands):
            found.update(op.results)
    return found


def _verdict(copies: Sequence[Value], leaf: Leaf | None, mesh: Mesh) -> Difference | None:
    theirs = _tiling(leaf if isinstance(leaf, Sharding) else None)
    if any(_placement(_tiling(value.sharding)) == _placement(theirs) for value in copies):
        return None
    ours = copies[0].sharding
    return Difference(copies[0], ours, theirs and (theirs.on(ours.mesh if ours else mesh) or theirs))


@cache
def _tiling(sharding: Sharding | None) -> Sharding | None:
    """Only how the dims are split. XLA marks the manual axes on each value in a shard_map, and we do not."""
    return Sharding(sharding.mesh, sharding.dims) if sharding and any(sharding.dim_axes()) else None


@cache
def _placement(sharding: Sharding | None) -> Placement | None:
    return Placement(sharding) if sharding else None
