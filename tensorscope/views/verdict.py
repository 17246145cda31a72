"""What a headline claims. Text, HTML, figures, the sidebar and exit statuses all read it here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted
from tensorscope.record.steps import Gap
from tensorscope.session.run import Run

Level = Literal["error", "warning", "incomplete", "good"]

_REASONS = {
    "interrupted": "interrupted",
    "stopped": "stopped",
    "truncated": "truncated",
    "crashed": "a check crashed",
    "uncalled": "the model was never called",
    "eager": "compiled code ran eagerly",
    "no-gradients": "no gradient was checked",
    "short": "too few updates",
    "missing": "ranks are missing",
    "unreadable": "a file is unreadable",
}
_SKIPPED = "a check was skipped"  # also for a kind from a later release's file


class Badge(NamedTuple):
    """One claim of a verdict, with the level that gives it its colour."""

    level: Level
    text: str


@dataclass(frozen=True)
class Verdict:
    """The outcome of a run, a watch or a comparison.

    Attributes:
        badges: Its claims, the gravest first. One is "good" only if it is the only one.
        gaps: What was not checked.
    """

    badges: tuple[Badge, ...]
    gaps: tuple[Gap, ...] = ()

    @property
    def level(self) -> Level:
        return self.badges[0].level

    @property
    def text(self) -> str:
        return ", ".join(badge.text for badge in self.badges)

    @property
    def is_complete(self) -> bool:
        return all(badge.level != "incomplete" for badge in self.badges)

    def assert_good(self, report: Callable[[], str]) -> None:
        """Raise an AssertionError with the report, unless all was checked and nothing found."""
        __tracebackhide__ = True  # pytest then points at the test's own line
        if self.level != "good":
            raise AssertionError(report())


def verdict_of(
    faults: Sequence[Badge], gaps: Sequence[Gap], all_clear: str, state: str = ""
) -> Verdict:
    """`all_clear` is claimed only with no fault and no gap.

    `state` is a further reason why checks are outstanding, such as "still running".
    """
    reasons = dict.fromkeys(filter(None, [state, *(_REASONS.get(x.kind, _SKIPPED) for x in gaps)]))
    badges = list(faults)
    if reasons:
        badges.append(Badge("incomplete", f"not fully checked ({', '.join(reasons)})"))
    return Verdict(tuple(badges or [Badge("good", all_clear)]), tuple(gaps))


def run_verdict(run: Run) -> Verdict:
    """The verdict of a run, be it live, paused, finished or opened from a file."""
    faults = severity_counts(run.findings())  # first, since looking for them can add gaps
    gaps = run.record.gaps
    is_explained = any(x.level == "error" for x in faults)
    if not (run.error is None or is_explained or any(x.kind == "interrupted" for x in gaps)):
        faults.insert(0, Badge("error", f"raised {type(run.error).__name__}"))
    state = "" if run.finished else "paused" if run.record.suspended else "still running"
    return verdict_of(faults, gaps, "no findings", state)


def severity_counts(findings: Sequence[Finding]) -> list[Badge]:
    levels: tuple[Level, ...] = ("error", "warning")
    counts = {x: sum(found.severity == x for found in findings) for x in levels}
    return [Badge(level, counted(count, level)) for level, count in counts.items() if count]
