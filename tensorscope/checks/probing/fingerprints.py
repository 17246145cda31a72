"""Shows where two runs differ at every step, while keeping almost nothing of either.

For each axis of a tensor, the bit patterns of its elements are summed over all the other axes.
Comparing those sums tells which slices along each axis changed, if only in their last bit.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from tensorscope.checks.guard import guarded
from tensorscope.record.op_traits import UNINITIALISED
from tensorscope.record.steps import Step, Value
from tensorscope.torch_compat.internals import is_distributed, no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import identify
from tensorscope.tracing.statistics import is_readable
from tensorscope.tracing.tracer import Tracer

Profile = list[torch.Tensor]  # a vector for each axis
SampleLayout = tuple[
    int, int
]  # an axis, and how many neighbours on it share each sample or position
OutputKey = tuple[Hashable, int]  # a step's key, and a position among its outputs

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class KeyedObserver(Observer):
    """Gives each step a key that is the same in another run.

    A step's key is its place and its turn there, since another run may take a step more or less.

    Attributes:
        keys: By step number.
    """

    def __init__(self) -> None:
        self.keys: dict[int, Hashable] = {}
        self._turns: Counter[Hashable] = Counter()

    def new_key(self, step: Step) -> Hashable:
        """The key of a step that has just ended."""
        place = place_of(step)
        self._turns[place] += 1
        key = self.keys[step.index] = place, self._turns[place]
        return key

    def key_of(self, value: Value) -> OutputKey:
        """The key of a value of this observer's own run."""
        return None if value.step is None else self.keys.get(value.step), value.position or 0


class OutputObserver(KeyedObserver):
    """Sees each output of each step, under its key."""

    def at_output(
        self, step: Step, arguments: Arguments, key: OutputKey, tensor: torch.Tensor
    ) -> None:
        raise NotImplementedError

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        key = self.new_key(step)
        if step.op not in UNINITIALISED:
            with guarded(tracer.record, "The probe"), no_torch_function(), unobserved():
                tensors = main_tensors(result) or identify(step.func).written(*arguments)
                for position, tensor in enumerate(tensors):
                    if is_plain(tensor):
                        self.at_output(step, arguments, (key, position), tensor.detach())
        return result


class Fingerprints(OutputObserver):
    """The sums of bit patterns of every step's outputs, in one run."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: dict[OutputKey, Profile] = {}

    def at_output(
        self, step: Step, arguments: Arguments, key: OutputKey, tensor: torch.Tensor
    ) -> None:
        self.sums[key] = _sums(tensor.resolve_neg().view(_BITS[tensor.element_size()]))

    def changes(self, other: "Fingerprints", key: OutputKey) -> Profile | None:
        """Which slices differ, along each axis. None if the two cannot be compared."""
        ours, theirs = self.sums.get(key), other.sums.get(key)
        if ours is None or theirs is None or [x.shape for x in ours] != [x.shape for x in theirs]:
            return None
        return [a != b for a, b in zip(ours, theirs, strict=True)]


def place_of(step: Step) -> Hashable:
    """Where in the model's code a step is, whichever run takes it."""
    return step.module, step.site, step.op


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is a dense, real tensor whose elements can be read here and now."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_complex()
    is_wrapped = is_distributed(type(tensor)) or torch.func.debug_unwrap(tensor) is not tensor
    return tensor.layout is torch.strided and not (is_special or is_wrapped) and is_readable(tensor)


def profile(changed: torch.Tensor) -> Profile:
    """Which slices hold a true element, along each axis."""
    return [sums > 0 for sums in _sums(changed)]


def has_changes(changes: Profile) -> bool:
    """Whether any slice differs."""
    return any(changed.any() for changed in changes)


def confining_layouts(changes: Profile, touched: torch.Tensor) -> set[SampleLayout]:
    """The ways in which the touched samples could lie in a tensor that changed like this.

    After a reshape they may be merged into a longer axis, outermost, innermost or in between.
    """
    count, layouts = len(touched), set()
    for axis, changed in enumerate(changes):
        where, size = changed.nonzero().flatten().cpu(), len(changed)
        if size % count == 0:
            inners = [x for x in range(1, size // count + 1) if size // count % x == 0]
            layouts |= {(axis, x) for x in inners if touched[where // x % count].all()}
    return layouts


def _sums(tensor: torch.Tensor) -> Profile:
    tensor = torch.atleast_1d(tensor).unsqueeze(-1)
    axes = range(tensor.ndim)
    return [tensor.sum([x for x in axes if x != axis], dtype=torch.int64) for axis in axes[:-1]]
