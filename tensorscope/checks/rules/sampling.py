"""Drawing at random from a table of weights."""

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Operand, Size, Values
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import first_outside, has_rank, is_floating
from tensorscope.checks.rules.layer_conditions import is_positive

WEIGHTS = define(
    "sampling-weights", "Weights to draw from must be finite, not negative, and not all 0."
)
COUNT = define("sampling-count", "Without replacement, each choice can be drawn only once.")


@rule("multinomial")
def multinomial(input: Operand, num_samples: int, replacement: bool = False) -> Violations:
    wrong = [*has_rank(input, 1, 2), *is_floating(input), *is_positive(num_samples=num_samples)]
    if wrong:
        yield from wrong
        return
    if not replacement and num_samples > input.shape[-1]:
        yield COUNT(
            f"{input.is_shape}, so `num_samples` can be at most {input.shape[-1]}; "
            f"got {num_samples}.",
            Size(input, -1),
        )
    most = torch.finfo(input.dtype).max
    if found := first_outside(input, 0, most):
        is_negative = bool(input.elements.min() < 0)
        hint = "If these are logits, apply `softmax` first." if is_negative else ""
        suspects = [Values(input, 0, most)] if is_negative else []
        yield WEIGHTS(f"{found}; expected finite weights of at least 0.", *suspects, hint=hint)
    elif input.device.type != "meta" and not input.elements.any(-1).all():
        yield WEIGHTS(f"{input} has a row in which every weight is 0.")
