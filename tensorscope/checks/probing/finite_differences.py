"""Holds the gradient that a backward gives for one argument against the slope of the forward."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from tensorscope.checks.probing.trials import TrialError

Forward = Callable[[torch.Tensor], torch.Tensor]  # the argument to all outputs, as one vector
Backward = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # with such a vector coming in

_TOLERANCE = 0.01  # a backward may use another approximation than its forward, as for GELU
_TRIALS = 3
_NUDGE = 0.01
_COARSEST = 0.05  # of the uncertainties that still allow an answer


class RoughError(TrialError):
    """The slope depends on the step, at every step that was tried."""


@dataclass(frozen=True)
class Slopes:
    """The derivatives of a random sum of the outputs along random directions.

    Attributes:
        analytic: By the backward, for each direction.
        numeric: By central differences.
        scale: How large such a derivative typically is.
        uncertainty: How far off the numeric ones may be, from curvature, kinks and rounding.
    """

    analytic: torch.Tensor
    numeric: torch.Tensor
    scale: float
    uncertainty: float

    @property
    def error(self) -> float:
        return _rms(self.analytic - self.numeric)

    @property
    def agree(self) -> bool:
        return self.error <= _TOLERANCE * self.scale + self.uncertainty

    @property
    def factor(self) -> float | None:
        """The number by which the backward is off, if it is one and the same throughout."""
        ratios = self.analytic / self.numeric
        is_constant = (ratios - ratios[0]).abs().max() <= _TOLERANCE * ratios[0].abs()
        return ratios[0].item() if is_constant else None


@dataclass(frozen=True)
class Differentiated:
    """A function of one tensor, with its backward, near the `point` that the model gave it."""

    forward: Forward
    backward: Backward
    point: torch.Tensor

    def slopes(self, steps: Sequence[float]) -> Slopes:
        """By the first of these relative steps at which the forward is smooth enough to tell.

        Raises:
            TrialError: If there is none, or the forward cannot be measured at all.
        """
        output = self.forward(self.point)
        if not output.isfinite().any():
            raise TrialError("its output is not finite")
        if not output.nan_to_num().allclose(self.forward(self.point).nan_to_num(), 1e-5, 1e-8):
            raise TrialError("its output differs between runs even from one seed")
        for step in steps:
            rows = torch.tensor([*self._trials(step)], dtype=torch.float64, device="cpu").T
            found = Slopes(rows[0], rows[1], _rms(rows[2]), _rms(rows[3]))
            # A slope of zero, as a softmax has for a shift, is rounding on both sides.
            is_flat = self.point.real.dtype is torch.float64 and found.scale <= 16 * _rms(rows[4])
            if is_flat and math.isfinite(found.error + found.uncertainty):
                return replace(found, uncertainty=math.inf)
            if found.uncertainty <= _COARSEST * found.scale:
                return found
        raise RoughError("its output is too rough for finite differences")

    def ignores_incoming(self) -> bool:
        """Whether the backward gives one gradient, not zero, whatever comes in."""
        generator, output = torch.Generator().manual_seed(0), self.forward(self.point)
        first, second = (self.backward(self.point, _normal(output, generator)) for _ in range(2))
        return bool(first.any()) and first.equal(second)

    def passes_through_a_clamp(self) -> bool:
        """Whether it limits values to a range, and its backward acts as if it did not. Beyond a
        limit it may pass only gradients of one sign, those that lead back inside.

        A lone limit of zero is a ReLU, whose backward must mask.
        """
        output, point = self.forward(self.point), self.point.flatten()
        if output.shape != point.shape or output.is_complex() or not output[output != point].any():
            return False
        incoming = _normal(output, torch.Generator().manual_seed(0))
        is_clamp = output.equal(point.clamp(output.min(), output.max()))
        ours, opposite = (self.backward(self.point, x).flatten() for x in (incoming, -incoming))
        both = (ours == incoming) & (opposite == -incoming)
        return is_clamp and bool((both | (output != point) & (ours - opposite == incoming)).all())

    def jumps(self) -> bool:
        """Whether the forward is discontinuous, as a quantiser is.

        A line is halved again and again, keeping the half over which the output changes more. At
        a jump that change stays as it is. Elsewhere it halves too, or grows, as at a pole.
        """
        direction = self._direction(self._size(), torch.Generator().manual_seed(0))
        ends, changes = [0.0, 2.0], []
        outputs = [self.forward(self.point + x * direction) for x in ends]
        is_finite = outputs[0].isfinite()
        largest = max(x[is_finite].abs().max().item() for x in outputs)
        for _ in range(16):
            middle = sum(ends) / 2
            output = self.forward(self.point + middle * direction)
            left, right = ((output - x)[is_finite].abs().max().item() for x in outputs)
            if not math.isfinite(left + right):
                return False
            side = int(left > right)
            ends[side], outputs[side] = middle, output
            changes.append(max(left, right))
        return 0 < max(changes[-4:]) < min(1.25 * min(changes[-4:]), 4 * largest)

    def _trials(self, step: float) -> Iterator[tuple[float, ...]]:
        """The two slopes, their scale and uncertainty, and rounding's share of that."""
        generator = torch.Generator().manual_seed(0)
        for _ in range(_TRIALS):
            point = self._nudged(generator)
            direction = self._direction(point.abs(), generator)
            outputs = [self.forward(point + x * step * direction) for x in (1, 0.5, -0.5, -1)]
            ahead, central, behind = (
                (outputs[i] - outputs[i + 1]) / (width * step)
                for i, width in enumerate((0.5, 1, 0.5))
            )
            rounding = torch.finfo(point.dtype).eps * outputs[0].abs() / step
            # An element whose slope changes within the step has a kink there, and is left out.
            change = (ahead - central).abs() + (behind - central).abs()
            is_smooth = change <= _COARSEST * central.abs() + 32 * rounding
            incoming = _normal(outputs[0], generator).where(is_smooth, 0)
            numeric = _products(incoming, central)
            analytic = _products(direction, self.backward(point, incoming))
            scale = max(numeric.norm().item(), analytic.nan_to_num(0, 0, 0).norm().item())
            curved, rounded = (
                _products(incoming.abs(), x).norm().item() for x in (change, rounding)
            )
            is_rough = 2 * is_smooth.sum() < outputs[0].isfinite().sum()
            uncertainty = math.inf if is_rough else curved + 4 * rounded
            yield analytic.sum().item(), numeric.sum().item(), scale, uncertainty, rounded

    def _nudged(self, generator: torch.Generator) -> torch.Tensor:
        """Off any kink or tie that it lies on exactly, and inwards, so that it stays valid."""
        uniform = torch.rand(self.point.shape, generator=generator, device="cpu")
        shares = _NUDGE * self._like_point(uniform)
        return torch.where(self.point == 0, shares * self._size(), self.point * (1 - shares))

    def _direction(self, size: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        direction = self._like_point(_normal(self.point, generator)) * size
        return direction.where(self.point.isfinite(), 0)

    def _size(self) -> torch.Tensor:
        sizes = self.point.abs()
        sizes = sizes[sizes.isfinite() & (sizes != 0)]
        return sizes.median() if len(sizes) else sizes.new_ones(())

    def _like_point(self, values: torch.Tensor) -> torch.Tensor:
        """A symmetric matrix has to stay so, since a forward may read just one triangle."""
        point = self.point
        values = values.to(point)
        is_square = point.ndim > 1 and point.shape[-1] == point.shape[-2]
        return (values + values.mT) / 2 if is_square and point.allclose(point.mT) else values


def _normal(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    values = torch.randn(like.shape, generator=generator, dtype=like.dtype, device="cpu")
    return values.to(like.device)


def _products(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The terms of a real inner product. A weight of zero hides a NaN."""
    return (weights.conj() * values).where(weights != 0, 0).real.flatten().cpu().double()


def _rms(values: torch.Tensor) -> float:
    return values.square().mean().sqrt().item()
