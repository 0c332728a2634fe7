"""What a scenario may say. The docstrings become the JSON Schema's descriptions."""

import typing
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from spmdsim.ir.types import MLIR_NAMES, NUMPY_NAMES
from spmdsim.scenario.document import Document
from spmdsim.support.errors import InputError, suggest
from spmdsim.support.files import python_target

VERSION = 1

Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Spec = list[str | list[str] | None] | str
"""One entry per dim, or text such as `P('data', None)`."""

_DTYPES = {
    alias.lower(): name
    for name, numpy_name in reversed(NUMPY_NAMES.items())
    if name != "token"
    for alias in (
        name,
        MLIR_NAMES[name],
        numpy_name,
        *([f"fp{name[1:]}"] if name in ("f16", "f32", "f64") else []),
    )
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True)


class Input(_Strict):
    shape: list[Count] | None = None
    """Needed for steps and Python functions, unless `value` or `file` gives it."""
    dtype: str | None = None
    """As numpy or HLO spells it: float32 (the default), bf16, int32, ..."""
    sharding: Spec | None = None
    """One entry per dim: an axis, a list of axes, null, or "?" for open. Or text like P('data')."""
    range: (
        Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], Field(min_length=2, max_length=2)]
        | None
    ) = None
    """Draw uniformly from [low, high)."""
    value: bool | int | float | list[Any] | None = None
    """One number for every element, or nested lists."""
    file: str | None = None
    """An .npy file, or an .npz that holds an array with this input's name."""


class Log(_Strict):
    callback_id: int | None = None
    log_mode: Literal["NONE", "DEFAULT", "FUSION_DEBUGGER", "NO_FUSION", "GUARANTEED"] = "DEFAULT"
    partitioned: bool = False


class Step(_Strict):
    op: str
    """A function of jax.numpy (einsum), jax.nn (nn.gelu) or jax.lax (lax.top_k)."""
    args: list[Any] = Field(default_factory=list)
    """Text that names an input or an earlier step stands for that value."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    sharding: Spec | None = None
    """A sharding constraint on the step's result."""
    log: bool | Log = False
    """Log the step's result."""


class Record(_Strict):
    name: str | None = None
    log_mode: str | None = None
    callback_id: int | None = None
    op_id: int | None = None
    partitioned: bool | None = None
    operands_sharding: str | None = None
    original_sharding: str | None = None


class Expect(_Strict):
    shardings: dict[str, Spec] = Field(default_factory=dict)
    """By the name of an input, step, instruction or result."""
    collectives: dict[str, Count | dict[str, Count]] | None = None
    """Exactly these, by kind and optionally by axes: {all-reduce: {model: 1}}. {} means none."""
    bytes: Amount | None = None
    """Exactly the bytes that one device receives."""
    max_bytes: Amount | None = None
    """A budget for the bytes that one device receives."""
    logs: list[Record] | None = None
    """The log records, in program order. Fields that are left out may be anything."""
    error: Annotated[str, Field(min_length=1)] | None = None
    """The scenario passes only if it ends in an error that holds this text."""


class Scenario(_Strict):
    """A sharded program for spmdsim, with its inputs and what to expect of it."""

    version: Literal[1]
    """The number 1, without quotes."""
    description: str = ""
    mesh: dict[str, Annotated[int, Field(ge=1)]] | None = None
    """Axis sizes, major to minor. For a module, it resizes named axes or names anonymous ones."""
    explicit: bool = False
    """Trace a Python function with explicit mesh axes, so that shardings are part of its types."""
    devices: Annotated[int, Field(ge=1)] | None = None
    """The device count of a module that does not state it, or what jax.devices() gives a Python function."""
    program: str | None = None
    """A file, inline HLO or StableHLO, or a Python function (model.py:step), which may return a Lowered."""
    identities: list[str] = Field(default_factory=list)
    """Custom calls that only return their operands, by target, as --identity declares them."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Static keyword arguments of a Python function, such as sizes and flags."""
    inputs: dict[str, Input] = Field(default_factory=dict)
    """By name. For a Python function, dots in a name build a tree: params.layers.0.w."""
    steps: dict[str, Step] = Field(default_factory=dict)
    """The program as a list of named steps, in place of `program`."""
    outputs: list[str] | dict[str, Spec | None] | None = None
    """The steps to return (by default, the last), or a mapping from result names to their shardings."""
    set: dict[str, Spec] = Field(default_factory=dict)
    """Annotate values otherwise, as --set does."""
    watch: list[str] = Field(default_factory=list)
    """Log these values, as --watch does."""
    seed: Count = 0
    tolerance: Amount | None = None
    """Replaces the relative tolerances that follow from the dtypes."""
    partitioner: Literal["spmdsim", "xla"] = "spmdsim"
    """xla also checks the installed XLA's partition."""
    run: bool = True
    """If false, only plan: for programs too large to execute."""
    verify: bool = False
    """If true, also prove the partition right for every input, which needs no data."""
    expect: Expect = Field(default_factory=Expect)


def dtype_named(name: str) -> str | None:
    """HLO's name for a dtype in any common spelling."""
    return _DTYPES.get(name.lower().rpartition(".")[2])


def require_dtype(name: str) -> str:
    if (found := dtype_named(name)) is None:
        raise InputError(f"there is no dtype {name!r}", suggest(name.lower(), _DTYPES))
    return found


def validate(document: Document) -> Scenario:
    data = document.data
    if not isinstance(data, dict) or "version" not in data:
        cause = (
            "the scenario has no version"
            if isinstance(data, dict)
            else "this is neither a program nor a scenario"
        )
        raise InputError(
            cause, f"A scenario is YAML that starts with `version: {VERSION}`.", document.place()
        )
    if type(data["version"]) is int and data["version"] > VERSION:
        cause = f"the scenario has version {data['version']}, but this spmdsim reads up to {VERSION}"
        raise InputError(cause, "Upgrade spmdsim.", document.place("version"))
    try:
        # A key with nothing after it says nothing.
        scenario = Scenario.model_validate(
            {key: v for key, v in data.items() if v is not None or key not in Scenario.model_fields}
        )
    except ValidationError as error:
        raise _explain(error, document) from None
    if (scenario.program is None) == (not scenario.steps):
        cause = (
            "the scenario has both a program and steps" if scenario.steps else "the scenario has no program"
        )
        raise InputError(cause, "Give either `program` or `steps`.", document.place("program"))
    if scenario.kwargs and not python_target(scenario.program or ""):
        raise InputError("kwargs apply to a Python function", "Remove the key.", document.place("kwargs"))
    return scenario


def _explain(error: ValidationError, document: Document) -> InputError:
    """An unknown key first, since a misspelt one is also a missing one. Then the deepest fault."""
    faults = [(fault, _in_document(fault["loc"], document.data)) for fault in error.errors()]
    fault, path = max(faults, key=lambda pair: (pair[0]["type"] == "extra_forbidden", len(pair[1])))
    key = str(fault["loc"][-1])
    if fault["type"] == "extra_forbidden":
        return InputError(
            f"unknown key {key!r}", suggest(key, _model_at(path[:-1]).model_fields), document.place(*path)
        )
    if fault["type"] == "missing":
        return InputError(f"the key {key!r} is missing", "Add it.", document.place(*path))
    wanted = dict.fromkeys(
        other["msg"].removeprefix("Input should be ") for other, own in faults if own == path
    )
    wanted_text = " or ".join(text.partition(" or instance of")[0] for text in wanted).replace(
        "a valid ", "a "
    )
    field = next((part for part in reversed(path) if part in _model_at(path).model_fields), None)
    hint = _model_at(path).model_fields[str(field)].description if field else None
    cause = f"expected {wanted_text.replace('a dictionary', 'a mapping').replace('a integer', 'an integer')}"
    return InputError(
        f"{cause}, but got {repr(fault['input'])[:60]}",
        hint or "See docs/scenarios.md.",
        document.place(*path),
    )


def _in_document(location: tuple[str | int, ...], data: Any) -> list[str | int]:
    """Without the names that pydantic gives to the branches of a union."""
    path = []
    for key in location:
        is_there = key in data if isinstance(data, dict) else isinstance(data, list) and isinstance(key, int)
        if is_there:
            path.append(key)
            data = data[key]
    return path


def _model_at(path: list[str | int]) -> type[BaseModel]:
    """The innermost model along a path."""

    def inside(annotation: Any) -> list[type[BaseModel]]:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return [annotation]
        return [model for argument in typing.get_args(annotation) for model in inside(argument)]

    model: type[BaseModel] = Scenario
    is_name = False
    for key in path:
        if (
            not is_name
            and key in model.model_fields
            and (found := inside(model.model_fields[str(key)].annotation))
        ):
            is_name, model = key in ("inputs", "steps"), found[0]
        else:
            is_name = False
    return model
