"""Seeded random nodes. Each is tried in one of its forms, and must give finite gradients."""

import os

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnxruntime import InferenceSession, SessionOptions

from tests.onnx.conformance import as_torch, assert_same, generate, run
from tests.onnx.ops.forms import forms

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ONE_THREAD = SessionOptions()
ONE_THREAD.intra_op_num_threads, ONE_THREAD.log_severity_level = 1, 3


def seeded(count):
    """Give a test `count` values of `draw`. Set MORE_SEEDS=20 to search twenty times as far."""
    seeds = range(count * int(os.environ.get("MORE_SEEDS", 1)))
    return pytest.mark.parametrize("draw", [*map(Draw, seeds)], ids=[*map(str, seeds)])


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def ints(self, low, high, count):
        return self.rng.integers(low, np.add(high, 1), count).tolist()

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def scales(self, *shape):
        return self.rng.uniform(0.01, 0.05, shape).astype(np.float32)

    def codes(self, dtype, *shape):
        # Within 7 bits, since onnxruntime's sums of two products can saturate on some CPUs.
        low = -64 if dtype == np.int8 else 0
        return np.asarray(self.rng.integers(low, low + 128, shape), dtype)

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self(True, False)}

    def agree(self, op_type, *inputs, ranked=False, reference=False, atol=2e-5, **options):
        """`ranked` leaves out the forms with no rank. `reference` asks onnx, not onnxruntime."""
        every = list(forms(op_type, *inputs, **options))
        # The oracle gets fixed sizes: onnxruntime rejects or crashes on some of the other forms.
        model, feeds = every[0]
        oracle = (
            ReferenceEvaluator(model)
            if reference
            else InferenceSession(model.SerializeToString(), ONE_THREAD)
        )
        expected = as_torch(oracle.run(None, feeds))
        model, feeds = self(*(every[::3] + every[1::3] if ranked else every))
        module, (first, *others) = generate(model).module, as_torch(list(feeds.values()))
        assert_same(run(module, first, *others), expected, 1e-4, atol)
        if first.is_floating_point():
            y = module(first.requires_grad_(), *others)[0]
            if y.is_floating_point() and y.any():
                assert torch.autograd.grad(y.sum(), first)[0].isfinite().all()


def window(draw, dilates=True, auto=True):
    """The sizes of an image, and the attributes of a window over it."""
    rank = draw(1, 2, 2, 3)
    kernel = draw.ints(1, 4, rank)
    attributes = {"kernel_shape": kernel} | draw.some(strides=draw.ints(1, 3, rank))
    if auto and draw(0, 0, 1):
        attributes["auto_pad"] = draw("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        starts, ends = (draw.ints(0, np.subtract(kernel, 1), rank) for _ in range(2))
        attributes |= draw.some(pads=starts + draw(starts, ends))
        attributes |= draw.some(dilations=draw.ints(1, 2, rank)) if dilates else {}
    return draw.ints(7, 10, rank), attributes


def layer(draw, cell):
    """The inputs of a recurrent layer with 3 hidden units, and its attributes."""
    direction = draw("forward", "reverse", "bidirectional")
    sides, width = 1 + (direction == "bidirectional"), 3 * GATES[cell]
    inputs = [draw.floats(5, 2, 4), draw.floats(sides, width, 4), draw.floats(sides, width, 3) / 2]
    inputs += [draw(None, draw.floats(sides, 2 * width)), None]
    inputs += [draw(None, draw.floats(sides, 2, 3)) for _ in range(1 + (cell == "LSTM"))]
    return inputs, {"direction": direction, "hidden_size": 3, "outputs": 2 + (cell == "LSTM")}
