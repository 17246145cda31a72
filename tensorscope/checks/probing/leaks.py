"""Finds an output in which changing some samples or positions changed the others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from tensorscope.checks.probing.fingerprints import Layout, Profile, confining_layouts, profile
from tensorscope.checks.probing.perturbing import data_inputs, inputs_along, perturbed, resized
from tensorscope.checks.probing.trials import Trial
from tensorscope.tracing.observer import Arguments


@dataclass(frozen=True)
class Change:
    """A trial in which some slices of the inputs had other values."""

    touched: torch.Tensor
    trial: Trial


@dataclass(frozen=True)
class Leak:
    output: int  # its number among the model's outputs
    changes: Sequence[Change]


@dataclass(frozen=True)
class AxisProbe:
    base: Trial
    arguments: Arguments
    rerun: Callable[[Arguments], Trial]
    axis: int
    size: int

    def leak(self, selections: Sequence[torch.Tensor]) -> Leak | None:
        """Change each selection in turn. Any axis may have `size` by chance, so before an output
        is accused, a run with another length shows which axes go with the probed one.
        """
        inputs = data_inputs(self.arguments, self.axis)
        changes = self._changes(inputs, selections)
        for index, is_confined in self._suspects(changes):
            if len(inputs) > 1 and self._follows(index, self._resized_shape(index, inputs[:1])):
                alone = self._changes(inputs[:1], selections)  # the other inputs are tables
                if index in dict(self._suspects(alone)):
                    return Leak(index, alone)
                continue
            alike = [x for x in inputs_along(self.arguments, self.axis) if self._has_size(x)]
            shape = self._resized_shape(index, alike)
            if shape is None or self._follows(index, shape):
                return Leak(index, changes)
            if shape != self.base.outputs[index].shape and not is_confined:
                return Leak(index, changes)
        return None

    def _changes(
        self, inputs: Sequence[torch.Tensor], selections: Sequence[torch.Tensor]
    ) -> list[Change]:
        return [
            Change(x, self.rerun(perturbed(self.arguments, inputs, self.axis, x)))
            for x in selections
        ]

    def _suspects(self, changes: Sequence[Change]) -> Iterator[tuple[int, bool]]:
        """Outputs that changed in untouched places, and whether some other layout would do.

        An output with no axis of that length, such as a loss, is meant to combine them.
        """
        profiles = [
            {i: profile(_unpaired(x, c.touched)) for i, x in self.base.changed_outputs(c.trial)}
            for c in changes
        ]
        for index, output in enumerate(self.base.outputs):
            if self.size in output.shape and all(index in found for found in profiles):
                layouts = confining([found[index] for found in profiles], changes)
                in_place = self._has_size(output)
                if not any(output.shape[at] == self.size or not in_place for at, _ in layouts):
                    yield index, bool(layouts)

    def _resized_shape(self, index: int, inputs: Sequence[torch.Tensor]) -> torch.Size | None:
        """That output's shape when these inputs have another length; None if the model refuses."""
        try:
            return self.rerun(resized(self.arguments, inputs, self.axis)).outputs[index].shape
        except Exception:
            return None

    def _follows(self, index: int, shape: torch.Size | None) -> bool:
        pairs = zip(self.base.outputs[index].shape, shape or (), strict=False)
        return any(old == self.size != new for old, new in pairs)

    def _has_size(self, tensor: torch.Tensor) -> bool:
        return -tensor.ndim <= self.axis < tensor.ndim and tensor.shape[self.axis] == self.size


def confining(profiles: Sequence[Profile], changes: Sequence[Change]) -> set[Layout]:
    pairs = zip(profiles, changes, strict=True)
    return set.intersection(*(confining_layouts(found, change.touched) for found, change in pairs))


def _unpaired(changed: torch.Tensor, touched: torch.Tensor) -> torch.Tensor:
    """In a table of all pairs, such as CLIP's logits, a sample owns a row and a column."""
    if changed.shape != (len(touched), len(touched)):
        return changed
    others = ~touched.to(changed.device)
    return changed & others & others[:, None]
