"""Reads, in one replay, a step's result and the token ids along its axes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.inspection.token_axes import TokenAxes, TokenSpan
from tensorscope.record.steps import Step
from tensorscope.replay.follower import Follower
from tensorscope.replay.replayer import Replayer
from tensorscope.torch_compat.internals import unobserved
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.tracer import Tracer

Reader = Callable[..., torch.Tensor]


class TokenGrid(NamedTuple):
    """The ids of each embedding step by its number, and what lies along each axis of a tensor."""

    ids: Mapping[int, torch.Tensor]
    axes: Sequence[Sequence[TokenSpan]]

    def ids_at(self, position: Sequence[int]) -> list[int]:
        """The tokens of one element: two for attention between them, and none if it is not known
        which sample the element is of."""
        places = [_place(x, n) for x, n in zip(self.axes, position, strict=True) if x]
        found = []
        for step, axis, index in places:
            ids = self.ids[step]
            if axis == ids.ndim - 1:
                others = {n: x for _, n, x in places} | {axis: index}
                known = [others.get(n, 0 if x == 1 else None) for n, x in enumerate(ids.shape)]
                if None not in known:
                    found.append(int(ids[tuple(known)]))
        return found


def tensor_with_tokens(
    replayer: Replayer, step: Step, output: int
) -> tuple[torch.Tensor, TokenGrid]:
    value, tokens = step.outputs[output], TokenAxes(replayer.record)
    axes = [tokens.spans(value, axis) for axis in range(len(shape_of(value)))]
    tensors, ids = replay_reading(replayer, step, id_readers(x for spans in axes for x in spans))
    return tensors[output], TokenGrid(ids, axes)


def id_readers(spans: Iterable[TokenSpan]) -> dict[int, Reader]:
    return {span.step.index: _ids for span in spans}


def replay_reading(
    replayer: Replayer, goal: Step, readers: Mapping[int, Reader]
) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
    """The goal's outputs, and what each reader makes of its step's arguments."""
    reader, steps = _ArgumentReader(readers, replayer.record.steps), {goal.index, *readers}
    segments = [x for x in replayer.tape.segments if any(n in x.steps for n in steps)]
    replay = replayer.replaying(segments, goal, [reader], purpose="replay")
    reader.follower = replay.follower
    with replay:
        return replay.follower.goal_tensors, reader.results


class _ArgumentReader(Observer):
    """Reads the arguments as a step starts, before a later one can write to them."""

    follower: Follower

    def __init__(self, readers: Mapping[int, Reader], steps: Sequence[Step]) -> None:
        self._readers, self._steps = readers, steps
        self.results: dict[int, torch.Tensor] = {}

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        index = self.follower.position
        if index in self._readers and self._steps[index].op == step.op:
            with torch.no_grad(), unobserved():
                self.results[index] = self._readers[index](*arguments[0], **arguments[1])


def _ids(*args: Any, **kwargs: Any) -> torch.Tensor:
    ids = next(x for x in main_tensors((args, kwargs)) if not x.is_floating_point())
    return ids.to("cpu", copy=True)


def _place(spans: Sequence[TokenSpan], index: int) -> tuple[int, int, int]:
    """The embedding step of a position, the axis of its ids, and the index along that."""
    for span in spans:
        if index < len(span.positions):
            break
        index -= len(span.positions)
    return span.step.index, span.axis, span.positions[index]
