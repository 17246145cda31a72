"""A trace as plain text."""

from collections.abc import Iterable, Iterator, Sequence

from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted, seconds_text
from tensorscope.record.steps import Record
from tensorscope.tracing.source import line_text, place


class Report(str):
    """Text that a notebook shows as text, not as one quoted line."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self[:]


def headline(name: str, record: Record, findings: Sequence[Finding]) -> str:
    verdict = ", ".join(text for _, text in severity_counts(findings)) or "no findings"
    extent = f"{counted(len(record.steps), 'step')} in {seconds_text(record.seconds)}"
    return f"Trace of {name}: {extent}, {verdict}."


def severity_counts(findings: Sequence[Finding]) -> list[tuple[str, str]]:
    counts = {x: sum(found.severity == x for found in findings) for x in ("error", "warning")}
    return [(severity, counted(count, severity)) for severity, count in counts.items() if count]


def report_text(name: str, record: Record, findings: Sequence[Finding]) -> str:
    paragraphs = [headline(name, record, findings)]
    paragraphs += findings_text(findings)
    paragraphs += [f"Note: {note}" for note in record.notes]
    return "\n\n".join(paragraphs)


def findings_text(findings: Sequence[Finding], labels: Iterable[object] | None = None) -> list[str]:
    numbered = zip(range(1, len(findings) + 1) if labels is None else labels, findings, strict=True)
    return ["\n   ".join(_lines(number, found)) for number, found in numbered]


def _lines(number: object, found: Finding) -> Iterator[str]:
    where = [found.op, f"in {found.module}" if found.module else ""]
    where += [f"({place(found.site)})" if found.site.file else ""]
    step = "" if found.step is None else f", step {found.step}"
    yield f"{number}. {found.severity} [{found.check}] {' '.join(filter(None, where))}{step}"
    if source := line_text(found.site):
        yield f"| {source}"
    yield found.description
    yield found.details
    if found.cause.text:
        yield f"Cause: {found.cause.text}"
    if found.hint:
        yield f"Try: {found.hint}"
