"""Keeps the tensors around a float module of a quantised or half-precision model unrounded."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary


class Unrounded(TorchFunctionMode):
    """Remembers the floats that tensors were quantised or cast from.

    The candidate quantises each input of a quantised module and dequantises its output. With that
    module left in float, a quantiser keeps those roundings only for other quantised modules.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sources = WeakTensorKeyDictionary()  # the floats, and what they were rounded to
        self._of_float_modules = WeakTensorKeyDictionary()

    def quantised(self, output: torch.Tensor, *grid: Any) -> torch.Tensor:
        """A float module's output as the candidate expects it."""
        rounded = torch.quantize_per_tensor(output, *grid)
        self._sources[rounded] = output, rounded.clone()
        self._of_float_modules[rounded] = True
        return rounded

    def remember_cast(self, output: torch.Tensor, rounded: torch.Tensor) -> None:
        if rounded.dtype != output.dtype:
            self._sources[rounded] = output, rounded.clone()

    def floats(self, given: torch.Tensor) -> torch.Tensor:
        """What a float module reads in its place."""
        floats, rounded = self._sources.get(given, (None, None))
        if rounded is not None and torch.equal(rounded, given):  # nothing has written to it
            return torch.clone(floats)
        return torch.dequantize(given) if given.is_quantized else given

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.Tensor.dequantize and args[0] in self._of_float_modules:
            return self.floats(args[0])
        result = func(*args, **(kwargs or {}))
        if func is torch.quantize_per_tensor and args and isinstance(result, torch.Tensor):
            self._sources[result] = args[0].clone(), result.clone()
        return result
