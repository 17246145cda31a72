"""Aligns two sides that work on other batches or stretches of a sequence.

With padding or a cache, one side's tensor is a window in the other's. Where the windows lie is
learnt from the data, never from positions or masks, since those are what goes wrong.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from tensorscope.comparison.matching.padding import TokenPlaces
from tensorscope.comparison.matching.pair import Pair, Window
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.matching.similarity import statistics_distance
from tensorscope.comparison.metrics.distance import Distance, magnitude
from tensorscope.comparison.op_kinds import family
from tensorscope.comparison.outline import Activation, Operation, RunOutline
from tensorscope.record.notation import listed
from tensorscope.record.op_traits import CONSTANTS

_PROBES = 256  # elements that are compared at every start
_MAX_STARTS = 1 << 22
_MAX_SHOWN = 6
_MIXES = (
    "It gets the same values where both sides have them, so the other samples or positions reach "
    "its result, or a mask or a cache differs."
)
_PADDING = {"pad", "padsequence", "concat", "stack", "embedding", "gather", "slice"}
_COUNTING = {"cumsum", "range", "arange", "shape"}


@dataclass(frozen=True)
class _Sizes:
    """The two sizes of an axis, which stand for it in every tensor and layout."""

    reference: int
    candidate: int
    is_batch: bool

    @property
    def starts(self) -> int:
        return abs(self.reference - self.candidate) + 1


class Alignment:
    """Finds the windows of the pairs whose sizes differ. Show it each of `wanted`, then `apply`."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._data = {x for run in pairing.sides.values() for x in _from_data(run)}
        self._starts: dict[_Sizes, list[int]] = {}
        self._indices: dict[Pair, tuple[torch.Tensor, torch.Tensor]] = {}
        self._pairs = [x for x in pairing.pairs if _differing_axes(x)]
        self._made = {
            y for x in self._pairs if _makes_its_size(x) for y in _differing_axes(x).values()
        }
        self._repadded: Pair | None = None
        self._places: TokenPlaces | None = None
        self._causes: dict[Pair, str] = {}
        self._rotary: set[Pair] = set()  # tables of positions that are all shifted alike
        # If the outputs have other sizes, the step that first has them is the answer.
        first = next((x for x in self._pairs if self._is_data(x)), None)
        is_given = first is not None and not (_inputs(first.reference) or _inputs(first.candidate))
        is_sound = not (pairing.ends_early or any(x.is_output for x in self._pairs))
        self.wanted = [x for x in self._pairs if not x.is_output] if is_sound or is_given else []

    @property
    def is_found(self) -> bool:
        return bool(self._starts or self._places)

    def see(self, pair: Pair, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        axes = _differing_axes(pair)
        if not ours.is_floating_point() and ours.numel() + theirs.numel() <= _MAX_STARTS:
            self._indices[pair] = ours, theirs.clone()
        rtol = self._pairing.tolerances.default(pair.reference, pair.candidate).rtol
        if pair is self._repadded:
            self._places = TokenPlaces.find(ours, theirs, rtol)
        is_open = any(len(self._starts.get(x, ())) != 1 for x in axes.values())
        if not (is_open and self._is_data(pair)) or not self._made.isdisjoint(axes.values()):
            return
        fits = _errors(ours, theirs, axes) <= rtol * magnitude(pair.reference.stats)
        for place, sizes in enumerate(axes.values()):
            if sizes in self._starts:
                known = torch.zeros(sizes.starts, dtype=torch.bool, device="cpu")
                known[self._starts[sizes]] = True
                fits &= known.view([-1 if x == place else 1 for x in range(len(axes))])
        for sizes, starts in zip(axes.values(), fits.nonzero().T, strict=True):
            if len(starts):
                self._starts[sizes] = starts.unique().tolist()

    def apply(self) -> None:
        """Give the pairs their windows, and drop those that then compare nothing of meaning."""
        pairing = self._pairing
        if self.is_found:
            for pair in self.wanted:
                pair.window = self._window(pair)
            self._finish()
            return
        stated = {x for pairs in pairing.returns.values() for x in pairs}
        guessed = {x for x in self._pairs if x.is_guess and not (x in stated or x.in_same_code)}
        pairing.pairs = [x for x in pairing.pairs if x not in guessed]

    def repadding(self, total: Mapping[Pair, Distance]) -> list[Pair]:
        """The pairs to `see` for `apply_repadding`. None unless the outputs differ, and the first
        data that differs is the same data in other places."""
        pairs = [x for x in self._pairing.pairs if x.reference.shape == x.candidate.shape]
        first = next((x for x in pairs if self._is_data(x) and total[x].fails), None)
        if self.is_found or first is None or not any(x.is_output and total[x].fails for x in total):
            return []
        ours, theirs, tolerances = first.reference, first.candidate, self._pairing.tolerances
        is_padded = all(not _inputs(x) or _kind(x) in _PADDING for x in (ours, theirs))
        is_moved = statistics_distance(ours, theirs, tolerances) < math.inf
        if first.is_output or len(ours.shape) < 2 or not (is_padded and is_moved):
            return []
        self._repadded = first
        return [x for x in pairs if x is first or not x.reference.dtype.is_floating_point]

    def apply_repadding(self) -> bool:
        """As `apply`, for two batches that are padded on other sides. False if they are not."""
        if (places := self._places) is None:
            return False
        inner = (x for x in self._pairing.pairs if not x.is_output)
        self.wanted = [x for x in inner if places.spans(x.reference.shape)]
        for pair in self.wanted:
            is_alike = pair.reference.shape == pair.candidate.shape
            pair.adapter = None
            pair.window = places.window(pair.reference.shape) if is_alike else None
        self._finish()
        return True

    def harmless(self, new: Collection[Pair]) -> set[Pair]:
        """Those of the pairs that add error which need not. Rotary embeddings depend only on
        distances, so a shift of all positions counts only if nothing else adds error."""
        return self._rotary & set(new) if set(new) - self._rotary else set()

    def cause(self, pair: Pair, found: str) -> str:
        """For a pair that adds error. `found` is what its code and weights tell."""
        windowed = {x.reference for x in self.wanted if x.window}
        mixes = not windowed.isdisjoint((pair.reference, *_inputs(pair.reference)))
        return self._causes.get(pair) or found or _MIXES * mixes

    def notes(self) -> Iterator[str]:
        """The first window along each kind of axis. A loop has another at every step."""
        firsts = {x.is_batch: x for x in reversed(self._starts)}
        found = [
            f"{min(x.reference, x.candidate)} of the "
            f"{'candidate' if x.reference < x.candidate else 'reference'}'s "
            f"{max(x.reference, x.candidate)} {'samples' if x.is_batch else 'positions'} "
            f"(from index {self._start(x)})"
            for _, x in sorted(firsts.items(), reverse=True)
        ]
        if self._places:
            yield "The two batches are padded on other sides, so only their tokens were compared."
        if found:
            yield f"Where sizes differ, only what both have was compared, as in {listed(found)}."

    def _finish(self) -> None:
        for pair, (ours, theirs) in self._indices.items():
            if pair.window is not None:
                self._follow(pair, ours[pair.window.reference], theirs[pair.window.candidate])
        # Positions and masks may rightly differ. What is computed from them tells.
        dropped = {x for x in self.wanted if not (x.window and x.reference.dtype.is_floating_point)}
        self._pairing.pairs = [x for x in self._pairing.pairs if x not in dropped]

    def _is_data(self, pair: Pair) -> bool:
        return pair.reference in self._data and pair.candidate in self._data

    def _start(self, sizes: _Sizes) -> int | None:
        """Of several that fit, the last: that is where left padding and a cache put it."""
        moved = _Sizes(sizes.reference, sizes.candidate, not sizes.is_batch)
        starts = self._starts.get(sizes) or self._starts.get(moved)
        return None if starts is None else starts[0 if sizes.is_batch else -1]

    def _window(self, pair: Pair) -> Window | None:
        ours, theirs = ([slice(None)] * len(pair.reference.shape) for _ in range(2))
        for axis, sizes in _differing_axes(pair).items():
            if (start := self._start(sizes)) is None:
                return None
            longer = ours if sizes.reference > sizes.candidate else theirs
            longer[axis] = slice(start, start + min(sizes.reference, sizes.candidate))
        return Window(tuple(ours), tuple(theirs))

    def _follow(self, indices: Pair, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        """Note what is computed from indices that differ, up to where it meets the data."""
        if ours.dtype == torch.bool or torch.equal(ours.long(), theirs.long()):
            return
        made, readers = [indices.reference], set[Operation]()
        for activation in made:  # grows as it goes
            for reader in (x for x in activation.consumers if x not in readers):
                readers.add(reader)
                made += (x for x in reader.outputs if x not in self._data)
        mine, other = _first_numbers(ours), _first_numbers(theirs)
        text = f"For the same tokens it gets {mine} in the reference, and {other} in the candidate."
        pairs = [x for x in self._pairing.pairs if x.reference.producer in readers]
        tables = [x for x in pairs if x.reference not in self._data]
        self._causes |= dict.fromkeys(tables or pairs, text)
        meeting = {family(x.name) for x in readers if not self._data.isdisjoint(x.outputs)}
        shifts = (ours.long() - theirs.long()).unique()
        is_shift = ours.numel() > 1 and len(shifts) <= (
            self._places.shape[0] if self._places else 1
        )
        if is_shift and meeting == {"mul"}:
            self._rotary.update(tables)


def _differing_axes(pair: Pair) -> dict[int, _Sizes]:
    """Empty unless one tensor can be a window in the other."""
    ours, theirs = pair.reference, pair.candidate
    if len(ours.shape) != len(theirs.shape) or pair.adapter or not (ours.numel and theirs.numel):
        return {}
    if ours.numel == theirs.numel:  # another layout
        return {}
    both = enumerate(zip(ours.shape, theirs.shape, strict=True))
    return {axis: _Sizes(x, y, axis == 0) for axis, (x, y) in both if x != y}


def _inputs(activation: Activation) -> Sequence[Activation]:
    return activation.producer.inputs if activation.producer else ()


def _kind(activation: Activation) -> str:
    return family(activation.producer.name) if activation.producer else ""


def _makes_its_size(pair: Pair) -> bool:
    """A layer that gives other sizes for the same input, as by its padding, is no window."""
    ours, theirs = ([x.shape for x in _inputs(y)] for y in (pair.reference, pair.candidate))
    producer = pair.reference.producer
    is_layer = producer is not None and (producer.weights or "pool" in family(producer.name))
    return bool(is_layer and ours) and ours == theirs


def _from_data(run: RunOutline) -> set[Activation]:
    """The activations that depend on the values of a tensor that the run was given."""
    found: set[Activation] = set()
    for operation in run.operations:
        found.update(x for x in operation.inputs if x.producer is None)
        if _reads_data(operation, found):
            found.update(operation.outputs)
    return found


def _reads_data(operation: Operation, data: set[Activation]) -> bool:
    if operation.name in CONSTANTS or family(operation.name) in _COUNTING:
        return False
    is_given = operation.name in ("tensor", "as_tensor") or any(
        not x.name for x in operation.weights
    )
    return is_given or not data.isdisjoint(operation.inputs)


def _errors(ours: torch.Tensor, theirs: torch.Tensor, axes: dict[int, _Sizes]) -> torch.Tensor:
    """The root mean square difference of some elements, for each start along each of the axes."""
    starts = [x.starts for x in axes.values()]
    shared = [min(x) for x in zip(ours.shape, theirs.shape, strict=True)]
    count = min(math.prod(shared), _PROBES, max(_MAX_STARTS // math.prod(starts), 1))
    numbers = torch.arange(count, device="cpu")
    if count < math.prod(shared):
        generator = torch.Generator().manual_seed(0)
        numbers = torch.randint(math.prod(shared), (count,), generator=generator, device="cpu")
    probes = torch.unravel_index(numbers, shared)

    def at_each_start(tensor: torch.Tensor) -> torch.Tensor:
        for axis in axes:  # each adds a last axis, with the starts
            tensor = tensor.unfold(axis, tensor.shape[axis] - shared[axis] + 1, 1)
        return tensor[probes].to(torch.complex128 if tensor.is_complex() else torch.float64)

    return (at_each_start(ours) - at_each_start(theirs)).abs().square().mean(0).sqrt()


def _first_numbers(indices: torch.Tensor) -> str:
    shown = ", ".join(map(str, indices.flatten()[:_MAX_SHOWN].tolist()))
    return f"[{shown}{', ...' * (indices.numel() > _MAX_SHOWN)}]"
