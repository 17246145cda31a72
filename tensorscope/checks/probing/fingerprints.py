"""Shows where two runs differ at every step, while keeping almost nothing of either.

For each axis of a tensor, the bit patterns of its elements are summed over all the other axes.
Comparing those sums tells which slices along each axis changed.
"""

from collections import Counter
from typing import Any

import torch

from tensorscope.record.steps import Step
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.observer import Arguments, Observer
from tensorscope.tracing.ops import UNINITIALISED, identify
from tensorscope.tracing.tracer import Tracer

Profile = list[torch.Tensor]  # a vector for each axis
Layout = tuple[int, int]  # an axis, and how many neighbours on it share each sample or position

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprints(Observer):
    """Steps are known by their place and turn, since another run may take a step more or less."""

    def __init__(self) -> None:
        self._turns: Counter[object] = Counter()
        self._keys: dict[int, object] = {}  # by step number
        self._taken: dict[tuple[object, int], Profile] = {}  # by key, and position among outputs

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        place = step.module, step.site, step.op
        self._turns[place] += 1
        key = self._keys[step.index] = place, self._turns[place]
        if step.op not in UNINITIALISED:
            tensors = main_tensors(result) or identify(step.func).written(*arguments)
            with no_torch_function(), unobserved():
                for position, tensor in enumerate(tensors):
                    if is_plain(tensor):
                        bits = tensor.detach().view(_BITS[tensor.element_size()])
                        self._taken[key, position] = _sums(bits)
        return result

    def changes(self, other: "Fingerprints", step: int, position: int) -> Profile | None:
        """Which slices differ, along each axis. None if the two cannot be compared."""
        key = self._keys.get(step), position
        ours, theirs = self._taken.get(key), other._taken.get(key)
        if ours is None or theirs is None or [x.shape for x in ours] != [x.shape for x in theirs]:
            return None
        return [a != b for a, b in zip(ours, theirs, strict=True)]


def is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_complex()
    return tensor.layout is torch.strided and not special


def changed_elements(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Where two outputs differ by more than a kernel's rounding could explain."""
    if not before.is_floating_point():
        return before != after
    tolerance = max(100 * torch.finfo(before.dtype).eps, 1e-9) if before.itemsize > 2 else 0.01
    before, after = before.detach().double(), after.detach().double()
    scale = before.nan_to_num(0, 0, 0).abs().median().item()
    return ~torch.isclose(after, before, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def profile(changed: torch.Tensor) -> Profile:
    return [sums > 0 for sums in _sums(changed)]


def confining_layouts(changes: Profile, touched: torch.Tensor) -> set[Layout]:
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
