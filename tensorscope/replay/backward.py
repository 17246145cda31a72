"""Differentiates a finished run, without using up or changing the user's own graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorscope.errors import ReplayError
from tensorscope.replay.isolation import Isolation
from tensorscope.replay.replayer import Replay, Replayer
from tensorscope.replay.tape import Segment
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.internals import (
    autograd_number,
    next_autograd_number,
    saved_for_backward,
)
from tensorscope.tracing.backward import (
    BackwardPass,
    Seeds,
    StepOf,
    autograd_graph,
    is_custom,
    is_reentrant,
    run_backward,
    seeds_for,
    step_finder,
)
from tensorscope.tracing.observer import Observer

Loss = Callable[[Any], torch.Tensor] | None


class Differentiated(NamedTuple):
    """A backward pass, and the way from its nodes to the steps of the user's trace."""

    result: BackwardPass
    step_of: StepOf


def differentiate(
    replayer: Replayer, output: Any, loss: Loss, observers: Sequence[Observer]
) -> Differentiated | None:
    """Run a backward pass from the last call of the model. None if nothing is differentiable.

    It goes through a replay, whose values are verified. The run's own graph serves where a replay
    cannot: for values that were replaced, and for a call that cannot be repeated.

    Args:
        replayer: Of the run.
        output: What the last call returned.
        loss: Makes one number of the output, if given.
        observers: They take part in the replay.
    """
    calls = [segment for segment in replayer.tape.segments if segment.call]
    roots = [segment for segment in calls if segment.call and not segment.call.path]
    if not calls:
        return None
    last, replayer.tape.loss = (roots or calls)[-1], loss
    replayer.require_same_weights(calls)
    # A replay would make new parameters of its own where the call has made the model's.
    has_grown = any(
        isinstance(x[key], nn.Module | nn.Parameter) for x, key in last.snapshot.additions()
    )
    if (replayer.tape.edits.made or has_grown) and (
        found := _through_own_graph(replayer, last, output, loss)
    ):
        return found
    divergences = []
    while True:
        replay = replayer.replaying([last], observers=observers, grad=True, purpose="replay")
        try:
            return _through_replay(replayer, replay, loss)
        except ReplayError:
            divergences.append(replay.follower.divergence)
            if len(divergences) == 1 and divergences[0] is not None:
                continue
            # Going wrong in the same way twice shows a change, and the graph holds that too.
            has_changed = len(divergences) > 1 and divergences[0] == divergences[1]
            if has_changed or not (found := _through_own_graph(replayer, last, output, loss)):
                raise
            return found


def _through_replay(replayer: Replayer, replay: Replay, loss: Loss) -> Differentiated | None:
    first_node = next_autograd_number()
    with replay:
        isolation = replay.run.isolation
        _with_gradients(isolation)
        if not (seeds := seeds_for(replay.output, loss)):
            return None
        if replayer.tape.edits.made:
            replayer.record.note("Gradients come from a replay, and stop at replaced values.")
        _protect_graph(isolation, seeds, first_node)  # `loss` may use the run's own tensors
        result = run_backward(seeds, _parameters(replayer))
    replayed, original = step_finder(replay.record), step_finder(replayer.record)

    def step_of(node: Any) -> Any:
        if autograd_number(node) < first_node:
            return original(node)
        return (step := replayed(node)) and replay.follower.original(step)

    return Differentiated(result, step_of)


def _through_own_graph(
    replayer: Replayer, segment: Segment, output: Any, loss: Loss
) -> Differentiated | None:
    """None if the run has no graph that can be used."""
    if not segment.snapshot.modes.grad:
        return None
    with Isolation("replay") as isolation:
        _with_gradients(isolation)
        isolation.protect_modules(segment.snapshot)  # checkpointing runs them again
        if not (seeds := seeds_for(output, loss)) or is_reentrant(seeds):
            return None
        _protect_graph(isolation, seeds, next_autograd_number())
        result = run_backward(seeds, _parameters(replayer))
    if "a second time" in str(result.error):  # the user's own backward pass has freed it
        return None
    return Differentiated(result, step_finder(replayer.record))


def _with_gradients(isolation: Isolation) -> None:
    plain = tuple((kind, False, dtype) for kind, _, dtype in Modes.now().autocast)
    replace(Modes.now(), grad=True, inference=False, autocast=plain).enter(isolation.undo)


def _protect_graph(isolation: Isolation, seeds: Seeds, first_own_node: int) -> None:
    """A fused kernel's backward may write over what it saved, or drop it from its context."""
    for node in autograd_graph([output for output, _ in seeds]):
        if is_custom(node) and autograd_number(node) < first_own_node:
            isolation.protect(vars(node))
            for tensor in saved_for_backward(node):
                isolation.back_up(tensor)


def _parameters(replayer: Replayer) -> list[torch.Tensor]:
    return [parameter for _, parameter in replayer.names.parameters()]
