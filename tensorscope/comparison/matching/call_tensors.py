"""Pairs the tensors that two calls take or return."""

from collections.abc import Callable, Iterator, Mapping

from tensorscope.comparison.matching.similarity import could_pair, floats_alike, nearest
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.outline import Activation

Labelled = Mapping[str, Activation]


def paired_call_tensors(
    ours: Labelled, theirs: Labelled, tolerances: Tolerances, ordered: bool, force: bool
) -> list[tuple[Activation, Activation]]:
    """By label, by position if both sides are `ordered`, by value, and then by shape. With
    `force`, the first tensors are a pair rather than nothing, whatever their shapes."""
    mine, others = dict(ours), dict(theirs)
    pairs: list[tuple[Activation, Activation]] = []

    def take(choose: Callable[[str, Activation], Activation | None]) -> None:
        for label, own in list(mine.items()):
            if (other := choose(label, own)) is not None:
                pairs.append((mine.pop(label), other))
                del others[next(key for key, x in others.items() if x is other)]

    def first(fits: Callable[[Activation], bool]) -> Activation | None:
        return next(filter(fits, others.values()), None)

    def same_label(label: str, own: Activation) -> Activation | None:
        other = others.get(label)
        fits = other and other.shape == own.shape and (force or floats_alike(own, other))
        return other if fits else None

    def resized(label: str, own: Activation) -> Activation | None:
        """It may turn out to differ only in padding, unless another has its values."""
        other = others.get(label)
        fits = other and _is_resized(own, other) and not nearest(own, others.values(), tolerances)
        return other if fits else None

    take(same_label)
    if ordered and not force:
        take(resized)
    if ordered and len(mine) == len(others):
        take(lambda _, x: first(lambda y: force or could_pair(x, y)))
    take(lambda _, x: nearest(x, others.values(), tolerances))
    take(lambda _, x: first(lambda y: x.shape == y.shape and floats_alike(x, y)))
    if not pairs and mine and others:
        own = next(iter(mine.values()))
        other = first(lambda y: could_pair(own, y))
        if other is None and force:
            other = first(lambda y: ordered or floats_alike(own, y))
        if other is not None:
            pairs.append((own, other))
    return pairs


def _is_resized(ours: Activation, theirs: Activation) -> bool:
    is_alike = len(ours.shape) == len(theirs.shape) and floats_alike(ours, theirs)
    return is_alike and ours.numel != theirs.numel and ours.numel * theirs.numel > 0


def surely_paired(
    ours: Labelled, theirs: Labelled, tolerances: Tolerances
) -> Iterator[tuple[Activation, Activation]]:
    """Of one shape, and by label or by value only: two caches need not hold the same things."""
    others = {label: x for label, x in theirs.items() if label not in ours}
    for label, own in ours.items():
        fitting = (x for x in others.values() if x.shape == own.shape)
        other = theirs.get(label) or nearest(own, fitting, tolerances)
        if other is not None and other.shape == own.shape:
            others = {key: x for key, x in others.items() if x is not other}
            yield own, other
