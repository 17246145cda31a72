"""Runs a trace, or the part that one step needs, again."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tensorscope.errors import ReplayError, TensorscopeError
from tensorscope.record.exceptions import message_of
from tensorscope.record.steps import Record, Step
from tensorscope.replay.follower import Follower
from tensorscope.replay.isolated_run import isolated_run
from tensorscope.replay.isolation import Purpose
from tensorscope.replay.tape import Segment, Tape
from tensorscope.replay.verifier import NOT_DETERMINISTIC, check_repeats
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.patches import inline_reentrant_checkpoints
from tensorscope.torch_compat.process_groups import require_standalone
from tensorscope.torch_compat.undo import ExitThrough
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.observer import Observer, Stopped
from tensorscope.tracing.statistics import statistics


@dataclass(frozen=True)
class Replayer:
    """What it takes to run a finished or paused run again."""

    record: Record
    tape: Tape
    names: Names

    def value(self, index: int) -> Any:
        """The output of a step: a tensor, or a tuple if it had several."""
        step = self.record.steps[index]
        with self.replaying([self.segment_of(step)], step, purpose="replay") as replay:
            tensors = replay.follower.goal_tensors
        return tensors[0] if len(tensors) == 1 else tuple(tensors)

    def first_call(self) -> tuple[Callable[..., Any], Arguments]:
        """What the run called first, with a fresh copy of its arguments."""
        segment = next((x for x in self.tape.segments if x.call is not None), None)
        if segment is None or segment.needs:
            raise ReplayError("This run did not begin with a call of the model.")
        snapshot = segment.snapshot
        return snapshot.target, snapshot.arguments({}, snapshot.tensors({}))

    def replaying(
        self,
        wanted: Iterable[Segment],
        goal: Step | None = None,
        observers: Sequence[Observer] = (),
        stats: bool = False,
        grad: bool = False,
        purpose: Purpose = "unasked",
    ) -> "Replay":
        """A `with` block that begins by replaying these segments and those that they depend on.

        Args:
            wanted: Segments of the tape.
            goal: A step whose outputs to take. The replay stops there if it can.
            observers: They take part in the replay.
            stats: Whether its steps get statistics even if the run's had none.
            grad: Whether gradients are on, whatever they were in the run.
            purpose: "replay" if the user has asked for it.

        Raises:
            ReplayError: On entering, if the replay would not be, or has not been, the same.
        """
        return Replay(self, self._with_needs(wanted), goal, observers, stats, grad, purpose)

    def require_same_weights(self, segments: Iterable[Segment]) -> None:
        """Refuse if the weights have changed since these calls ended."""
        for segment in segments:
            require_standalone(segment.snapshot.modules)  # FSDP replaces them as it runs
            if how := segment.snapshot.changed_weights(self.names):
                raise ReplayError(
                    f"The model has changed since the run: {how}. Run it again, or keep the value "
                    "with a hook."
                )

    def _with_needs(self, wanted: Iterable[Segment]) -> list[Segment]:
        needed, pending = set(), list(wanted)
        while pending:
            if (segment := pending.pop()) not in needed:
                needed.add(segment)
                makers = {value.step for value in segment.needs if value.step is not None}
                pending += [self.segment_of(self.record.steps[index]) for index in makers]
        return [segment for segment in self.tape.segments if segment in needed]

    def segment_of(self, step: Step) -> Segment:
        segments = self.tape.segments
        return segments[bisect.bisect_right(segments, step.index, key=lambda x: x.start) - 1]


class Replay:
    """A verified replay. Inside its block the model is as the replay left it.

    Attributes:
        output: Of the last segment.
    """

    def __init__(
        self,
        replayer: Replayer,
        segments: Sequence[Segment],
        goal: Step | None,
        observers: Sequence[Observer],
        stats: bool,
        grad: bool,
        purpose: Purpose,
    ) -> None:
        original = replayer.record
        self.follower = Follower(original, replayer.tape.edits, segments, goal, grad)
        self.output: Any = None
        self._replayer, self._segments, self._grad = replayer, segments, grad
        meter = Meter(defer=False) if stats or self.follower.compares_statistics else None
        everyone = [*observers, self.follower]
        self.run = isolated_run(everyone, names=replayer.names, meter=meter, purpose=purpose)
        self.record = self.run.record
        self.record.opened = original.opened

    def __enter__(self) -> Self:
        self.run.__enter__()
        undo = self.run.isolation.undo
        try:
            self._replayer.require_same_weights(self._segments)
            if self._grad:
                inline_reentrant_checkpoints(undo)
            for segment in self._segments:
                self.output = None
                self.output = self._repeat(segment)
        except Stopped:
            pass
        except BaseException as error:
            undo.close(error)
            raise
        return self

    __exit__ = ExitThrough(lambda self: self.run.isolation.undo)

    def _repeat(self, segment: Segment) -> Any:
        snapshot, follower, output = segment.snapshot, self.follower, None
        self._require_weights_of_the_start(segment)
        modes = replace(snapshot.modes, grad=True, inference=False) if self._grad else None
        # With nothing to train, the gradient is that of the inputs: those that ask, else all.
        inputs = (slot.saved for slot in snapshot.slots if slot.saved is not None)
        trains = any(x.requires_grad for x in snapshot.parameters)
        trains = trains or any(x.requires_grad for x in inputs)
        differentiable = self._grad and segment.call is not None and not trains
        try:
            made = follower.begin(segment)
            output = self.run.call(snapshot, made, modes=modes, differentiable=differentiable)
        except TensorscopeError:
            raise
        except Exception as error:
            if not (segment.call or self._replayer.record.steps[segment.start]).failed:
                reason = f"the replay raised {type(error).__name__}: {message_of(error)}"
                raise ReplayError(f"{NOT_DETERMINISTIC}: {reason}") from error
        follower.end()
        if follower.strict:
            for result, tensor in zip(segment.results, main_tensors(output), strict=False):
                check_repeats("the output", result, statistics(tensor), follower.other_kernels)
        return output

    def _require_weights_of_the_start(self, segment: Segment) -> None:
        """A call may write to its weights and leave them as they matter, as when it masks them.
        Only the statistics of its steps can show that."""
        for before, after in zip(segment.weights_before, segment.snapshot.weights, strict=False):
            if (parameter := before.first_written(after)) is not None:
                what = self._replayer.names.locate(parameter, ())[1]
            elif self.follower.compares_statistics or before.matches(after):
                continue
            else:
                what = "a weight"
            raise ReplayError(
                f"The model has changed since the run began: {what} was written to by the call "
                "itself. Run it again, or keep the value with a hook."
            )
