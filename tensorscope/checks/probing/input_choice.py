"""Chooses the inputs that an experiment changes along its axis."""

import torch

from tensorscope.checks.probing.perturbing import data_inputs, inputs_along, resized
from tensorscope.checks.probing.trials import Trial, TrialError, TrialRunner


def chosen_inputs(runner: TrialRunner, axis: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The inputs to change, and those of which it cannot be told whether they should be.

    Where several axes have the probed one's length, a later input may be a table that has it by
    chance, and changing that would rightly change everything. Runs with another length decide.
    """
    inputs = data_inputs(runner.arguments, axis)
    if len(inputs) < 2 or (size := inputs[0].shape[axis]) < 2:
        return inputs, []
    first = inputs[0]
    is_ambiguous = first.shape.count(size) > 1
    doubtful = [x for x in inputs if x is not first and (is_ambiguous or x.shape.count(size) > 1)]
    if not doubtful:
        return inputs, []
    left_out = set(map(id, doubtful))
    alike = [x for x in inputs_along(runner.arguments, axis) if x.shape[axis] == size]
    together = _resized_trial(runner, alike, axis)
    alone = _resized_trial(runner, [x for x in alike if id(x) not in left_out], axis)
    if together is not None and (alone is None or _resizes_more(runner.base, together, alone)):
        return inputs, []
    return [x for x in inputs if id(x) not in left_out], doubtful if alone is None else []


def _resized_trial(runner: TrialRunner, inputs: list[torch.Tensor], axis: int) -> Trial | None:
    try:
        return runner.once(resized(runner.arguments, inputs, axis))
    except TrialError:
        return None


def _resizes_more(base: Trial, together: Trial, alone: Trial) -> bool:
    """Whether some output goes with the doubtful inputs only."""
    return any(
        together.shape(index) != base.shape(index) == alone.shape(index)
        for index in range(len(base.outputs))
    )
