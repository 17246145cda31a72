"""Pairs module calls by their paths."""

from collections.abc import Sequence

from tensorscope.comparison.matching.name_mapping import NameLink
from tensorscope.comparison.op_kinds import computes, is_batch_norm, norm_after
from tensorscope.comparison.outline import OutlineCall, RunOutline
from tensorscope.tracing.module_names import joined

_DEEPEST_WRAPPER = 2


class ModulePaths:
    """Translates the reference's paths, of modules and of weights, into the candidate's."""

    def __init__(
        self, reference: RunOutline, candidate: RunOutline, links: Sequence[NameLink]
    ) -> None:
        self._runs = reference, candidate
        self._ours, self._theirs = _by_path(reference), _by_path(candidate)
        self._stated = {x.reference: x.candidate for x in links if x.reference or x.candidate}
        self._prefixes = dict([_wrappers(self._ours, self._theirs)]) | self._stated
        self._siblings = _children(self._ours), _children(self._theirs)
        self._taken = set(self._stated.values())
        self._trusted: dict[tuple[str, str], bool] = {}

    def translated(self, path: str) -> str | None:
        """None if it has no prefix that is known, or a number in it cannot be trusted."""
        words = path.split(".") if path else []
        heads = (".".join(words[:end]) for end in reversed(range(len(words) + 1)))
        ours = next((head for head in heads if head in self._prefixes), None)
        if ours is None:
            return None
        theirs = self._prefixes[ours]
        for word in words[len(ours.split(".")) if ours else 0 :]:
            if word.isdecimal():
                if (ours, theirs) not in self._trusted:
                    self._trusted[ours, theirs] = self._numbered_alike(ours, theirs)
                if not self._trusted[ours, theirs]:
                    return None
            ours, theirs = joined(ours, word), joined(theirs, word)
            if theirs in self._taken:
                return None
        return theirs

    def calls(self, turn: int = 0) -> list[tuple[list[OutlineCall], list[OutlineCall]]]:
        """Each pair has one call a side, unless an exporter has scattered one over several. Of a
        side that calls a module once for each token or sample, the calls of one `turn` are taken.
        """
        pairs: list[tuple[list[OutlineCall], list[OutlineCall]]] = []
        for path, ours in self._ours.items():
            if (other := self.translated(path)) not in self._theirs:
                continue
            theirs = self._theirs[other]
            if len(ours) == len(theirs) or not any(run.is_onnx for run in self._runs):
                skipped = turn * min(len(ours), len(theirs))
                mine, others = (x[skipped:] or x for x in (ours, theirs))
                pairs += [([x], [y]) for x, y in zip(mine, others, strict=False)]
            elif 1 in (len(ours), len(theirs)) and self._runs[len(ours) == 1].is_onnx:
                pairs.append((ours, theirs))
        return pairs

    def turns(self) -> int:
        """How many times one side calls a module for each call by the other, at most."""
        counts = [
            (len(ours), len(self._theirs[other]))
            for path, ours in self._ours.items()
            if (other := self.translated(path)) in self._theirs
        ]
        return max((max(x) // min(x) for x in counts), default=1)

    def _numbered_alike(self, ours: str, theirs: str) -> bool:
        """One more layer in a Sequential shifts every later number, so the two must have the same
        children, but for those that an export or a fusion does away with."""
        if any(run.ends_early for run in self._runs):
            return True
        mine, others = self._siblings[0].get(ours, set()), self._siblings[1].get(theirs, set())
        extra = [x for y in mine - others for x in self._ours.get(joined(ours, y), ())]
        extra += [x for y in others - mine for x in self._theirs.get(joined(theirs, y), ())]
        operations = (x for call in extra for x in call.operations)
        return not any(computes(x) and not (is_batch_norm(x) or norm_after(x)) for x in operations)


def _by_path(run: RunOutline) -> dict[str, list[OutlineCall]]:
    found: dict[str, list[OutlineCall]] = {}
    for call in run.calls:
        found.setdefault(call.path, []).append(call)
    return found


def _children(calls: dict[str, list[OutlineCall]]) -> dict[str, set[str]]:
    children: dict[str, set[str]] = {}
    for path in calls:
        while path:
            path, _, word = path.rpartition(".")
            children.setdefault(path, set()).add(word)
    return children


def _wrappers(
    ours: dict[str, list[OutlineCall]], theirs: dict[str, list[OutlineCall]]
) -> tuple[str, str]:
    """The prefixes, such as `model` or `_orig_mod`, below which the most paths agree."""
    mine, others = _below(ours), _below(theirs)
    return max(
        ((x, y) for x in mine for y in others),
        key=lambda pair: (len(mine[pair[0]] & others[pair[1]]), -len("".join(pair))),
    )


def _below(calls: dict[str, list[OutlineCall]]) -> dict[str, set[str]]:
    """The paths under each module that wraps most of the others."""
    found: dict[str, set[str]] = {"": set()}
    for path in filter(None, calls):
        words = path.split(".")
        for depth in range(min(_DEEPEST_WRAPPER + 1, len(words))):
            found.setdefault(".".join(words[:depth]), set()).add(".".join(words[depth:]))
    return {x: below for x, below in found.items() if not x or 2 * len(below) >= len(found[""])}
