"""`spmdsim.describe`, `spmdsim.explain` and `spmdsim.diff`: what the commands say, as data."""

import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from spmdsim.analysis.costs.hardware import Hardware, in_slices, load_hardware
from spmdsim.analysis.costs.summary import Costs
from spmdsim.analysis.difference import difference
from spmdsim.analysis.review import maker_of, review, xla_partition
from spmdsim.analysis.shardings.explain import Explainer, values_to_explain
from spmdsim.analysis.shardings.provenance import Provenance
from spmdsim.analysis.shardings.trace import trace_of
from spmdsim.api.plan import Plan, partition
from spmdsim.api.program import Program, load
from spmdsim.checking.results import CheckReport
from spmdsim.propagation import propagate_module
from spmdsim.report.explain import explanation_json
from spmdsim.report.notebook import framed
from spmdsim.report.page.diff import diff_page
from spmdsim.report.page.plan import explain_page, plan_page, review_page
from spmdsim.report.plan_json import diff_json, plan_json, xla_json
from spmdsim.report.terminal import json_text
from spmdsim.report.wording import Wording
from spmdsim.support.errors import InputError, suggest
from spmdsim.support.plugins import load_plugins
from spmdsim.xla.compilers import Target

if TYPE_CHECKING:
    from spmdsim.report.page.document import Page

HardwareChoice = str | os.PathLike[str] | None

_PARTITIONERS = ("spmdsim", "xla")


class Answer(dict[str, Any]):
    """A command's JSON report. In a notebook it draws itself as that command's page."""

    def __init__(self, kind: str, body: dict[str, Any], page: "Callable[[], Page]") -> None:
        super().__init__(json.loads(json_text(kind, body)))
        self._page = page

    def to_html(self, source: bool = True) -> str:
        """The page that `--html` writes. With `source=False`, it holds no text of your source files."""
        return self._page().html(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy is the data alone

    def _repr_html_(self) -> str:
        return framed(self.to_html())


def describe(
    subject: Any,
    hardware: HardwareChoice = None,
    *,
    slices: int | None = None,
    partitioner: str = "spmdsim",
    partitioned: str | os.PathLike[str] | None = None,
    compile_for: str | None = None,
    budget: float = 30,
) -> Answer:
    """What `spmdsim plan` says of a `Plan`, a `Program`, a `Report`, or anything that `load` takes.

    The other arguments are as that command's options.
    """
    if partitioner not in _PARTITIONERS:
        raise InputError(f"there is no partitioner {partitioner!r}", suggest(partitioner, _PARTITIONERS))
    if (partitioner == "xla") + bool(partitioned) + bool(compile_for) > 1:
        remedy = "Give only one of partitioner=, partitioned= and compile_for=."
        raise InputError("there are two sources of XLA's partition", remedy)
    plan, chip = _plan(subject), _hardware(hardware or compile_for)
    if slices and not chip:
        raise InputError("slices= needs a chip", "Add hardware=.")
    costs = Costs(plan.partitioned, chip and in_slices(chip, plan.annotated.devices, slices))
    if partitioner == "spmdsim" and not (partitioned or compile_for):
        return Answer("plan", plan_json(costs), lambda: plan_page(costs))
    target = Target(compile_for.lower()) if compile_for else None
    theirs, compiler = xla_partition(plan.program.source, partitioned, target)
    found, maker = review(theirs, costs, compiler, budget), maker_of(partitioned, target)
    return Answer("plan", plan_json(costs) | {"xla": xla_json(found)}, lambda: review_page(found, maker))


def explain(subject: Any, value: str) -> Answer:
    """What `spmdsim explain` says of the values that a name or a `file.py:LINE` means."""
    load_plugins()
    provenance = Provenance(propagate_module(_program(subject).source, as_compiled=True))
    values, wording = values_to_explain(provenance.propagation, value), Wording(provenance)
    found = [explanation_json(wording, one) for one in map(Explainer(provenance).explain, values)]
    return Answer(
        "explain", {"values": found}, lambda: explain_page(trace_of(provenance.propagation), values)
    )


def diff(before: Any, after: Any, hardware: HardwareChoice = None) -> Answer:
    """What `spmdsim diff` says of two subjects."""
    chip = _hardware(hardware)
    found = difference(*(Costs(_plan(subject).partitioned, chip) for subject in (before, after)))
    return Answer("diff", diff_json(found), lambda: diff_page(found, ("before", "after")))


def _hardware(choice: HardwareChoice) -> Hardware | None:
    return load_hardware(os.fspath(choice)) if choice else None


def _plan(subject: Any) -> Plan:
    if isinstance(subject, CheckReport):
        return subject.plan
    return subject if isinstance(subject, Plan) else partition(_program(subject))


def _program(subject: Any) -> Program:
    if isinstance(subject, CheckReport | Plan):
        return _plan(subject).program
    return subject if isinstance(subject, Program) else load(subject)
