"""Takes rounding out of an experiment, so that whatever still differs between two runs is real.

A kernel's last bits can depend on how many rows it is given, on a row's place among them, and on
the order in which threads add. Later steps may amplify that without limit, so no tolerance on the
output can tell it from a leak. Instead one run keeps each step's output, and in the other a slice
that differs from it only by rounding is given the kept bits before the next step reads it.
"""

import torch

from tensorscope.checks.probing.fingerprints import (
    Fingerprints,
    OutputKey,
    confining_layouts,
    has_changes,
    profile,
)
from tensorscope.record.masks import may_be_mask
from tensorscope.record.steps import Step
from tensorscope.torch_compat.devices import widest_float
from tensorscope.torch_compat.internals import storage_key
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.tracing.ops import identify

# Each element of their result is fixed by the same elements of their operands, whatever the kernel.
_EXACT = ("add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv")
_KERNELS_IN_A_ROW = 4  # that may round before the samples can be compared again, as in an expert


def changed_elements(before: torch.Tensor, after: torch.Tensor, kernels: int = 0) -> torch.Tensor:
    """Where two outputs differ by more than their last bit, or than that many kernels' rounding."""
    if not (before.is_floating_point() and before.numel()):
        return before != after
    scale = widest_float(before).nan_to_num(0, 0, 0).abs().median()
    return _is_far(before, after, _tolerance(before, kernels), scale)


class Reference(Fingerprints):
    """Also keeps each output on the CPU, until the budget is spent.

    Attributes:
        stop: The first step that did not fit, if any.
    """

    def __init__(self, first: Fingerprints, budget: int) -> None:
        """`first` are the fingerprints of an earlier run with the same inputs."""
        super().__init__()
        self.tensors: dict[OutputKey, torch.Tensor] = {}
        self.stop: int | None = None
        self._first, self._room = first, budget

    def at_output(
        self, step: Step, arguments: Arguments, key: OutputKey, tensor: torch.Tensor
    ) -> None:
        super().at_output(step, arguments, key, tensor)
        self._room -= tensor.numel() * tensor.element_size()
        if self._room >= 0:
            self.tensors[key] = tensor.to("cpu", copy=True)
        elif self.stop is None:
            self.stop = step.index

    def varies(self, key: OutputKey) -> bool:
        """Whether this output differs from run to run even when nothing is changed."""
        return has_changes(self.changes(self._first, key) or [])


class RoundingRemover(Fingerprints):
    """Gives the reference's bits to what differs only by rounding, then takes its fingerprints.

    Attributes:
        hid_small_leak: Whether it removed what may be a real leak of the size of rounding: exact
            arithmetic between a tensor that holds the samples apart and one that does not.
    """

    def __init__(
        self, reference: Reference, touched: torch.Tensor | None, keeps_small_leaks: bool = False
    ) -> None:
        """`touched` marks the samples or positions that have other values; None if none has."""
        super().__init__()
        self.hid_small_leak = False
        self._reference, self._touched = reference, touched
        self._keeps_small_leaks = keeps_small_leaks
        self._tolerances: dict[int, float] = {}  # by step, for those whose rounding remains
        self._mixed: set[int] = set()  # those of them that are known to differ in other samples
        self._leaking: set[int] = set()  # the steps that carry a small leak
        self._storages: set[int] = set()  # those that this run allocated

    def at_output(
        self, step: Step, arguments: Arguments, key: OutputKey, tensor: torch.Tensor
    ) -> None:
        if storage_key(tensor) not in map(storage_key, main_tensors(arguments)):
            self._storages.add(storage_key(tensor))
        if not self._leaking.isdisjoint(step.sources):
            self._leaking.add(step.index)
        elif tensor.numel():
            self._correct(step, arguments, key, tensor)
        super().at_output(step, arguments, key, tensor)

    def _correct(
        self, step: Step, arguments: Arguments, key: OutputKey, tensor: torch.Tensor
    ) -> None:
        inherited = [self._tolerances[x] for x in step.sources if x in self._tolerances]
        tolerance = max([_tolerance(tensor, _KERNELS_IN_A_ROW), *inherited])
        kept = self._reference.tensors.get(key)
        if kept is None or (kept.shape, kept.dtype) != (tensor.shape, tensor.dtype):
            self._tolerances[step.index] = tolerance  # as in the rows that went to one expert
            return
        kept, tensor = torch.atleast_1d(kept.to(tensor.device), tensor)
        varies = self._touched is None or self._reference.varies(key)
        # Where the two are equal, they can still differ in the sign of a zero.
        equal = ~differs(kept, tensor)
        if self._is_confined(~equal):
            rounded = equal
        elif tensor.is_floating_point():
            allowed = tolerance if inherited or varies else _tolerance(tensor, 1)
            rounded = self._rounded(_is_far(kept, tensor, allowed, typical_size(kept)), varies)
        else:
            rounded = torch.zeros_like(equal)
        if (rounded & ~equal).any() and self._may_be_small_leak(step):
            self.hid_small_leak = True
            if self._keeps_small_leaks:
                self._leaking.add(step.index)
                return
        if rounded.any() and self._can_write(step, arguments, tensor):
            tensor.data.copy_(kept.where(rounded, tensor))
        if not self._is_confined(differs(kept, tensor)):
            self._tolerances[step.index] = tolerance
            self._mixed.add(step.index)

    def _is_confined(self, changed: torch.Tensor) -> bool:
        if self._touched is None or not changed.any():
            return not changed.any()
        return bool(confining_layouts(profile(changed), self._touched))

    def _rounded(self, far: torch.Tensor, varies: bool) -> torch.Tensor:
        """The untouched samples, if only the touched ones are far from the reference.

        A tensor that is close throughout, as the mean of a large batch is, shows no such contrast.
        """
        if not far.any():
            return torch.full_like(far, varies)
        rounded = torch.zeros_like(far)
        if (touched := self._touched) is not None:
            for axis, inner in confining_layouts(profile(far), touched):
                samples = torch.arange(far.shape[axis], device="cpu") // inner % len(touched)
                rounded.movedim(axis, 0)[~touched[samples].to(far.device)] = True
        return rounded

    def _may_be_small_leak(self, step: Step) -> bool:
        """Where both operands are mixed, the leak may cancel, as a subtracted maximum does."""
        mixed = {value.step in self._mixed for value in step.operands}
        return step.op.rstrip("_") in _EXACT and mixed == {True, False}

    def _can_write(self, step: Step, arguments: Arguments, tensor: torch.Tensor) -> bool:
        """Not to a view of the user's own tensor, unless the step wrote there and is undone."""
        if 0 in tensor.stride():
            return False
        written = map(storage_key, identify(step.func).written(*arguments))
        return storage_key(tensor) in self._storages or storage_key(tensor) in written


def _tolerance(tensor: torch.Tensor, kernels: int) -> float:
    """How far apart, relatively, that many kernels in a row may leave two runs."""
    if not tensor.is_floating_point():
        return 0.0
    eps = torch.finfo(tensor.dtype).eps
    if tensor.itemsize <= 2:  # a kernel adds in float32, and is a step off either way at most
        return max(0.01, 2 * kernels * eps)
    if kernels > 1 and tensor.is_cuda and tensor.dtype is torch.float32:
        return 4 * torch.finfo(torch.float16).eps  # another shape may get a TF32 kernel
    return max(100 * eps, 1e-9)


def differs(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Where two tensors are not equal. A NaN equals a NaN."""
    return (before != after) & ~(before.isnan() & after.isnan())


def _is_far(
    before: torch.Tensor, after: torch.Tensor, tolerance: float, scale: torch.Tensor
) -> torch.Tensor:
    before, after = widest_float(before), widest_float(after)
    is_close = (after - before).abs() <= tolerance * (before.abs() + scale)
    return differs(before, after) & ~(is_close & before.isfinite())


def typical_size(tensor: torch.Tensor) -> torch.Tensor:
    """A sum that cancels has the rounding error of its terms, which are like its neighbours."""
    tensor = widest_float(tensor)
    sizes = tensor.abs().where(tensor.isfinite() & (tensor != 0) & ~may_be_mask(tensor), torch.nan)
    return sizes.nanmedian(-1, keepdim=True).values.fmax(sizes.nanmedian()).nan_to_num(0)
