"""A watch's findings: each fault once, and root causes before what follows from them."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tensorscope.checks.diagnosis import Exemption
from tensorscope.record.findings import Finding

# From what is wrong before any training, through the data and the graph, to the optimizer.
_ROOTS_FIRST = [
    *("weights-not-loaded", "ranks-out-of-sync", "repeated-batch", "constant-target"),
    *("target-in-input", "target-misaligned", "gradient-cut", "gradients-discarded"),
    *("not-in-optimizer", "gradients-not-cleared", "learning-rate-zero", "wrong-mode"),
    *("zero-gradient", "update-lost", "clipping-misplaced", "norm-statistics"),
    *("graph-kept", "hooks-accumulate"),
]
# With the first, the others are its symptoms.
_SYMPTOMS = {
    "gradients-discarded": ("zero-gradient", "clipping-misplaced", "update-lost"),
    "constant-target": ("zero-gradient",),
    "gradient-cut": ("clipping-misplaced",),
    "learning-rate-zero": ("update-lost", "zero-gradient"),
    "zero-gradient": ("update-lost",),
    "nonfinite-update": ("nonfinite-source", "update-lost"),
    "diverging": ("zero-gradient", "update-lost", "norm-statistics"),
    "graph-reused": ("graph-kept",),
}
_CAUSES_DIVERGENCE = ("gradients-not-cleared", "clipping-misplaced")


class LoopFindings:
    """Collects findings as they are established."""

    def __init__(self, exemptions: Sequence[Exemption]) -> None:
        self._exemptions = exemptions  # the scope's own list, so later ones apply too
        self._found: dict[Hashable, Finding] = {}
        self._failure: list[Finding] = []
        self.untold: list[Finding] = []

    def add(self, found: Finding, key: Hashable) -> None:
        """A later finding under the same key is dropped."""
        if (found.check, key) not in self._found:
            self._found[found.check, key] = found
            self.untold.append(found)

    def withdraw(self, check: str, key: Hashable) -> None:
        """The loop has gone on to show that this was no fault."""
        self._found.pop((check, key), None)

    def set_failure(self, findings: Sequence[Finding], iteration: int) -> None:
        """Those of the iteration that was replayed."""
        self._failure = [
            replace(x, iteration=iteration) if x.iteration is None else x for x in findings
        ]

    def take_untold(self) -> list[Finding]:
        untold, self.untold = self.untold, []
        return [x for x in self.rows() if any(x is new for new in untold)]

    def rows_of_the_loop(self) -> list[Finding]:
        """Without those of the iteration that was replayed."""
        return [x for x in self.rows() if not any(x is other for other in self._failure)]

    def rows(self) -> list[Finding]:
        found = list(self._found.values())  # in one step, since another thread may be asking
        known = {_place(x) for x in found}
        rows = [*(x for x in self._failure if _place(x) not in known), *found]
        rows = [x for x in rows if not any(rule.covers(x) for rule in self._exemptions)]
        symptoms = {code for x in rows for code in _SYMPTOMS.get(x.check, ())}
        leading = _CAUSES_DIVERGENCE if any(x.check == "diverging" for x in rows) else ()
        return sorted(
            (x for x in rows if x.check not in symptoms),
            key=lambda x: (x.check not in leading, x.severity != "error", _rank(x)),
        )


def _place(found: Finding) -> tuple[object, ...]:
    return found.check, found.site.file, found.site.line


def _rank(found: Finding) -> int:
    """A warning about a single op comes before the loop's, which it may explain."""
    is_ranked = found.severity != "error" and found.check in _ROOTS_FIRST
    return _ROOTS_FIRST.index(found.check) if is_ranked else -1
