"""Runs a trace, or the part that one step needs, again."""

import bisect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorscope.errors import ReplayError, TensorscopeError
from tensorscope.record.steps import Opaque, Record, Step, Value
from tensorscope.replay.attributes import undone
from tensorscope.replay.follower import Follower
from tensorscope.replay.tape import Segment, Slot, Tape
from tensorscope.replay.verifier import Diverged, Undoer, check_repeats
from tensorscope.torch_compat import cuda
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.nesting import main_tensors, mapped
from tensorscope.torch_compat.process_groups import no_collectives
from tensorscope.tracing.module_names import Names, joined
from tensorscope.tracing.observer import Arguments, Observer, Stopped
from tensorscope.tracing.ops import identify
from tensorscope.tracing.statistics import Meter, statistics
from tensorscope.tracing.tracer import Tracer


@dataclass
class Replay:
    """What a finished replay gave."""

    record: Record
    follower: Follower
    output: Any = None  # of the last segment


@dataclass(frozen=True)
class Replayer:
    record: Record
    tape: Tape
    names: Names

    def value(self, index: int) -> Any:
        """The output of a step: a tensor, or a tuple if it had several."""
        step = self.record.steps[index]
        with self.replaying([self._segment_of(step)], goal=step) as replay:
            tensors = replay.follower.goal_tensors
        for value, tensor in zip(step.outputs, tensors, strict=True):
            check_repeats(f"step {index} ({step.op})", value.repeatable, statistics(tensor))
        return tensors[0] if len(tensors) == 1 else tuple(tensors)

    def first_call(self) -> tuple[Callable[..., Any], Arguments]:
        """What the run called first, with a fresh copy of its arguments."""
        segment = next((x for x in self.tape.segments if x.call is not None), None)
        if segment is None or segment.needs:
            raise ReplayError("This run did not begin with a call of the model.")
        return segment.target, self._arguments(segment, {}, grad=False)

    @contextmanager
    def replaying(
        self,
        wanted: Iterable[Segment],
        goal: Step | None = None,
        observers: Sequence[Observer] = (),
        stats: bool = False,
        grad: bool = False,
    ) -> Iterator[Replay]:
        """Replay these segments and those that they depend on. The block sees the result, and
        when it ends the model and the random generators are as they were."""
        segments = self._with_needs(wanted)
        follower = Follower(self.record, self.tape.edits, segments, goal, unfused=grad)
        with ExitStack() as undo:
            undo.enter_context(
                no_collectives(y for x in segments if x.state for y in x.state.members())
            )
            undo.callback(RngState.now().restore)
            meter = Meter(defer=False) if stats else None
            tracer = Tracer(self.names, meter, [Undoer(undo), *observers, follower])
            tracer.record.opened = self.record.opened
            replay = Replay(tracer.record, follower)
            cuda.wait()
            try:
                with warnings.catch_warnings(action="ignore"):  # the user has seen them once
                    tracer.start(sys._getframe())
                    for segment in segments:
                        replay.output = None
                        with cuda.on_stream(segment.stream):
                            replay.output = self._repeat(tracer, segment, follower, grad)
            except Stopped:
                pass
            except Diverged as divergence:
                raise ReplayError(str(divergence)) from None
            finally:
                tracer.stop()
                tracer.flow.forget()
                cuda.wait()  # it may have stopped on a stream of the model's own
            yield replay

    def _repeat(self, tracer: Tracer, segment: Segment, follower: Follower, grad: bool) -> Any:
        modes = replace(segment.modes, grad=True, inference=False) if grad else segment.modes
        tracer.paused, output = True, None
        self._check_unchanged(segment)
        borrowed = segment.state.borrowed() if segment.state else nullcontext()
        with modes.entered(), undone(segment.changes), borrowed:
            args, kwargs = self._arguments(segment, follower.begin(segment), grad)
            if segment.rng:
                segment.rng.restore()
            try:
                if segment.call is None:
                    tracer.run_op(
                        identify(segment.target), segment.target, (args, kwargs), sys._getframe()
                    )
                else:
                    tracer.paused = False
                    output = tracer.run(segment.target, args, kwargs)
            except TensorscopeError:
                raise
            except Exception as error:
                if not (segment.call or self.record.steps[segment.start]).failed:
                    reason = f"the replay raised {type(error).__name__}: {error}"
                    raise ReplayError(f"The model does not repeat: {reason}") from error
            finally:
                tracer.paused = True
        follower.end()
        if follower.strict:
            for result, tensor in zip(segment.results, main_tensors(output), strict=False):
                check_repeats("the output", result.stats, statistics(tensor))
        return output

    def _check_unchanged(self, segment: Segment) -> None:
        if changed := segment.state and segment.state.changed_parameter():
            name = joined(self.names.of(changed[0]).path, changed[1])
            raise ReplayError(
                f"The model has changed since the run began: {name} was written to or replaced. "
                "Run it again, or keep the value with a hook."
            )

    def _arguments(
        self, segment: Segment, tensors: dict[Value, torch.Tensor], grad: bool
    ) -> Arguments:
        # With nothing to train, the gradient is that of the inputs: those that ask, else all.
        differentiable = grad and segment.state is not None and not segment.state.trains
        differentiable &= not any(saved.requires_grad for saved in segment.saved.values())
        tensors |= {value: saved.restored(differentiable) for value, saved in segment.saved.items()}
        if segment.call is not None:
            if segment.arguments is None:
                raise ReplayError("The model's arguments could not be copied for a replay.")
            arguments: Arguments = mapped(
                segment.arguments, Slot, lambda slot: tensors[slot.value], copy_all=True
            )
            return arguments
        step = self.record.steps[segment.start]
        if step.op in ("backward", "grad"):
            raise _refusal(step, "depends on a backward pass")

        def fill(argument: Value | Opaque) -> torch.Tensor:
            if isinstance(argument, Opaque):
                raise _refusal(step, f"took a {argument.kind}, which was not kept")
            return tensors[argument]

        args, kwargs = mapped((step.args, step.kwargs), (Value, Opaque), fill, objects=False)
        return args, kwargs

    def _with_needs(self, wanted: Iterable[Segment]) -> list[Segment]:
        needed, pending = set(), list(wanted)
        while pending:
            if (segment := pending.pop()) not in needed:
                needed.add(segment)
                makers = {value.step for value in segment.needs if value.step is not None}
                pending += [self._segment_of(self.record.steps[index]) for index in makers]
        return [segment for segment in self.tape.segments if segment in needed]

    def _segment_of(self, step: Step) -> Segment:
        segments = self.tape.segments
        return segments[bisect.bisect_right(segments, step.index, key=lambda x: x.start) - 1]


def _refusal(step: Step, reason: str) -> ReplayError:
    return ReplayError(
        f"Step {step.index} ({step.op}) ran outside the model and {reason}, so it cannot be "
        f"replayed. Keep values with a hook, as in scope.hook(':{step.op}')."
    )
