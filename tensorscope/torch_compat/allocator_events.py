"""The allocators' own reports of each block that they hand out or take back.

They come through torch's profiler. Its public form records every op too, and gives no addresses.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from tensorscope.torch_compat.patching import Patch
from tensorscope.torch_compat.undo import UndoStack

_autograd: Any = torch._C._autograd
_profiler: Any = torch._C._profiler
_MARK = "tensorscope.mark"

is_profiler_running: Callable[[], bool] = _autograd._profiler_enabled


class AllocatorEvent(NamedTuple):
    """`size` is negative for a block that is freed, and `marks` counts those made before it."""

    marks: int
    device: torch.device
    address: int
    size: int


def record_allocations(undo: UndoStack) -> list[AllocatorEvent]:
    """A list that is filled when the stack closes. It covers this thread and autograd's.

    Torch also reports a mapped file, whole, though it takes no memory. That is left out.
    """
    events: list[AllocatorEvent] = []
    config = torch.autograd.profiler.profile(profile_memory=True).config()
    activities = {torch.profiler.ProfilerActivity.CPU}
    mapped: set[tuple[int, int]] = set()
    undo.callback(_stop, events, mapped)
    Patch(lambda: torch.UntypedStorage, "from_file", partial(_noting, mapped)).hold(undo)
    with UndoStack() as quiet:
        _silence_kineto(quiet)
        _autograd._prepare_profiler(config, activities)
        _autograd._enable_profiler(config, activities, {_profiler.RecordScope.USER_SCOPE})
    return events


def mark_allocations() -> None:
    _autograd._record_function_with_args_exit(_autograd._record_function_with_args_enter(_MARK))


def _noting(mapped: set[tuple[int, int]], original: Any) -> Any:
    def from_file(*args: Any, **kwargs: Any) -> Any:
        storage = original(*args, **kwargs)
        mapped.add((storage.data_ptr(), storage.nbytes()))
        return storage

    return staticmethod(from_file)


def _stop(events: list[AllocatorEvent], mapped: set[tuple[int, int]]) -> None:
    if not is_profiler_running():
        return
    with UndoStack() as quiet:
        _silence_kineto(quiet)
        result = _autograd._disable_profiler()
    marks = 0
    for event in sorted(_walk(result.experimental_event_tree()), key=lambda x: x.start_time_ns):
        if event.tag == _profiler._EventType.Allocation:
            block = event.extra_fields
            if (block.ptr, abs(block.alloc_size)) not in mapped:
                events.append(AllocatorEvent(marks, block.device, block.ptr, block.alloc_size))
        elif event.name == _MARK:
            marks += 1


def _walk(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _walk(event.children)


def _silence_kineto(undo: UndoStack) -> None:
    """It logs each start and stop to the descriptor, and its level can be set only for good."""
    with open(os.devnull, "wb") as sink:
        undo.callback_once(os.close, original := os.dup(2))
        undo.callback(os.dup2, original, 2)
        os.dup2(sink.fileno(), 2)
