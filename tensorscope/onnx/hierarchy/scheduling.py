"""Orders work so that each group's stands together, as far as the dependencies allow."""

import collections
import heapq
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def runs(
    items: Sequence[_Item], keys: Iterable[Hashable], needs: Iterable[Iterable[_Item]]
) -> Iterator[list[_Item]]:
    """The items in runs of one key each. They are given in an order in which they can run.

    `needs` has what must come before each item; anything there that is no item is ignored. A
    group is cut into several runs only where it needs something that depends on its own start.
    """
    first: dict[Hashable, int] = {}
    groups = [first.setdefault(key, index) for index, key in enumerate(keys)]
    numbers = {item: index for index, item in enumerate(items)}
    followers = collections.defaultdict(list)
    missing, outside = [0] * len(items), [0] * len(items)
    for index, earlier in enumerate(needs):
        for maker in {numbers[item] for item in earlier if item in numbers}:
            followers[maker].append(index)
            missing[index] += 1
            outside[groups[index]] += groups[maker] != groups[index]
    ready: dict[int, list[int]] = collections.defaultdict(list)
    for index, group in enumerate(groups):
        if not missing[index]:
            ready[group].append(index)
    whole = [group for group in first.values() if not outside[group]]
    left = collections.OrderedDict.fromkeys(range(len(items)))
    while left:
        group, run = heapq.heappop(whole) if whole else groups[next(iter(left))], []
        while ready[group]:
            index = heapq.heappop(ready[group])
            run.append(items[index])
            del left[index]
            for follower in followers[index]:
                missing[follower] -= 1
                other = groups[follower]
                if not missing[follower]:
                    heapq.heappush(ready[other], follower)
                if other != group:
                    outside[other] -= 1
                    if not outside[other]:
                        heapq.heappush(whole, other)
        yield run
