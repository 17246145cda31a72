"""Looking at one tensor."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tensorscope.errors import UsageError
from tensorscope.loading.placement import placed_inputs
from tensorscope.record.notation import dtype_text, shape_text, statistics_text
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.statistics import statistics
from tensorscope.views.tensor_html import MAX_CELLS, tensor_html
from tensorscope.views.tensor_summary import can_draw, heat_map, histogram, whole_plane

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PIXELS = (192, 256)


class TensorView:
    """What `ts.show` returns. It holds a summary, not the tensor."""

    def __init__(self, tensor: torch.Tensor, name: str) -> None:
        value = describe(tensor)
        stats = value.stats = statistics(tensor)
        self._bars = self._heat = small = None
        if stats is not None and can_draw(tensor, stats):
            plane, self._bars = whole_plane(tensor, stats), histogram(tensor, stats)
            small, self._heat = (heat_map(tensor, plane, x) for x in (MAX_CELLS, _MAX_PIXELS))
        self._html = tensor_html(name, value, self._bars, small)
        self._text = f"{name} {shape_text(value.shape)} {dtype_text(value.dtype)} on {value.device}"
        if stats is not None:
            self._text += f": {statistics_text(stats)}"

    def figure(self) -> "Figure":
        """The histogram and the heat map as a Matplotlib figure.

        >>> ts.show(tensor).figure().savefig("tensor.png")
        """
        from tensorscope.views.figures.tensor_figure import tensor_figure

        if self._heat is None:
            raise UsageError(f"Only a dense tensor of several elements can be drawn: {self._text}.")
        return tensor_figure(self._text, self._bars, self._heat)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html


def show(tensor: torch.Tensor | np.ndarray[Any, Any], name: str = "Tensor") -> TensorView:
    """Statistics, a histogram and a heat map with NaN and inf marked.

    >>> ts.show(trace.tensors["transformer.h.0.attn"])
    """
    converted = placed_inputs(tensor, None, None)
    if not isinstance(converted, torch.Tensor):
        advice = " Pick one of its items." if isinstance(tensor, tuple | list | dict) else ""
        raise UsageError(
            f"ts.show takes a tensor or an array, not a {type(tensor).__name__}.{advice}"
        )
    return TensorView(converted, name)
