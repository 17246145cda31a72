"""Logs each call of a loop as it runs, so that the iteration which fails can be replayed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tensorscope.record.exceptions import exception_chain, traceback_entries
from tensorscope.record.steps import Site
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.frame_notes import FrameNotes
from tensorscope.tracing.ops import Op
from tensorscope.training.events import Backward, Update
from tensorscope.training.incidents import Incident
from tensorscope.training.replay_log import LogEntry, ReplayLog, bytes_held

MAX_HELD = 1 << 30  # bytes of batches in one iteration; past it the earliest cannot be replayed


@dataclass
class _HeldPass:
    entry: LogEntry | None
    size: int


class CallLog:
    """Runs the loop's calls, each with an entry in the replay log.

    Attributes:
        is_on: False once there is nothing more to explain.
    """

    def __init__(self) -> None:
        self.is_on = True
        self._log = ReplayLog()
        self._running: FrameNotes[LogEntry] = FrameNotes()  # for `crash` to find
        self._passes: list[_HeldPass] = []

    def run(
        self,
        target: Callable[..., Any],
        op: Op | None,
        arguments: Arguments,
        site: Site,
        trains: bool,
        run: Callable[[], Any],
    ) -> Any:
        """A module's call, which has no `op`, or any op between the calls."""
        entry = self._begin(target, arguments, site) if trains else None
        try:
            result = run()
        except Exception:
            if entry := entry or self._begin(target, arguments, site):
                self._log.end(entry, arguments, None)
                _pinned = self._running.pin(entry)
            raise
        if entry is not None:
            self._log.end(entry, arguments, result)
        return result

    def run_backward(
        self, backward: Backward, seeds: list[tuple[Any, Any]], run: Callable[[], Any]
    ) -> Any:
        """`seeds` has each unscaled loss, with its cotangent or None."""
        entry = self._begin(torch.autograd.backward, (tuple(seeds), {}), backward.site)
        try:
            result = run()
        except Exception:
            _pinned = entry and self._running.pin(entry)
            raise
        backward.held = _HeldPass(entry, bytes_held(entry.ancestry() if entry else []))
        self._passes.append(backward.held)
        excess = sum(x.size for x in self._passes) - MAX_HELD
        for earlier in self._passes[:-1] if excess > 0 else ():
            if excess > 0:
                excess, earlier.entry, earlier.size = excess - earlier.size, None, 0
        return result

    def after_the_fact(
        self, module: nn.Module, arguments: Arguments, site: Site
    ) -> LogEntry | None:
        """An entry for a call without gradients, whose result has turned out not to be finite."""
        if entry := self._begin(module, arguments, site):
            self._log.end(entry, arguments, None)
        return entry

    def suspect(self, backward: Backward) -> LogEntry | None:
        """What to replay for this pass; None if it was not kept."""
        return backward.held.entry if backward.held else None

    def drop(self, backward: Backward) -> None:
        """The loop has cleared this pass's gradients, so it will never be replayed."""
        self._passes = [x for x in self._passes if x is not backward.held]
        backward.held = None

    def stepped(self, update: Update | None) -> None:
        """An iteration has been checked, and the update, if any, is about to write."""
        for held in self._passes:
            held.entry = None
        self._passes = []
        self._log.stepped()

    def crash(self, error: Exception, iteration: int) -> Incident:
        """The incident of an exception that has ended the loop.

        The traceback has the entry, so an error that the loop catches is never held.
        """
        entry = None
        for link in exception_chain(error, explicit=True):
            found = (self._running.at(x.tb_frame) for x in traceback_entries(link))
            entry = entry or next(filter(None, reversed(list(found))), None)
        entry = entry or self._log.latest()
        return Incident(iteration, "error", [entry] if entry else [], error=error)

    def close(self) -> None:
        self._passes = []
        self._log.release()

    def _begin(
        self, target: Callable[..., Any], arguments: Arguments, site: Site
    ) -> LogEntry | None:
        return self._log.begin(target, arguments, site) if self.is_on else None
