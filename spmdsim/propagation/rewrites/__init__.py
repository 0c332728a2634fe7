"""What XLA does to a module before Shardy sees it, as far as that changes a sharding.

1. `simplify`: StableHLO's simplifier and constant folder run on each function by itself.
2. `inline_calls`: HLO's inliner, and the cleanup of loops and manual regions that follows it.
3. `open_loop_captures`: each annotated value that a loop captures gets an open constraint.
4. `HloOrder`: Shardy is given the live ops only, in HLO's post order.
5. `hlo_rule`: an op propagates as what it has become in HLO.

No value of the user's is lost. An op that XLA bypasses leaves an alias with its name and location.
"""

from spmdsim.propagation.rewrites.control_flow import inline_calls, loop_opening, open_loop_captures
from spmdsim.propagation.rewrites.lowering import expands_scalar, extra_uses, hlo_rule
from spmdsim.propagation.rewrites.order import HloOrder, hlo_ranks
from spmdsim.propagation.rewrites.rewriter import is_alias
from spmdsim.propagation.rewrites.simplify import simplify

__all__ = [
    "HloOrder",
    "expands_scalar",
    "extra_uses",
    "hlo_ranks",
    "hlo_rule",
    "inline_calls",
    "is_alias",
    "loop_opening",
    "open_loop_captures",
    "simplify",
]
