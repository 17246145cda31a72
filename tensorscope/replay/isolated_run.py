"""Makes a snapshot's call again, in isolation and under a tracer."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch

from tensorscope.record.steps import Record
from tensorscope.replay.isolation import Isolation, Purpose
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.torch_compat import cuda, cudnn_rnn
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.undo import ExitThrough, UndoStack
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.module_names import Names, root_module
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import identify
from tensorscope.tracing.tracer import Tracer, active_tracer


class IsolatedRun:
    """An `Isolation` with a tracer. `isolated_run` makes one.

    Attributes:
        tracer: It records every traced call of the block, and nothing between them.
    """

    def __init__(self, isolation: Isolation, tracer: Tracer) -> None:
        """The tracer has the isolation as its first observer."""
        self.isolation, self.tracer = isolation, tracer

    @property
    def record(self) -> Record:
        return self.tracer.record

    def __enter__(self) -> Self:
        self.isolation.__enter__()
        self.isolation.undo.callback(self.tracer.flow.forget)
        return self

    __exit__ = ExitThrough(lambda self: self.isolation.undo)

    def call(
        self,
        snapshot: CallSnapshot,
        made: Mapping[Any, torch.Tensor] | None = None,
        *,
        modes: Modes | None = None,
        differentiable: bool = False,
        traced: bool = True,
    ) -> Any:
        """Make the snapshot's call, and return or raise what it does.

        The model stays as the call left it until the block ends, for a backward pass to follow.

        Args:
            snapshot: What to call, and from which state.
            made: The tensors that earlier calls of a replay gave, by their slots' `source`.
            modes: The grad and autocast modes, in place of the snapshot's.
            differentiable: Whether the floating-point inputs are to require gradients.
            traced: Without, torch is not patched and compiled code runs as compiled. Only the
                modules that the snapshot has, or that this block has met, are then protected.
        """
        tracer, target = self.tracer, snapshot.target
        with UndoStack() as undo:
            cuda.use_stream(snapshot.stream, undo)
            (modes or snapshot.modes).enter(undo)
            if self.isolation.purpose != "experiment":  # the user has seen them once
                silence_warnings(undo)
            if not traced:
                self.isolation.protect(target, *snapshot.modules)
            args, kwargs = self.isolation.restore(snapshot, made, differentiable)
            # A watch's replay has to fail where the loop's own backward pass did.
            if (
                torch.is_grad_enabled()
                and self.isolation.purpose != "unasked"
                and cudnn_rnn.lacks_backward(snapshot.modules)
            ):
                cudnn_rnn.allow_backward(undo)
            if not traced:
                self.isolation.hide_gradients()
                return target(*args, **kwargs)
            if active_tracer() is not tracer:
                tracer.start(undo, sys._getframe())
            undo.callback(setattr, tracer, "paused", True)
            tracer.paused = snapshot.state is None
            if snapshot.state is not None:
                return tracer.run(target, args, kwargs)
            return tracer.run_op(identify(target), target, (args, kwargs), sys._getframe())


def isolated_run(
    observers: Sequence[Observer] = (),
    *,
    names: Names | Callable[..., Any] | None = None,
    meter: Meter | None = None,
    purpose: Purpose = "experiment",
) -> IsolatedRun:
    """A `with` block in which snapshots can be called, after which nothing has changed.

    Args:
        observers: They take part in each traced call.
        names: The paths of the modules, or the model whose own paths are to be used.
        meter: Measures each step's statistics, if given.
        purpose: Why the model runs, which decides what may not be touched.

    >>> with isolated_run(observers, names=model) as run:
    ...     output = run.call(CallSnapshot.take(model, args, kwargs))
    """
    known = names if isinstance(names, Names) else Names(root_module(names))
    isolation = Isolation(purpose)
    return IsolatedRun(isolation, Tracer(known, meter, [isolation, *observers]))


def silence_warnings(undo: UndoStack) -> None:
    undo.callback(setattr, warnings, "filters", warnings.filters)
    warnings.filters = [("ignore", None, Warning, None, 0)]
