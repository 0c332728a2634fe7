"""A list of steps as a JAX function. Nothing is evaluated: a step can only name an array function."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from spmdsim.api.lowering import user_code
from spmdsim.ir import Frame, Instruction, Location, Module, Region, Value
from spmdsim.ir.edit import rename, replace_uses
from spmdsim.ir.types import numpy_type
from spmdsim.logs.config import LogConfig, log_call
from spmdsim.scenario.document import Document
from spmdsim.scenario.schema import Log, Scenario, Step, dtype_named
from spmdsim.scenario.step_ends import mark_step, step_marked_by
from spmdsim.sharding.specs import from_spec
from spmdsim.support.errors import InputError, suggest

_NAMESPACES = {
    "": jnp,
    "linalg.": jnp.linalg,
    "fft.": jnp.fft,
    "nn.": jax.nn,
    "lax.": jax.lax,
    "lax.linalg.": jax.lax.linalg,
}
_NOT_ARRAY_FUNCTIONS = ("load", "save", "from", "print", "infeed", "outfeed", "callback")


@cache
def array_functions() -> dict[str, Callable[..., Any]]:
    found = {}
    for prefix, namespace in _NAMESPACES.items():
        for name, member in vars(namespace).items():
            is_jax = type(member).__module__.startswith("jax") or getattr(
                member, "__module__", ""
            ).startswith("jax")
            is_safe = not name.startswith("_") and not any(word in name for word in _NOT_ARRAY_FUNCTIONS)
            if callable(member) and not inspect.isclass(member) and is_jax and is_safe:
                found[prefix + name] = member
    return found


def output_names(scenario: Scenario) -> list[str]:
    return list(scenario.outputs or list(scenario.steps)[-1:])


def steps_function(scenario: Scenario, document: Document) -> Callable[..., list[Any]]:
    def steps(*arrays: Any) -> list[Any]:
        values = dict(zip(scenario.inputs, arrays))
        for name, step in scenario.steps.items():
            with document.at("steps", name):
                if name in values:
                    raise InputError(
                        f"{name!r} is already the name of an input", "Give the step its own name."
                    )
                result = _apply(step, values)
            leaves = mark_step([jnp.asarray(leaf) for leaf in jax.tree.leaves(result)], name)
            values[name] = leaves[0] if len(leaves) == 1 else leaves
            values |= {f"{name}[{index}]": leaf for index, leaf in enumerate(leaves)}
        for name in output_names(scenario):
            if name not in values:
                raise InputError(
                    f"there is no value {name!r}", suggest(name, values), document.place("outputs")
                )
        return [values[name] for name in output_names(scenario)]

    return steps


def _apply(step: Step, values: dict[str, Any]) -> Any:
    name = step.op.removeprefix("jax.").removeprefix("numpy.").removeprefix("jnp.")
    if name not in array_functions():
        elsewhere = [known for known in array_functions() if known.endswith(f".{name}")]
        remedy = f"Did you mean {elsewhere[0]!r}?" if elsewhere else suggest(name, array_functions())
        raise InputError(f"{step.op!r} is not an array function of jax.numpy, jax.nn or jax.lax", remedy)
    unknown: list[str] = []

    def resolve(argument: Any) -> Any:
        if isinstance(argument, list):
            return tuple(map(resolve, argument))
        if not isinstance(argument, str):
            return argument
        if argument in values or argument == "None":
            return values.get(argument)
        if dtype := dtype_named(argument):
            return numpy_type(dtype)
        unknown.append(argument)
        return argument

    args = list(map(resolve, step.args))
    # Text such as einsum's subscripts is no misspelt name.
    strays = [text for text in unknown if text.replace("[", "").replace("]", "").isidentifier()]
    kwargs = {key: resolve(argument) for key, argument in step.kwargs.items()}
    try:
        with user_code():
            result = array_functions()[name](*args, **kwargs)
            if not jax.tree.leaves(list(map(jnp.asarray, jax.tree.leaves(result)))):
                raise InputError(f"{step.op} returns no array", "Use a function that does.")
            return result
    except InputError as error:
        if name == "einsum" and any("->" in str(text) for text in step.args[1:]):
            remedy = 'Quote them, as in args: ["bd,df->bf", x, w].'
            raise InputError("YAML has split einsum's subscripts at their commas", remedy) from None
        if strays:
            raise InputError(
                f"there is no value {strays[0]!r}", suggest(strays[0], (v for v in values if "[" not in v))
            ) from None
        raise InputError(f"{step.op}: {error.cause}", "Check the step's args and kwargs.") from None


def name_steps(module: Module, scenario: Scenario, document: Document) -> None:
    """Replace the marks between steps by what the scenario says of each: name, line, constraint and log."""
    done: list[Instruction] = []
    pending: list[Instruction] = []
    same: dict[Value, Value] = {}
    for op in module.main.instructions:
        if (name := step_marked_by(op)) is None:
            pending.append(op)
            continue
        step = scenario.steps[name]
        for index, (value, result) in enumerate(zip(op.operands, op.results)):
            if step.sharding is not None:
                with document.at("steps", name, "sharding"):
                    result.sharding = from_spec(step.sharding, module.mesh, value.type.rank)
                pending.append(Instruction("sharding_constraint", [value], [result]))
            elif value.producer in pending:
                same[result] = value
            else:  # the step returned its argument as it is, and needs a value of its own to name
                pending.append(Instruction("reshape", [value], [result]))
            rename(same.get(result, result), name if len(op.results) == 1 else f"{name}[{index}]")
        if step.log:
            options = step.log if isinstance(step.log, Log) else Log()
            pending.append(log_call(op.results, LogConfig(**options.model_dump())))
        frames = (Frame(document.file, document.line("steps", name), name),)
        for instruction in Region([], pending).walk():
            instruction.location = Location(instruction.location.scope, frames)
        done, pending = done + pending, []
    module.main.instructions = done + pending
    replace_uses(module.main, same)
