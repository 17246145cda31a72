"""Measures what each layer's own error does to the outputs.

Every layer of a quantised model adds error, and how much says little of what comes of it. So the
reference runs with one layer's error put in, and its outputs are measured: that is the layer's
*harm*. Layers are tried in groups, and only a group that may hide a worse one is split.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from tqdm.auto import tqdm

from tensorscope.comparison.backends.protocol import Backend
from tensorscope.comparison.matching.layouts import overwrite
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Distance, incomparable, measure, on_cpu
from tensorscope.comparison.outline import Activation
from tensorscope.comparison.value_store import ValueStore

MAX_RUNS = 48
_TRIED_FIRST = 8  # of those that add the most error


@dataclass(frozen=True)
class Harm:
    """What one pair's own error does to the output that it harms most."""

    error: float
    fails: bool  # it alone puts an output outside the tolerance


class OwnErrors:
    """The candidate's values on the reference's inputs, and runs of the reference with them.

    Attributes:
        exact: The reference's values.
    """

    def __init__(self, reference: Backend, pairing: Pairing, exact: ValueStore) -> None:
        self._reference, self.pairing, self.exact = reference, pairing, exact
        self._pairs: dict[Activation, Pair] = {}
        self._grids: dict[Activation, tuple[float, int, torch.dtype]] = {}
        self._repeats: dict[Pair, Distance] = {}  # of later pairs, from what was put in before

    @functools.cached_property
    def _rounded(self) -> ValueStore:
        """The candidate's values in the reference's layout, in what is left of the budget."""
        return ValueStore({x.reference for x in self.pairing.pairs}, self.exact.room)

    def close(self) -> None:
        if self._pairs:
            self._rounded.close()

    @property
    def pairs(self) -> Collection[Pair]:
        """Those whose values were kept: the first of each of the reference's tensors."""
        return self._pairs.values()

    def keep(self, pair: Pair, tensor: torch.Tensor) -> None:
        """Called with the candidate's tensor, before it is overwritten."""
        ours, theirs = pair.reference, on_cpu(tensor)
        theirs = pair.adapter(theirs) if pair.adapter else theirs
        is_usable = ours.writable and ours.dtype.is_floating_point and theirs.shape == ours.shape
        if not is_usable:
            return
        if self._pairs.setdefault(ours, pair) is pair:
            self._rounded.put(ours, theirs.to(ours.dtype))
            if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
                self._grids[ours] = tensor.q_scale(), tensor.q_zero_point(), tensor.dtype
        else:
            tolerance = self.pairing.tolerances.between(ours, pair.candidate)
            self._repeats[pair] = measure(self._as_held(ours), theirs, tolerance)

    def _as_held(self, activation: Activation) -> torch.Tensor:
        """The reference's values, as near as the candidate's tensor can hold them."""
        exact = self.exact.get(activation)
        if grid := self._grids.get(activation):
            return torch.quantize_per_tensor(exact.float(), *grid).dequantize()
        return exact.to(self._pairs[activation].candidate.dtype).to(exact.dtype)

    def without_input_rounding(self, overwritten: Collection[Pair]) -> dict[Pair, Distance]:
        """A quantised tensor cannot hold the reference's values, so its rounding would count again
        in the next layer. Here the reference gets the same rounded inputs, and that cancels."""
        distances = {
            x: y for x, y in self._repeats.items() if self._pairs[x.reference] in overwritten
        }

        def visit(activation: Activation, tensor: torch.Tensor) -> None:
            pair, exact = self._pairs[activation], self.exact.get(activation)
            own = self._rounded.get(activation) - (on_cpu(tensor) - exact).nan_to_num(0, 0, 0)
            self._rounded.put(activation, own)
            tolerance = self.pairing.tolerances.between(activation, pair.candidate)
            distances[pair] = measure(exact, own, tolerance)
            if pair in overwritten:
                overwrite(tensor, self._as_held(activation), None)

        if self._grids:
            self._reference.visit(self._pairs, visit)
        return distances

    def harm(self, pairs: Collection[Pair]) -> Harm:
        """Of the errors of all these together."""
        tolerances, sources = self.pairing.tolerances, {x.reference for x in pairs}
        outputs = {x.reference: x for x in self.pairing.output_pairs()}
        limits = {x: tolerances.between(x, pair.candidate) for x, pair in outputs.items()}
        distances = {x: incomparable(limit) for x, limit in limits.items()}  # if it goes elsewhere

        def visit(activation: Activation, tensor: torch.Tensor) -> None:
            exact, now = self.exact.get(activation), on_cpu(tensor)
            if activation in sources:
                now = self._rounded.get(activation) + (now - exact).nan_to_num(0, 0, 0)
                overwrite(tensor, now, None)
            if activation in outputs:
                distances[activation] = measure(exact, now, limits[activation])

        self._reference.visit({*sources, *outputs}, visit)
        found = distances.values()
        return Harm(max((x.felt_error for x in found), default=0.0), any(x.fails for x in found))


def most_harmful(
    suspects: Sequence[Pair], harm_of: Callable[[Collection[Pair]], Harm]
) -> Mapping[Pair, Harm]:
    """The harm of as many as `MAX_RUNS` allow. `suspects` has the likeliest first."""
    found: dict[Pair, Harm] = {}
    groups: list[tuple[float, int, Sequence[Pair]]] = []
    runs = itertools.count(1)
    bar = tqdm(desc="Measuring harm", unit=" runs", delay=2, leave=False, disable=None)

    def attempt(group: Sequence[Pair]) -> int:
        harm, number = harm_of(group), next(runs)
        if len(group) == 1:
            found[group[0]] = harm
        else:
            heapq.heappush(groups, (-harm.error, number, group))
        bar.update()
        return number

    with bar:
        alone, done = len(suspects) if len(suspects) <= MAX_RUNS else _TRIED_FIRST, 0
        for group in filter(None, [*([x] for x in suspects[:alone]), suspects[alone:]]):
            done = attempt(group)
        while groups and done + 2 <= MAX_RUNS:
            together, _, group = heapq.heappop(groups)
            if -together <= max((x.error for x in found.values()), default=math.inf):
                break
            attempt(group[: len(group) // 2])
            done = attempt(group[len(group) // 2 :])
    return found
