"""Looking at one attention."""

from typing import TYPE_CHECKING

import torch

from tensorscope.errors import UsageError
from tensorscope.inspection.attention import AttentionMaps
from tensorscope.record.notation import counted
from tensorscope.views.reports.attention import attention_report

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class AttentionView:
    """The weights of one attention, with their tokens. `trace.attention` makes one.

    A notebook shows a small map for each head. Click one to enlarge it.

    >>> view = trace.attention("*.h.3.attn")
    >>> view.weights[0, 5], view.tokens[0]
    """

    def __init__(self, maps: AttentionMaps, sample: int = 0, head: int = 0) -> None:
        self._maps, self._sample, self._head = maps, sample, head

    @property
    def weights(self) -> torch.Tensor:
        """The weights before dropout, as (batch, heads, queries, keys), in at least float32."""
        return self._maps.weights

    @property
    def tokens(self) -> list[list[str]]:
        """For each sample, the token of each query. A position that has none has its number."""
        return self._maps.queries

    @property
    def key_tokens(self) -> list[list[str]]:
        """The same for the keys, which differ in cross-attention and with a KV cache."""
        return self._maps.keys

    def show(self, head: int = 0, sample: int = 0) -> "AttentionView":
        """Choose what a notebook shows first.

        >>> view.show(head=5, sample=1)

        Args:
            head: The head to enlarge.
            sample: The sample of the batch.

        Returns:
            A view of the same weights.

        Raises:
            UsageError: There is no such head or sample.
        """
        return AttentionView(self._maps, *self._indices(sample, head))

    def plot(self, head: int = 0, sample: int = 0) -> "Figure":
        """Draw one head as a Plotly figure, with the two tokens and the weight on hover.

        >>> view.plot(head=5)

        Args:
            head: The head to draw.
            sample: The sample of the batch.

        Returns:
            The figure.

        Raises:
            UsageError: There is no such head or sample.
        """
        from tensorscope.views.figures.attention_figure import attention_figure

        return attention_figure(self._maps, *self._indices(sample, head))

    def __repr__(self) -> str:
        return attention_report(self._maps, self._sample, self._head).text()

    def _repr_html_(self) -> str:
        return attention_report(self._maps, self._sample, self._head).html()

    def _indices(self, sample: int, head: int) -> tuple[int, int]:
        samples, heads = self.weights.shape[:2]
        for noun, index, count in (("sample", sample, samples), ("head", head, heads)):
            if index not in range(-count, count):
                raise UsageError(
                    f"There is no {noun} {index!r}: it has {counted(count, noun)}, from 0."
                )
        return int(sample) % samples, int(head) % heads
