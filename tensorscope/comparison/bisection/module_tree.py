"""Chooses among modules that lie inside each other."""

import math
from collections.abc import Collection, Iterator

from tensorscope.comparison.bisection.plan import Part
from tensorscope.comparison.bisection.search import Choice, Error, fewest, within_reach
from tensorscope.comparison.outline import OutlineCall


class ModuleTree:
    """The parts, each inside the nearest one that calls it."""

    def __init__(self, calls: dict[Part, OutlineCall]) -> None:
        self.parts = list(calls)
        by_path = {call.path: part for part, call in calls.items()}
        self._children: dict[Part | None, list[Part]] = {}
        for part, call in calls.items():
            outer = (by_path.get(x.path) for x in call.with_parents())
            parent = next((x for x in outer if x not in (None, part)), None)
            self._children.setdefault(parent, []).append(part)

    def choice(self, error: Error, target: float, among: Collection[Part]) -> Choice:
        """Innermost modules if they will do. Otherwise larger ones, for the ops between those."""
        best: list[Part] = []
        for level in self._levels():
            parts = [x for x in level if x in among or x in self._children]
            if error(frozenset(parts)) <= target:
                best = parts
                break
            if within_reach(target, error(frozenset(parts))) < error(frozenset(best)):
                best = parts
        target = within_reach(target, error(frozenset(best)))
        return self._narrowed(fewest(best, error, target), error, target, among)

    def _narrowed(
        self, choice: Choice, error: Error, target: float, among: Collection[Part]
    ) -> Choice:
        kept, harm, waiting = list(choice.kept), dict(choice.harm), list(choice.kept)
        while waiting:
            part = waiting.pop()
            others = frozenset(kept) - {part}
            inner = [x for x in self._children.get(part, ()) if x in among or x in self._children]
            if inner and error(others | {*inner}) <= target:
                found = fewest(inner, lambda some, others=others: error(others | some), target)  # type: ignore[misc]
                at = kept.index(part)
                kept[at : at + 1] = found.kept
                del harm[part]
                harm |= dict.fromkeys(found.harm, math.nan)  # theirs was measured among others
                waiting += found.kept
        return Choice(kept, harm)

    def _levels(self) -> Iterator[list[Part]]:
        """The innermost modules, then those that hold only such, and so on."""
        heights: dict[Part, int] = {}
        for part in reversed(self.parts):
            heights[part] = 1 + max((heights[x] for x in self._children.get(part, ())), default=-1)

        def cut(parent: Part | None, height: int) -> Iterator[Part]:
            for part in self._children.get(parent, ()):
                yield from [part] if heights[part] <= height else cut(part, height)

        return (list(cut(None, x)) for x in range(max(heights.values(), default=-1) + 1))
