"""Holds the reference's values: in memory up to the budget, and in a temporary file past it."""

import shutil
import tempfile
from collections.abc import Collection
from typing import IO

import torch

from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.outline import Activation
from tensorscope.errors import UsageError
from tensorscope.record.notation import bytes_text


class ValueStore:
    """The reference's values of these activations, for the candidate to be measured against."""

    def __init__(self, activations: Collection[Activation], budget: int) -> None:
        self.room = budget  # the bytes that may still go in memory
        self._kept: dict[Activation, torch.Tensor | tuple[int, torch.dtype]] = {}
        self._file: IO[bytes] | None = None
        needed = sum(x.numel * x.dtype.itemsize for x in activations)
        if needed > budget:
            folder = tempfile.gettempdir()
            if needed - budget > (free := shutil.disk_usage(folder).free) * 0.9:
                raise UsageError(
                    f"The reference's values take {bytes_text(needed)}. The budget is "
                    f"{bytes_text(budget)}, and {folder} has {bytes_text(free)} free for the rest. "
                    "Use smaller inputs, raise scope.budget, or set TMPDIR."
                )

    def put(self, activation: Activation, tensor: torch.Tensor) -> None:
        tensor = on_cpu(tensor)
        if tensor.nbytes <= self.room:
            self.room -= tensor.nbytes
            self._kept[activation] = tensor.clone()
            return
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115  `close` does
        self._kept[activation] = self._file.seek(0, 2), tensor.dtype
        self._file.write(_bytes(tensor.contiguous()))

    def get(self, activation: Activation) -> torch.Tensor:
        if isinstance(kept := self._kept[activation], torch.Tensor):
            return kept
        assert self._file is not None
        tensor = torch.empty(activation.shape, dtype=kept[1], device="cpu")
        self._file.seek(kept[0])
        self._file.readinto(_bytes(tensor))  # type: ignore[attr-defined]
        return tensor

    def __len__(self) -> int:
        return len(self._kept)

    def close(self) -> None:
        self._kept.clear()
        if self._file is not None:
            self._file.close()


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
