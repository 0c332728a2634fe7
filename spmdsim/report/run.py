"""The report of `spmdsim run`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from spmdsim.analysis.costs.traffic import Collective, collectives
from spmdsim.analysis.naming import Names, noun
from spmdsim.checking.coverage import line_of
from spmdsim.checking.diagnosis import Divergence
from spmdsim.checking.expectations import traffic_caveats
from spmdsim.checking.results import CheckReport, ExecutableCheck, PartitionCheck, ResultCheck
from spmdsim.ir import Instruction, Module
from spmdsim.report.console import axes_text, counted, mesh_text, size_text, spec_text, table
from spmdsim.report.logs import log_sections, ranges_text
from spmdsim.report.terminal import print_error
from spmdsim.scenario.replay import Outcome

_MOST_ROWS = 12
_VERDICTS = {0: ("PASS", "bold green"), 1: ("FAIL", "bold red"), 2: ("ERROR", "bold red")}
_STYLES = {"right": "green", "rounding": "yellow", "wrong": "bold red"}


def print_outcome(console: Console, outcome: Outcome, brief: bool, everything: bool) -> None:
    """`brief` is one line for a pass. `everything` lifts the limits on rows."""
    report = outcome.report
    if outcome.status == 2 and outcome.error:
        if brief:
            console.print(Text.assemble(_VERDICTS[2], " ", outcome.name), soft_wrap=True)
        print_error(outcome.error)
        return
    gaps = f"; not tested: {report.gaps}" if report is not None and report.untested else ""
    console.print(
        Text.assemble(
            _VERDICTS[outcome.status], " ", outcome.name, ("  " + _summary(outcome), "dim"), (gaps, "yellow")
        ),
        soft_wrap=True,
    )
    if brief and not outcome.status:
        return
    scenario = outcome.source.scenario if outcome.source else None
    sections: list[RenderableType] = (
        [Text(scenario.description.strip())] if scenario and scenario.description else []
    )
    if report is not None:
        sections += _sections(report, None if everything else _MOST_ROWS)
    elif not outcome.status:
        sections.append(Text(str(outcome.error)))
    if outcome.expected_error is not None and outcome.status:
        sections.append(Text("\n".join(outcome.problems), "red"))
    for section in sections:
        console.print(Padding(section, (1, 0, 0, 2), expand=False))
    if brief:
        console.print()


def print_totals(console: Console, outcomes: Sequence[tuple[int, str]]) -> None:
    """Each outcome is its exit status, and the device that its reference ran on."""
    counts = [sum(own == status for own, _ in outcomes) for status in (0, 1, 2)]
    parts = [
        f"{counts[0]} passed",
        f"{counts[1]} failed",
        *([f"{counts[2]} could not be read"] if counts[2] else []),
    ]
    devices = dict.fromkeys(device for _, device in outcomes if device)
    reference = f"; references ran on {' and '.join(devices)}" if devices else ""
    console.print(Text.assemble("\n", (", ".join(parts), "bold"), reference))


def _summary(outcome: Outcome) -> str:
    if outcome.report is None or (outcome.expected_error and not outcome.status):
        return "ends in an error" if outcome.status else "ends in the expected error"
    report = outcome.report
    module = report.plan.partitioned.module
    found = collectives(module)
    moved = f", {size_text(sum(collective.total_bytes for collective in found))}" if found else ""
    if any(collective.is_bound for collective in found):
        moved += " at most"
    if traffic_caveats(report.plan):
        moved += ", and traffic that is not known"
    planned = "" if report.device or report.ours.failure else ", planned only"
    return f"{counted(module.devices, 'device')}, {counted(len(found), 'collective')}{moved}{planned}"


def _sections(report: CheckReport, rows: int | None) -> Iterator[RenderableType]:
    module = report.plan.partitioned.module
    how = "simulated in numpy" if report.backend == "numpy" else "run on JAX's devices"
    names, mesh = Names(report.plan.annotated), mesh_text(module.mesh)
    lines = [f"Mesh {mesh}, {how}." if report.device else f"Mesh {mesh}."]
    if report.device:
        inputs = f"Seed {report.seed}, {counted(report.draws, 'draw')}"
        lines.append(f"Reference: {report.reference}, unsharded, on {report.device}. {inputs}.")
    yield Text("\n".join(lines))
    if report.plan.results:
        yield _results(report, names, rows)
    for checked in filter(None, (report.ours, report.xla)):
        whose = "" if report.xla is None else "XLA's " if checked is report.xla else "Our "
        if checked.module:
            yield _collectives(checked.module, names, whose, rows)
        if checked.failure:
            yield Text.assemble(
                (f"{whose}partition failed: " if whose else "Failed: ", "bold red"), checked.failure
            )
        for cause in dict.fromkeys(result.cause for result in checked.results if result.cause):
            yield Text.assemble((f"{whose}partition has " if whose else "It has ", "bold red"), cause)
        if checked.divergence:
            yield from _divergence(
                checked.divergence, names, f"{whose}first wrong op" if whose else "First wrong op"
            )
    if report.xla and report.xla.executable:
        yield _executable(report.xla.executable)
    yield from log_sections(report.logs, module.mesh, rows)
    if report.unmet:
        yield Text.assemble(
            ("Not as expected:\n", "bold red"), "\n".join(f"  {line}" for line in report.unmet)
        )
    fallbacks = [
        f"{_op_text(op, names)} gathers its operands: {why}"
        for op, why in report.plan.partitioned.fallbacks.items()
    ]
    notes = [*report.notes, *fallbacks]
    if rows and len(notes) > rows:
        notes[rows:] = [f"and {len(notes) - rows} more; --verbose lists all"]
    if notes:
        yield Text("\n").join(Text.assemble(("note: ", "yellow"), note) for note in notes)


def _executable(checked: ExecutableCheck) -> Text:
    if checked.skipped:
        return Text.assemble(("XLA's executable was not run: ", "yellow"), checked.skipped)
    subject = f"XLA's executable, on {checked.platform} devices,"
    if not checked.problems:
        return Text(f"{subject} is right.")
    return Text.assemble((f"{subject} is wrong:", "bold red"), *(f"\n  {line}" for line in checked.problems))


def _results(report: CheckReport, names: Names, rows: int | None) -> RenderableType:
    partitions: list[PartitionCheck] = [
        checked for checked in (report.ours, report.xla) if checked and checked.results
    ]
    headers = ["our error", "XLA's error"][: len(partitions)] if report.xla else ["error"] * len(partitions)
    grid = table("result", "type", "sharding", "set by", *headers, *["tolerance"] * bool(partitions))
    outputs = report.plan.outputs

    def severity(index: int) -> tuple[bool, float]:
        checks = [checked.results[index] for checked in partitions]
        worst = max((check.error / (check.tolerance or 1) for check in checks), default=0)
        return any(check.verdict == "wrong" for check in checks), worst

    shown = sorted(sorted(range(len(outputs)), key=severity, reverse=True)[:rows])
    for index in shown:
        output, checks = outputs[index], [checked.results[index] for checked in partitions]
        tolerance = [f"{check.tolerance:g}" if check.tolerance else "exact" for check in checks[:1]]
        cells = (
            Text(names.name(report.plan.results[index])),
            Text(str(report.plan.results[index].type)),
            spec_text(output.sharding.named),
        )
        grid.add_row(*cells, output.origin, *map(_error, checks), *tolerance)
    if hidden := len(outputs) - len(shown):
        grid.caption = f"and {hidden} more, none of them worse; --verbose lists all"
        grid.caption_justify = "left"
    return grid


def _op_text(op: Instruction, names: Names) -> str:
    source = names.source(op)
    return f"the {noun(op)} at {source[0]}" if source else op.name


def _error(check: ResultCheck) -> Text:
    text = f"{check.error:.1e}" if check.error else "0"
    fault = "replicas differ" if check.replica_mismatch else f"{check.wrong:,} wrong"
    if check.cause:
        fault = "narrowed"
    elif check.float64_error and check.error <= check.tolerance:
        fault += f", by {check.float64_error:.1e} in float64"
    note = {"right": "", "rounding": " (rounding)", "wrong": f" ({fault})"}[check.verdict]
    return Text(text + note, _STYLES[check.verdict])


def _collectives(module: Module, names: Names, whose: str, rows: int | None) -> RenderableType:
    groups: dict[tuple[str, tuple[str, ...] | None], list[Collective]] = defaultdict(list)
    for collective in collectives(module):
        groups[collective.kind, collective.axes].append(collective)
    if not groups:
        return Text(f"{whose}partition has no collectives." if whose else "No collectives.")
    grid = table(
        f"{whose}collective",
        "over",
        "count",
        "bytes per device",
        "where",
        right=("count", "bytes per device"),
    )
    ranked = sorted(groups.items(), key=lambda item: -sum(own.total_bytes for own in item[1]))
    for (kind, axes), members in ranked:
        members.sort(key=lambda own: -own.total_bytes)
        places = list(dict.fromkeys(_place(own, names) for own in members))
        where = ", ".join(places[: rows and 2]) + (", ..." if rows and len(places) > 2 else "")
        unknown = "+" if any(own.repeats is None for own in members) else ""
        moved = size_text(sum(own.total_bytes for own in members)) + unknown
        grid.add_row(kind, axes_text(axes, module.mesh), str(len(members)), moved, Text(where))
    return grid


def _place(collective: Collective, names: Names) -> str:
    op = collective.instruction
    return line_of(names, op) or (op.origin or op).name


def _divergence(found: Divergence, names: Names, title: str) -> Iterator[RenderableType]:
    when = "" if found.iteration is None else f", in iteration {found.iteration}"
    op = found.value.producer
    source = names.source(op)
    subject = f"{names.name(found.value)} ({op.key if op else 'parameter'})" + (
        f" at {source[0]}" if source else ""
    )
    heading = Text.assemble((f"{title}: ", "bold red"), (subject, "bold"), when)
    callers = source[1:3]
    lines = [Text(f"called from {', '.join(callers)}", "dim")] if callers else []
    lines.append(Text.assemble(f"{found.value.type}  ", spec_text(found.value.sharding)))
    within = f", within [{', '.join(f'{low}:{high}' for low, high in found.ranges)}]" if found.ranges else ""
    devices = f"device{'s' * (len(found.devices) > 1)} {ranges_text(found.devices)}"
    lines.append(Text(f"{found.wrong:,} of {found.size:,} elements are wrong{within}, on {devices}"))
    lines += [Text.assemble(("likely cause: ", "yellow"), cause) for cause in found.causes]
    yield Group(heading, Padding(Text("\n").join(lines), (0, 0, 0, 2), expand=False))
    samples = table("index", "expected", "actual", right=("expected", "actual"))
    for sample in found.samples:
        samples.add_row(Text(str(list(sample.position))), sample.expected, sample.actual)
    if found.samples:
        yield Padding(samples, (0, 0, 0, 2), expand=False)
