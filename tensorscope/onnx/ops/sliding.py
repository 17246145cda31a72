"""The geometry that convolutions and pools share: strides, dilations and padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.symbols import Symbol, literal


@dataclass(frozen=True)
class Window:
    """How a kernel moves over the axes that follow the batch and the channels."""

    kernel: list[int] | Code
    strides: list[int]
    dilations: list[int]
    pads: list[int] | str
    """All the starts and then all the ends, or SAME_UPPER or SAME_LOWER."""

    @property
    def rank(self) -> int:
        return len(self.strides)

    @property
    def padding(self) -> list[int] | None:
        """The padding as torch takes it, if it is fixed and the same on both sides."""
        starts, ends = self.pads[: self.rank], self.pads[self.rank :]
        return starts if isinstance(starts, list) and starts == ends else None

    def pad(self, node: OpNode, x: Symbol | Code, **fill: float) -> Code:
        """An expression for `x` with the padding added."""
        if isinstance(self.pads, list):
            return node.call("F.pad", x, last_axis_first(self.pads), **fill)
        geometry = self.kernel, self.strides, self.dilations, self.pads
        return node.call(pad_same, x, *geometry, **fill)


def read_window(node: OpNode, x: Symbol, weight: Symbol | None = None) -> Window:
    """The window that a node's attributes describe, or else the shape of its weight."""
    kernel = node.get("kernel_shape") if weight else node["kernel_shape"]
    if not kernel and weight and weight.shape and all(weight.shape[2:]):
        kernel = list(weight.shape[2:])
    told = kernel or node.get("strides") or node.get("dilations") or node.get("pads", [])[::2]
    rank = len(told) or ((weight and weight.rank) or x.rank or 2) - 2
    if rank < 1:
        node.refuse("on an input of unknown rank")
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.get("auto_pad") or "NOTSET"
    if pads == "NOTSET":
        pads = node.get("pads") or [0] * 2 * rank
    elif pads == "VALID":
        pads = [0] * 2 * rank
    elif pads not in ("SAME_UPPER", "SAME_LOWER"):
        node.refuse(f"with auto_pad {pads!r}")
    elif kernel and set(strides) == {1}:  # then the padding is the same for every size
        pads = same_pads([1] * rank, kernel, strides, dilations, pads)
    return Window(kernel or Code(f"{literal(weight)}.shape[2:]"), strides, dilations, pads)


def compact(sizes: Sequence[float]) -> float | tuple[float, ...]:
    """Sizes as a person writes them: one number if they are all the same."""
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def non_default(**options: tuple[object, object]) -> dict[str, object]:
    """Of keyword arguments given as (value, default), those that need to be written."""
    return {name: value for name, (value, default) in options.items() if value != default}


def last_axis_first(pads: Sequence[int]) -> list[int]:
    """ONNX's padding in the order of `F.pad`."""
    rank = len(pads) // 2
    return [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]


def same_pads(
    sizes: Sequence[int], kernel: Sequence[int], strides: list[int], dilations: list[int], mode: str
) -> list[int]:
    """The starts and ends that give one output per stride."""
    totals = [
        (taps - 1) * dilation - (size - 1) % stride
        for size, taps, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True)
    ]
    return halves(totals, mode)


def halves(totals: list[int], mode: str) -> list[int]:
    """Each axis's padding as starts and ends. SAME_UPPER puts an odd one at the end."""
    less, more = ([max(total + odd, 0) // 2 for total in totals] for odd in (0, 1))
    return less + more if mode == "SAME_UPPER" else more + less


def pad_same(
    x: torch.Tensor,
    kernel: Sequence[int],
    strides: list[int],
    dilations: list[int],
    mode: str,
    value: float = 0,
) -> torch.Tensor:
    """Pad so that a sliding window gives one output per stride."""
    pads = same_pads(x.shape[2:], kernel, strides, dilations, mode)
    return F.pad(x, last_axis_first(pads), value=value)
