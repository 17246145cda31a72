"""Looking at one tensor."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tensorscope.errors import UsageError
from tensorscope.loading.placement import placed_inputs
from tensorscope.session.rerun import step_tensor
from tensorscope.session.run import Run
from tensorscope.views.reports.tensor import step_title, tensor_report
from tensorscope.views.tensor_summary import TensorSummary, summarize

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TensorView:
    """A picture of one tensor. `ts.show` and `trace.show` make one. It holds only a summary."""

    def __init__(self, name: str, summary: TensorSummary) -> None:
        self._summary = summary
        self._report = tensor_report(name, summary)

    def figure(self) -> "Figure":
        """Draw the histogram and the heat map as a Matplotlib figure.

        >>> ts.show(tensor).figure().savefig("tensor.png")

        Raises:
            UsageError: The tensor is not dense, has fewer than two elements, or cannot be read.
        """
        from tensorscope.views.figures.tensor_figure import tensor_figure

        return tensor_figure(repr(self), self._summary)

    def __repr__(self) -> str:
        return self._report.text()

    def _repr_html_(self) -> str:
        return self._report.html()


def show(tensor: torch.Tensor | np.ndarray[Any, Any], name: str = "Tensor") -> TensorView:
    """Show a tensor's statistics, histogram, heat map and largest elements, and any image in it.

    >>> ts.show(trace.tensors["transformer.h.0.attn"])

    Args:
        tensor: A tensor or a NumPy array, of any size and on any device.
        name: The title.

    Returns:
        A view that a notebook displays.

    Raises:
        UsageError: It is something else, such as a tuple of tensors.
    """
    converted = placed_inputs(tensor, None, None)
    if not isinstance(converted, torch.Tensor):
        advice = " Pick one of its items." if isinstance(tensor, tuple | list | dict) else ""
        raise UsageError(
            f"ts.show takes a tensor or an array, not a {type(tensor).__name__}.{advice}"
        )
    return TensorView(name, summarize(converted))


def step_view(run: Run, step: int, output: int, tokenizer: Any) -> TensorView:
    """What `trace.show` gives."""
    found, tensor, tokens = step_tensor(run, step, output, tokenizer)
    return TensorView(step_title(found), summarize(tensor, tokens))
