"""What the reports of `plan` say of memory."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.text import Text

from spmdsim.analysis.costs.memory.contents import Held, Usage, by_usage
from spmdsim.analysis.costs.memory.verdict import GPU_DEFAULT_SHARE, Fit, Verdict
from spmdsim.analysis.costs.summary import Costs
from spmdsim.analysis.naming import noun
from spmdsim.report.console import size_text, table
from spmdsim.report.plan_text import Part, more, source_text
from spmdsim.report.unpriced import caveat, qualified

if TYPE_CHECKING:  # it brings pydantic
    from spmdsim.analysis.costs.hardware import Hardware

_MOST_HELD, _MOST_SAVINGS = 5, 3
_STYLES = {Verdict.FITS: "green", Verdict.TOO_CLOSE: "bold yellow", Verdict.DOES_NOT_FIT: "bold red"}


def memory_line(costs: Costs) -> Text:
    stated = costs.program.memory
    figures = stated or costs.memory
    peak = f"{size_text(figures.peak_bytes)} at the peak, {size_text(figures.argument_bytes)} of it arguments"
    if on_host := max(costs.memory.host_profile):
        peak += f"; {size_text(on_host)} on the host"
    line = Text(peak if stated else qualified(costs, "memory", peak))
    if stated:
        line.append(f"\nthe compiler's own figures; it reserves {size_text(stated.needed_bytes)}")
    elif costs.memory.is_compiled:
        line.append("\nfrom the module's own kernels, order and layouts")
    if costs.fit and costs.hardware:
        line = Text.assemble(line, "\n", _verdict(costs, costs.fit, costs.hardware))
    return line


def savings_section(costs: Costs, everything: bool) -> tuple[str, Iterator[Part]]:
    return "What would save most memory", _savings(costs, everything)


def memory_sections(costs: Costs, everything: bool) -> list[tuple[str, Iterator[Part]]]:
    return [(_peak_heading(costs), _usages(costs)), ("Largest values at the peak", _held(costs, everything))]


def memory_json(costs: Costs) -> dict[str, Any]:
    memory, fit = costs.memory, costs.fit
    device, host = by_usage(costs.held), by_usage(costs.held_on_host)
    return {
        "argument_bytes": memory.argument_bytes,
        "result_bytes": memory.result_bytes,
        "host_bytes": max(memory.host_profile),
        "source": costs.names.source(memory.at),
        "purposes": [{"purpose": own.value, "bytes": device[own], "host_bytes": host[own]} for own in Usage],
        "alive": list(map(_held_json, costs.held)),
        "on_host": list(map(_held_json, costs.held_on_host)),
        "fit": fit and {"verdict": fit.verdict.value, **fit._asdict()},
        "savings": [saving._asdict() for saving in costs.savings],
    }


def _held_json(held: Held) -> dict[str, Any]:
    fields = held._asdict()
    return {"purpose": fields.pop("usage").value, **fields, "type": str(held.type)}


def _verdict(costs: Costs, fit: Fit, hardware: "Hardware") -> Text:
    verdict, is_stated = fit.verdict, bool(costs.program.memory)
    text = Text.assemble(
        (verdict.value, _STYLES[verdict]),
        " for " if verdict is Verdict.TOO_CLOSE else " in ",
        f"{hardware.name}'s {size_text(hardware.memory_bytes)}",
        ", as far as it is priced" if caveat(costs, "memory") and not is_stated else "",
    )
    least, most, usable = map(size_text, fit[:3])
    if not is_stated:
        amount = least if least == most else f"{least} to {most}"
        text.append(f": a compiler may need {amount}, and can use {usable}")
    if verdict is Verdict.TOO_CLOSE and is_stated:
        text.append(": the peak fits, but not what the compiler reserves")
    elif verdict is Verdict.TOO_CLOSE:
        if fit.most_bytes - fit.gather_bytes <= fit.usable_bytes:
            text.append(
                f"\nit fits unless XLA gathers {size_text(fit.gather_bytes)} that spmdsim keeps split"
            )
        text.append("\n--compile-for CHIP asks the compiler" * (not costs.memory.is_compiled), "dim")
    share = fit.most_bytes / hardware.memory_bytes
    if verdict is Verdict.FITS and hardware.platform == "gpu" and share > GPU_DEFAULT_SHARE:
        setting = f"XLA_PYTHON_CLIENT_MEM_FRACTION={math.ceil(100 * share) / 100}"
        text.append(f"\nJAX takes only {GPU_DEFAULT_SHARE:.0%} of a GPU by default, so set {setting}")
    return text


def _savings(costs: Costs, everything: bool) -> Iterator[Part]:
    if (costs.fits is False or everything) and costs.savings:
        shown = costs.savings if everything else costs.savings[:_MOST_SAVINGS]
        rows = table("up to", "change", right=("up to",))
        for saving in shown:
            place = f" ({source_text(saving.source)})" * bool(saving.source)
            rows.add_row(size_text(saving.bytes), Text.assemble(saving.advice, (place, "dim")))
        yield rows, 2
        yield from more(len(costs.savings) - len(shown))


def _peak_heading(costs: Costs) -> str:
    heading = "What the memory is for, at the peak"
    if (op := costs.memory.at) is None:
        return heading
    source = costs.names.source(op)
    return f"{heading}, during {noun(op)}" + f" at {source_text(source)}" * bool(source)


def _usages(costs: Costs) -> Iterator[Part]:
    device, host = by_usage(costs.held), by_usage(costs.held_on_host)
    columns = ("device", "share", *["host"] * bool(costs.held_on_host))
    rows = table("purpose", *columns, right=columns)
    for usage in Usage:
        if device[usage] or host[usage]:
            share = f"{device[usage] / (costs.memory.peak_bytes or 1):.0%}"
            cells = size_text(device[usage]), share, size_text(host[usage]) if host[usage] else ""
            rows.add_row(usage.value, *cells[: len(columns)])
    if rows.row_count:
        yield rows, 2


def _held(costs: Costs, everything: bool) -> Iterator[Part]:
    shown = costs.held if everything else costs.held[:_MOST_HELD]
    values = table("value", "shard", "bytes", "source", right=("bytes",))
    for held in shown:
        shard = f"{held.copies:,} x " * (held.copies > 1) + str(held.type)
        values.add_row(Text(held.name), Text(shard), size_text(held.bytes), source_text(held.source))
    if shown:
        yield values, 2
        rest = costs.held[len(shown) :]
        yield from more(len(rest), sum(held.bytes for held in rest))
