"""Propagate and partition a program's like layers once.

The ordinary passes run on the program with all but a few of those layers taken out. If the ones that are left
come out alike in every op, sharding and step of propagation, the passes have reached a steady state, and
would do the same in any number of layers. Otherwise the whole program is planned.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from spmdsim.ir import Module, Revision
from spmdsim.ir.ops import is_observer
from spmdsim.layers.chains import Chains
from spmdsim.layers.nodes import Nodes
from spmdsim.layers.recognition import SHARED, Layers, find_layers
from spmdsim.layers.rolled import RolledProgram
from spmdsim.layers.shortening import TAG_END, Shortened, Unsteady, shorten
from spmdsim.spmd.program import DeviceProgram
from spmdsim.support.errors import SpmdsimError

LEAST_LAYERS = 6
MOST_KEPT = 0.6
"""The share of a program's nodes that may stay, for the shortcut to be worth its cost."""
_PATTERNS = (1, 2, 3, 4, 6)
"""How many layers a pattern may have, as where sliding and full attention take turns."""


class LayerPlanner:
    """For revisions of one module. Its layers are found once, and each short program is made once."""

    def __init__(
        self, module: Module, plan: Callable[[Revision], DeviceProgram], with_spare: bool = False
    ) -> None:
        """`with_spare` plans one more layer, so that the same short program serves a change in any one."""
        self._module, self._plan, self._with_spare = module, plan, with_spare
        self._chains: dict[int, Chains] = {}
        self._shortened: dict[tuple[Chains, frozenset[int]], Shortened] = {}

    def plan(self, revision: Revision) -> RolledProgram | None:
        """It unrolls to what `plan` gives for the revision. None if there is no shortcut to that."""
        for short in filter(None, self._choices(revision)):
            # An error is left for the whole program to raise, which has the user's names.
            with suppress(Unsteady, SpmdsimError):
                if any([is_observer(op) or "partitioner" in op.attrs for op in short.module.main.walk()]):
                    return None  # each log has a number of its own, and users' partitioners are to be called
                program = self._plan(short.revised(revision))
                new_notes = set(program.module.notes) - set(self._module.notes)
                if new_notes or TAG_END in "".join(program.fallbacks.values()):
                    return None  # other layers would have other lines and names
                return RolledProgram(program, short, revision)
        return None

    @cached_property
    def _layers(self) -> Layers | None:
        return find_layers(Nodes(self._module), LEAST_LAYERS)

    def _choices(self, revision: Revision) -> Iterator[Shortened | None]:
        """The ends as they are, and then with their neighbours, for passes that take a layer to settle."""
        if (layers := self._layers) is None or _annotates_a_call(revision):
            return
        for size in _PATTERNS:
            if size not in self._chains:
                merged = np.where(layers.layer == SHARED, SHARED, layers.layer // size)
                self._chains[size] = Chains(layers._replace(total=-(-layers.total // size), layer=merged))
            chains = self._chains[size]
            ends = chains.ends_with(revision.shardings)
            if (lent := self._with_spare_lent(chains, ends - chains.ends)) or _is_worthwhile(chains, ends):
                yield lent or self._short(chains, ends)
                yield self._short(chains, frozenset(chains.around(ends)))
                return

    def _with_spare_lent(self, chains: Chains, odd: frozenset[int]) -> Shortened | None:
        """The first short program, if it can serve a revision that sets these layers apart."""
        if self._with_spare and len(odd) == 1 and (short := self._short(chains, frozenset(chains.ends))):
            with suppress(Unsteady):
                return short.setting_apart(*odd)
        return None

    def _short(self, chains: Chains, ends: frozenset[int]) -> Shortened | None:
        if (chains, ends) not in self._shortened and _is_worthwhile(chains, ends):
            with suppress(Unsteady):
                with_spare = self._with_spare and ends == chains.ends
                self._shortened[chains, ends] = shorten(self._module, chains, ends, with_spare)
        return self._shortened.get((chains, ends))


def _annotates_a_call(revision: Revision) -> bool:
    """It is then no longer inlined, and keeps a name that the comparison of layers has passed over."""
    inner = revision.shardings.keys() - {*revision.base.main.params, *revision.base.results}
    return any(value.producer is None or value.producer.op == "call" for value in inner)


def _is_worthwhile(chains: Chains, ends: frozenset[int]) -> bool:
    _, *removed = set(range(chains.layers.total)) - chains.around(ends) or [SHARED]
    return sum(len(chains.nodes[layer]) for layer in removed) > (1 - MOST_KEPT) * len(chains.layers.layer)
