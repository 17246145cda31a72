"""Finds an output in which changing some samples or positions changed the others."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.checks.probing.fingerprints import (
    Profile,
    SampleLayout,
    confining_layouts,
    has_changes,
    profile,
)
from tensorscope.checks.probing.named_inputs import named_arguments, named_inputs
from tensorscope.checks.probing.perturbing import inputs_along, perturbed, resized
from tensorscope.checks.probing.rounding import RoundingRemover
from tensorscope.checks.probing.sample_axes import axis_ancestors
from tensorscope.checks.probing.trials import Trial, TrialError, TrialRunner
from tensorscope.record.steps import Value

TensorList = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Perturbation:
    """Two trials, between which the `touched` slices of the inputs got other values."""

    touched: torch.Tensor
    before: Trial
    after: Trial


@dataclass(frozen=True)
class Leak:
    """An output that changed in untouched places, even with rounding taken out."""

    output: int  # its number among the model's outputs
    changes: Sequence[Perturbation]
    rounding_from: int | None  # the step from which the budget left rounding in, if it did


class AxisProbe:
    """One experiment along one axis: each selection of its slices is changed in turn.

    Attributes:
        compared: The outputs that kept their shape, so that they could be compared.
        undecided: Those that changed in untouched places, where that may be no leak.
    """

    def __init__(
        self, runner: TrialRunner, inputs: TensorList, axis: int, selections: TensorList
    ) -> None:
        self._inputs = inputs
        self.compared: set[int] = set()
        self.undecided: list[int] = []
        self._runner, self._axis, self._selections = runner, axis, selections
        self._size = len(selections[0])
        self._without_rounding: dict[object, list[tuple[list[Perturbation], int | None]]] = {}

    def leak(self, outputs: Collection[int]) -> Leak | None:
        """The first of these outputs to leak.

        Any axis may have the probed one's length by chance, so before an output is accused, a run
        with another length shows which axes go with the probed one.
        """
        arguments, base, inputs = self._runner.arguments, self._runner.base, self._inputs
        for index in self._suspects(self._changes(inputs)):
            if index not in outputs:
                continue
            if len(inputs) > 1 and self._follows(index, self._resized_shape(index, inputs[:1])):
                leak = self._confirmed(index, inputs[:1])  # the other inputs are tables
            else:
                alike = [x for x in inputs_along(arguments, self._axis) if self._has_size(x.shape)]
                shape = self._resized_shape(index, alike)
                if shape == base.shape(index):
                    continue
                if shape is None:
                    leak = self._leak_at_fixed_size(index)
                else:
                    leak = self._confirmed(index, inputs, not self._follows(index, shape))
            if leak is not None:
                return leak
        return None

    def _leak_at_fixed_size(self, index: int) -> Leak | None:
        """The run's dataflow has to show which axis of the output goes with the probed one, and
        which of the inputs are no tables."""
        record, first = self._runner.record, self._inputs[0]
        output, shape = record.results[index], shape_of(record.results[index])
        axes = [at for at, size in enumerate(shape) if size % self._size == 0]
        ancestors = {at: axis_ancestors(record, output, at) for at in axes}
        inputs = {at: self._inputs_among(ancestors[at]) for at in axes}
        own = [at for at in axes if any(x is first for x in inputs[at])]
        own = own or [at for at in axes if inputs[at]]
        if not own and (leak := self._confirmed(index, [first])):
            own = [at for at in axes if any(self._lies_on(*x, leak) for x in ancestors[at])]
        is_merged = all(shape[at] != self._size for at in own)
        data = [first, *(x for at in own[:1] for x in inputs[at] if x is not first)]
        if own and (leak := self._confirmed(index, data, is_merged)):
            return leak
        if self._confirmed(index, self._inputs, is_merged):
            self.undecided.append(index)
        return None

    def _inputs_among(self, axes: Collection[tuple[Value, int]]) -> list[torch.Tensor]:
        """Those whose probed axis is one of these."""
        names = {x.name for x, at in axes if x.step is None and at == self._axis % len(shape_of(x))}
        named = named_inputs(named_arguments(self._runner.model, self._runner.arguments))
        found = {id(x.tensor) for x in named if x.path in names}
        return [x for x in self._inputs if id(x) in found]

    def _lies_on(self, value: Value, axis: int, leak: Leak) -> bool:
        """Whether this value changed, and only in the touched places along this axis."""
        key = self._runner.base.prints.key_of(value)
        found = [x.before.prints.changes(x.after.prints, key) or [] for x in leak.changes]
        return any(map(has_changes, found)) and axis in dict(confining(found, leak.changes))

    def _changes(self, inputs: TensorList) -> list[Perturbation]:
        runner = self._runner
        return [
            Perturbation(
                x, runner.base, runner.once(perturbed(runner.arguments, inputs, self._axis, x))
            )
            for x in self._selections
        ]

    def _confirmed(self, index: int, inputs: TensorList, is_merged: bool = False) -> Leak | None:
        """`is_merged` says that the samples lie in a longer axis of that output."""
        if (key := tuple(map(id, inputs))) not in self._without_rounding:
            self._without_rounding[key] = list(self._changes_without_rounding(inputs))
        for changes, rounding_from in self._without_rounding[key]:
            suspects = self._suspects(changes)
            if index in suspects and not (is_merged and suspects[index]):
                return Leak(index, changes, rounding_from)
        return None

    def _changes_without_rounding(
        self, inputs: TensorList
    ) -> Iterator[tuple[list[Perturbation], int | None]]:
        """First without anything as small as rounding, since a large leak matters more."""
        runner, reference = self._runner, self._runner.new_reference()
        before = runner.steadily(runner.arguments, reference)
        for keeps_small_leaks in (False, True):
            changes, hid_small_leak = [], False
            for touched in self._selections:
                remover = RoundingRemover(reference, touched, keeps_small_leaks)
                arguments = perturbed(runner.arguments, inputs, self._axis, touched)
                changes.append(Perturbation(touched, before, runner.steadily(arguments, remover)))
                hid_small_leak |= remover.hid_small_leak
            yield changes, reference.stop
            if not hid_small_leak:
                return

    def _suspects(self, changes: Sequence[Perturbation]) -> dict[int, set[SampleLayout]]:
        """Outputs that changed in untouched places, each with the other layouts that would do.

        An output with no axis of that length, such as a loss, is meant to combine them.
        """
        profiles = [
            {i: profile(_unpaired(x, c.touched)) for i, x in c.before.changed_outputs(c.after)}
            for c in changes
        ]
        suspects = {}
        for index in sorted(set(profiles[0]).intersection(*profiles)):
            self.compared.add(index)
            if self._size in (shape := self._runner.base.shape(index)):
                layouts = confining([found[index] for found in profiles], changes)
                in_place = self._has_size(shape)
                if not any(shape[at] == self._size or not in_place for at, _ in layouts):
                    suspects[index] = layouts
        return suspects

    def _resized_shape(self, index: int, inputs: TensorList) -> tuple[int, ...] | None:
        """That output's shape when these inputs have another length; None if the model refuses."""
        try:
            trial = self._runner.once(resized(self._runner.arguments, inputs, self._axis))
        except TrialError:
            return None
        return trial.shape(index) if index < len(trial.outputs) else None

    def _follows(self, index: int, shape: tuple[int, ...] | None) -> bool:
        pairs = zip(self._runner.base.shape(index), shape or (), strict=False)
        return any(old == self._size != new for old, new in pairs)

    def _has_size(self, shape: Sequence[int]) -> bool:
        return -len(shape) <= self._axis < len(shape) and shape[self._axis] == self._size


def confining(profiles: Sequence[Profile], changes: Sequence[Perturbation]) -> set[SampleLayout]:
    """The layouts under which every one of these changes stayed within its touched samples."""
    pairs = zip(profiles, changes, strict=True)
    return set.intersection(*(confining_layouts(found, change.touched) for found, change in pairs))


def _unpaired(changed: torch.Tensor, touched: torch.Tensor) -> torch.Tensor:
    """In a table of all pairs, such as CLIP's logits, a sample owns a row and a column."""
    if changed.shape != (len(touched), len(touched)):
        return changed
    others = ~touched.to(changed.device)
    return changed & others & others[:, None]
