"""A tensor of any size as pictures and a few elements. It is cut down on its own device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from tensorscope.inspection.tensor_tokens import TensorTokens
from tensorscope.record.steps import Statistics, Value
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.statistics import first_position, statistics
from tensorscope.views.largest_elements import Located, largest_elements
from tensorscope.views.tensor_images import Picture, picture_of

_BINS, _LARGEST = 48, 5
_MAX_SAMPLES = 1 << 20
_MAX_CELLS = (24, 48)  # each is an element of a page
_MAX_TOKEN_CELLS = (40, 40)
_MAX_PIXELS = (192, 256)


@dataclass(frozen=True)
class Histogram:
    """The distribution of a tensor's finite elements."""

    edges: list[float]
    counts: list[int]
    sampled: bool


@dataclass(frozen=True)
class Plane:
    """Two axes of a tensor, a range of each, and an index into every other axis."""

    axes: tuple[int | None, int]  # a vector has no axis for its rows
    spans: tuple[tuple[int, int], tuple[int, int]]
    index: tuple[int, ...]  # an entry per axis of the tensor

    def __str__(self) -> str:
        parts = [str(x) for x in self.index]
        for axis, (start, stop) in zip(self.axes, self.spans, strict=True):
            if axis is not None:
                parts[axis] = f"{start}:{stop}"
        return f"[{', '.join(parts)}]"


@dataclass(frozen=True)
class HeatMap:
    """A plane reduced for display. Each cell shows its block's NaN, or its largest magnitude.

    Attributes:
        tokens: For the rows and for the columns, that of each block's first position, if any.
    """

    plane: Plane
    block: tuple[int, int]
    cells: list[list[float]]
    tokens: tuple[Sequence[str], Sequence[str]] = ((), ())

    @property
    def scale(self) -> float:
        return max((abs(x) for row in self.cells for x in row if math.isfinite(x)), default=0) or 1


@dataclass(frozen=True)
class TensorSummary:
    """All that `ts.show` keeps of a tensor. `coarse` is for HTML, and `fine` for a figure."""

    value: Value
    bars: Histogram | None = None
    coarse: HeatMap | None = None
    fine: HeatMap | None = None
    picture: Picture | None = None
    nonfinite: Sequence[Located] = ()  # the first NaN and the first inf
    largest: Sequence[Located] = ()


def summarize(tensor: torch.Tensor, tokens: TensorTokens | None = None) -> TensorSummary:
    value = describe(tensor)
    stats = value.stats = statistics(tensor)
    if stats is None or not can_draw(tensor, stats):
        return TensorSummary(value)
    nonfinite, largest = notable_elements(tensor, stats, tokens)
    plane, most = whole_plane(tensor, nonfinite), _MAX_TOKEN_CELLS if tokens else _MAX_CELLS
    coarse, fine = (heat_map(tensor, plane, x, tokens) for x in (most, _MAX_PIXELS))
    picture = picture_through(tensor, coarse)
    return TensorSummary(value, histogram(tensor, stats), coarse, fine, picture, nonfinite, largest)


def notable_elements(
    tensor: torch.Tensor, stats: Statistics, tokens: TensorTokens | None
) -> tuple[list[Located], list[Located]]:
    """The first NaN and the first inf, and then the largest of the others."""
    tests = [torch.isnan] * bool(stats.nan) + [torch.isinf] * bool(stats.inf)
    positions = [first_position(test(_real(tensor))) for test in tests]
    nonfinite = [Located(x, float(_real(tensor[x]))) for x in positions]

    def spelt(found: list[Located]) -> list[Located]:
        return [x._replace(tokens=tokens.at(x.position)) for x in found] if tokens else found

    return spelt(nonfinite), spelt(largest_elements(tensor, _LARGEST, _real))


def picture_through(tensor: torch.Tensor, heat: HeatMap) -> Picture | None:
    """The image that the heat map's plane lies in. Tokens are no pixels."""
    return None if any(heat.tokens) else picture_of(tensor, heat.plane.index)


def can_draw(tensor: torch.Tensor, stats: Statistics | None) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested
    return stats is not None and dense and tensor.numel() > 1


def histogram(tensor: torch.Tensor, stats: Statistics) -> Histogram | None:
    """Of the finite elements; None if those are all alike."""
    if not stats.min < stats.max:
        return None
    sampled = tensor.numel() > _MAX_SAMPLES
    if sampled:
        generator = torch.Generator().manual_seed(0)
        picks = torch.randint(tensor.numel(), (_MAX_SAMPLES,), generator=generator)
        tensor = tensor.detach()[torch.unravel_index(picks, tensor.shape)]
    numbers = _real(tensor).cpu().double().flatten()
    # Halved, so that the span of a float64 tensor cannot overflow.
    low, span = stats.min / 2, stats.max / 2 - stats.min / 2
    places = ((numbers[numbers.isfinite()] / 2 - low) / span * _BINS).long().clamp(0, _BINS - 1)
    edges = [2 * (low + span / _BINS * index) for index in range(_BINS + 1)]
    return Histogram(edges, places.bincount(minlength=_BINS).tolist(), sampled)


def whole_plane(
    tensor: torch.Tensor, nonfinite: Sequence[Located], axes: Sequence[int | None] | None = None
) -> Plane:
    """By default the last two axes that are longer than 1, through the first NaN or inf."""
    if axes is None:
        longest_last = sorted(range(tensor.ndim), key=lambda axis: tensor.shape[axis] > 1)
        axes = sorted(longest_last[-2:]) if tensor.ndim > 1 else [None, 0]
    rows, columns = axes[0], axes[1] or 0
    index = nonfinite[0].position if nonfinite else (0,) * tensor.ndim
    height = 1 if rows is None else tensor.shape[rows]
    return Plane((rows, columns), ((0, height), (0, tensor.shape[columns])), index)


def heat_map(
    tensor: torch.Tensor, plane: Plane, most: tuple[int, int], tokens: TensorTokens | None = None
) -> HeatMap:
    rows, columns = plane.axes
    index: list[int | slice] = [*plane.index]
    for axis, span in zip(plane.axes, plane.spans, strict=True):
        if axis is not None:
            index[axis] = slice(*span)
    matrix = torch.atleast_2d(tensor.detach()[tuple(index)])
    if rows is not None and rows > columns:
        matrix = matrix.T
    height, width = (math.ceil(x / limit) for x, limit in zip(matrix.shape, most, strict=True))
    cells = [_extremes(band, width) for band in matrix.split(height)]
    heat = HeatMap(plane, (height, width), torch.stack(cells).tolist())
    return (
        replace(heat, tokens=(_along(heat, 0, tokens), _along(heat, 1, tokens))) if tokens else heat
    )


def _along(heat: HeatMap, side: int, tokens: TensorTokens) -> list[str]:
    plane, ranges = heat.plane, [range(x, x + 1) for x in heat.plane.index]
    for other, (axis, span) in enumerate(zip(plane.axes, plane.spans, strict=True)):
        if axis is not None:
            ranges[axis] = range(*span, heat.block[side] if other == side else 1)
    return [] if (axis := plane.axes[side]) is None else tokens.along(axis, ranges)


def _extremes(band: torch.Tensor, width: int) -> torch.Tensor:
    band = F.pad(_real(band), (0, -band.shape[1] % width))
    blocks: torch.Tensor = band.unflatten(1, (-1, width)).transpose(0, 1).flatten(1)
    return blocks.gather(1, blocks.abs().argmax(1, keepdim=True))[:, 0]  # argmax prefers NaN


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that has all the arithmetic, and holds integers exactly where it can."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    tensor = tensor.abs() if tensor.is_complex() else tensor
    if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return tensor
    return tensor.float() if tensor.element_size() <= 2 or tensor.is_mps else tensor.double()
