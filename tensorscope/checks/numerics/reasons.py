"""Why an op gave NaN or inf, judged from the op and its operands at the first bad position."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tensorscope.record.notation import dtype_text, number_text
from tensorscope.record.steps import Step

_LOGS = {"log", "log2", "log10", "xlogy"}
_BOUNDED = {"acos": "-1 to 1", "asin": "-1 to 1", "arccos": "-1 to 1", "arcsin": "-1 to 1"}
_BOUNDED |= {"atanh": "-1 to 1", "erfinv": "-1 to 1", "logit": "0 to 1", "acosh": "1 upwards"}
_BOUNDED |= {"log1p": "-1 upwards"}
_POLES = {"lgamma", "digamma", "gammaln", "ndtri", "logdet", "slogdet", "entr", "tan"}
_DIVISIONS = {"div", "divide", "true_divide", "floor_divide", "remainder", "fmod", "addcdiv"}


class Reason(NamedTuple):
    """Why an op gave NaN or inf, as a clause, and what to try."""

    text: str
    hint: str = ""
    overflow: bool = False  # the true result is finite, but the dtype cannot hold it
    operand: int | None = None  # the index of the one at fault, if the reason singles one out


def reason(step: Step, result: float, samples: Sequence[float | None], masked: bool) -> Reason:
    """Say why a step gave NaN or inf.

    Args:
        step: The step.
        result: Its first non-finite element.
        samples: Its arguments there, in written order, None where one was overwritten.
        masked: Whether an operand held infinite constants.
    """
    op, is_nan = step.op.rstrip("_"), math.isnan(result)
    if masked and op != "scaled_dot_product_attention":  # which gives 0 for a masked row
        return _from_mask(op, is_nan)
    if op == "grad":
        return Reason("the backward pass computed it", "`trace.backward(loss)` names the op.")
    if any(isinstance(x, float) and math.isnan(x) for x in (*step.args, *step.kwargs.values())):
        return Reason("it was given the constant NaN")
    if found := _outside_domain(op, is_nan, samples):
        return found
    if is_nan and (found := _nothing_to_average(step)):
        return found
    dtype = step.outputs[0].dtype
    if not is_nan:
        return _overflow(op, dtype, "the result")
    if op == "batch_norm" and not step.kwargs.get("training"):
        return Reason("the running variance may be negative")
    if dtype.itemsize <= 2:
        return _overflow(op, dtype, "an intermediate result")
    return Reason(
        "its operands were finite, so an undefined operation or an overflow happened inside it"
    )


def _from_mask(op: str, is_nan: bool) -> Reason:
    if re.search("softmax|attention|encoder_layer", op) and is_nan:
        return Reason(
            "a fully masked row, which leaves nothing to attend to",
            "Leave each row one open position, or mask with `torch.finfo(dtype).min`.",
        )
    if not is_nan or op == "cross_entropy":
        return Reason("the target has weight on a class that was masked with an infinite constant")
    if op in ("matmul", "linear", "bmm", "einsum") or "conv" in op:
        return Reason(
            "an infinite constant entered a sum of products",
            "Replace the infinities before this op, or mask with a finite number.",
        )
    if op == "mul":
        return Reason(
            "0 times an infinite constant", "Apply the mask with `masked_fill` or `where`."
        )
    if op in ("add", "sub", "rsub"):
        return Reason("inf - inf, between masked values")
    return Reason("an infinite constant took part in arithmetic")


def _outside_domain(op: str, is_nan: bool, samples: Sequence[float | None]) -> Reason | None:
    floor = "Keep the operand above 0, as with `clamp_min`."
    if op in _LOGS:
        return Reason("the log of a negative number") if is_nan else Reason("the log of 0", floor)
    if op in ("sqrt", "rsqrt") and is_nan:
        return Reason(
            "the root of a negative number", "If rounding made it so, use `clamp_min(0)`."
        )
    if op in _BOUNDED:
        text = f"{op} is defined from {_BOUNDED[op]}" if is_nan else f"{op} is infinite there"
        return Reason(text, "Clamp the operand to just inside its range.")
    if op in ("rsqrt", "reciprocal") and not samples[0]:
        return Reason("division by 0", floor)
    if op in _DIVISIONS and samples[-1:] == [0]:
        text = "0/0" if is_nan and op not in ("remainder", "fmod") else "division by 0"
        return Reason(text, "Add a small epsilon to the divisor, one that its dtype can hold.")
    if op in ("pow", "float_power") and is_nan:
        return Reason("a negative number to a fractional power")
    if op in ("pow", "float_power") and not samples[0] and (samples[-1] or 0) < 0:
        return Reason("0 to a negative power", floor)
    if op == "normalize" and is_nan:
        return Reason("0/0 for a vector of zeros", "Pass an `eps` that the dtype can hold.")
    if op == "kl_div" and is_nan:
        return Reason(
            "the log of a negative target", "For log-probabilities, set `log_target=True`."
        )
    return Reason(f"{op} is infinite or undefined there") if op in _POLES else None


def _nothing_to_average(step: Step) -> Reason | None:
    if step.operands and not step.operands[0].numel:
        return Reason("the mean of no elements", "Handle the empty case before this line.")
    if re.match("std|var|cov", step.op):
        return Reason("the unbiased variance of a single element", "Pass `correction=0`.")
    if step.op in ("cross_entropy", "nll_loss"):
        return Reason("0/0, a mean over no targets: all are ignored or have weight 0")
    return None


def _overflow(op: str, dtype: torch.dtype, what: str) -> Reason:
    limit = number_text(torch.finfo(dtype).max)
    hint = ""
    if dtype == torch.float16:
        hint = "Compute this part in float32 or bfloat16, which have the range."
    elif op == "exp":
        hint = "Subtract the maximum first, or use `softmax`, `logsumexp` or `softplus`."
    return Reason(
        f"{what} is beyond the range of {dtype_text(dtype)}, ±{limit}", hint, overflow=True
    )
