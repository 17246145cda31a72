"""Finds the stretches of a sequence in which one pattern follows itself."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

_MAX_PERIOD = 1024
_PERIODS_TRIED = 8  # at each place, which keeps the search linear


class Repeat(NamedTuple):
    """A pattern of `period` items that occurs `times` in a row."""

    start: int
    period: int
    times: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.times


def repeats_in(items: list[int], is_worthwhile: Callable[[Repeat], bool]) -> Iterator[Repeat]:
    """From the left, the longest worthwhile repeat at each place. They do not overlap."""
    size = len(items)
    following, seen = [size] * size, dict[int, int]()
    for index in reversed(range(size)):
        following[index], seen[items[index]] = seen.get(items[index], size), index
    start = 0
    while start < size:
        best, again = Repeat(start, 1, 1), start
        for _ in range(_PERIODS_TRIED):
            again = following[again]
            period = again - start
            if period > _MAX_PERIOD or again + period > size:
                break
            if best.times > 1 and period % best.period == 0 and again < best.stop:
                continue  # the same repeat, in larger pieces
            found = Repeat(start, period, _times(items, start, period))
            if found.times > 1 and found.stop > best.stop and is_worthwhile(found):
                best = found
        if best.times > 1:
            yield best
        start = best.stop


def _times(items: list[int], start: int, period: int) -> int:
    if items[start + period - 1] != items[start + 2 * period - 1]:
        return 1
    pattern, stop = items[start : start + period], start + period
    while items[stop : stop + period] == pattern:
        stop += period
    return (stop - start) // period
