"""The figures of a chip and its interconnect: presets, or a user's own YAML."""

import math
import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ruamel.yaml import YAML, YAMLError

from spmdsim.api.chips import Chip
from spmdsim.support.errors import InputError, suggest
from spmdsim.support.text import decode

_Amount = Annotated[float, Field(ge=1, allow_inf_nan=False)]
_Seconds = Annotated[float, Field(ge=0, le=1e6)]
_Share = Annotated[float, Field(ge=1e-6, le=1)]
_Ratio = Annotated[float, Field(ge=0, le=1e6)]
_Count = Annotated[int, Field(ge=1)]

_REMEDY = "Give flops, memory_bytes, memory_bandwidth and link_bandwidth, or start from `base: h100`."


class Hardware(BaseModel):
    """Rates are per device and second, and bandwidths are one way."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    version: Literal[1] = 1
    name: str
    platform: Literal["cpu", "gpu", "tpu"] | None = None
    device_kind: str | None = None
    """What Python functions are lowered for, and JAX's name for the chip."""
    flops: _Amount
    memory_bytes: _Amount
    memory_bandwidth: _Amount
    link_bandwidth: _Amount
    link_latency: _Seconds = 1e-6
    launch_latency: _Seconds = 0
    torus_dims: Annotated[int, Field(ge=0, le=8)] = 0
    """With none, the devices of a domain share a switch."""
    wrap_axis: _Count | None = None
    wrap_devices: _Count = 1
    """An axis is a ring if `wrap_axis` divides its size, and `wrap_devices` the number of devices."""
    domain_devices: _Count | None = None
    """How many devices the links join: a pod or a node. The network joins domains."""
    network_bandwidth: _Amount | None = None
    network_latency: _Seconds = 2.7e-6
    topology: str | None = None
    """The chips of one slice, as in `4x4x8`."""
    devices_per_chip: _Count = 1
    host_bandwidth: _Amount = 16e9
    vector_flops: _Amount | None = None
    matrix_tile: _Count = 1
    matmul_speedups: dict[Literal["f64", "f32", "f8", "f4", "s8", "s4"], Annotated[_Ratio, Field(gt=0)]] = {}
    """Over bfloat16."""

    # What the chip sustains. With the defaults, it runs at its peak rates.
    matmul_efficiency: _Share = 1
    attention_efficiency: _Share = 1
    memory_efficiency: _Share = 1
    link_efficiency: _Share = 1
    overlap_cost: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of its speed that compute loses while a collective runs."""
    kernel_latency: _Seconds = 0
    bulk_latency: _Seconds = 0
    """What it takes to set up the protocol with the full bandwidth."""
    own_copy_cost: _Ratio = 0
    own_sum_cost: _Ratio = 0
    """What a byte of a GPU's own shard costs in a gather and in a sum, where one that is sent costs 1."""
    switch_sum_efficiency: _Share | None = None
    """The share of `link_bandwidth` at which the switch adds, if it can."""

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(map(int, self.topology.split("x"))) if self.topology else ()

    @property
    def chip(self) -> Chip | None:
        return Chip(self.platform, self.device_kind) if self.platform else None


@cache
def presets() -> dict[str, dict[str, Any]]:
    return YAML(typ="safe").load(files(__package__).joinpath("hardware.yaml").read_text())


def load_hardware(choice: str) -> Hardware:
    """`choice` is a preset's name, or the path of a YAML file."""
    if choice.lower() in presets():
        return Hardware(name=choice.lower(), **presets()[choice.lower()])
    fields = _read(choice)
    base = fields.pop("base", None)
    if base is not None and str(base) not in presets():
        raise InputError(f"there is no preset {base!r}", suggest(str(base), presets()), choice)
    known = Hardware.model_fields
    if unknown := [key for key in fields if key not in known]:
        raise InputError(f"there is no field {unknown[0]!r}", suggest(str(unknown[0]), known), choice)
    inherited = presets().get(base, {})
    if fields.get("platform", inherited.get("platform")) != inherited.get("platform"):
        fields.setdefault("device_kind", None)
    try:
        hardware = Hardware.model_validate({"name": Path(choice).stem, **inherited, **fields})
    except ValidationError as error:
        first = error.errors()[0]
        remedy = _REMEDY if first["type"] == "missing" else "Write plain numbers of bytes or seconds: 45e9."
        if str(first["loc"][0]).endswith(("efficiency", "cost")):
            remedy = "Write a share, such as 0.8."
        if first["loc"][0] in ("topology", "matmul_speedups"):
            remedy = "Write, say, `topology: 4x4x8` and `matmul_speedups: {f32: 0.5, s8: 2}`."
        if first["loc"][0] in ("platform", "device_kind"):
            remedy = "Write, say, `platform: tpu` and `device_kind: TPU v5p`."
        raise InputError(f"{first['loc'][0]}: {first['msg'].lower()}", remedy, choice) from None
    if hardware.domain_devices and not hardware.network_bandwidth:
        raise InputError("domain_devices needs network_bandwidth", "Give both or neither.", choice)
    return with_topology(hardware, hardware.topology, choice) if hardware.topology else hardware


def with_topology(hardware: Hardware, topology: str, place: str = "--topology") -> Hardware:
    if not hardware.torus_dims:
        remedy = "Give the number of nodes with --slices, or their size as domain_devices."
        raise InputError(f"{hardware.name} has no torus", remedy, place)
    if not re.fullmatch("x".join([r"[1-9]\d{0,4}"] * hardware.torus_dims), topology):
        remedy = f"Write it like {'x'.join('4' * hardware.torus_dims)}."
        raise InputError(f"{topology!r} is no topology of {hardware.name}", remedy, place)
    return hardware.model_copy(update={"topology": topology})


def in_slices(hardware: Hardware, devices: int, slices: int | None) -> Hardware:
    """With no count, there are as few as the topology or the largest slice allows."""
    given = math.prod(hardware.sides) * hardware.devices_per_chip if hardware.sides else None
    if slices is None:
        if given is None or given >= devices:
            return hardware
        if devices % given:
            cause = f"slices of {hardware.topology} cannot make up the program's {devices:,} devices"
            raise InputError(cause, "Give a topology whose size divides that.", "--topology")
        slices = devices // given
    most = min(given or devices, hardware.domain_devices or devices)
    if devices % slices or devices // slices > most:
        cause = f"{devices:,} devices do not make {slices:,} equal slices of at most {most:,}"
        raise InputError(cause, "Give a count that divides them so.", "--slices")
    if slices > 1 and not hardware.network_bandwidth:
        raise InputError(f"{hardware.name} has no network", "Give its network_bandwidth.", "--slices")
    return hardware.model_copy(update={"domain_devices": devices // slices})


def _read(path: str) -> dict[Any, Any]:
    try:
        fields = YAML(typ="safe").load(decode(Path(path).read_bytes(), path))
    except OSError as error:
        raise InputError(
            f"{path!r} is neither a preset nor a file to read ({error.strerror})",
            suggest(path, presets()),
            "--hardware",
        ) from None
    except (YAMLError, RecursionError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f"{path}:{mark.line + 1}" if mark else path
        raise InputError(f"cannot read the YAML: {problem or error}", "Correct it.", place) from None
    if not isinstance(fields, dict):
        raise InputError("the file is not a mapping of fields", _REMEDY, path)
    return fields
