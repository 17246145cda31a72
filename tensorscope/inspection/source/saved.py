"""The listing of a trace that is in a file, which has neither code nor whole source files."""

from collections.abc import Iterator, Sequence

from tensorscope.inspection.source.listing import (
    Line,
    ListedFile,
    Listing,
    line_filter,
    marks_of,
    sites_of,
)
from tensorscope.inspection.source.wording import results_text
from tensorscope.record.file.contents import SavedLine
from tensorscope.record.findings import Finding
from tensorscope.record.steps import Record, Site
from tensorscope.tracing.source import excerpt

_NO_TEXT = 0  # the number of the one line that is saved for a file whose text was missing
_BY_OP = (
    "The file has no results of these lines. Each shows the last op that it ran, which need not "
    "be the line's result."
)


def lines_to_save(listing: Listing) -> Iterator[SavedLine]:
    """Only the statements that have a hint, so that a file gives away no more of the source."""
    for name, label in listing.missing.items():
        yield SavedLine(name, label, _NO_TEXT, "", "", None)
    for file in listing.files:
        for line in file.in_order():
            if not line.is_context:
                yield SavedLine(
                    file.name, file.label, line.number, line.text, line.shapes, line.step
                )


def saved_listing(
    record: Record, findings: Sequence[Finding], saved: Sequence[SavedLine], libraries: bool | None
) -> Listing:
    """A line whose result was not saved gets that of its last op, under the op's name."""
    files: dict[str, ListedFile] = {}
    missing = {x.file: x.label for x in saved if x.line == _NO_TEXT}
    for name, label, number, text, shapes, step in saved:
        file = files.setdefault(name, ListedFile(name, label))
        file.lines[number] = Line(number, text, shapes, step)
    hinted, wanted = set(files), line_filter(sites_of(record), libraries)

    def line_at(site: Site) -> Line:
        known = excerpt(site)
        lines = files.setdefault(site.file, ListedFile(site.file, known.label)).lines
        return lines.setdefault(site.line, Line(site.line, known.text))

    is_by_op = False
    for last in {id(x.site): x for x in record.steps if x.outputs}.values():
        site = next(filter(wanted, last.site.path()), None)
        if site is None or site.starts_run or site.file in hinted or (saved and not libraries):
            continue
        if last.index >= ((line := line_at(site)).step or 0):
            result = last.outputs[0] if len(last.outputs) == 1 else last.outputs
            line.shapes, line.step = f"{last.op}: {results_text([result])}", last.index
            is_by_op = True
    for site, mark in marks_of(findings, wanted):
        line_at(site).add_mark(mark)
    return Listing(
        [x for x in files.values() if x.name not in missing], [_BY_OP] * is_by_op, missing
    )
