"""Read a module that may have been saved after SPMD partitioning, or after scheduling and fusion too."""

import re

from spmdsim.formats import evidence
from spmdsim.formats.hlo import read_hlo
from spmdsim.formats.hlo_header import read_header
from spmdsim.formats.hlo_text import closing_brace
from spmdsim.formats.late_forms import simplify
from spmdsim.formats.late_text import convertible, read_remarks
from spmdsim.formats.schedule import memory_kinds
from spmdsim.ir import Module
from spmdsim.ir.edit import remove_dead
from spmdsim.ir.module import Compiled
from spmdsim.sharding.parse import Leaf, leaves_of, parse_hlo_sharding
from spmdsim.support.errors import InputError, SpmdsimError
from spmdsim.support.limits import Limits

_ENTRY_ROOT = re.compile(r"^ENTRY .*?^\s*ROOT ([^\n]*)", re.MULTILINE | re.DOTALL)


def read_any_hlo(text: str, file: str, devices: int | None, limits: Limits) -> Module:
    """A global program, or a per-device one if the text shows that it is."""
    module = read_hlo(convertible(text), file, devices, limits)
    module.buffers = module.buffers._replace(**memory_kinds(text))
    if why := evidence.in_hlo(text, module):
        take_as_partitioned(module, why, text)
    elif evidence.is_scheduled(text) and module.devices == 1:
        _simplify(module, text)
    return module


def read_partitioned(text: str, file: str, devices: int, limits: Limits) -> Module:
    """HLO that is known to be a per-device program."""
    try:
        if (stated := read_header(text)[0].partitions or devices) != devices:
            raise InputError(
                f"the dump is for {stated} devices, but the program has {devices}",
                "Give the dump that XLA made of this program.",
            )
        module = read_hlo(convertible(text), file, devices, limits)
    except SpmdsimError as error:
        raise error.at(file) from None
    _make_plain(module, text)
    return module


def take_as_partitioned(module: Module, why: str, hlo: str) -> None:
    _make_plain(module, hlo)
    module.notes.append(f"the module is already partitioned, so its shapes are one device's shards: {why}")


def _make_plain(module: Module, hlo: str) -> None:
    """Plain synchronous ops. Only the parameters and the results keep their shardings."""
    for result, output in zip(module.results, module.main.outputs):
        result.sharding = result.sharding or output.sharding
    _simplify(module, hlo)
    remove_dead(module.main)
    for value in set(module.main.values()).difference(module.main.params):
        value.sharding = None
    module.is_partitioned = True


def _simplify(module: Module, hlo: str) -> None:
    """`hlo` is the text that the module was read from, if any."""
    results = {op.name: op.results for op in module.main.walk()}
    replacements = simplify(module.main, read_remarks(hlo))
    if evidence.is_scheduled(hlo):
        module.compiled = Compiled(hlo, results).with_values(replacements)


def result_shardings(text: str) -> tuple[Leaf, ...]:
    """The shardings on the root of a dump: one for all results, one for each, or none."""
    root = _ENTRY_ROOT.search(text)
    attributes = re.sub(r"/\*.*?\*/", "", root[1]).partition(", sharding=")[2] if root else ""
    return leaves_of(parse_hlo_sharding(attributes[: closing_brace(attributes, 0)])) if attributes else ()
