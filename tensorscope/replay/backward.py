"""Differentiates a finished run, without using up or changing the user's own graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tensorscope.errors import ReplayError
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.steps import Gap, Opaque, Step
from tensorscope.replay.isolation import Isolation
from tensorscope.replay.reentrant import ReentrantCheckpoints
from tensorscope.replay.replayer import Replayer
from tensorscope.replay.tape import Segment
from tensorscope.torch_compat.checkpoints import is_recomputed
from tensorscope.torch_compat.cudnn_rnn import lacks_backward
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.internals import (
    autograd_number,
    next_autograd_number,
    no_torch_function,
    node_of,
    saved_for_backward,
)
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.backward import BackwardPass, is_reentrant, run_backward, seeds_for
from tensorscope.tracing.nodes import StepOf, autograd_graph, is_custom, is_marked, step_finder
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

    It goes through the run's own graph, if that is still as the run left it, and else through a
    replay, whose values are verified. A checkpoint or a reversible layer runs the model's code
    again, and only a replay leaves the model as the forward pass did, so there it is tried first.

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
    reads_state = _has_checkpoint(output) or any(map(_takes_objects, replayer.record.steps))
    if reads_state and _replay_has_whole_graph(replayer, last):
        with suppress(ReplayError):
            return _through_replay(replayer, last, loss, observers)
    found = _through_own_graph(replayer, last, output, loss)
    return found or _through_replay(replayer, last, loss, observers)


def _has_checkpoint(output: Any) -> bool:
    outputs = [x for x in main_tensors(output) if node_of(x) is not None]
    return any(map(is_recomputed, autograd_graph(outputs)))


def _takes_objects(step: Step) -> bool:
    return isinstance(step, FunctionStep) and any(type(x) is Opaque for x in step.args)


def _replay_has_whole_graph(replayer: Replayer, segment: Segment) -> bool:
    has_graph = (x.is_copy and not x.is_leaf for x in segment.snapshot.saved_tensors())
    return not (replayer.tape.edits.made or any(has_graph))


def _through_own_graph(
    replayer: Replayer, segment: Segment, output: Any, loss: Loss
) -> Differentiated | None:
    """None if the run has no graph that can be used."""
    if not segment.snapshot.modes.grad or lacks_backward(segment.snapshot.modules):
        return None
    with Isolation("replay") as isolation:
        isolation.protect(*segment.snapshot.modules, loss)
        _with_gradients(isolation)
        if not (seeds := seeds_for(output, loss)) or is_reentrant(seeds):
            return None
        nodes = autograd_graph([tensor for tensor, _ in seeds])
        if replayer.tape.has_changed(x for node in nodes for x in saved_for_backward(node)):
            return None
        if any(map(is_recomputed, nodes)):  # a custom backward may read what the forward has set
            isolation.restore_state(segment.snapshot)
        _protect_graph(isolation, replayer, nodes)
        result = run_backward(seeds, _parameters(replayer))
    if "a second time" in str(result.error):  # the user's own backward pass has freed it
        return None
    return Differentiated(result, step_finder(replayer.record))


def _through_replay(
    replayer: Replayer, segment: Segment, loss: Loss, observers: Sequence[Observer]
) -> Differentiated | None:
    reentrant = ReentrantCheckpoints()
    replay = replayer.replaying(
        [segment], observers=[*observers, reentrant], stats=True, grad=True, purpose="replay"
    )
    if not replay.follower.strict:  # fused layers now run op by op, which cannot be verified
        with replayer.replaying([segment], purpose="replay"):
            pass
    first_node = next_autograd_number()
    with replay:
        isolation = replay.run.isolation
        _with_gradients(isolation)
        with UndoStack() as undo:
            isolation.show_the_present(undo)
            isolation.protect(loss)
            seeds = seeds_for(replay.output, loss)
        if not seeds:
            return None
        nodes = autograd_graph([tensor for tensor, _ in seeds])
        # `loss` may use the run's own tensors.
        _protect_graph(isolation, replayer, [x for x in nodes if autograd_number(x) < first_node])
        result = run_backward(seeds, _parameters(replayer))
        if result.error is None:
            result.error = reentrant.recompute(result.recomputations)
            result.running = None
    for recomputation in result.recomputations:
        if recomputation.forward.record is replay.record:
            recomputation.original = replay.follower.original
    _tell_where_gradients_stop(replayer, segment)
    replayed, original = step_finder(replay.record), step_finder(replayer.record)

    def step_of(node: Any) -> Any:
        if step := replayed(node):
            return replay.follower.original(step)
        return original(node) if is_marked(node) or autograd_number(node) < first_node else None

    return Differentiated(result, step_of)


def _tell_where_gradients_stop(replayer: Replayer, segment: Segment) -> None:
    if replayer.tape.edits.made:
        replayer.record.note("Gradients come from a replay, and stop at replaced values.")
    trains = any(x.requires_grad for x in segment.snapshot.parameters)
    for saved in segment.snapshot.saved_tensors() if trains else ():
        if saved.is_copy and not saved.is_leaf:
            text = (
                f"{saved.label} had a graph of its own, which the replay behind the gradients does "
                "not have. They leave out what flows through it."
            )
            replayer.record.add_gap(Gap("skipped", text))


def _with_gradients(isolation: Isolation) -> None:
    plain = tuple((kind, False, dtype) for kind, _, dtype in Modes.now().autocast)
    replace(Modes.now(), grad=True, inference=False, autocast=plain).enter(isolation.undo)


def _protect_graph(isolation: Isolation, replayer: Replayer, nodes: Sequence[Any]) -> None:
    """A fused kernel's backward may write over what it saved, or drop it from its context."""
    for node in filter(is_custom, nodes):
        isolation.protect(vars(node), *saved_for_backward(node))
    with no_torch_function():
        for tensor in replayer.tape.activations():
            if tensor.retains_grad:
                isolation.undo.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None


def _parameters(replayer: Replayer) -> list[torch.Tensor]:
    return [parameter for _, parameter in replayer.names.parameters()]
