"""Runs compiled code for real, and finds the values inside it.

A compiler shows only what a graph returns, so the user's backend compiles each graph once more
with its inner tensors as further outputs. That can undo a fusion and with it the fault, so those
values count only if the outputs are still the real ones.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from tqdm.auto import tqdm

from tensorscope.comparison.backends.protocol import UntracedOutputs
from tensorscope.comparison.outline import Crash
from tensorscope.torch_compat.compiler_sandbox import NotCached, compile_aside, use_only_cached
from tensorscope.torch_compat.dynamo_frames import collect_compiled_frames
from tensorscope.torch_compat.graph_taps import Tap, Tapped, compile_with_taps
from tensorscope.torch_compat.undo import UndoStack

MAX_COMPILATIONS = 40  # in the search for the taps that hide a fault

Outcome = UntracedOutputs | Crash
_Place = tuple[object, str]  # an op and its line: that node in each layer of a kind


def real_outcomes(call: Callable[[], Outcome]) -> list[Outcome]:
    """What two calls return. They run the user's own compilation if there is one."""

    def twice(undo: UndoStack) -> list[Outcome]:
        frames = collect_compiled_frames(undo)
        if isinstance(first := call(), Crash):
            return [first, first]
        return [replace(first, ran_compiled=bool(frames)), call()]

    with suppress(NotCached), UndoStack() as undo:
        use_only_cached(undo)
        return twice(undo)
    with UndoStack() as undo:
        compile_aside(undo)
        return twice(undo)


def inner_values(
    call: Callable[[], Outcome], is_real: Callable[[Outcome], bool], search: bool
) -> list[Tapped] | None:
    """The graphs' tensors in the order of the run. None if that is not the real run.

    Args:
        call: Runs the model.
        is_real: Whether a run gave the real outputs.
        search: If showing every tensor changes the outputs, leave out the few that do so.
    """
    with tqdm(desc="Compiling", unit=" times", delay=2, leave=False, disable=None) as bar:

        def attempt(wanted: Callable[[Tap], bool]) -> tuple[bool, list[Tapped]]:
            found: list[Tapped] = []
            with UndoStack() as undo:
                compile_aside(undo, functools.partial(compile_with_taps, wanted, found.extend))
                outcome = call()
            bar.update()
            return is_real(outcome), found

        is_whole, found = attempt(lambda tap: True)
        if is_whole or not search:
            return found if is_whole else None
        is_repeated, found = attempt(lambda tap: False)
        if not is_repeated:
            return None
        places = list(dict.fromkeys(_place(tap) for tap, _ in found))
        shown = _harmless(places, lambda some: attempt(lambda tap: _place(tap) in some)[0])
        return attempt(lambda tap: _place(tap) in shown)[1]


def _harmless(
    places: list[_Place], keeps_fault: Callable[[Collection[_Place]], bool]
) -> set[_Place]:
    """Most of the places, such that the fault stays. With all of them it does not."""
    shown, attempts = set[_Place](), itertools.count(1)

    def hides(count: int) -> bool:
        return next(attempts) > MAX_COMPILATIONS or not keeps_fault({*shown, *places[:count]})

    is_first = True
    while places and (is_first or hides(len(places))):
        # The nodes of one fusion follow each other.
        is_next = not is_first and hides(1)
        count = 0 if is_next else bisect.bisect_left(range(1, len(places)), True, key=hides)
        shown.update(places[:count])
        places, is_first = places[count + 1 :], False
    return {*shown, *places}


def _place(tap: Tap) -> _Place:
    return tap.function, tap.source
