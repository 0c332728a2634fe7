"""Turn a JAX function into a program, on a mesh whose devices need not exist."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from spmdsim.api.arguments import (
    Arguments,
    Caller,
    Static,
    is_array,
    is_number,
    positional_names,
    static_where,
)
from spmdsim.api.chips import CPU, Chip
from spmdsim.api.lowering import targeting, user_code
from spmdsim.api.plan import without_tokens
from spmdsim.api.program import Program, load_stage
from spmdsim.formats import jaxlib_api
from spmdsim.ir import Module, Value
from spmdsim.sharding import Mesh, Sharding
from spmdsim.sharding.specs import from_spec
from spmdsim.support.errors import InputError, SpmdsimError, suggest
from spmdsim.support.limits import DEFAULT_LIMITS, Limits

_IN_A_TUPLE = "Several go in a tuple with an entry for each argument, as in ({'w': P('model')},)."


@dataclass(frozen=True)
class Function:
    """A JAX function with the types of its arguments, which is all that it takes to call it again."""

    fn: Callable[..., Any]
    args: Arguments
    """Trees of `jax.ShapeDtypeStruct`."""
    mesh: AbstractMesh | None
    x64: bool
    outline: list[Any]
    """What it computed on its own mesh; see `_outline`."""

    def lower_unsharded(self, device: Any) -> Any:
        """For one device. The mesh keeps its names, so that the function's own constraints still trace.

        None if the function reads the mesh's sizes, and so computes something else there.
        """
        scope: Any = jax.default_device(device)
        if self.mesh is not None:
            names = self.mesh.axis_names
            single = jax.sharding.Mesh(np.full((1,) * len(names), device), names, self.mesh.axis_types)
            scope = jax.set_mesh(single)

        def placed(leaf: Any) -> Any:
            spec = getattr(leaf.sharding, "spec", PartitionSpec())
            place = (
                jax.sharding.make_single_device_sharding(device)
                if self.mesh is None
                else NamedSharding(single, spec)
            )
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place, weak_type=leaf.weak_type)

        with jax.enable_x64(self.x64), jax.default_matmul_precision("highest"), scope:
            args, kwargs = jax.tree.map(placed, self.args)
            options = {"xla_allow_excess_precision": False}
            traced = jax.jit(self.fn, keep_unused=True, compiler_options=options).trace(*args, **kwargs)
            return traced.lower() if list(_outline(traced.jaxpr)) == self.outline else None


def trace(
    fn: Callable[..., Any],
    arguments: Arguments,
    mesh: Any = None,
    in_specs: Any = None,
    out_specs: Any = None,
    limits: Limits = DEFAULT_LIMITS,
    chip: Chip | None = None,
) -> tuple[Program, Function, list[Any]]:
    """Also returns the leaves that became the program's arguments, of those that `mark_static` left.

    `mesh` is a JAX mesh or a dict of axis sizes. A spec may stand for a whole subtree, as in `jax.jit`.
    """
    abstract = _abstract_mesh(mesh, arguments)
    fn = jaxlib_api.jit_on_mesh(fn, abstract)
    prefix = _by_argument(in_specs, fn, arguments)

    def attempt(arguments: Arguments, caller: Caller) -> tuple[Any, Function, list[Any], list[Any]]:
        leaves, tree = jax.tree.flatten(arguments)
        specs = [
            spec
            for own, part in zip(prefix, arguments)
            for spec in _per_leaf(own, jax.tree.structure(part), "in_specs")
        ]
        if abstract is None and (out_specs is not None or any(spec is not None for spec in specs)):
            raise InputError(
                "there are PartitionSpecs, but no mesh", "Pass mesh={'data': 2, 'model': 4}, say."
            )
        args, kwargs = tree.unflatten([_struct(leaf, spec, abstract) for leaf, spec in zip(leaves, specs)])
        call = caller.function()
        with user_code(chip=chip):
            traced = jax.jit(call, keep_unused=True, **_donation(fn)).trace(*args, **kwargs)
        x64 = bool(jax.config.jax_enable_x64)
        return (
            traced,
            Function(call, (args, kwargs), abstract, x64, list(_outline(traced.jaxpr))),
            leaves,
            specs,
        )

    with targeting(chip), jax.sharding.use_abstract_mesh(abstract) if abstract else nullcontext():
        try:
            traced, function, leaves, specs = attempt(arguments, caller := Caller(fn, drops_numbers=False))
        except InputError as error:
            # jax.jit traces Python's numbers. If the function fails on that, they are static, as in Equinox.
            if error.__cause__ is None or not any(map(is_number, jax.tree.leaves(arguments))):
                raise
            caller = Caller(fn, drops_numbers=True)
            traced, function, leaves, specs = attempt(static_where(is_number, arguments), caller)
        program = load_stage(traced, abstract and abstract.size, limits, chip or CPU)
    module = program.source
    if caller.lost:
        module.notes.append(
            f"the function changes {caller.lost[0]} in place and does not return it, so that work is left "
            "out, as under jax.jit. Return it, or wrap the function in nnx.jit."
        )
    if abstract is not None:
        own = Mesh.of(dict(abstract.shape))
        if module.mesh.shape != own.shape:
            module.meshes = {"stated_mesh" if "mesh" in module.meshes else "mesh": own, **module.meshes}
        annotate(without_tokens(module.main.params), specs, module)
        annotate(
            without_tokens(module.results),
            _per_leaf(out_specs, jax.tree.structure(traced.out_info), "out_specs"),
            module,
        )
    return program, function, leaves


def annotate(values: Sequence[Value], specs: Sequence[Any], module: Module) -> None:
    """Done on the IR, since JAX refuses a parameter or result that its mesh does not divide."""
    for value, spec in zip(values, specs):
        if spec is not None:
            try:
                value.sharding = _as_sharding(spec, module.mesh, value.type.rank)
            except SpmdsimError as error:
                raise error.at(value.name) from None


def as_array(value: Any) -> np.ndarray:
    """A PRNG key becomes its data, as it does in a lowered program."""
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", np.dtype(int)), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def _outline(jaxpr: Any) -> Iterator[Any]:
    """Each op with its literals and shapes, but without its shardings."""
    for op in jaxpr.eqns:
        if op.primitive.name not in ("sharding_constraint", "reshard"):
            literals = [str(value.val) for value in op.invars if isinstance(value, Literal)]
            yield op.primitive.name, literals, [getattr(value.aval, "shape", ()) for value in op.outvars]
        for inner in jaxprs_in_params(op.params):
            yield from _outline(inner)


def _as_sharding(spec: Any, mesh: Mesh, rank: int) -> Sharding:
    return spec if isinstance(spec, Sharding) else from_spec(getattr(spec, "spec", spec), mesh, rank)


def _abstract_mesh(mesh: Any, args: Sequence[Any]) -> AbstractMesh | None:
    if isinstance(mesh, Mapping):
        if not all(isinstance(name, str) and type(size) is int for name, size in mesh.items()):
            raise InputError(f"cannot read the mesh {mesh!r}", "Map names to sizes: {'data': 2, 'model': 4}.")
        names, sizes = tuple(mesh), tuple(Mesh.of(mesh).sizes.values())
        return AbstractMesh(sizes, names, (AxisType.Auto,) * len(names))
    if mesh is not None and not hasattr(mesh, "abstract_mesh"):
        raise InputError(
            f"cannot use a {type(mesh).__name__} as a mesh", "Pass a JAX mesh, or a dict of sizes."
        )
    own = (getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in jax.tree.leaves(args))
    candidates = (mesh, *own, jax.sharding.get_abstract_mesh())
    return next((found.abstract_mesh for found in candidates if found is not None and found.axis_names), None)


def _struct(leaf: Any, spec: Any, mesh: AbstractMesh | None) -> Any:
    with user_code():
        type = jax.typeof(leaf) if not isinstance(leaf, jax.ShapeDtypeStruct) else leaf
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        sharding = None
    if mesh is not None and spec is not None:
        stated = _as_sharding(spec, Mesh.of(dict(mesh.shape)), len(type.shape))
        # Explicit axes are part of the type, so JAX must know them. The others are added to the IR.
        typed = stated.without(name for name in mesh.axis_names if name not in mesh.explicit_axes)
        entries = (tuple(axis.name for axis in dim.axes) or None for dim in typed.dims)
        sharding = NamedSharding(mesh, PartitionSpec(*entries))
    return jax.ShapeDtypeStruct(type.shape, type.dtype, sharding=sharding, weak_type=type.weak_type)


def _donation(fn: Callable[..., Any]) -> dict[str, Any]:
    """A nested jit's donation would be lost."""
    own = jaxlib_api.jit_options(fn)
    return {"donate_argnums": own.donate_argnums, "donate_argnames": own.donate_argnames} if own else {}


def _by_argument(specs: Any, fn: Callable[..., Any], arguments: Arguments) -> tuple[Any, Any]:
    """The specs of the positional and of the keyword arguments. As in `jax.jit`, static ones need none."""
    args, kwargs = arguments
    if isinstance(specs, Mapping):
        names = positional_names(fn, len(args))
        if unknown := [name for name in specs if name not in (*names, *kwargs)]:
            cause = f"in_specs does not match the function's tree: it has no argument {unknown[0]!r}"
            raise InputError(
                cause, f"{suggest(str(unknown[0]), filter(None, [*names, *kwargs]))} {_IN_A_TUPLE}"
            )
        return tuple(map(specs.get, names)), {name: specs.get(name) for name in kwargs}
    not_static = [not isinstance(arg, Static) for arg in args]
    with_arrays = [any(map(is_array, jax.tree.leaves(arg))) for arg in args]
    for has_spec in (not_static, with_arrays):
        if type(specs) in (list, tuple) and len(specs) == sum(has_spec):
            given = iter(specs)
            return tuple(next(given) if own else None for own in has_spec), None
    return specs, None


def _per_leaf(specs: Any, tree: Any, option: str) -> list[Any]:
    def is_spec(node: Any) -> bool:
        return node is None or isinstance(node, PartitionSpec | NamedSharding | Sharding | str)

    full = tree.unflatten(range(tree.num_leaves))
    if isinstance(specs, list | tuple) and not is_spec(specs) and isinstance(full, list | tuple):
        specs = tuple(specs) if type(full) is tuple else specs
    prefix, structure = jax.tree.flatten(specs, is_spec)
    try:
        subtrees = structure.flatten_up_to(full)
    except ValueError as error:
        cause = f"{option} does not match the function's tree: {str(error).splitlines()[0]}"
        remedy = "Give one PartitionSpec, or None, for each array or subtree."
        if option == "in_specs":
            remedy += f" {_IN_A_TUPLE}"
        raise InputError(cause, remedy) from None
    return [spec for spec, subtree in zip(prefix, subtrees) for _ in jax.tree.leaves(subtree)]
