"""The report of a watch: its verdict, its findings and its latest iterations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted, number_text
from tensorscope.record.steps import Gap
from tensorscope.views.reports import parts
from tensorscope.views.reports.findings import FindingList
from tensorscope.views.reports.parts import Table, cell, row
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.verdict import Badge, Verdict, severity_counts, verdict_of

_LATEST = 6  # iterations shown
_HEADINGS = ["iteration.num", "loss.num", "gradient norm.num", "largest in", "norm.num", ""]


@dataclass(frozen=True)
class WatchSummary:
    """What a watch has seen so far.

    Attributes:
        skipped: How many iterations a GradScaler skipped.
        events: What the watch has told its user, in order.
        findings: Those of its trace, as are the `notes`.
        gaps: What was not checked, in the loop or in that trace.
        running: Whether the watch has been entered and not yet left.
    """

    name: str
    history: pd.DataFrame
    iterations: int
    skipped: int
    events: Sequence[str]
    failed_at: int | None
    findings: Sequence[Finding]
    notes: Sequence[str]
    gaps: Sequence[Gap] = ()
    running: bool = False


def watch_report(watch: WatchSummary, with_checks: bool = False) -> Report:
    verdict = watch_verdict(watch)
    told = {gap.text for gap in verdict.gaps}
    title, facts = f"Watch of {watch.name}", _facts(watch)
    headline = f"{title}: {', '.join(facts)}, {verdict.text}."
    return Report(
        parts.heading(headline, title, *verdict.badges, *facts),
        parts.gap_lines(verdict.gaps),
        (parts.paragraph(event) for event in watch.events if event not in told),
        FindingList(watch.findings),
        parts.note_lines(note for note in watch.notes if note not in told),
        parts.html_only(Table(_HEADINGS, [*_latest(watch)], "snug"))
        if len(watch.history)
        else None,
    )


def watch_verdict(watch: WatchSummary) -> Verdict:
    if watch.failed_at is not None:
        faults = [Badge("error", f"failed at iteration {watch.failed_at:,}")]
    else:
        faults = severity_counts(watch.findings)
    state = "" if watch.iterations or faults else "no iteration ran"
    return verdict_of(faults, watch.gaps, "no failure", "still running" if watch.running else state)


def _facts(watch: WatchSummary) -> list[str]:
    facts = [counted(watch.iterations, "iteration")]
    facts += [f"{watch.skipped:,} skipped by the GradScaler"] * bool(watch.skipped)
    losses = watch.history["loss"]
    if len(losses := losses[np.isfinite(losses)]) > 1:
        facts.append(f"loss from {number_text(losses.iloc[0])} to {number_text(losses.iloc[-1])}")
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
