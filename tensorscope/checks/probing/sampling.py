"""Tells the random draws that a model is meant to make, and gives a second run the same ones."""

import ast
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from tensorscope.checks.probing.fingerprints import place_of
from tensorscope.record.op_traits import (
    CASTS,
    CONCATENATIONS,
    GATHERS,
    REARRANGING,
    draws_random_numbers,
)
from tensorscope.record.steps import Record, Step, Value
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.source import expression
from tensorscope.tracing.tracer import Tracer

_NORMAL = frozenset({"randn", "randn_like", "normal_", "normal"})
_UNIFORM = frozenset({"rand", "rand_like", "uniform_"})
_SAMPLERS = frozenset({"multinomial", "gumbel_softmax", "exponential_"})
_PARAMETERISED = frozenset({"normal", "bernoulli", "poisson", "binomial"})
_NEARBY = 8  # steps
_LAYERS = ("linear", "conv")
_HANDING_ON = REARRANGING | CASTS | {"expand", "expand_as", "clamp", "clamp_", "requires_grad_"}


def meant_draws(record: Record) -> list[Step]:
    """The steps that sample from a distribution that the model has worked out, or draw a latent.

    Dropout, noise of a fixed size, and random weights or first states are not among them.
    """
    draws = [x for x in record.steps if draws_random_numbers(x.op) or "_sample_" in x.op]
    if not draws:
        return []
    uses = _Uses(record)
    noised = {y for x in draws if (level := uses.noise_level(x)) for y in (x, level)}
    return [x for x in draws if x in noised or uses.is_meant(x)]


def samples_with_numpy(step: Step, record: Record) -> bool:
    """Whether this step takes in an array that is the noise in `mean + std * noise`."""
    return _Uses(record).is_converted_noise(step)


class _Uses:
    """Follows a draw to the arithmetic that it goes into."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._readers: dict[Value, list[Step]] = defaultdict(list)
        self._computed: set[int | None] = set()  # from elements of tensors from outside
        for step in record.steps:
            for value in step.operands:
                self._readers[value].append(step)
            is_new = step.op.endswith("_like") or step.op.startswith("new")
            if not is_new and any(map(self._is_computed, step.operands)):
                self._computed.add(step.index)

    def is_meant(self, draw: Step) -> bool:
        if draw.op in _SAMPLERS or _is_of_a_distribution(draw):
            return True
        if draw.op in _PARAMETERISED and self._has_computed_parameters(draw):
            return True
        uses = list(self._uses(draw))
        if draw.op in _UNIFORM and any(_is(x, "log") or self._is_coin(x, y) for x, y in uses):
            return True
        if draw.op in _NORMAL and any(self._is_reparameterised(*x) for x in uses):
            return True
        return draw.op in _NORMAL | _UNIFORM and any(self._is_latent(*x) for x in uses)

    def noise_level(self, draw: Step) -> Step | None:
        """The draw that decides how much of this noise is added, as a diffusion's timestep does."""
        for use, noise in self._uses(draw) if draw.op in _NORMAL else ():
            value = next((x for x in use.operands if x is not noise), noise)
            while _is(use, "mul") and value is not noise and (step := self._record.producer(value)):
                if step.op == "randint" or step.op in _UNIFORM:
                    return step
                if not step.operands or (len(step.operands) > 1 and step.op not in GATHERS):
                    break
                value = step.operands[-1]
        return None

    def _is_computed(self, value: Value) -> bool:
        return value.step is None or value.step in self._computed

    def _has_computed_parameters(self, draw: Step) -> bool:
        """For `normal`, the spread: `normal(x, 0.1)` is noise."""
        parameter = draw.argument(1, "std") if draw.op == "normal" else draw.argument(0, "input")
        return isinstance(parameter, Value) and self._is_computed(parameter)

    def _uses(self, step: Step) -> Iterator[tuple[Step, Value]]:
        """Each step that reads the result, past views, casts and arithmetic with a number."""
        for value in step.outputs:
            yield from self._uses_of(value if self._readers[value] else self._rewrapped(step))

    def _uses_of(self, value: Value) -> Iterator[tuple[Step, Value]]:
        for reader in self._readers[value]:
            is_with_number = len(reader.operands) == 1 and _is(reader, "add", "sub", "mul")
            if reader.op in _HANDING_ON or is_with_number:
                yield from self._uses(reader) if reader.operands[0] is value else ()
            else:
                yield reader, value

    def _rewrapped(self, step: Step) -> Value:
        """`Variable(x)` is no op, so `x` goes unread, and a tensor from nowhere takes its place."""
        made, later = step.outputs[0], self._record.steps[step.index + 1 :][:_NEARBY]
        unknown = (x for reader in later for x in reader.operands if _is_from_nowhere(x))
        return next((x for x in unknown if (x.shape, x.dtype) == (made.shape, made.dtype)), made)

    def is_converted_noise(self, step: Step) -> bool:
        uses = [
            x for value in filter(_is_from_nowhere, step.operands) for x in self._uses_of(value)
        ]
        uses += self._uses(step) if step.op in ("tensor", "as_tensor") else ()
        return any(self._is_reparameterised(*x) for x in uses)

    def _is_coin(self, use: Step, noise: Value) -> bool:
        """`noise < p`, with a `p` that a step has computed. A dropout's is a number or a buffer."""
        others = [x for x in use.operands if x is not noise]
        return _is(use, "lt", "le", "gt", "ge") and any(x.step in self._computed for x in others)

    def _is_reparameterised(self, use: Step, noise: Value) -> bool:
        """`mean + std * noise`, where the std is not just the mean scaled."""
        others = [x for x in use.operands if x is not noise]
        if _is(use, "addcmul"):
            return all(map(self._is_computed, others))
        if not (
            _is(use, "mul", "matmul", "bmm", "einsum") and others and self._is_computed(others[0])
        ):
            return False
        if not (_is(use, "mul") or _is_covariance_factor(others[0], noise)):
            return False
        spread = self._source(others[0])
        return any(
            _is(later, "add") and all(self._source(x) is not spread for x in later.operands)
            for later, _ in self._uses(use)
        )

    def _source(self, value: Value) -> Value:
        """What a value is a multiple or a statistic of."""
        while (step := self._record.producer(value)) and len(step.operands) == 1:
            if not (step.op in _HANDING_ON or _is(step, "mul", "div", "abs", "std", "norm")):
                break
            value = step.operands[0]
        return value

    def _is_latent(self, use: Step, noise: Value) -> bool:
        """It is a layer's input, as in a GAN's generator, alone or beside a condition."""
        if use.op in CONCATENATIONS:
            rank = len(noise.shape or ())
            is_beside = rank != 3 or use.argument(1, "dim") in (-1, 2)  # else it is a token
            return is_beside and any(self._is_latent(*x) for x in self._uses(use))
        return use.op.startswith(_LAYERS) and use.operands[0] is noise


def _is_from_nowhere(value: Value) -> bool:
    return value.step is None and not value.origin


def _is(step: Step, *ops: str) -> bool:
    return step.op.rstrip("_") in ops


def _is_covariance_factor(matrix: Value, noise: Value) -> bool:
    """Square, and given vectors. A random matrix that is given the data is a random weight."""
    shape, drawn = matrix.shape or (), noise.shape or ()
    is_vectors = len(drawn) < len(shape) or 1 in drawn[-2:]
    return len(shape) > 1 and shape[-1] == shape[-2] and is_vectors


def _is_of_a_distribution(draw: Step) -> bool:
    """`torch.distributions` is torch's own code, so the site is the call of its method."""
    call = expression(draw.site)
    return isinstance(call, ast.Call) and getattr(call.func, "attr", "") in ("sample", "rsample")


class SameDraws:
    """Makes observers for two runs, so that these draws give both the same numbers."""

    def __init__(self, draws: Sequence[Step], numpy: bool = False) -> None:
        """With `numpy`, so does NumPy's global generator."""
        self._places, self.numpy = frozenset(map(place_of, draws)), numpy

    def observers(self) -> tuple[Observer, Observer]:
        states: dict[Hashable, deque[Callable[[], object]]] = {x: deque() for x in self._places}
        return _DrawNoter(states), _DrawRepeater(states)


class _DrawNoter(Observer):
    def __init__(self, states: dict[Hashable, deque[Callable[[], object]]]) -> None:
        self._states = states

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if (states := self._states.get(place_of(step))) is not None:
            states.append(_restorer(arguments))


class _DrawRepeater(Observer):
    """The generator is then set forward again, so that other draws still differ."""

    def __init__(self, states: dict[Hashable, deque[Callable[[], object]]]) -> None:
        self._states = states
        self._after: list[Callable[[], object]] = []

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if states := self._states.get(place_of(step)):
            self._after.append(_restorer(arguments))
            states.popleft()()

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        while self._after:
            self._after.pop()()
        return result


def _restorer(arguments: Arguments) -> Callable[[], object]:
    """It sets the generator of this call back to where it is now."""
    if isinstance(generator := arguments[1].get("generator"), torch.Generator):
        return functools.partial(generator.set_state, generator.get_state())
    return RngState.now().restore
