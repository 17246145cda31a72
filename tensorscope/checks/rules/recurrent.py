"""RNNs, GRUs and LSTMs: their modules, their ops and their cells, and packed sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.crashes.non_tensor_args import not_a_tensor
from tensorscope.checks.operands import Device, Dtype, Operand, Rank, Size, Suspect, Values
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import (
    DTYPE_MISMATCH,
    first_outside,
    has_dtype,
    has_rank,
    has_rank_at_least,
    same_dtype,
)
from tensorscope.checks.rules.layer_conditions import has_shape, not_empty, same_size
from tensorscope.record.notation import counted, dtype_text

INPUT_SIZE = define("rnn-input-size", "The input's last axis must have the RNN's input size.")
STATE_SHAPE = define("rnn-state-shape", "The hidden state must fit the RNN and the batch.")
STATE_PAIR = define("rnn-state-pair", "An LSTM's state must be a pair of tensors, (h, c).")
LENGTHS = define(
    "pack-lengths", "Packing needs each sequence's length, positive, longest first, on the CPU."
)


@rule(nn.RNNBase)
def rnn_module(module: nn.RNNBase, input: Any, hx: Any = None) -> Violations:
    states, malformed = _states(hx, paired=isinstance(module, nn.LSTM))
    yield from malformed
    if isinstance(input, PackedSequence):
        if (features := input.data.shape[-1]) != module.input_size:
            yield INPUT_SIZE(
                f"The packed input has {features} features, but `input_size` is "
                f"{module.input_size}."
            )
        yield from _module_states(module, states, [int(input.batch_sizes[0])])
    elif not isinstance(input, Operand):
        yield not_a_tensor("input", input)
    elif wrong := [*has_rank(input, 2, 3, layout=_layout(module))]:
        yield from wrong
    else:
        yield from _module_input(module, input)
        axis = 0 if module.batch_first else 1
        batch = [input.shape[axis]] if input.ndim == 3 else []
        yield from _module_states(module, states, batch, input)


@rule(nn.RNNCellBase)
def cell_module(module: nn.RNNCellBase, input: Operand, hx: Any = None) -> Violations:
    states, malformed = _states(hx, paired=isinstance(module, nn.LSTMCell))
    yield from malformed
    for x in (input, *states):
        yield from has_rank(x, 1, 2, layout="(features,) or (N, features)")


@rule("lstm", "gru", "rnn_tanh", "rnn_relu")
def rnn(input: Operand, *rest: Any, op: str) -> Violations:
    """`rest` is (hx, weights, ..., batch_first), or (batch_sizes, hx, weights, ...) if packed."""
    if len(rest) != 8:
        return
    packed = isinstance(rest[2], Sequence)
    hx, weights = rest[packed : packed + 2]
    states, malformed = _states(hx, paired=op == "lstm")
    ranks = [found for state in states for found in has_rank(state, 3)]
    if wrong := [*has_rank(input, 2 if packed else 3), *malformed, *ranks]:
        yield from wrong
        return
    yield from _step(input, states, weights[0], weights[1])
    if not packed:
        yield from not_empty(input, [1 if rest[-1] else 0])
    elif (steps := int(rest[0].elements.sum())) > input.shape[0]:
        yield LENGTHS(
            f"{input.is_shape}, but the lengths that it was packed with add up to {steps}.",
            Size(input, 0, wanted=steps),
            hint="A length given to `pack_padded_sequence` exceeds the padded length.",
        )


@rule("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
def cell(input: Operand, hx: Any, w_ih: Operand, w_hh: Operand, *, op: str) -> Violations:
    states, malformed = _states(hx, paired=op == "lstm_cell")
    ranks = [found for x in (input, *states) for found in has_rank(x, 2, layout="(N, features)")]
    if wrong := malformed + ranks:
        yield from wrong
        return
    yield from _step(input, states, w_ih, w_hh)
    for state in states:
        yield from same_size(STATE_SHAPE, "batch sizes", (input, 0), (state, 0))
    for memory in states[1:]:
        yield from same_size(STATE_SHAPE, "hidden sizes", (memory, -1), (w_hh, -1))


@rule("_pack_padded_sequence")
def pack(input: Operand, lengths: Operand, batch_first: bool) -> Violations:
    if wrong := [*has_rank_at_least(input, 2), *has_rank(lengths, 1)]:
        yield from wrong
        return
    yield from not_empty(input, range(input.ndim))
    yield from has_dtype(lengths, torch.int64)
    axis, hint = 0 if batch_first else 1, ""
    if input.shape[1 - axis] == lengths.numel:
        hint = f"They fit with `batch_first={not batch_first}`."
    yield from same_size(LENGTHS, "batch sizes", (input, axis), (lengths, 0), hint)
    if lengths.device.type != "cpu":
        yield LENGTHS(f"{lengths} is on {lengths.device}.", Device(lengths, torch.device("cpu")))
    elif found := first_outside(lengths, 1, torch.inf):
        yield LENGTHS(f"{found}; expected at least 1.", Values(lengths, 1, torch.inf))
    elif rises := (lengths.elements[1:] > lengths.elements[:-1]).nonzero().flatten().tolist():
        shorter, longer = lengths.elements[rises[0] : rises[0] + 2].tolist()
        yield LENGTHS(
            f"{lengths} rises from {shorter} to {longer} at position {rises[0] + 1}.",
            hint="Pass `enforce_sorted=False`.",
        )


def _states(hx: Any, paired: bool) -> tuple[list[Operand], list[Violation]]:
    """The tensors of a state, or else what is wrong with its form."""
    if hx is None:
        return [], []
    if paired and isinstance(hx, Operand):
        return [], [STATE_PAIR(f"{hx} is one tensor; expected the pair (h, c).")]
    if paired and isinstance(hx, Sequence) and len(hx) != 2:
        return [], [STATE_PAIR(f"The state has {counted(len(hx), 'item')}; expected 2.")]
    parts = [*hx] if paired and isinstance(hx, Sequence) else [hx]
    # A named tuple arrives with its tensors as they are.
    if others := [x for x in parts if not isinstance(x, Operand | torch.Tensor)]:
        return [], [not_a_tensor("hx", others[0])]
    return [x for x in parts if isinstance(x, Operand)], []


def _step(input: Operand, states: list[Operand], w_ih: Operand, w_hh: Operand) -> Violations:
    hint = f"If {input} is right, `input_size` should be {input.shape[-1]}."
    yield from same_size(INPUT_SIZE, "input sizes", (input, -1), (w_ih, -1), hint)
    for hidden in states[:1]:
        yield from same_size(STATE_SHAPE, "hidden sizes", (hidden, -1), (w_hh, -1))
    # An LSTM's memory meets no weight, so its dtype is promoted.
    yield from same_dtype(input, w_ih, *states[:1], autocast=True)


def _layout(module: nn.RNNBase) -> str:
    return f"(L, features) or ({'N, L' if module.batch_first else 'L, N'}, features)"


def _module_input(module: nn.RNNBase, input: Operand) -> Violations:
    if input.shape[-1] != module.input_size:
        hint = f"If {input} is right, `input_size` should be {input.shape[-1]}."
        if input.ndim == 3 and input.shape[1] == module.input_size:
            hint = f"The features of {input} seem to be on axis 1: try `.transpose(1, 2)`."
        yield INPUT_SIZE(
            f"{input.is_shape}, with {counted(input.shape[-1], 'feature')}, "
            f"but `input_size` is {module.input_size}.",
            Size(input, -1, wanted=module.input_size),
            hint=hint,
        )
    dtype = next(module.parameters(), input).dtype
    kind = input.device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    if input.dtype != dtype and not autocast:
        yield DTYPE_MISMATCH(
            f"{input.is_dtype} but the weights are {dtype_text(dtype)}.", Dtype(input, wanted=dtype)
        )


def _module_states(
    module: nn.RNNBase, states: list[Operand], batch: list[int], input: Operand | None = None
) -> Violations:
    """`batch` holds the batch size, or nothing for an unbatched input."""
    layers = module.num_layers * (2 if module.bidirectional else 1)
    sizes = (module.proj_size or module.hidden_size, module.hidden_size)
    layout = f"which is (layers * directions, {'batch, ' if batch else ''}hidden size)"
    # One tensor passed as both h and c is one mistake.
    for state, size in dict.fromkeys(zip(states, sizes, strict=False)):
        shape, hint = (layers, *batch, size), ""
        sources: list[Suspect] = []
        if input is not None and state.ndim != len(shape):
            sources = [Rank(input, wanted=state.ndim)]
        elif input is not None and batch and state.ndim == 3 and state.shape[1] != batch[0]:
            axis = 0 if module.batch_first else 1
            sources = [Size(input, axis, wanted=state.shape[1])]
            if state.shape == (batch[0], layers, size):
                hint = "A state has its batch on axis 1, even with `batch_first=True`."
            elif state.shape[1] == input.shape[1 - axis]:
                hint = f"{input.is_shape}, so it fits with `batch_first={not module.batch_first}`."
        yield from has_shape(STATE_SHAPE, state, shape, layout, *sources, hint=hint)
