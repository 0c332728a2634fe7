"""Which frames of an op's call stack to show: those that tell it apart from other ops."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

from spmdsim.ir.instruction import Frame, Instruction
from spmdsim.ir.module import Module
from spmdsim.source.variables import is_installed, package_of
from spmdsim.support.errors import InputError, suggest

Stack = tuple[Frame, ...]
_Function = tuple[str, str]

_MOST_FRAMES = 3


class SourceLines:
    """A helper has several callers, so its lines say little alone. A wrapper is a helper of one line."""

    def __init__(self, module: Module) -> None:
        self._graph, self._packages = module.graph, module.user_packages
        # Many ops share one stack object, and to hash a stack takes a step for each frame.
        ops = {(id(op.location.frames), op.key): op for op in module.main.walk()}.values()
        stacks = set(map(_without_repeats, {op.location.frames for op in ops}))
        self._lines: dict[_Function, set[int]] = defaultdict(set)
        self._callers: dict[_Function, set[Frame]] = defaultdict(set)
        for frame in {frame for stack in stacks for frame in stack}:
            self._lines[_function(frame)].add(frame.line)
        lowering = _lowering_frames(stacks)
        for frame, caller in {pair for stack in stacks for pair in pairwise(stack)}:
            if _function(frame) != _function(caller) and caller not in lowering:
                self._callers[_function(frame)].add(caller)
        self._matmuls: dict[Frame | None, set[Stack]] = defaultdict(set)
        """For each line of the user's, the stacks within libraries by which it reaches a matmul."""
        for stack in {op.location.frames for op in ops if op.traits.matrix}:
            inside, own = self._split(_without_repeats(stack))
            self._matmuls[own[0] if own else None].add(inside)
        self._has_one_line = len({tuple(self._split(stack)[1][:1]) for stack in stacks if stack}) == 1
        self._chosen: dict[tuple[Stack, bool], Stack] = {}

    def of(self, op: Instruction | None) -> Stack:
        """Innermost first. An op in one of JAX's own jitted functions has no line, so it takes its call's."""
        placed = op and (op.origin or op)
        if placed and not is_in_python(placed.location.frames):
            placed = next((own for own in self.around(op) if is_in_python(own.location.frames)), op)
        return self._choose(placed.location.frames, placed) if placed else ()

    def around(self, op: Instruction | None) -> Iterator[Instruction]:
        """The global op that this one is or comes from, then those around it."""
        if op := op and (op.origin or op):
            yield op
            yield from self._graph.enclosing(op) if op in self._graph else ()

    def _choose(self, stack: Stack, op: Instruction) -> Stack:
        """A line in a library leads, if the user's own line stands for many of its matmuls."""
        key = stack, op.traits.annotation
        if (chosen := self._chosen.get(key)) is None:
            inside, own = self._split(_without_repeats(stack))
            chosen = self._up_to_caller(own, skip_wrappers=op.traits.annotation)
            is_model = len(self._matmuls.get(own[0] if own else None, ())) > 1
            if inside and (not own or is_model or (self._has_one_line and not self._matmuls)):
                is_whole_model = is_model and len(self._matmuls.keys() - {None}) == 1
                chosen = self._up_to_caller(inside, True)[-1:] + (() if is_whole_model else chosen[:1])
            self._chosen[key] = chosen
        return chosen

    def _split(self, stack: Stack) -> tuple[Stack, Stack]:
        """The frames in libraries that lie inside all of the user's, and the user's."""
        own = tuple(frame for frame in stack if not is_installed(frame.file, self._packages))
        return stack[: stack.index(own[0])] if own else stack, own

    def _up_to_caller(self, stack: Stack, skip_wrappers: bool) -> Stack:
        """The innermost line, then its caller for as long as it is in a helper."""
        count = 1
        while count < len(stack) and self._is_in_helper(stack[count - 1 :]):
            count += 1
        *helpers, last = stack[:count] or [None]
        if skip_wrappers or count > 2:
            helpers = [frame for frame in helpers if frame and len(self._lines[_function(frame)]) > 1]
        return tuple(filter(None, [*helpers, last]))[:_MOST_FRAMES]

    def _is_in_helper(self, stack: Sequence[Frame]) -> bool:
        """A function of one line that only a helper calls is a part of that helper."""
        for frame in stack:
            function = _function(frame)
            if len(self._callers[function]) > 1 or frame.function.endswith("<lambda>"):
                return True
            if len(self._lines[function]) > 1:
                break
        return False


def is_in_python(frames: Sequence[Frame]) -> bool:
    """An op with no location is placed at its line in the module's text, where there are no functions."""
    return bool(frames and frames[0].function)


def _lowering_frames(stacks: set[Stack]) -> set[Frame]:
    """Those that lead up to the traced function. JAX also puts them after a stack that it cut short."""
    ends = Counter(stack[-1] for stack in stacks if is_in_python(stack))
    levels = zip(*(stack[::-1] for end, _ in ends.most_common(1) for stack in stacks if stack[-1:] == (end,)))
    return {frames[0] for frames in takewhile(lambda frames: len(set(frames)) == 1, levels)}


def _function(frame: Frame) -> _Function:
    return frame.file, frame.function


def _without_repeats(stack: Stack) -> Stack:
    """A lambda shares its line with its caller, and JAX repeats a loop's callers after those of its body."""
    last = [own for own, caller in pairwise(stack) if own.line != caller.line or own.file != caller.file]
    return tuple(dict.fromkeys([*last, *stack[-1:]]))


def count_as_users(module: Module, packages: Sequence[str]) -> None:
    """Have reports treat the lines of these installed packages as the user's own."""
    files = {frame.file for op in module.main.walk() for frame in op.location.frames} if packages else set()
    installed = set(filter(is_installed, files))
    for package in packages:
        if all(is_installed(file, (package,)) for file in installed):
            known = sorted(filter(None, map(package_of, installed)))
            cause = f"no line of the program is in an installed package {package!r}"
            raise InputError(
                cause, suggest(package, (name.partition(".")[0] for name in known)), "--user-package"
            )
    module.user_packages = tuple(packages)
