"""RNN, GRU and LSTM: by torch's own kernels where they fit, and else step by step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.sliding import non_default

_DEFAULT_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}
ACTIVATIONS = {
    "relu": (),
    "tanh": (),
    "sigmoid": (),
    "softsign": (),
    "softplus": (),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
    "affine": (1.0, 0.0),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
}
"""The activations, and the defaults of the alpha and beta that each takes."""


@operator("RNN", "GRU", "LSTM")
def recurrent(
    node: OpNode,
    x: Symbol,
    w: Symbol,
    r: Symbol,
    bias: Symbol | None = None,
    lengths: Symbol | None = None,
    h: Symbol | None = None,
    c: Symbol | None = None,
    peepholes: Symbol | None = None,
) -> Sequence[Symbol | str]:
    cell = node.op_type
    activations, options = read_variants(node, cell, lengths, peepholes)
    swap = ".transpose(0, 1)" if node.get("layout") else ""
    states = [state and Code(f"{state}{swap}") for state in ([h, c] if cell == "LSTM" else [h])]
    arguments = cell, Code(f"{x}{swap}"), w, r, bias, states
    if options or activations != [(name,) for name in _DEFAULT_ACTIVATIONS[cell]] * _directions(
        node
    ):
        call = node.call(recur_by_steps, *arguments, activations, **options)
    else:
        call = node.call(recur, *arguments)
    y, *finals = node.unpack(call, 1 + len(states))
    if swap:
        return f"{y}.permute(2, 0, 1, 3)", *(f"{final}{swap}" for final in finals)
    return y, *finals


def read_variants(
    node: OpNode, cell: str, lengths: Symbol | None, peepholes: Symbol | None
) -> tuple[list[tuple[str | float, ...]], dict[str, object]]:
    """The activations and the other arguments of `recur_by_steps`."""
    return _activations(node, cell), non_default(
        lengths=(lengths, None),
        peepholes=(peepholes, None),
        clip=(node.get("clip"), None),
        coupled=(bool(node.get("input_forget")), False),
        reset_first=(not node.get("linear_before_reset", 1), False),
        reverse=(node.get("direction") == "reverse", False),
    )


def _directions(node: OpNode) -> int:
    direction = node.get("direction", "forward")
    if direction not in ("forward", "reverse", "bidirectional"):
        node.refuse(f"with direction {direction!r}")
    return 2 if direction == "bidirectional" else 1


def _activations(node: OpNode, cell: str) -> list[tuple[str | float, ...]]:
    """Each activation's name and parameters. One that takes no alpha or beta uses none up."""
    usual = _DEFAULT_ACTIVATIONS[cell] * _directions(node)
    names = [name.lower() for name in node.get("activations") or usual][: len(usual)]
    if len(names) < len(usual) or not ACTIVATIONS.keys() >= set(names):
        node.refuse(f"with the activations {names}")
    given = iter(node.get("activation_alpha", [])), iter(node.get("activation_beta", []))
    return [(name, *map(next, given, ACTIVATIONS[name])) for name in names]


def recur(
    cell: str,
    x: torch.Tensor,
    w: torch.Tensor,
    r: torch.Tensor,
    bias: torch.Tensor | None,
    initial: list[torch.Tensor | None],
) -> tuple[torch.Tensor, ...]:
    """What nn.RNN, nn.GRU or nn.LSTM computes, with weights and results laid out as in ONNX."""
    directions, _, hidden = r.shape
    gates = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}[cell]
    weights = [
        torch.cat([weight[direction].split(hidden)[gate] for gate in gates])
        for direction in range(directions)
        for weight in [w, r, *([] if bias is None else bias.chunk(2, 1))]
    ]
    states = [x.new_zeros(directions, x.shape[1], hidden) if s is None else s for s in initial]
    states = [state.contiguous() for state in states]
    # One layer and no dropout. cuDNN keeps what a backward pass needs only in training.
    options = weights, bias is not None, 1, 0.0, torch.is_grad_enabled(), directions == 2, False
    if cell == "LSTM":
        y, *finals = torch.lstm(x, states, *options)
    else:
        y, *finals = (torch.gru if cell == "GRU" else torch.rnn_tanh)(x, states[0], *options)
    return y.unflatten(2, (directions, hidden)).transpose(1, 2), *finals


def recur_by_steps(
    cell: str,
    x: torch.Tensor,
    w: torch.Tensor,
    r: torch.Tensor,
    bias: torch.Tensor | None,
    initial: list[torch.Tensor | None],
    activations: list[tuple[Any, ...]],
    lengths: torch.Tensor | None = None,
    peepholes: torch.Tensor | None = None,
    clip: float | None = None,
    coupled: bool = False,
    reset_first: bool = False,
    reverse: bool = False,
    linear: Callable[..., torch.Tensor] = F.linear,
) -> tuple[torch.Tensor, ...]:
    """An RNN, GRU or LSTM with the variants that torch's kernels lack."""
    (directions, width, hidden), results = r.shape, []
    bias = x.new_zeros(directions, 2 * width) if bias is None else bias
    for side in range(directions):
        count = len(activations) // directions
        own = activations[side * count : (side + 1) * count]
        gates = [clipped(named_activation(*named), clip) for named in own[:2]]
        inputs, recurrence = linear(x, w[side], bias[side, :width]), (r[side], bias[side, width:])
        state = [x.new_zeros(x.shape[1], hidden) if s is None else s[side] for s in initial]
        ys = [state[0]] * len(x)
        for time in range(len(x))[:: -1 if reverse or side else 1]:
            if cell == "GRU":
                new = [gru_step(inputs[time], state[0], *recurrence, gates, reset_first)]
            elif cell == "RNN":
                new = [gates[0](inputs[time] + linear(state[0], *recurrence))]
            else:
                sums = inputs[time] + linear(state[0], *recurrence)
                peeps = None if peepholes is None else peepholes[side]
                new = lstm_step(sums, state[1], peeps, [*gates, named_activation(*own[2])], coupled)
            ys[time] = new[0]
            if lengths is not None:
                goes_on = (time < lengths)[:, None]
                ys[time] = new[0].where(goes_on, 0)
                new = [now.where(goes_on, old) for now, old in zip(new, state, strict=True)]
            state = new
        if lengths is not None:
            state = [final.where(lengths[:, None] > 0, 0) for final in state]
        results.append([torch.stack(ys), *state])
    y, *finals = [torch.stack(sides) for sides in zip(*results, strict=True)]
    return y.transpose(0, 1), *finals


def gru_step(
    inputs: torch.Tensor,
    h: torch.Tensor,
    r: torch.Tensor,
    bias: torch.Tensor,
    gates: list[Callable[[torch.Tensor], torch.Tensor]],
    reset_first: bool,
) -> torch.Tensor:
    """The next hidden state of a GRU."""
    cut = 2 * h.shape[1]
    update, reset = gates[0](inputs[:, :cut] + F.linear(h, r[:cut], bias[:cut])).chunk(2, 1)
    if reset_first:
        memory = F.linear(reset * h, r[cut:], bias[cut:])
    else:
        memory = reset * F.linear(h, r[cut:], bias[cut:])
    return torch.lerp(gates[1](inputs[:, cut:] + memory), h, update)


def lstm_step(
    sums: torch.Tensor,
    c: torch.Tensor,
    peepholes: torch.Tensor | None,
    gates: list[Callable[[torch.Tensor], torch.Tensor]],
    coupled: bool,
) -> list[torch.Tensor]:
    """The next hidden state and cell state of an LSTM."""
    enter, leave, keep, candidate = sums.chunk(4, 1)
    peep_enter, peep_leave, peep_keep = (0, 0, 0) if peepholes is None else peepholes.chunk(3)
    enter = gates[0](enter + peep_enter * c)
    keep = 1 - enter if coupled else gates[0](keep + peep_keep * c)
    c = keep * c + enter * gates[1](candidate)
    return [gates[0](leave + peep_leave * c) * gates[2](c), c]


def named_activation(
    name: str, alpha: float = 0, beta: float = 0
) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function of that name."""
    functions: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "relu": torch.relu,
        "tanh": torch.tanh,
        "sigmoid": torch.sigmoid,
        "softsign": F.softsign,
        "softplus": F.softplus,
        "leakyrelu": lambda x: F.leaky_relu(x, alpha),
        "thresholdedrelu": lambda x: F.threshold(x, alpha, 0),
        "elu": lambda x: F.elu(x, alpha),
        "affine": lambda x: alpha * x + beta,
        "scaledtanh": lambda x: alpha * torch.tanh(beta * x),
        "hardsigmoid": lambda x: (alpha * x + beta).clamp(0, 1),
    }
    return functions[name]


def clipped(
    function: Callable[[torch.Tensor], torch.Tensor], limit: float | None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function with its input clamped first, if there is a limit."""
    return function if limit is None else lambda x: function(x.clamp(-limit, limit))
