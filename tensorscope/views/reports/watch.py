"""The report of a watch: its verdict, its findings and its latest iterations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted, listed, number_text
from tensorscope.record.steps import Gap
from tensorscope.session.watching import WatchSession
from tensorscope.views.reports import parts
from tensorscope.views.reports.findings import FindingList
from tensorscope.views.reports.parts import Table, cell, row
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.tables.watch_tables import history_of, loss_columns
from tensorscope.views.verdict import Badge, Verdict, severity_counts, verdict_of

_MAX_SERIES = 3  # of losses, in the headline
_LATEST = 6  # iterations shown
_HEADINGS = ["iteration.num", "loss.num", "gradient norm.num", "largest in", "norm.num", ""]


@dataclass(frozen=True)
class WatchSummary:
    """What a watch has seen so far.

    Attributes:
        skipped: How many iterations a GradScaler skipped.
        discarded: How many the loop did, by clearing their gradients.
        events: What the watch has told its user, in order.
        notes: Those of its trace.
        gaps: What was not checked, in the loop or in that trace.
        running: Whether the watch has been entered and not yet left.
        checks: For each code, whether its check has had something to look at.
        audited: The iterations that the full tracer has seen.
        updates_needed: For each check that the loop was too short for, how many it takes.
    """

    name: str
    history: pd.DataFrame
    iterations: int
    skipped: int
    skipped_by: str
    events: Sequence[str]
    failed_at: int | None
    findings: Sequence[Finding]
    notes: Sequence[str]
    gaps: Sequence[Gap] = ()
    running: bool = False
    discarded: int = 0
    checks: Mapping[str, bool] = field(default_factory=dict)
    audited: Sequence[int] = ()
    updates_needed: Mapping[str, int] = field(default_factory=dict)


def summary_of(session: WatchSession, with_history: bool = True) -> WatchSummary:
    """The history takes most of the time, and gives only a few of the report's numbers."""
    watcher, run = session.watcher, session.run
    return WatchSummary(
        name=session.name,
        history=history_of(session) if with_history else pd.DataFrame({"loss": np.empty(0)}),
        iterations=watcher.loop.iterations.number,
        skipped=watcher.metrics.skipped,
        skipped_by=watcher.metrics.skipped_by,
        events=list(session.events),
        failed_at=session.failed_at,
        findings=session.findings(),
        notes=run.record.notes if run else [],
        gaps=[*session.gaps, *(run.record.gaps if run else [])],
        running=session.has_started and session.status == "running",
        discarded=watcher.metrics.discarded,
        checks=session.checks(),
        audited=list(watcher.audits.iterations),
        updates_needed=session.updates_needed(),
    )


def watch_report(watch: WatchSummary, with_checks: bool = False, *curves: Element) -> Report:
    told = {gap.text for gap in watch.gaps}
    return Report(
        watch_heading(watch),
        parts.gap_lines(watch.gaps),
        curves,
        (parts.paragraph(event) for event in watch.events if event not in told),
        FindingList(watch.findings),
        parts.note_lines(note for note in watch.notes if note not in told),
        _check_lines(watch) if with_checks else None,
        parts.html_only(Table(_HEADINGS, [*_latest(watch)], "snug"))
        if len(watch.history)
        else None,
    )


def watch_heading(watch: WatchSummary) -> Element:
    verdict, title, facts = watch_verdict(watch), f"Watch of {watch.name}", watch_facts(watch)
    headline = f"{title}: {', '.join(facts)}, {verdict.text}."
    return parts.heading(headline, title, *verdict.badges, *facts)


def watch_verdict(watch: WatchSummary) -> Verdict:
    if watch.failed_at is not None:
        faults = [Badge("error", f"failed at iteration {watch.failed_at:,}")]
        faults += [x for x in severity_counts(watch.findings) if x.level == "warning"]
    else:
        faults = severity_counts(watch.findings)
    state = "" if watch.iterations or faults else "no iteration ran"
    return verdict_of(faults, watch.gaps, "no failure", "still running" if watch.running else state)


def checks_made(watch: WatchSummary) -> dict[str, str]:
    """Which checks ran, and why the others did not, each under its label."""
    checks, needed, audited = sorted(watch.checks.items()), watch.updates_needed, watch.audited
    rows = {
        "Checked": ", ".join(x for x, has_run in checks if has_run),
        "Too few updates for": ", ".join(f"{x} (needs {needed[x]})" for x in sorted(needed)),
        "Nothing to check": ", ".join(x for x, has_run in checks if not (has_run or x in needed)),
        "Iterations audited op by op": listed((f"{x:,}" for x in audited), most=12) * bool(audited),
    }
    return {label: f"{text}." for label, text in rows.items() if text}


def _check_lines(watch: WatchSummary) -> Element:
    lines = (parts.labelled(label, text, "note") for label, text in checks_made(watch).items())
    return Element("div", lines, separator="\n")


def watch_facts(watch: WatchSummary) -> list[str]:
    facts = [counted(watch.iterations, "iteration")]
    facts += [f"{watch.skipped:,} skipped by {watch.skipped_by}"] * bool(watch.skipped)
    facts += [f"{watch.discarded:,} with no update"] * bool(watch.discarded)
    for column in loss_columns(watch.history)[:_MAX_SERIES]:
        losses = watch.history[column]
        if len(losses := losses[np.isfinite(losses)]) > 1:
            first, last = number_text(losses.iloc[0]), number_text(losses.iloc[-1])
            facts.append(f"{column.replace('/', ' ')} from {first} to {last}")
    return facts


def _latest(watch: WatchSummary) -> Iterator[Element]:
    """The iterations that led up to the failure, each with the layer that had most gradient."""
    history = watch.history.loc[: watch.failed_at]
    history = (history if len(history) else watch.history).tail(_LATEST)
    layers = history.filter(regex="/grad_norm$").rename(columns=lambda x: x.rpartition("/")[0])
    for position, (iteration, values) in enumerate(history.iterrows()):
        norms = layers.iloc[position].dropna()
        is_known = len(norms) and np.isfinite(values["grad_norm"])
        yield row(
            cell(f"{iteration:,}", "num.muted"),
            *(_number(values[name]) for name in ("loss", "grad_norm")),
            *((str(norms.idxmax()), _number(norms.max())) if is_known else ("", "")),
            cell("skipped" if values["skipped"] else "", "muted"),
            mark="flagged" if iteration == watch.failed_at else "",
        )


def _number(number: float) -> Element:
    return cell(number_text(number), "num" if np.isfinite(number) else "num.error")
