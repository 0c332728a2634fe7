"""Build the IR from a parsed MLIR module."""

from collections.abc import Hashable, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from spmdsim.formats import collectives, dialects, expansions
from spmdsim.formats.annotations import Annotations, dumped_meshes, spmd_shardings
from spmdsim.formats.buffers import read_buffers
from spmdsim.formats.calls import CallGraph
from spmdsim.formats.groups import require_within_manual_axes
from spmdsim.formats.hlo_text import ELIDED_TARGET
from spmdsim.formats.literals import read_literal, read_type
from spmdsim.formats.locations import LocationReader
from spmdsim.formats.manual import structure_manual_regions
from spmdsim.formats.markers import ARGUMENT_NAME
from spmdsim.formats.op_forms import OpForms, as_dict, require_known
from spmdsim.ir import Attrs, Instruction, Location, Module, Region, TensorType, Value
from spmdsim.ir.instruction import clone_instruction
from spmdsim.ir.module import Original
from spmdsim.sharding import Sharding
from spmdsim.sharding.parse import Leaf
from spmdsim.support.allocation import building_a_graph
from spmdsim.support.errors import InputError, SpmdsimError, UnsupportedError
from spmdsim.support.limits import Limits

Tree = Value | list["Tree"]
"""What an MLIR value stands for: a tensor, or a tuple of trees."""

_COUNTS = ("num_partitions", "num_replicas")

MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
"""What reading an attribute of the wrong kind raises. MLIR's verifier leaves many attributes unchecked."""


@building_a_graph()
def import_module(
    source: ir.Module,
    locations: LocationReader,
    devices: int | None,
    stated: int | None,
    limits: Limits,
    replicas: int = 1,
) -> Module:
    """`devices` is the caller's device count and overrides `stated`, the one in the module's header."""
    header = source.operation.attributes
    counts = {key: header[f"mhlo.{key}"].value for key in _COUNTS if f"mhlo.{key}" in header}
    for key, count in counts.items():
        if count < 1:
            raise InputError(f"mhlo.{key} is {count}", "Make it 1 or more.")
    stated, replicas = counts.get("num_partitions", stated), max(counts.get("num_replicas", 1), replicas)
    for view in source.body.operations:
        try:
            require_known(view.operation)
        except SpmdsimError as error:
            raise error.at(locations.in_text(view.location)) from None
    try:
        annotations = Annotations(source, devices, stated, limits, replicas)
    except SpmdsimError as error:
        meshes_declared = [view for view in source.body.operations if view.operation.name == "sdy.mesh"]
        culprit = meshes_declared[0] if len(meshes_declared) == 1 else source.operation
        raise error.at(locations.in_text(culprit.location)) from None
    main, results = _Importer(source, locations, annotations, limits).entry()
    for values, texts in zip((main.params, results), spmd_shardings(source)):
        for value, leaf in zip(values, (leaf for text in texts for leaf in annotations.hlo(text))):
            value.sharding = annotations.fit(leaf, value.type)
    structure_manual_regions(main)
    require_within_manual_axes(main)
    name = header["sym_name"].value if "sym_name" in header else "main"
    meshes = dict(sorted(annotations.meshes.items(), key=lambda item: item[1] != annotations.mesh))
    buffers = read_buffers(source, len(main.params), limits)
    original = Original(source, annotations.devices)
    notes = list(annotations.notes)
    return Module(
        name, main, results, annotations.devices, meshes, notes, limits, buffers=buffers, original=original
    )


class _Importer:
    def __init__(
        self, source: ir.Module, locations: LocationReader, annotations: Annotations, limits: Limits
    ):
        self._functions = CallGraph(source, limits)
        self._locations, self._annotations, self._limits = locations, annotations, limits
        self._is_shardy_dump = bool(dumped_meshes(source))
        self._values: dict[ir.Value, Tree] = {}
        self._result_shardings: dict[ir.Value, Sharding | None] = {}
        self._types: dict[ir.Type, TensorType] = {}
        self._forms = OpForms(annotations)
        self._elided_numbers: dict[Hashable, int] = {}
        self._precedents: dict[Hashable, Instruction] = {}
        """By all that an op's import depends on, the one instruction that an op like it became."""
        self._places: dict[ir.Attribute, tuple[Location, str]] = {}
        self._depth = self._count = 0

    def entry(self) -> tuple[Region, list[Value]]:
        return self._function(self._functions.entry())

    def _function(self, name: str) -> tuple[Region, list[Value]]:
        """A fresh copy of a function's body, and its signature's results."""
        function = self._functions[name]
        block = _only_block(function.regions[0], f"the function @{name}")
        region = self._region(block)
        for argument, listed in zip(block.arguments, function.attributes.get("arg_attrs") or ()):
            values = _leaves([self._values[argument]])
            try:
                self._annotate(values, self._forms.shardings(attrs := as_dict(listed)))
            except SpmdsimError as error:
                raise error.at(self._locations.in_text(argument.location)) from None
            if len(values) == 1 and isinstance(label := attrs.get(ARGUMENT_NAME), ir.StringAttr):
                values[0].name = label.value
        returned = block.operations[len(block.operations) - 1].operands
        signature = function.attributes.get("res_attrs") or [()] * len(returned)
        results: list[Value] = []
        for source, listed in zip(returned, signature):
            attrs = as_dict(listed)
            label = attrs["jax.result_info"].value if "jax.result_info" in attrs else ""
            values = [Value(value.type, label) for value in _leaves([self._values[source]])]
            if source in self._result_shardings:
                values[0].sharding = self._result_shardings[source]
            elif not self._is_shardy_dump:  # there, a result's plain sharding is only a placeholder
                try:
                    self._annotate(values, self._forms.shardings(attrs))
                except SpmdsimError as error:
                    raise error.at(self._locations.in_text(function.location)) from None
            results += values
        for index, result in enumerate(results):
            result.name = result.name or (f"result[{index}]" if len(results) > 1 else "result")
        return region, results

    def _region(self, block: ir.Block) -> Region:
        self._depth += 1
        self._limits.require("nesting", self._depth, f"calls and regions are nested {self._depth} deep")
        region = Region()
        for argument in block.arguments:
            location, name = self._place(argument.location)
            name = (location.scope if self._depth == 1 else "") or name or f"arg{argument.arg_number}"
            try:
                region.params += self._define([argument], name)
            except SpmdsimError as error:
                raise error.at(self._locations.in_text(argument.location)) from None
        *body, terminator = (view.operation for view in block.operations)
        for op in body:
            try:
                self._by_precedent(op, region)
            except SpmdsimError as error:
                raise error.at(self._locations.in_text(op.location)) from None
            except MALFORMED as error:
                remedy = "Correct its attributes, or print the module again."
                place = self._locations.in_text(op.location)
                raise InputError(f"cannot make sense of this {op.name}", remedy, place) from error
        region.outputs = self._operands(terminator)
        self._depth -= 1
        return region

    def _by_precedent(self, op: ir.Operation, region: Region) -> None:
        """Nearly every op is like an earlier one, but for its operands, its place and its combiner."""
        known: dict[ir.Value, Any] = self._values
        try:
            result, operands = op.result, [*map(known.__getitem__, op.operands)]
            key = (op.name, result.type, *op.attributes.items(), *[value.type for value in operands])
        except MALFORMED:  # several results, a tuple, or data that jaxlib cannot hand out
            return self._operation(op, region)
        like = self._precedents.get(key)
        if like is None or self._count >= self._limits.instructions:
            before = len(region.instructions)
            self._operation(op, region)
            if len(region.instructions) == before + 1 and self._is_as_written(op, region.instructions[-1]):
                self._precedents[key] = clone_instruction(region.instructions[-1], {})
            return
        self._count += 1
        location, name = self._place(op.location)
        name = name or f"{like.op}.{self._count}"
        known[result] = value = Value(like.results[0].type, name, like.results[0].sharding)
        made = Instruction(like.op, operands, [value], like.attrs, (), name, location, like.frontend)
        if like.regions:
            made.regions = [self._region(_only_block(op.regions[0], "a region"))]
            _flatten_combiners(made)
        region.instructions.append(made)

    def _is_as_written(self, op: ir.Operation, made: Instruction) -> bool:
        if made.op != self._forms.of(op).kind or "elided" in made.attrs:
            return False
        if made.op in expansions.EXPANSIONS:  # a like op expands if its operands are constants
            return False
        if made.op != "reduce" and (made.regions or len(op.regions)):
            return False
        return made.operands == self._operands(op) and made.results == [self._values[op.result]]

    def _place(self, location: ir.Location) -> tuple[Location, str]:
        key = location.attr
        return self._places.get(key) or self._places.setdefault(key, self._locations.read(location))

    def _operation(self, op: ir.Operation, region: Region) -> None:
        form = self._forms.of(op)
        kind = form.kind
        if kind == "tuple":
            self._values[op.result] = [self._values[operand] for operand in op.operands]
            return
        if kind == "get_tuple_element":
            self._values[op.result] = self._values[op.operands[0]][form.attrs["index"]]  # type: ignore[index]
            return
        self._count += 1
        self._limits.require("instructions", self._count, "the program has too many instructions")
        location, name = self._place(op.location)
        name = name or f"{kind}.{self._count}"
        operands, results = self._operands(op), self._define(op.results, name)
        instruction = Instruction(kind, operands, results, form.attrs, (), name, location, form.frontend)
        if kind in ("constant", "constant_like"):
            instruction.op, instruction.operands = "constant", []
            literal = read_literal(op, instruction.result.type)
            instruction.attrs = Attrs(value=literal) if literal else self._elided(op)
        self._attach_regions(op, instruction, form.found)
        if form.shardings:
            self._annotate(results, form.shardings)
        key = instruction.key
        if key == "xla.sdy.FuncResultSharding":
            self._result_shardings[op.result] = instruction.result.sharding
            self._values[op.result] = operands[0]
        elif key == ELIDED_TARGET:
            for value in results:
                constant = Instruction(
                    "constant", [], [value], self._elided((op, value.name)), (), value.name, location
                )
                region.instructions.append(constant)
        else:
            collectives.canonicalize(instruction, op, self._annotations)
            dialects.canonicalize(instruction, form.found, self._annotations)
            if instruction.regions:
                _flatten_combiners(instruction)
            region.instructions += expansions.expanded(instruction)

    def _elided(self, constant: Hashable) -> Attrs:
        """Numbered, so that no pass takes two constants without data for equal."""
        return Attrs(value=None, elided=self._elided_numbers.setdefault(constant, len(self._elided_numbers)))

    def _attach_regions(self, op: ir.Operation, instruction: Instruction, found: dict[str, Any]) -> None:
        if callee := found.get("callee") or found.get("decomposition"):
            total = self._count + self._functions.size(callee.value)
            self._limits.require(
                "instructions", total, f"this call brings the program to {total:,} instructions"
            )
            body, signature = self._function(callee.value)
            instruction.regions = [body]
            instruction.attrs = instruction.attrs.updated(callee=callee.value)
            for result, declared in zip(instruction.results, signature):
                result.sharding = declared.sharding
        elif "called_computations" in found:
            instruction.regions = [self._function(symbol.value)[0] for symbol in found["called_computations"]]
        elif len(op.regions):
            instruction.regions = [self._region(_only_block(inner, "a region")) for inner in op.regions]

    def _annotate(self, values: Sequence[Value], leaves: tuple[Leaf, ...]) -> None:
        if len(leaves) == 1:
            leaves *= len(values)
        if values and leaves and len(leaves) != len(values):
            raise InputError(f"{len(leaves)} shardings annotate {len(values)} values", "Give one for each.")
        for value, leaf in zip(values, leaves):
            value.sharding = self._annotations.fit(leaf, value.type)

    def _operands(self, op: ir.Operation) -> list[Value]:
        return _leaves([self._values[operand] for operand in op.operands])

    def _define(self, sources: Sequence[ir.Value], name: str) -> list[Value]:
        if len(sources) == 1 and (type_ := self._types.get((source := sources[0]).type)):
            self._values[source] = value = Value(type_, name)
            return [value]
        trees = []
        for source in sources:
            self._values[source] = tree = self._tree(source.type)
            trees.append(tree)
        values = _leaves(trees)
        for index, value in enumerate(values):
            value.name = name if len(values) == 1 else f"{name}#{index}"
        return values

    def _tree(self, type_: ir.Type) -> Tree:
        if (known := self._types.get(type_)) is None:
            if isinstance(type_, ir.TupleType):
                return [self._tree(type_.get_type(index)) for index in range(type_.num_types)]
            if stablehlo.FutureType.isinstance(type_):
                return [self._tree(inner) for inner in stablehlo.FutureType(type_).types]
            known = self._types[type_] = read_type(type_)
        return Value(known)


def _only_block(region: ir.Region, owner: str) -> ir.Block:
    if not len(region.blocks) or not len(region.blocks[0].operations):
        raise InputError(f"{owner} has no body", "Define it in the module.")
    if len(region.blocks) > 1:
        raise UnsupportedError(
            f"{owner} has {len(region.blocks)} blocks",
            "Use stablehlo.while and stablehlo.case, not branches.",
        )
    return region.blocks[0]


def _flatten_combiners(op: Instruction) -> None:
    """If its regions are combiners or comparators. A scan's combines whole rows."""
    if op.traits.control_flow or op.op == "custom_call":
        return
    if op.op == "scan" or not any(param.shape for region in op.regions for param in region.params):
        op.regions = list(map(dialects.self_contained, op.regions))


def _leaves(trees: list[Tree]) -> list[Value]:
    leaves = []
    for tree in trees:
        leaves += _leaves(tree) if isinstance(tree, list) else [tree]
    return leaves
