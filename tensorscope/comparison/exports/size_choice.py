"""Chooses the sizes at which to try an export, from how the earlier ones went."""

import math
from collections.abc import Iterator

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.comparison.exports.other_sizes import Dimension, Tensors
from tensorscope.comparison.exports.python_reads import LoggedRun
from tensorscope.comparison.exports.size_conditions import turning_sizes
from tensorscope.record.steps import Site

MAX_WORK = 100_000_000  # elements that one call computes
_HEAVY = 10_000_000  # past that, only the near sizes are tried
_MAX_TURNING = 8
_MIX_FEATURES = ("matmul", "bmm", "einsum", "scaled_dot_product_attention", "layer_norm")


class SizeChoice:
    """The sizes for one dimension. The nearest come first, as a difference reads best there.

    Attributes:
        agreed: The source's runs on which the export agreed, by size. The caller adds to it.
        too_far: The conditions that turn at a size too large to try.
    """

    def __init__(self, dimension: Dimension, tensors: Tensors, given: LoggedRun) -> None:
        self._dimension, self._is_pixels = dimension, dimension.is_of_pixels(tensors)
        self.agreed = {dimension.size: given}
        self.too_far: list[Site] = []

    def __iter__(self) -> Iterator[int]:
        dimension, agreed = self._dimension, self.agreed
        yield from dimension.near_sizes()
        is_heavy = agreed[dimension.size].work > _HEAVY
        # An axis that takes no size but 1 is one that the model broadcasts.
        if len(agreed) > 1 and dimension.size > 3 and not (is_heavy or self._is_pixels):
            yield 1
        if not is_heavy or max(agreed) == dimension.size:
            yield dimension.far_size()
        yield from self._turning()

    def _turning(self) -> Iterator[int]:
        """Those at which a condition goes the other way. A far one is approached in stages, so
        that its cost is known before it is run."""
        agreed, tried = self.agreed, {*self._dimension.near_sizes()}
        for _ in range(_MAX_TURNING):
            largest = max(agreed)
            spare = max(MAX_WORK // (agreed[largest].work or 1), 1)
            conditions = {size: run.size_conditions for size, run in agreed.items()}
            wanted = [*turning_sizes(conditions, self._dimension.size)]
            # The work grows at least as the size does, and may grow as its square.
            reach = largest * math.isqrt(spare)
            sizes = (min(x, reach) for _, x in wanted if x <= largest * spare)
            if (size := next((x for x in sizes if x not in {*tried, *agreed}), None)) is None:
                break
            tried.add(size)
            yield size
        if max(tried) <= max(agreed):  # else the model has a limit of its own
            near = {site for site, x in wanted if x <= reach}
            self.too_far = [site for site, _ in wanted if site not in near]


def is_of_features(dimension: Dimension, tensors: Tensors, run: LoggedRun) -> bool:
    """Channels, heads and widths. A model without weights takes any number of them, but nobody
    hands its trace another."""
    name, axis = dimension.axes[0]
    shape = tensors[name].shape
    if len(shape) == 4 and axis == 1:
        return shape[3] >= min(*shape[1:3], 5)  # else the channels come last
    mixing = (x for x in run.record.steps if x.op in _MIX_FEATURES)
    width = next((shape_of(x.operands[0])[-1:] for x in mixing), ())
    return axis == len(shape) - 1 > 1 and width == (dimension.size,)
