"""Runs a model in float64 without converting it, and shows how far rounding can move its output.

Two runs on sequences of different lengths round differently at nearly every step. In float64 that
all but vanishes, while a real difference stays as large as it was.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tensorscope.checks.probing.fingerprints import is_plain
from tensorscope.record.op_traits import CASTS, GATHERS, UNINITIALISED, VIEWS
from tensorscope.torch_compat.internals import storage_key
from tensorscope.torch_compat.nesting import Arguments, main_tensors, mapped
from tensorscope.tracing.ops import Op, identify

_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDER[torch.complex64] = torch.complex128

# These may give a view, through which the model goes on to write.
_SELECTING = (VIEWS | GATHERS | {"reshape", "flatten", "embedding", "requires_grad_"}) - CASTS


class Jitter:
    """Moves values by about as much as rounding them to their dtype does.

    Attributes:
        has_values: Whether it was shown any that could have been rounded.
    """

    def __init__(self, is_on: bool) -> None:
        """When it is off, it only notes that."""
        self.has_values = False
        self._generator = torch.Generator().manual_seed(0) if is_on else None

    def __call__(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Whole numbers stay, since a mask or a count is exact."""
        if not (tensor.is_complex() or is_plain(tensor)):
            return tensor
        is_rounded = (tensor.real.frac() != 0) & tensor.isfinite()
        self.has_values = self.has_values or bool(is_rounded.any())
        if self._generator is None:
            return tensor
        signs = torch.randint(2, tensor.shape, generator=self._generator, device="cpu") * 2 - 1
        shift = tensor * signs.to(tensor.device) * torch.finfo(dtype).eps
        return (tensor + shift).where(is_rounded, tensor)


class Float64Mode(TorchFunctionMode):
    """Gives each op float64 operands. A weight is converted for one op at a time.

    What was rounded before the op sees it goes through `jitter`: a table of rotations, a cache
    that the model allocated, or the result of an op that has no float64 kernel.
    """

    def __init__(self, jitter: Jitter) -> None:
        super().__init__()
        self._jitter = jitter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = identify(func), kwargs or {}
        is_of_weight = bool(args) and isinstance(args[0], nn.Parameter)
        if op.query:  # an RNN compares its input's dtype with its weight's
            answer = func(*args, **kwargs)
            return _WIDER.get(answer, answer) if is_of_weight and op.name == "dtype" else answer
        if op.name in ("grad", "backward"):  # a converted tensor would be outside the graph
            return func(*args, **kwargs)
        if op.name in _SELECTING:
            result = func(*args, **kwargs)
            return _each(result, lambda x: in_float64(x.detach())) if is_of_weight else result
        if op.in_place or kwargs.get("inplace") or kwargs.get("out") is not None:
            return self._write(func, op, (args, kwargs))
        if op.name in CASTS and args and isinstance(args[0], torch.Tensor):
            return self._cast(args[0], func(*args, **kwargs))
        args, kwargs = mapped((args, kwargs), (torch.Tensor, torch.dtype), self._widener(), False)
        try:
            result = func(*args, **kwargs)
        except RuntimeError:  # grouped matrix products have no float64 kernel
            args, kwargs = _each((args, kwargs), functools.partial(_cast_float, torch.float32))
            return _each(func(*args, **kwargs), lambda x: self._jitter(in_float64(x), x.dtype))
        return _each(result, in_float64)

    def _widener(self) -> Callable[[Any], Any]:
        @functools.cache  # attention treats `query is key` specially
        def widened(item: torch.Tensor | torch.dtype) -> torch.Tensor | torch.dtype:
            return _WIDER.get(item, item) if isinstance(item, torch.dtype) else self._operand(item)

        return widened

    def _operand(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter):  # a graph would keep every converted weight
            return in_float64(tensor.detach())
        is_table = tensor.dtype in _WIDER and tensor.ndim > 1  # a vector is alike at all positions
        return self._jitter(in_float64(tensor), tensor.dtype) if is_table else in_float64(tensor)

    def _cast(self, source: torch.Tensor, result: Any) -> Any:
        if not isinstance(result, torch.Tensor) or result.dtype not in _WIDER or result is source:
            return result
        return self._operand(source).to(result.device, _WIDER[result.dtype])

    def _write(self, func: Any, op: Op, arguments: Arguments) -> Any:
        """The tensor that is written to must stay itself, so the others take its dtype."""
        written = op.written(*arguments)
        if len(written) == 1 and written[0].is_floating_point():
            target = written[0]
            wide = target.dtype is torch.float64
            cast = self._operand if wide else functools.partial(_cast_float, target.dtype)
            arguments = _each(arguments, lambda x: x if x is target else cast(x))
        return func(*arguments[0], **arguments[1])


class JitterMode(TorchFunctionMode):
    """For a model that cannot run in float64: each op's result goes through `jitter`."""

    def __init__(self, jitter: Jitter) -> None:
        super().__init__()
        self._jitter = jitter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **(kwargs or {})), identify(func)
        if op.query or op.name in UNINITIALISED:
            return result
        given = {storage_key(x) for x in main_tensors((args, kwargs))}

        def moved(x: torch.Tensor) -> torch.Tensor:
            is_new = x.is_floating_point() and storage_key(x) not in given
            return self._jitter(x, x.dtype) if is_new else x

        return _each(result, moved)


def in_float64(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, unless it has a narrower floating-point dtype."""
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


def _cast_float(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _each(structure: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return mapped(structure, torch.Tensor, change, objects=False)
