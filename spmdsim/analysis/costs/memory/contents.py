"""What is in memory at a step, by name and by what it is for."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from spmdsim.analysis.costs.memory.timeline import Alive, Memory
from spmdsim.analysis.layers import Layers
from spmdsim.analysis.naming import Names, noun
from spmdsim.ir import Instruction, TensorType, Value
from spmdsim.layers.rolling import translated
from spmdsim.spmd.program import DeviceProgram


class Usage(Enum):
    PARAMETERS = "parameters"
    """With their casts and transposed copies."""
    OPTIMIZER_STATE = "optimizer state"
    GRADIENTS = "gradients"
    SAVED_ACTIVATIONS = "saved activations"
    GATHERED_WEIGHTS = "gathered weights"
    TEMPORARIES = "temporaries"
    INPUTS = "inputs and caches"
    RESULTS = "results"
    """Those that take no argument's buffer."""


class Held(NamedTuple):
    """Like values that are alive together. `type` is that of one device's shard of one of them."""

    name: str
    type: TensorType
    copies: int
    source: tuple[str, ...]
    bytes: int
    """Of all the copies, with their padding."""
    usage: Usage


class Contents:
    def __init__(self, program: DeviceProgram, memory: Memory, names: Names) -> None:
        self._program, self._memory, self._names, self._roles = program, memory, names, names.roles
        self._arguments = dict(zip(program.module.main.params, program.source.main.params))

    def held(self, step: int, on_host: bool = False) -> list[Held]:
        """Largest first. Each goes by the name of the global value that it holds a shard of."""
        names, alike = self._names, defaultdict[Hashable, list[tuple[Alive, Value]]](list)
        for alive in self._memory.alive(step, on_host):
            local, whole = alive.value, self.whole(alive.value)
            moved_by = local.producer.op if local.producer and local.producer.traits.collective else ""
            alike[names.family(whole), local.type, moved_by, self._usage(alive, whole)].append((alive, whole))
        found = []
        for group in alike.values():
            first, whole = group[0]
            local, name = first.value, names.label([value for _, value in group])
            op = local.producer or names.definition(whole)
            if op and op.traits.collective and whole is not local:
                name = f"{noun(op)} of {name}"
            size = sum(alive.bytes for alive, _ in group)
            found.append(Held(name, local.type, len(group), names.source(op), size, self.usage(first)))
        return sorted(found, key=lambda held: -held.bytes)

    def whole(self, local: Value) -> Value:
        """A value that the records do not cover is a step on the way to its origin's result."""
        program, recorded = self._program, self._recorded
        while local.producer is None and local not in recorded and program.propagation:
            # A compiler's loop carry goes by what it starts as.
            local = program.module.graph.sources(local)[0]
        return recorded.get(local) or _made_for(local)

    def usage(self, alive: Alive) -> Usage:
        return self._usage(alive, self.whole(alive.value))

    def _usage(self, alive: Alive, value: Value) -> Usage:
        buffer, roles = alive.buffer, self._roles
        if buffer.is_fixed:
            argument = self._arguments.get(buffer.values[0][1])
            return self.argument_usage(argument) if argument and buffer.is_argument else Usage.RESULTS
        maker = alive.value.producer
        if value in roles.gradients and roles.gradients[value] not in roles.caches:
            return Usage.GRADIENTS
        if value in roles.updates and roles.updates[value] not in roles.caches:
            return Usage.OPTIMIZER_STATE
        original = roles.original(value)
        usage = self._argument_usages.get(original)
        if usage is Usage.PARAMETERS and maker and maker.traits.collective:
            return Usage.GATHERED_WEIGHTS
        if usage in (Usage.PARAMETERS, Usage.OPTIMIZER_STATE):
            return usage
        if buffer.on_host and buffer.is_carried:  # a compiler's copy to the host has no scope to go by
            return Usage.SAVED_ACTIVATIONS
        is_saved = (
            roles.is_activation(value)
            and self._phase(self._names.definition(value)) == "forward"
            and self._phase(self._memory.steps[buffer.last]) in ("backward", "recomputed")
        )
        return Usage.SAVED_ACTIVATIONS if is_saved else Usage.TEMPORARIES

    def argument_usage(self, argument: Value) -> Usage:
        """Of a parameter of the global program."""
        return self._argument_usages[argument]

    @cached_property
    def _recorded(self) -> Mapping[Value, Value | None]:
        return Layers.of(self._program).entries(_recorded, translated)

    @cached_property
    def _argument_usages(self) -> dict[Value, Usage]:
        roles, usages = self._roles, {}
        is_training = not roles.caches.issuperset(roles.updates.values())
        for value in self._program.source.main.params:
            if not roles.is_weight(value) or value in roles.caches:
                usages[value] = Usage.INPUTS
            elif value in roles.applied:
                usages[value] = Usage.PARAMETERS
            else:
                usages[value] = Usage.OPTIMIZER_STATE if is_training else Usage.INPUTS
        return usages

    def _phase(self, op: Instruction | None) -> str:
        return self._names.phase((op.origin or op) if op else None)


def _made_for(local: Value) -> Value:
    origin = local.producer and local.producer.origin
    return origin.results[0] if origin and origin.results else local


def _recorded(program: DeviceProgram) -> dict[Value, Value | None]:
    """The global value of each local one, except for the many whose producer's origin says the same."""
    return {
        local: whole
        for local, (whole, _) in program.contents.items()
        if local.producer is None or whole is not _made_for(local)
    }


def by_usage(held: list[Held]) -> dict[Usage, int]:
    totals = dict.fromkeys(Usage, 0)
    for own in held:
        totals[own.usage] += own.bytes
    return totals
