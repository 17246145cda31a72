"""What tf2onnx, Paddle and older versions of torch write converts to code that exports again."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.onnx.convert.converting import checked, parse
from tests.onnx.convert.test_patterns import ATTENTION
from tests.onnx.oracle import floats

STORED = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array([2]),
    "leading": np.int32([0, 1]),
    "six": np.int32([6]),
    "half": np.int32([2]),
    "rest": np.int32([-1]),
}
SIZES = {
    "slice": "n = Slice(s, zero, one) t = Concat<axis = 0>(n, rest)",
    "tensordot": "g = Gather(s, leading) n = ReduceProd(g) t = Concat<axis = 0>(n, six)",
    "rounding": "n = Slice(s, zero, one) d = Sub(half, n) e = Sub(d, n) q = Div(e, half) "
    "p = Neg(q) m = Sub(p, rest) t = Concat<axis = 0>(m, rest)",
    "sum": "g = Gather(s, leading) b = Slice(s, one, two) a = ReduceSum(g) n = Sub(a, b) "
    "t = Concat<axis = 0>(n, rest)",
    "unstack": "a, b, c = Split<num_outputs = 3>(s) h = Div(c, half) "
    "t = Concat<axis = 0>(b, a, h, half)",
}


def stored(text):
    return {name: data for name, data in STORED.items() if name in text}


@pytest.mark.parametrize("name", SIZES)
def test_sizes_in_int32(name):
    text = f"""g (float[N, T, 6] x) => (float[] y, int32[] t) {{
        wide = Shape(x) s = Cast<to = 6>(wide) {SIZES[name]}
        shape = Cast<to = 7>(t) y = Reshape(x, shape)
    }}"""
    module, source = checked(parse(text, **stored(text)), [floats(2, 3, 6)], [floats(4, 1, 6)])
    assert "tolist" not in source
    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(module, (torch.ones(2, 3, 6),), dynamic_shapes=(free,))
    x = torch.randn(5, 4, 6)
    torch.testing.assert_close(program.module()(x), module(x))


def test_a_size_that_is_negative_is_divided_toward_zero():
    text = "g (float[N] x) => (int64[1] y) { n = Shape(x) d = Sub(two, n) y = Div(d, two) }"
    checked(parse(text, **stored(text)), [floats(1)], [floats(3)], [floats(5)])


def test_a_size_of_a_tensor_whose_rank_is_unknown():
    text = """g (float[] x) => (float[] y) {
        wide = Shape(x) s = Cast<to = 6>(wide) n = Slice(s, one, two)
        t = Concat<axis = 0>(n, rest) shape = Cast<to = 7>(t) y = Reshape(x, shape)
    }"""
    assert "x.reshape(x.shape[1], -1)" in checked(parse(text, **stored(text)), [floats(2, 3)])[1]


@pytest.mark.parametrize("test", ["c = Equal(n, one)", "d = Greater(n, one) c = Not(d)"])
def test_a_branch_on_a_size(test):
    text = f"""g (float[N, T] x) => (float[] y, int64[1] flag) {{
        s = Shape(x) n = Gather(s, one) {test}
        flag = Cast<to = 7>(c)
        y = If<then_branch = a () => (float[] p) {{ p = Squeeze(x, one) }},
               else_branch = b () => (float[] q) {{ q = Neg(x) }}>(c)
    }}"""
    module, _ = checked(parse(text, **stored(text)), [floats(2, 1)], [floats(2, 3)])
    assert torch.export.export(module, (x := torch.ones(2, 1),)).module()(x)[0].shape == (2,)


@pytest.mark.parametrize(
    ("layer", "shape", "is_bias"),
    [
        ("Conv", (1, 3, 1), True),
        ("Conv", (3, 1), True),
        ("Conv", (3,), False),
        ("Conv", (1, 1, 3), False),
        ("MatMul", (1, 1, 3), True),
        ("MatMul", (1, 1, 1, 3), False),
        ("MatMul", (3, 1), False),
    ],
)
def test_a_bias_with_more_axes(layer, shape, is_bias):
    text = f"g (float[N, 3, 3] x) => (float[] y) {{ t = {layer}(x, W) y = Add(t, B) }}"
    weight = floats(3, 3, 1) if layer == "Conv" else floats(3, 3)
    module, _ = checked(parse(text, W=weight, B=floats(*shape)), [floats(2, 3, 3)])
    (made,) = (x for x in module.modules() if isinstance(x, nn.Conv1d | nn.Linear))
    assert (made.bias is not None) == is_bias


def test_an_audio_front_end():
    text = """g (float[2, 8] x) => (float y) {
        padded = Pad<mode = "reflect">(x, pads)
        scaled = Mul(padded, stft__forward_basis)
        y = ReduceMax<keepdims = 0>(scaled)
    }"""
    model = parse(text, pads=np.array([0, 0, 0, 3]), stft__forward_basis=floats(11))
    module, source = checked(model, [floats(2, 8)])
    assert list(module.state_dict()) == ["stft.forward_basis"]
    assert 'F.pad(x, (0, 3), mode="reflect")' in source
    assert ".amax([0, 1])" in source  # torch's exporter refuses it without the axes


def test_attention_keeps_the_nan_of_a_row_that_is_all_masked():
    mask = floats(2, 2, 1, 5)
    mask[0] = -np.inf
    inputs = [floats(2, 2, 3, 4), floats(2, 5, 2, 4), floats(2, 2, 5, 4), mask]
    module, source = checked(parse(ATTENTION.format(heads=2, divisor=2.0, axis=-1)))
    (y,) = module(*map(torch.from_numpy, inputs))
    assert "scaled_dot_product_attention" in source
    assert y.isnan().flatten(1).float().mean(1).tolist() == [1, 0]
