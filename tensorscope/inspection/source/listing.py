"""The source that ran, with the shapes and the findings of each line."""

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tensorscope.inspection.source.hints import Hint, hints_of
from tensorscope.inspection.source.places import Places
from tensorscope.inspection.source.syntax import Statement, Syntax
from tensorscope.record.collector import collector_paused
from tensorscope.record.findings import Finding
from tensorscope.record.steps import Record, Site
from tensorscope.tracing.source import file_label, line_label, line_text

MarkKind = Literal["error", "warning", "cause", "caller"]
Notes = Mapping[tuple[str, int], str]

_MAX_GAP = 4  # lines without a hint that are shown, and not left out
_ORDER: tuple[MarkKind, ...] = ("error", "cause", "warning", "caller")
_ELSEWHERE = frozenset({"cause", "caller"})


class FindingMark(NamedTuple):
    """A finding on a line: where it showed, its cause, or a call that led to an error."""

    kind: MarkKind
    check: str
    text: str
    step: int | None

    @property
    def label(self) -> str:
        words = {"cause": "cause of", "caller": "leads to"}.get(self.kind, f"{self.kind}:")
        return f"{words} {self.check}"


@dataclass
class Line:
    """A line of source, and what is shown at its end.

    Attributes:
        shapes: Its results as text.
        step: The one that made its last result.
        hints: Every call of its expressions. A saved trace has none.
        note: Other text for its end, such as the time that it took.
        is_context: Whether it is only there to be read, and belongs to no statement with a hint.
    """

    number: int
    text: str
    shapes: str = ""
    step: int | None = None
    hints: list[Hint] = field(default_factory=list)
    marks: list[FindingMark] = field(default_factory=list)
    note: str = ""
    is_context: bool = False

    @property
    def is_annotated(self) -> bool:
        return bool(self.shapes or self.marks or self.note)

    def add_mark(self, mark: FindingMark) -> None:
        """A finding needs no second mark on the line where it showed."""
        same = [x.kind for x in self.marks if x.check == mark.check]
        if mark.kind not in same and not (mark.kind in _ELSEWHERE and set(same) - _ELSEWHERE):
            self.marks = sorted([*self.marks, mark], key=lambda x: _ORDER.index(x.kind))


@dataclass
class ListedFile:
    """The lines of one file or cell that are worth showing, by number.

    Attributes:
        text: All of it, as it ran. Empty for a saved trace.
    """

    name: str
    label: str
    text: str = ""
    lines: dict[int, Line] = field(default_factory=dict)

    def in_order(self) -> list[Line]:
        return [self.lines[x] for x in sorted(self.lines)]


@dataclass
class Listing:
    """The files in the order in which they ran.

    Attributes:
        remarks: On how to read it.
        missing: The label of each file, by name, whose text is gone or differs from what ran.
    """

    files: list[ListedFile]
    remarks: list[str]
    missing: dict[str, str] = field(default_factory=dict)


@collector_paused()
def listing_of(
    record: Record,
    findings: Sequence[Finding] = (),
    notes: Notes | None = None,
    libraries: bool | None = None,
    has_ended: bool = True,
) -> Listing:
    """List the lines of a run that is not from a file.

    Args:
        record: The run's.
        findings: Their lines, and those of their causes, are marked.
        notes: Text to show after the shapes, by file and line.
        libraries: Whether to list installed and generated code. By default, if there is no other.
        has_ended: Whether the run has come to its end, with no error.
    """
    ran = sites_of(record)
    wanted = line_filter(ran, libraries)
    marks = list(marks_of(findings, wanted))
    places = Places([*ran, *(site for site, _ in marks)])
    builder = _Builder(places, (x.file for x in ran if wanted(x)))
    for (file, number), on_line in _by_line(hints_of(record, places, wanted, has_ended)).items():
        builder.add_hints(file, number, on_line)
    for site, mark in marks:
        if line := builder.line(site.file, site.line, places.of(site).statement):
            line.add_mark(mark)
    for (file, number), note in (notes or {}).items():
        if file in builder.files and (line := builder.line(file, number)):
            line.note = note
    return builder.listing()


def sites_of(record: Record) -> list[Site]:
    """Each site once, callers first, in the order in which they ran."""
    found: dict[int, Site] = {}
    innermost = {id(x.site): x.site for x in record.steps}
    innermost |= {id(x.site): x.site for x in record.calls}
    for site in innermost.values():
        new = list(itertools.takewhile(lambda x: id(x) not in found, site.path()))
        found.update((id(x), x) for x in reversed(new) if x.file)
    return list(found.values())


def line_filter(ran: Iterable[Site], libraries: bool | None) -> Callable[[Site], bool]:
    """Tells the sites whose lines are listed."""
    if libraries is None:
        libraries = not any(_is_own(x) and not _starts_run(x) for x in ran)
    return (lambda site: bool(site.file)) if libraries else _is_own


def marks_of(
    findings: Sequence[Finding], wanted: Callable[[Site], bool]
) -> Iterator[tuple[Site, FindingMark]]:
    for found in findings:
        kind: MarkKind = "error" if found.severity == "error" else "warning"
        text = f"{found.description} {found.details}".strip()
        for depth, site in enumerate(filter(wanted, found.site.path())):
            if depth == 0:
                yield site, FindingMark(kind, found.check, text, found.step)
            elif kind == "error" and not (_starts_run(site) or _is_magic(site)):
                inside = f"Inside this call, at {line_label(found.site)}: {text}"
                yield site, FindingMark("caller", found.check, inside, found.step)
        cause = next(filter(wanted, found.cause.site.path()), None)
        if cause and found.cause.step not in (None, found.step) and not _starts_run(cause):
            yield cause, FindingMark("cause", found.check, found.cause.text, found.cause.step)


def _is_own(site: Site) -> bool:
    return bool(site.file) and not (site.in_library or site.node)


def _starts_run(site: Site) -> bool:
    return site.starts_run or (site.caller is None and site.indirect)


def _is_magic(site: Site) -> bool:
    return line_text(site).startswith("get_ipython()")


def _by_line(hints: Iterable[Hint]) -> dict[tuple[str, int], list[Hint]]:
    """A lambda gives way to the statement that it is part of."""
    lines: dict[tuple[str, int], list[Hint]] = {}
    for hint in hints:
        lines.setdefault((hint.site.file, hint.line), []).append(hint)
    return {key: [x for x in on if not x.is_lambda] or on for key, on in lines.items()}


class _Builder:
    """Collects the lines to show, each with those that it needs round it."""

    def __init__(self, places: Places, files: Iterable[str]) -> None:
        self.files: dict[str, ListedFile] = {}
        self._places = places
        self._texts: dict[str, list[str]] = {}
        self._missing: dict[str, str] = {}
        for name in dict.fromkeys(files):
            self._open(name)

    def add_hints(self, file: str, number: int, hints: list[Hint]) -> None:
        for hint in hints:
            if line := self.line(file, number, hint.statement):
                line.hints.append(hint)
                line.shapes = "; ".join(x.text(is_labelled=len(hints) > 1) for x in line.hints)
                line.step = hint.last_call().step

    def line(self, file: str, number: int, statement: Statement | None = None) -> Line | None:
        """Show this line, with the rest of its statement and the headers that it is under."""
        if file not in self.files:
            self._open(file)
        if not 0 < number <= len(self._texts.get(file, ())):
            return None
        if statement is not None and (source := self._places.file(file)):
            self._show(file, _own_lines(statement), is_context=False)
            self._show(file, _header_lines(statement, source.syntax), is_context=True)
        self._show(file, [number], is_context=False)
        return self.files[file].lines[number]

    def listing(self) -> Listing:
        for name, file in self.files.items():
            for above, below in itertools.pairwise(sorted(file.lines)):
                if below - above <= _MAX_GAP + 1:
                    self._show(name, range(above + 1, below), is_context=True)
        return Listing([x for x in self.files.values() if x.lines], [], self._missing)

    def _open(self, name: str) -> None:
        if source := self._places.file(name):
            self.files[name] = ListedFile(name, file_label(name), source.text)
            self._texts[name] = source.text.split("\n")
        else:
            self._missing[name] = file_label(name)

    def _show(self, file: str, numbers: Iterable[int], is_context: bool) -> None:
        lines, texts = self.files[file].lines, self._texts[file]
        for number in numbers:
            if number not in lines:
                lines[number] = Line(number, texts[number - 1].rstrip(), is_context=True)
            lines[number].is_context &= is_context


def _own_lines(statement: Statement) -> range:
    node = statement.node
    last = statement.value if hasattr(node, "body") else node
    first = getattr(node, "lineno", 0)
    return range(first, getattr(last, "end_lineno", first) + 1) if first else range(0)


def _header_lines(statement: Statement, syntax: Syntax) -> Iterator[int]:
    node = statement.node
    while node := syntax.parents.get(node):  # type: ignore[assignment]
        if isinstance(node, ast.stmt):
            yield node.lineno
