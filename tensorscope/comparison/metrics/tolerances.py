"""The default tolerance at each activation, from the precision of the arithmetic that led to it."""

import torch

from tensorscope.comparison.metrics.channels import channels_of
from tensorscope.comparison.metrics.distance import Distance, Tolerance, magnitude
from tensorscope.comparison.op_kinds import family, only_moves
from tensorscope.comparison.outline import Activation, Rounding, RunOutline
from tensorscope.record.masks import may_be_mask

DEFAULT_RTOL = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 2e-2,
    torch.bfloat16: 1e-1,
}
_FLOAT8 = 0.25
_INTEGER_RTOL = {16: 1e-3, 8: 0.1}  # by bits
_FEWER_BITS = 0.4
_DRIFT = 10  # times the default tolerance
_OUTLIER = 100  # times the default tolerance, in a single element
_SHIFT = 0.25  # of the default tolerance, for an offset: rounding averages out in a mean
_SUMS = ("add", "sub", "rsub", "sum", "mean")
_CANCELLED = 0.01  # a sum this much smaller than its terms is judged at their scale


class Tolerances:
    """How far each pair may be apart. An `rtol` or `atol` of None stands for the default."""

    def __init__(
        self, runs: tuple[RunOutline, RunOutline], rtol: float | None, atol: float | None
    ) -> None:
        self._rtol, self._atol = rtol, atol
        self._is_default = rtol is None and atol is None
        self._carried: dict[Activation, float] = {}
        self._least_scale: dict[Activation, float] = {}
        self._inexact: set[Activation] = set()  # onnxruntime's sigmoids, and their views
        self._outputs = set(runs[0].root.outputs.values())
        for run in runs:
            self._propagate(run)

    def between(self, reference: Activation, candidate: Activation) -> Tolerance:
        default = self.default(reference, candidate)
        rtol = default.rtol if self._rtol is None else self._rtol
        shift = _SHIFT if self._rtol is None else 1.0
        channels = channels_of(reference)
        # Inside a model, a term such as `1 + small` may rightly lose what varies in it.
        is_result = reference in self._outputs and channels != "alike"
        keeps_parts = is_result and self.default(reference).rtol < default.rtol
        return Tolerance(
            rtol, self._atol, default.least_scale, channels, shift, keeps_parts=keeps_parts
        )

    def default(self, *activations: Activation) -> Tolerance:
        own = max(_default(x.dtype) for x in activations)  # zero for integers, which must be equal
        rtol = own and max(own, *(self._carried.get(x, 0.0) for x in activations))
        least = self._least_scale.get(activations[0], 0.0)
        is_inexact = not self._inexact.isdisjoint(activations)
        return Tolerance(rtol, None, max(least, _CANCELLED) if is_inexact else least)

    def exceeds_drift(self, distance: Distance) -> bool:
        """Whether an output is further off than the rounding of a whole model can put it. A
        tolerance that the user gave holds as it stands."""
        is_far = distance.felt_error > min(_DRIFT * distance.rtol, 0.5)
        return distance.fails and (is_far or not self._is_default)

    def exceeds_rounding(self, distance: Distance) -> bool:
        """Whether one model's output changes by more than another order of its sums can explain:
        as a whole by more than the tolerance, or in some element by far more."""
        has_outlier = distance.passing_rtol > min(_OUTLIER * distance.rtol, 1.0)
        is_far = distance.felt_error > distance.rtol or has_outlier
        return distance.fails and (is_far or not self._is_default)

    def _propagate(self, run: RunOutline) -> None:
        """Arithmetic in a low precision loosens all that follows, and so does a cast to a
        precision that the model computes in. A stray cast there and back does not, so it is found.
        """
        in_use = {y.dtype for x in run.operations if not only_moves(x) for y in x.outputs}
        for operation in run.operations:
            inputs, moves = operation.inputs, only_moves(operation)
            dtypes = [x.dtype for x in operation.weights]
            dtypes += [x.dtype for x in inputs if x.producer is None]
            dtypes += [x.dtype for x in operation.outputs if x.dtype in in_use]
            dtypes += [torch.float16] * operation.tensor_cores
            rtols = [*map(_default, dtypes), *(self._carried.get(x, 0.0) for x in inputs)]
            rtols += map(_quantised_rtol, operation.roundings)
            scales = [self._least_scale.get(x, 0.0) for x in inputs[:1] if moves]
            if family(operation.name) in _SUMS:
                scales = [_CANCELLED * _size(x) for x in inputs]
            # onnxruntime's sigmoid is 0.5 plus a fraction, which cancel for a small result.
            is_sigmoid = run.is_onnx and operation.name == "Sigmoid"
            if is_sigmoid or (moves and not self._inexact.isdisjoint(inputs[:1])):
                self._inexact.update(operation.outputs)
            for activation in operation.outputs:
                if activation.dtype.is_floating_point or activation.dtype.is_complex:
                    self._carried[activation] = max(rtols, default=0.0)
                    self._least_scale[activation] = max(scales, default=0.0)
        # An array or a Python number that is returned may come from any of the ops.
        carried = (self._carried.get(y, 0.0) for x in run.operations for y in x.outputs)
        loosest = max(carried, default=0.0)
        for output in run.root.outputs.values():
            if output.producer is None and output not in run.inputs.values():
                self._carried[output] = loosest


def _default(dtype: torch.dtype) -> float:
    return DEFAULT_RTOL.get(dtype, _FLOAT8 if dtype.is_floating_point else 0.0)


def _quantised_rtol(rounding: Rounding) -> float:
    if "float" in rounding.format and rounding.bits >= 8:
        return _FLOAT8 if rounding.bits == 8 else DEFAULT_RTOL[torch.float16]
    return _INTEGER_RTOL.get(rounding.bits, _FEWER_BITS)


def _size(activation: Activation) -> float:
    is_mask = activation.stats is not None and may_be_mask(activation.stats.min)
    return 0.0 if is_mask else magnitude(activation.stats)
