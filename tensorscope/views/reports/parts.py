"""The parts that reports are made of. Each renders as text and as HTML.

A `style` is one or more classes of `style.css`, joined by dots and without their prefix.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tensorscope.record.steps import Gap
from tensorscope.views.reports.markup import Html, joined, page, prose, tag, unstyled
from tensorscope.views.verdict import Badge


class ReportPart(Protocol):
    def text(self) -> str: ...

    def html(self) -> Html: ...


class PlainText(str):
    """Text that a notebook shows as text, not as one quoted line."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self[:]


class Group:
    """Parts one below the other. None stands for no part, and `separator` joins their texts."""

    def __init__(self, *parts: ReportPart | None, style: str = "", separator: str = "\n") -> None:
        self.parts = [part for part in parts if part is not None]
        self._style, self._separator = style, separator

    def text(self) -> str:
        return self._separator.join(filter(None, (part.text() for part in self.parts)))

    def html(self) -> Html:
        return tag(f"div.{self._style}", (part.html() for part in self.parts))


class Report(Group):
    """The root of a tree: all that one object shows."""

    def __init__(self, *parts: ReportPart | None, separator: str = "\n\n") -> None:
        super().__init__(*parts, separator=separator)

    def html(self) -> Html:
        return page(part.html() for part in self.parts)


@dataclass(frozen=True)
class Heading:
    """A title with facts about it. HTML puts the badges among them first.

    Attributes:
        pattern: The text, with a place for the title and one for the facts.
        asides: Further facts, for which only HTML has room.
        badge_pattern: The text of a badge.
    """

    title: str
    facts: Sequence[str | Badge]
    pattern: str = "{}: {}."
    separator: str = ", "
    asides: Sequence[str] = ()
    badge_pattern: str = "{}"

    def text(self) -> str:
        facts = (
            self.badge_pattern.format(x.text) if isinstance(x, Badge) else x
            for x in self.facts
            if x
        )
        return self.pattern.format(self.title, self.separator.join(facts)).rstrip()

    def html(self) -> Html:
        badges = [_badge(x) for x in self.facts if isinstance(x, Badge)]
        plain = [x for x in (*self.facts, *self.asides) if x and isinstance(x, str)]
        facts = ((unstyled(" · "), tag("span.fact", fact)) for fact in (*badges, *plain))
        return tag("div.heading", tag("b.title", self.title), facts)


@dataclass(frozen=True)
class Banner:
    """Badges that stand alone, as a sentence."""

    badges: Sequence[Badge]

    def text(self) -> str:
        sentence = ", ".join(badge.text for badge in self.badges)
        return f"{sentence[:1].upper()}{sentence[1:]}."

    def html(self) -> Html:
        return tag("div", ((_badge(badge), " ") for badge in self.badges))


@dataclass(frozen=True)
class Paragraph:
    """Some sentences. Backticks in them mark the user's own names, unless it `is_literal`."""

    words: str
    style: str = ""
    label: str = ""
    is_literal: bool = False

    def text(self) -> str:
        return f"{self.label}: {self.words}" if self.label and self.words else self.words

    def html(self) -> Html:
        if not self.words:
            return Html()
        words = self.words if self.is_literal else prose(self.words)
        if not self.label:
            return tag(f"div.{self.style}", words)
        label = tag("b.label", self.label, unstyled(": "))
        return tag(f"div.labelled.{self.style}", label, tag("span", words))


@dataclass(frozen=True)
class SourceLines:
    """Lines of source, shown as they are. Text has only the current one.

    Attributes:
        current: The position in `lines` of the one that matters, if one does.
        first_number: The number of the first line, if they are to be numbered.
    """

    lines: Sequence[str]
    current: int | None = 0
    first_number: int | None = None
    indent: str = ""

    def text(self) -> str:
        line = self.lines[self.current].strip() if self.lines and self.current is not None else ""
        return line and f"{self.indent}| {line}"

    def html(self) -> Html:
        if not any(self.lines):
            return Html()
        if self.first_number is None:
            style = "wrapped" if len(self.lines) == 1 else ""
            return tag(f"pre.source.mono.{style}", "\n".join(self.lines))
        rows = (
            tag(
                "div.here" if at == self.current else "div",
                tag("span.muted", f"{self.first_number + at:4}  "),
                line,
            )
            for at, line in enumerate(self.lines)
        )
        return tag("div.source.mono", rows)


@dataclass(frozen=True)
class Foldout:
    """A part under a title, which HTML can fold away."""

    title: str
    body: ReportPart
    is_open: bool = False

    def text(self) -> str:
        return f"{self.title}:\n{self.body.text()}"

    def html(self) -> Html:
        summary = tag("summary", self.title)
        return tag("details", summary, self.body.html(), open="" if self.is_open else None)


@dataclass(frozen=True)
class HtmlOnly:
    """Long tables and pictures, which text leaves out. They are built only for HTML."""

    build: Callable[[], Iterable[ReportPart | Html]]

    def text(self) -> str:
        return ""

    def html(self) -> Html:
        return joined(x if isinstance(x, Html) else x.html() for x in self.build())


def _badge(badge: Badge) -> Html:
    return tag(f"span.badge.{badge.level}", badge.text)


def note_parts(notes: Iterable[str], is_literal: bool = True) -> list[ReportPart]:
    return [Paragraph(note, "note", "Note", is_literal) for note in notes]


def gap_parts(gaps: Iterable[Gap]) -> list[ReportPart]:
    return [Paragraph(gap.text, "note.gap", "Incomplete", is_literal=True) for gap in gaps]
