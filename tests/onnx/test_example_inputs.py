"""Made-up inputs are long enough for whatever slides over them."""

import numpy as np
import pytest

import tensorscope as ts
from tests.onnx.convert.converting import parse
from tests.onnx.oracle import floats, runtime_session

BRANCH = "b () => (float[] t) { t = Conv(u, long) }"
WINDOWS = {
    "one window": ("N, T", "u = Unsqueeze(x, one) y = Conv<strides = [160]>(u, long)"),
    "no batch": ("T", "v = Unsqueeze(x, zero) u = Unsqueeze(v, zero) y = Conv(u, long)"),
    "a stack": (
        "N, 1, T",
        "a = Conv<strides = [5]>(x, short) b = MaxPool<kernel_shape = [4], strides = [4]>(a) "
        "y = Conv<dilations = [3]>(b, short)",
    ),
    "a transform": ("N, T, 1", "y = STFT(x, hop, window)"),
    "a reflection": ("N, 1, T", 'y = Pad<mode = "reflect">(x, pads)'),
    "an image": ("N, 3, H, W", "y = AveragePool<kernel_shape = [70, 70]>(x)"),
    "channels last": (
        "N, H, W, 3",
        "t = Transpose<perm = [0, 3, 1, 2]>(x) y = MaxPool<kernel_shape = [70, 70]>(t)",
    ),
    "a slice": (
        "N, 1, T",
        "a = Slice(x, late, last, two, two) y = Conv<dilations = [9]>(a, short)",
    ),
    "a resize": ("N, 1, T", "a = Resize(x, , shrink) y = Conv(a, short)"),
    "a branch": (
        "N, T",
        f"u = Unsqueeze(x, one) y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(flag)",
    ),
}
STORED = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array([2]),
    "late": np.array([100]),
    "last": np.array([-1]),
    "shrink": np.float32([1, 1, 0.125]),
    "hop": np.array(160),
    "flag": np.array(True),
    "pads": np.array([0, 0, 40, 0, 0, 40]),
    "long": floats(2, 1, 512),
    "short": floats(1, 1, 10),
    "window": floats(400),
}


def built(inputs, body):
    stored = {name: data for name, data in STORED.items() if name in body}
    return parse(f"g ({inputs}) => (float[] y) {{ {body} }}", **stored)


@pytest.mark.parametrize("name", WINDOWS)
def test_both_runtimes_take_them(name):
    sizes, body = WINDOWS[name]
    model = built(f"float[{sizes}] x", body)
    scope = ts.load(model)
    x = scope.example_inputs()["x"]
    (expected,) = runtime_session(model.SerializeToString()).run(None, {"x": x.numpy()})
    assert scope.run(x).output[0].shape == expected.shape
    assert expected.size
    assert max(x.shape) <= 1024


def test_the_other_inputs_of_an_audio_model():
    inputs = "int64[N, T] mask, float[N, T] x, float[2, ?, 8] state, int64 sr, int64[N, L] ids"
    scope = ts.load(built(inputs, WINDOWS["one window"][1]))
    made = scope.example_inputs()
    assert [x.shape for x in made.values()] == [(1, 1024), (1, 1024), (2, 1, 8), (), (1, 16)]
    assert made["sr"] == 16_000
    assert scope.example_inputs(T=20)["x"].shape == (1, 20)


def test_a_fixed_axis_asks_nothing_of_a_free_one():
    scope = ts.load(built("float[N, 1, T, 300] x", "y = MaxPool<kernel_shape = [3, 300]>(x)"))
    assert scope.example_inputs()["x"].shape[2] <= 64


def test_the_strides_of_two_axes_do_not_multiply():
    body = (
        "a = MaxPool<kernel_shape = [8, 1], strides = [8, 1]>(x) "
        "b = MaxPool<kernel_shape = [1, 8], strides = [1, 8]>(a) "
        "y = MaxPool<kernel_shape = [3, 3]>(b)"
    )
    assert ts.load(built("float[N, 3, H, W] x", body)).example_inputs()["x"].shape == (1, 3, 64, 64)
