"""One step of an optimizer. The inputs are all the weights, all the gradients, then each state."""

from collections.abc import Callable, Sequence

import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol

_TRAINING = "ai.onnx.preview.training"


@operator("Adagrad", domain=_TRAINING)
def adagrad(node: OpNode, rate: Symbol, count: Symbol, *tensors: Symbol) -> list[Symbol]:
    options = {"decay": node["decay_factor"], "eps": node["epsilon"]}
    return _steps(node, adagrad_step, rate, count, tensors, 1, options)


@operator("Momentum", domain=_TRAINING)
def momentum(node: OpNode, rate: Symbol, count: Symbol, *tensors: Symbol) -> list[Symbol]:
    if node["mode"] not in ("standard", "nesterov"):
        node.refuse(f"with mode {node['mode']!r}")
    options = {"alpha": node["alpha"], "beta": node["beta"], "nesterov": node["mode"] == "nesterov"}
    return _steps(node, momentum_step, rate, count, tensors, 1, options)


@operator("Adam", domain=_TRAINING)
def adam(node: OpNode, rate: Symbol, count: Symbol, *tensors: Symbol) -> list[Symbol]:
    options = {"alpha": node["alpha"], "beta": node["beta"], "eps": node["epsilon"]}
    options["shrink"] = node["norm_coefficient_post"]
    return _steps(node, adam_step, rate, count, tensors, 2, options)


def _steps(
    node: OpNode,
    step: Callable[..., tuple[torch.Tensor, ...]],
    rate: Symbol,
    count: Symbol,
    tensors: Sequence[Symbol],
    states: int,
    options: dict[str, float],
) -> list[Symbol]:
    weights, rest = divmod(len(tensors), states + 2)
    if rest:
        node.refuse(f"with {len(tensors) + 2} inputs")
    results = []
    for index in range(weights):
        x, gradient, *state = tensors[index::weights]
        regularized = node.let(f"{gradient} + {node.literal(node['norm_coefficient'])} * {x}")
        call = node.call(step, rate, count.item(), x, regularized, *state, **options)
        results.append(node.unpack(call, states + 1))
    return [value for kind in zip(*results, strict=True) for value in kind]


def adagrad_step(
    rate: torch.Tensor,
    count: int,
    x: torch.Tensor,
    gradient: torch.Tensor,
    squares: torch.Tensor,
    decay: float,
    eps: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new weight and sum of squared gradients."""
    squares = squares + gradient.square()
    return x - rate / (1 + count * decay) * gradient / (squares.sqrt() + eps), squares


def momentum_step(
    rate: torch.Tensor,
    count: int,
    x: torch.Tensor,
    gradient: torch.Tensor,
    velocity: torch.Tensor,
    alpha: float,
    beta: float,
    nesterov: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new weight and velocity."""
    velocity = alpha * velocity + (beta if count > 0 else 1) * gradient
    return x - rate * (gradient + alpha * velocity if nesterov else velocity), velocity


def adam_step(
    rate: torch.Tensor,
    count: int,
    x: torch.Tensor,
    gradient: torch.Tensor,
    mean: torch.Tensor,
    squares: torch.Tensor,
    alpha: float,
    beta: float,
    eps: float,
    shrink: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The new weight and running means of the gradient and of its square."""
    mean = alpha * mean + (1 - alpha) * gradient
    squares = beta * squares + (1 - beta) * gradient.square()
    if count > 0:
        rate = rate * (1 - beta**count) ** 0.5 / (1 - alpha**count)
    return (1 - shrink) * (x - rate * mean / (squares.sqrt() + eps)), mean, squares
