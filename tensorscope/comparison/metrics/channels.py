"""Tells from the op that made a tensor whether its channels can have different units."""

from tensorscope.comparison.metrics.distance import magnitude
from tensorscope.comparison.metrics.hidden_error import UNLIKE, Channels
from tensorscope.comparison.op_kinds import family, only_moves
from tensorscope.comparison.outline import Activation
from tensorscope.record.masks import may_be_mask

# These give a small number for an ordinary one, so small channels mean no other unit.
_SQUASHING = {"softmax", "sigmoid", "exp", "relu", "relu6", "leakyrelu", "gelu", "silu", "mish"}
_SQUASHING |= {"softplus", "clip", "hardswish", "hardsigmoid", "hardtanh"}
_POOLING = ("avgpool", "maxpool", "mean")
_JOINING = ("concat", "stack", "hstack", "vstack", "columnstack")
_MAX_OPS = 8  # looked at upstream


def channels_of(activation: Activation) -> Channels:
    for _ in range(_MAX_OPS):
        if (producer := activation.producer) is None or not producer.inputs:
            break
        kind = family(producer.name)
        is_gate = kind == "mul" and [x.shape for x in producer.inputs] == [activation.shape] * 2
        if kind in _SQUASHING or is_gate:
            return "alike"
        if kind in _JOINING and _are_unlike(producer.inputs):
            return "joined"
        if not (only_moves(producer) or kind in (*_POOLING, *_JOINING)):
            break
        activation = producer.inputs[0]
    return "unknown"


def _are_unlike(parts: list[Activation]) -> bool:
    sizes = [magnitude(x.stats) for x in parts if x.stats and not may_be_mask(x.stats.min)]
    return any(0 < UNLIKE * x < max(sizes) for x in sizes)
