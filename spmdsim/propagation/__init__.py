"""Sharding propagation: a table of factor rules, and one engine that knows no op by name."""

from spmdsim.propagation import rules, tpu_rules  # noqa: F401 (they fill the tables)
from spmdsim.propagation.pipeline import propagate_module
from spmdsim.propagation.record import Propagation, TracedPropagation
from spmdsim.propagation.revising import Propagator
from spmdsim.propagation.rule import Direction, Kind, Rule, RuleBuilder, parse_rule, register_rule, rule_for

__all__ = [
    "Direction",
    "Kind",
    "Propagation",
    "Propagator",
    "Rule",
    "RuleBuilder",
    "TracedPropagation",
    "parse_rule",
    "propagate_module",
    "register_rule",
    "rule_for",
]
