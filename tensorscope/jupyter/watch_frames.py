"""One moment of a watch, complete in itself: as data for JupyterLab, and as HTML for any page."""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from tensorscope.jupyter.panels.serialization import Place, place_json
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted, shortened
from tensorscope.session.watching import Status, WatchSession
from tensorscope.views.reports import parts
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.reports.watch import (
    WatchSummary,
    checks_made,
    summary_of,
    watch_facts,
    watch_heading,
    watch_report,
    watch_verdict,
)
from tensorscope.views.reports.watch_pictures import curve_pictures
from tensorscope.views.verdict import Badge
from tensorscope.views.watch_curves import WatchCurves, curves_of

FRAME = "application/vnd.tensorscope.watch.v1+json"  # another version's is shown as its HTML

_MAX_ITEMS, _MAX_TEXT = 16, 1000  # of each list, and of each sentence in it
_MAX_HTML, _MAX_PLAIN = 250_000, 20_000  # characters
_sequence = itertools.count()


class WatchFinding(TypedDict):
    """A fault, and the iteration in which it began."""

    severity: str
    check: str
    iteration: int | None
    op: str
    module: str
    description: str
    details: str
    cause: str
    hint: str
    place: Place | None


class WatchFrame(TypedDict):
    """All that a front end shows of a watch. Of two frames of one `output`, the later has the
    higher `sequence`. `started` is in seconds since 1970, and `seconds` have passed since."""

    output: str
    sequence: int
    number: int
    cell: int | None
    name: str
    status: Status
    started: float
    seconds: float
    facts: list[str]
    badges: list[Badge]
    failedAt: int | None
    gaps: list[str]
    notes: list[str]
    findings: list[WatchFinding]
    findingCount: int
    checks: dict[str, str]
    curves: WatchCurves


@dataclass(eq=False)
class FollowedWatch:
    """A watch, and what tells it from the kernel's others.

    Attributes:
        number: It counts the kernel's watches, from 1.
        cell: The number of the cell that started it, unless a thread did.
        note: A sentence about its output.
    """

    session: WatchSession
    number: int
    cell: int | None
    note: str = ""
    started: float = field(default_factory=time.time)
    ended: float | None = None

    @property
    def news(self) -> object:
        """It changes with what should be told at once, unlike a further iteration."""
        session = self.session
        told = len(session.events), len(session.gaps), list(map(id, session.findings()))
        return self.number, session.status, session.failed_at, told

    def bundle(self, output: str) -> dict[str, Any]:
        """The MIME bundle of this moment. It reads only numbers that are on the host already."""
        status = self.session.status  # first, since the loop may end meanwhile
        summary = summary_of(self.session, with_history=status != "running")
        summary = replace(summary, running=status == "running")
        frame = self._frame(output, status, summary)
        lead = parts.paragraph(_provenance(frame), "muted"), curve_pictures(frame["curves"])
        notes = parts.note_lines(self._notes(summary))
        report = watch_report(
            summary, not summary.running, Element("", lead, notes, separator="\n")
        )
        if len(html := report.html()) > _MAX_HTML:
            rest = parts.paragraph("The rest is too long for here. See `watch.report()`.")
            html = Report(watch_heading(summary), lead[0], rest).html()
        return {"text/plain": report.text()[:_MAX_PLAIN], "text/html": html, FRAME: frame}

    def _frame(self, output: str, status: Status, summary: WatchSummary) -> WatchFrame:
        gaps = [gap.text for gap in summary.gaps]
        notes = [x for x in (*summary.events, *self._notes(summary)) if x not in gaps]
        return {
            "output": output,
            "sequence": next(_sequence),
            "number": self.number,
            "cell": self.cell,
            "name": shortened(summary.name, 200),
            "status": status,
            "started": self.started,
            "seconds": (self.ended or time.time()) - self.started,
            "facts": _few(watch_facts(summary)),
            "badges": list(watch_verdict(summary).badges),
            "failedAt": summary.failed_at,
            "gaps": _few(gaps),
            "notes": _few(notes),
            "findings": list(map(_finding, summary.findings[:_MAX_ITEMS])),
            "findingCount": len(summary.findings),
            "checks": {} if summary.running else checks_made(summary),
            "curves": curves_of(self.session.watcher.metrics.history),
        }

    def _notes(self, summary: WatchSummary) -> list[str]:
        """With why there is nothing to draw yet, if that is so."""
        watcher, waiting = self.session.watcher, ""
        if summary.running and not watcher.loop.iterations.updates:
            calls, passes = watcher.modules.calls, watcher.loop.iterations.passes
            backward = counted(passes, "backward pass", "backward passes")
            waiting = (
                f"No update yet, after {counted(calls, 'call')} and {backward}."
                if calls or passes
                else "Nothing has been called yet. A watch sees only the thread that entered it."
            )
        return list(filter(None, [waiting, self.note]))


def _provenance(frame: WatchFrame) -> str:
    """A saved page may be read long after, so "running" comes with its time."""
    cell = "" if frame["cell"] is None else f", in cell {frame['cell']}"
    moment = time.localtime(frame["started"] + frame["seconds"])
    status = "still running" if frame["status"] == "running" else frame["status"]
    return f"Watch {frame['number']}{cell}: {status} at {time.strftime('%Y-%m-%d %X %Z', moment)}."


def _few(texts: Iterable[str]) -> list[str]:
    texts = [shortened(x, _MAX_TEXT) for x in texts]
    rest = len(texts) - _MAX_ITEMS
    return texts[:_MAX_ITEMS] + [f"{rest:,} more are in `watch.report()`."] * (rest > 0)


def _finding(found: Finding) -> WatchFinding:
    return {
        "severity": found.severity,
        "check": found.check,
        "iteration": found.iteration,
        "op": shortened(found.op, 200),
        "module": shortened(found.module, 200),
        "description": shortened(found.description, _MAX_TEXT),
        "details": shortened(found.details, _MAX_TEXT),
        "cause": shortened(found.cause.text, _MAX_TEXT),
        "hint": shortened(found.hint, _MAX_TEXT),
        "place": place_json(found.site),
    }
