"""Runs the rules about values before a CUDA kernel does.

The kernel checks with a device-side assert. That surfaces at some later op, and ends the process's
use of the GPU. So these few ops wait for their operands and are refused with an ordinary error.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import torch

from tensorscope.checks import rules as rules
from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.guard import guarded
from tensorscope.checks.registry import Call, apply, op_call, rules_for
from tensorscope.checks.rules.class_losses import CLASS_RANGE
from tensorscope.checks.rules.conditions import INDEX_RANGE
from tensorscope.checks.rules.losses import VALUE_RANGE
from tensorscope.checks.rules.masked_selection import SOURCE_COUNT
from tensorscope.checks.rules.placement import one_device
from tensorscope.checks.rules.sampling import WEIGHTS
from tensorscope.record.exceptions import message_of
from tensorscope.record.steps import Record, Step
from tensorscope.torch_compat import cuda
from tensorscope.torch_compat.global_state import grad_mode
from tensorscope.torch_compat.internals import is_wrapper_tensor, no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments, mapped
from tensorscope.tracing import tracer
from tensorscope.tracing.dataflow import describe

DEVICE_ASSERT = define("device-assert", "A CUDA kernel failed, and the GPU can no longer be used.")

_ASSERTING_DEVICE = "cuda"
_ASSERTED = {INDEX_RANGE, CLASS_RANGE, VALUE_RANGE, WEIGHTS, SOURCE_COUNT}
# Another library's op may share a name with one of torch's, and not its conditions.
_TORCHS_OWN = {"torch", "torch._tensor", "torch.nn.functional", "torch._C._nn", "torch._ops.aten"}
_MAX_COPIED = 1 << 28  # bytes, for a second opinion from the CPU
_FATAL = ("device-side assert triggered", "illegal memory access")


class OutOfRangeError(IndexError, RuntimeError):
    """Stands in for the error that torch raises on the CPU, which is one or the other."""


def check_before_kernel(step: Step, arguments: Arguments) -> None:
    """Raise if this op's kernel would assert."""
    for value in step.operands:
        if value.device.type == _ASSERTING_DEVICE:
            break
    else:
        return
    if step.op in ("getitem", "setitem") and not _has_indices(arguments[0][1]):
        return
    if (getattr(step.func, "__module__", None) or "torch") not in _TORCHS_OWN:
        return
    violation = None
    record = running.record if (running := tracer.active_tracer()) else Record()
    check = f"The check of {step.op} before its kernel"
    with guarded(record, check), no_torch_function(), unobserved(), grad_mode(False):
        violation = _violation(step.func, arguments)
    if violation is not None:
        raise OutOfRangeError(f"{step.op}: {violation.details}")


def fatal_error(error: BaseException) -> Violation | None:
    """The violation if the error is that of a CUDA kernel whose assert no rule foresaw."""
    kind = next((text for text in _FATAL if text in message_of(error)), None)
    if kind is None or not isinstance(error, RuntimeError):
        return None
    return DEVICE_ASSERT(
        f"CUDA reported this here: {kind}. Kernels run late, so it may be an earlier step's.",
        hint="Restart Python. Then trace on the CPU, or set CUDA_LAUNCH_BLOCKING=1 before "
        "importing torch, to see the step.",
    )


@contextmanager
def unless_device_failed() -> Iterator[None]:
    """For reading a device after the user's code has raised. That error is the one to tell."""
    try:
        yield
    except RuntimeError as error:
        if not fatal_error(error):
            raise


def _has_indices(item: Any) -> bool:
    """Numbers, slices and masks are checked on the host."""
    if isinstance(item, tuple):
        return any(type(x) is tuple or _has_indices(x) for x in item)
    if isinstance(item, torch.Tensor):
        with no_torch_function():
            return item.ndim > 0 and item.dtype not in (torch.bool, torch.uint8)
    return not (item is None or item is ... or isinstance(item, Integral | slice))


def _violation(func: Callable[..., Any], arguments: Arguments) -> Violation | None:
    call = op_call(func, arguments, describe, {})
    operands = call.all_operands()
    is_wrapped = any(is_wrapper_tensor(x.tensor) for x in operands)
    if is_wrapped or cuda.is_capturing() or any(one_device(call.op, operands)):
        return None
    if not all(x.is_readable for x in operands):
        return None  # under vmap, say. What cannot be judged is left to torch
    call = _as_the_kernel_reads(op_call(func, arguments, describe, {}))  # unnamed again
    found = (x for function in rules_for(call) for x in apply(function, call) or ())
    violation = next((x for x in found if x.check in _ASSERTED), None)
    if violation is None or sum(x.numel * x.dtype.itemsize for x in operands) > _MAX_COPIED:
        return violation
    return None if _passes_on_the_cpu(func, arguments) else violation


def _as_the_kernel_reads(call: Call) -> Call:
    """On CUDA any negative label ends a row's labels, and what follows is never looked at."""
    if call.op == "multilabel_margin_loss":
        scores, labels = call.args[:2]
        call.args = (scores, labels.masked_fill((labels < 0).cumsum(-1) > 0, -1))
    return call


def _passes_on_the_cpu(func: Callable[..., Any], arguments: Arguments) -> bool:
    """Torch has the last word on what is an error."""
    args, kwargs = mapped(arguments, torch.Tensor, lambda x: x.to("cpu", copy=True), objects=False)
    try:
        func(*args, **{key: x for key, x in kwargs.items() if key != "generator"})
    except Exception:
        return False
    return True


tracer.guards.append(check_before_kernel)
