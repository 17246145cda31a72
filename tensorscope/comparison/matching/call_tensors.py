"""Pairs the tensors that two calls take or return."""

from collections.abc import Callable, Mapping

from tensorscope.comparison.matching.similarity import could_pair, nearest, same_sort
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.outline import Point

Ports = Mapping[str, Point]


def paired_ports(
    ours: Ports, theirs: Ports, tolerances: Tolerances, ordered: bool, insist: bool
) -> list[tuple[Point, Point]]:
    """By label, by position if both sides are `ordered`, by value, and then by shape. With
    `insist`, the first tensors are a pair rather than nothing, whatever their shapes."""
    mine, others = dict(ours), dict(theirs)
    pairs: list[tuple[Point, Point]] = []

    def take(choose: Callable[[str, Point], Point | None]) -> None:
        for label, point in list(mine.items()):
            if (other := choose(label, point)) is not None:
                pairs.append((mine.pop(label), other))
                del others[next(key for key, x in others.items() if x is other)]

    def first(fits: Callable[[Point], bool]) -> Point | None:
        return next(filter(fits, others.values()), None)

    def namesake(label: str, point: Point) -> Point | None:
        other = others.get(label)
        fits = other and other.shape == point.shape and (insist or same_sort(point, other))
        return other if fits else None

    take(namesake)
    if ordered and len(mine) == len(others):
        take(lambda _, x: first(lambda y: insist or could_pair(x, y)))
    take(lambda _, x: nearest(x, others.values(), tolerances))
    take(lambda _, x: first(lambda y: x.shape == y.shape and same_sort(x, y)))
    if not pairs and mine and others:
        point = next(iter(mine.values()))
        other = first(lambda y: could_pair(point, y))
        if other := other or (first(lambda y: ordered or same_sort(point, y)) if insist else None):
            pairs.append((point, other))
    return pairs
