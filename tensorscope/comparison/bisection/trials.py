"""Counts and remembers the runs of a bisection."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from tensorscope.comparison.bisection.plan import Part
from tensorscope.comparison.bisection.search import Error


@contextmanager
def trials(error: Error, title: str = "Bisecting") -> Iterator[Error]:
    """`error`, run once for each set of parts, under a progress bar."""
    with tqdm(desc=title, unit=" runs", delay=2, leave=False, disable=None) as bar:

        @functools.cache
        def counted(kept: frozenset[Part]) -> float:
            bar.update()
            return error(kept)

        yield counted
