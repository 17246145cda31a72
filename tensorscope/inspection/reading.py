"""Reads, in one replay, a step's result and the arguments of some steps up to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tensorscope.record.steps import Step
from tensorscope.replay.follower import Follower
from tensorscope.replay.replayer import Replayer
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.tracer import Tracer

Reader = Callable[..., Any]


def replay_reading(
    replayer: Replayer, goal: Step, readers: Mapping[int, Reader]
) -> tuple[list[torch.Tensor], dict[int, Any]]:
    """The goal's outputs, and what each reader makes of its step's arguments."""
    reader, steps = _ArgumentReader(readers, replayer.record.steps), {goal.index, *readers}
    segments = [x for x in replayer.tape.segments if not steps.isdisjoint(x.steps)]
    replay = replayer.replaying(segments, goal, [reader], purpose="replay")
    reader.follower = replay.follower
    with replay:
        return replay.follower.goal_tensors, reader.results


class _ArgumentReader(Observer):
    """Reads the arguments as a step starts, under its autocast and before any write to them."""

    follower: Follower

    def __init__(self, readers: Mapping[int, Reader], steps: Sequence[Step]) -> None:
        self._readers, self._steps = readers, steps
        self.results: dict[int, Any] = {}

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        index = self.follower.position
        if index in self._readers and self._steps[index].op == step.op:
            with torch.no_grad():
                self.results[index] = self._readers[index](*arguments[0], **arguments[1])
