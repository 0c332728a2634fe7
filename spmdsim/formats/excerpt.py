"""Find the modules among the log lines, prose or Markdown around it. Every line keeps its number."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spmdsim.support.errors import InputError
from spmdsim.support.limits import Limits

STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'

_HLO_HEADER = r"HloModule +[\w.%-]+ *(?:,|$|/[/*]|ENTRY |[%\w.-]+ *[({])"
# Patterns that scan a whole file begin with a literal, which makes them ten times as fast.
_GENERIC = '"builtin.'
_MLIR_HEADER = (
    r'module(?:(?: @(?:[\w.$-]+|"[^"\n]*"))? *(?:attributes *)?\{|(?<="builtin\.module)"\('
    r"|(?<![^\n]module) [@a].*\{)"  # a misspelt one, for the parser to point at
)
_HLO_COMPUTATION = r"(?:ENTRY +)?%?[\w.-]+ *(?:\(.*\) *-> *\S.*)?\{ *(?:$|//)|ENTRY +%?[\w.-]+ *(?:[({]|$)"
_MLIR_ITEM = r'[#!][\w.$]+ = |func\.func |vhlo\.func_v|sdy\.mesh @|"(?:func\.func|sdy\.mesh)"\(|\{-#'
_HLO_BODY = (
    r"^[ \t]*+%?[\w.-]++ *+(?:\(.*\) *-> *\S.*)?\{\s*+(?://.*\s*+)*+(?:ROOT )?%?[\w.-]++ *= *(?:\(|\w+\[)"
)
# Best first: headers, then a snippet that lacks its header, then what only the parser can explain.
_STARTS = [
    [(True, "HloModule", _HLO_HEADER), (False, "module", _MLIR_HEADER)],
    [(True, "ENTRY", r"ENTRY +%?[\w.-]+\s*[({]")],
    [(False, "func", r"(?:func\.func|vhlo\.func_v\d+) (?:\w+ )?@")],
    [(True, "{", _HLO_BODY)],
    [(True, "HloModule", r"^[ \t]*HloModule\b")],
    [(False, ".", r"^[ \t]*(?:func\.func|sdy\.mesh) ")],
]
_WHOLE_RANKS = 4
_NAME = re.compile(r'HloModule +%?([\w.-]+)|module @"?([^" {]+)')
_ALIAS = re.compile(r"#loc\d*\b")
_TOP_LEVEL = {
    True: re.compile(rf"\s*(?:{_HLO_COMPUTATION})"),
    False: re.compile(rf"\s*(?:{_MLIR_ITEM})"),
}
_SCENARIO = re.compile(r"""\n["']?version["']? *: *\d+ *(?:#.*)?$""", re.MULTILINE)
_SCENARIO_LEAD = re.compile(
    r"""(?:\w["']?: +(?:&\S+ +)?[|>][-+\d]* *(?:#.*)?$|\bprogram["']?: *["'])""", re.M
)
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_LOG_LINE = re.compile(
    r"\n[ \t]*+(?:[IWEF]\d{4} \d\d:|\[?\d{4}-\d\d-\d\d[ T]\d\d:|\[?(?:DEBUG|INFO|WARNING|ERROR)[:\]]).*",
)
_FENCES = ("```", "~~~", '"""')
# An instruction after a stray '}' is for the parser to refuse: cutting it off would change the program.
_CONTINUATION = re.compile(r"/[/*]|->|\{$|\}|attributes\b|\(?tensor<|ROOT |%|[\w.-]+ *= *(?:\(|\w+\[).*\w\(")
_PAIRS = (b"{}", b"()", b"[]", b"<>")
_NOT_CODE = re.compile(rf"{STRING}|//.*|/\*.*?\*/|->|[<>]=")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"{}()[]<>\n"))


class Excerpt(NamedTuple):
    """One module of a file."""

    name: str
    is_hlo: bool
    line: int
    """Of its header."""
    before: int
    """How many of the file's lines precede `lines`."""
    lines: list[str]
    depths: "_Depths"

    def text(self, file: str, limits: Limits) -> str:
        """With all else in the file blanked, once it is known to be whole and not too deep."""
        count, depths = len(self.lines), self.depths
        deepest = int(depths.deepest[:count].argmax())
        depth, place = int(depths.deepest[deepest]), f"{file}:{self.before + deepest + 1}"
        limits.require("nesting", depth, f"brackets are nested {depth:,} deep", place)
        if depths.braces[count - 1] > 0:
            opening = int(np.flatnonzero(np.insert(depths.braces[:count], 0, 0) <= 0)[-1])
            last = max(number for number, line in enumerate(self.lines) if line.strip())
            raise InputError(
                f"the text ends before the '{{' of line {self.before + opening + 1} is closed",
                "Was the module cut short? Save or paste all of it, or add the missing '}'.",
                f"{file}:{self.before + last + 1}",
            )
        return "\n" * self.before + "\n".join(self.lines)


class _Start(NamedTuple):
    line: int
    prefix: str
    is_hlo: bool
    is_header: bool


def holds_module(text: str) -> bool:
    """False for a scenario, even one with a module inside it."""
    text = _COLOUR.sub("", text)
    starts = _starts(text)
    if not starts or _SCENARIO.search(f"\n{text}"):
        return False
    before = text.split("\n", starts[0].line)[:-1]
    return not _SCENARIO_LEAD.search("\n".join([*before, starts[0].prefix]))


def excerpts(text: str) -> list[Excerpt]:
    """Every module in the text, in order. There is at least one."""
    text = _COLOUR.sub("", text).replace("\xa0", " ")
    if found := list(_excerpts(text.split("\n"), _starts(text), 0)):
        return found
    raise InputError(
        "there is no HLO or StableHLO module here" if text.strip() else "the file is empty",
        "Save the text of jax.jit(f).lower(*args).as_text(), or a module that XLA dumped.",
    )


def _excerpts(lines: list[str], starts: list[_Start], before: int) -> Iterator[Excerpt]:
    """`starts` are all of one rank. What lies between their modules may hold snippets of a lower one."""

    def between(first: int, end: int) -> Iterator[Excerpt]:
        gap = lines[first:end]
        found = _excerpts(gap, _starts("\n".join(gap), _WHOLE_RANKS), before + first)
        return (own for own in found if own.depths.has_body(len(own.lines)))  # or prose only mentions it

    done = 0
    for index, start in enumerate(starts):
        if start.line < done:
            continue
        siblings = (other.line for other in starts[index + 1 :] if _is_sibling(other, start))
        bound = next(siblings, len(lines)) if start.is_header else len(lines)
        own = _LOG_LINE.sub("\n", "\n" + _without_prefix("\n".join(lines[done:bound]), start)).split("\n")[1:]
        header = start.line - done
        first = _first_line(own, start._replace(line=header))
        depths = _Depths(own[first:])
        end = max(first + _length(own[first:], depths.outside, start.is_hlo), header + 1)
        if bound < len(lines) and not start.is_hlo:
            end = _end_of_aliases(own, first, end)
        yield from between(done, done + first)
        name = found[1] or found[2] if (found := _NAME.search(own[header])) else ""
        yield Excerpt(
            name, start.is_hlo, before + start.line + 1, before + done + first, own[first:end], depths
        )
        done += end
    if starts:
        yield from between(done, len(lines))


def _is_sibling(later: _Start, start: _Start) -> bool:
    """A module that is indented further is inside the other."""
    is_inside = later.prefix.startswith(start.prefix) and later.prefix[len(start.prefix) :].isspace()
    return later.line > start.line and (later.is_hlo or start.is_hlo or not is_inside)


def _end_of_aliases(lines: list[str], first: int, end: int) -> int:
    """The aliases below one module run into those above the next. A module needs only those that it uses."""
    defined: set[str] = set()
    used: set[str] = set()
    has_begun = False
    for number in range(first, end):
        if not _ALIAS.match(line := lines[number].lstrip()):
            has_begun |= bool(line)
            used.update(_ALIAS.findall(line))
        elif has_begun and used <= defined:
            return number
        else:
            defined.add(line.partition(" ")[0])
    return end


def _starts(text: str, ranks: int = len(_STARTS)) -> list[_Start]:
    for rank, kinds in enumerate(_STARTS[:ranks]):
        starts = []
        for is_hlo, word, pattern in kinds:
            line = offset = 0
            for found in re.finditer(pattern, text, re.MULTILINE) if word in text else ():
                line, offset = line + text.count("\n", offset, found.start()), found.start()
                prefix = text[text.rfind("\n", 0, offset) + 1 : offset]
                prefix = prefix.removesuffix(_GENERIC) if found[0] == 'module"(' else prefix
                is_quoted = prefix.count('"') % 2 and "program" not in prefix and not prefix.endswith('"""')
                if not (is_quoted or re.match(r"\s*(?://|#)", prefix) or re.search(r"[\w%.@]$", prefix[-1:])):
                    starts.append(_Start(line, prefix, is_hlo, rank == 0))
        if starts:
            return sorted(starts)
    return []


def _without_prefix(text: str, start: _Start) -> str:
    """Drop what a logger put before the first line, or before each. Its numbers may change by the line."""
    if not start.prefix.strip():
        return text
    parts = re.findall(r"\d+|\s+|.", start.prefix.rstrip())
    pattern = "".join(r"\d+" if p.isdigit() else r"[ \t]+" if p.isspace() else re.escape(p) for p in parts)
    return re.sub(f"^{pattern}", "", text, flags=re.MULTILINE)


def _first_line(lines: list[str], start: _Start) -> int:
    """Aliases, and the meshes and computations of a snippet, stand above the line that was recognized."""
    if start.is_hlo and start.is_header:
        return start.line
    first = start.line
    for number in reversed(range(start.line)):
        if _TOP_LEVEL[start.is_hlo].match(lines[number]):
            first = number
        elif not start.is_hlo and (alias := re.search(r"(?<!\w)#loc\d* = loc\(", lines[number])):
            lines[number], first = lines[number][alias.start() :], number
        elif not start.is_hlo and lines[number].strip() and not lines[number].lstrip().startswith("//"):
            break
    return first


class _Depths:
    """For each line: the braces open at its end, whether it ends outside all, and its deepest nesting."""

    def __init__(self, lines: list[str]) -> None:
        code = _NOT_CODE.sub("", "\n".join(lines)) + "\n"
        marks = np.frombuffer(code.encode(errors="replace").translate(None, _NOT_BRACKETS), np.uint8)
        ends = np.flatnonzero(marks == ord("\n"))
        depths = [np.cumsum((marks == a).view(np.int8) - (marks == b), dtype=np.int32) for a, b in _PAIRS]
        self.braces = depths[0][ends]
        self.outside = (self.braces <= 0) & (depths[1][ends] <= 0)
        self.deepest = np.maximum.reduceat(np.maximum.reduce(depths), np.append(0, ends[:-1] + 1))
        self._has_braces = np.maximum.reduceat(depths[0], np.append(0, ends[:-1] + 1)) > 0

    def has_body(self, lines: int) -> bool:
        return bool(self._has_braces[:lines].any()) and lines > 1


def _length(lines: list[str], outside: np.ndarray, is_hlo: bool) -> int:
    """Once its body has begun, the module ends at the first line outside it that cannot continue it."""
    entered, begun = not is_hlo or not any("ENTRY" in line for line in reversed(lines)), False
    for number in [0, *(np.flatnonzero(outside[:-1]) + 1).tolist()]:
        line = lines[number].strip()
        continues = not line or _CONTINUATION.match(line) or _TOP_LEVEL[is_hlo].match(line)
        if line.startswith(_FENCES) or (begun and not continues):
            return number
        entered = entered or "ENTRY" in line
        begun = begun or (entered and (not outside[number] or line.endswith("}")))
    return len(lines)
