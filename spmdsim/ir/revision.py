"""A module with other annotations on some of its values. It is copied only for those who read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from spmdsim.ir.instruction import Value
from spmdsim.ir.module import Module
from spmdsim.sharding import Sharding
from spmdsim.support.lazy import LazyMapping

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Revision:
    base: Module
    shardings: Mapping[Value, Sharding] = field(default_factory=dict)
    """By the values of `base`."""

    @property
    def module(self) -> Module:
        return self._written_out[0] if self.shardings else self.base

    @cached_property
    def copies(self) -> Mapping[Value, Value]:
        """For each value of `base`, that of `module`."""
        if self.shardings:
            return LazyMapping(lambda: self._written_out[1])
        return LazyMapping(lambda: {value: value for value in (*self.base.main.values(), *self.base.results)})

    def clone(self, copies: dict[Value, Value]) -> Module:
        """A new copy. `copies` gains that of each value of `base`."""
        module = self.base.clone(copies)
        for value, sharding in self.shardings.items():
            copies[value].sharding, copies[value].declared = sharding, None
        return module

    def rekeyed(self, entries: Mapping[Value, T]) -> Mapping[Value, T]:
        """Entries about the values of `base`, by those of `module`."""
        if not self.shardings:
            return entries
        return LazyMapping(lambda: {self.copies[value]: own for value, own in entries.items()})

    @cached_property
    def _written_out(self) -> tuple[Module, dict[Value, Value]]:
        copies: dict[Value, Value] = {}
        return self.clone(copies), copies
