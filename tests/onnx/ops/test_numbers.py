"""Arithmetic, logic, activations, casts and reductions."""

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import TensorProto

from tests.onnx.conformance import as_torch, generate
from tests.onnx.ops.forms import agree, agree_with_reference, gives, ints, tensor, written
from tests.onnx.oracle import floats, one_node

X = floats(2, 3, 4)
WHOLE = (X * 5).astype(np.int32)
ODD = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 2.5, -1.5], np.float32)
F = np.float32
REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize(
    "op", ["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Less", "Equal", "GreaterOrEqual"]
)
def test_a_scalar_operand_keeps_the_dtype_and_the_value(op):
    agree(op, np.abs(X), F(-0.1))
    agree(op, F(2), X)
    agree(op, WHOLE, np.int32(3))


def test_remainders_and_powers_of_mixed_signs_and_types():
    agree("Mod", WHOLE, np.int32(-3))
    agree("Mod", X, F(-0.3), fmod=1)
    agree("Pow", X, np.int64(3))
    agree("Pow", F(1.2345678), ints(1, 2))
    agree("Pow", np.abs(WHOLE), F(0.5))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_unsigned_numbers_with_the_top_bit_set(dtype):
    top = np.iinfo(dtype).max
    a, b = np.array([top, 7, top - 5, 0], dtype), np.array([3, top - 1, top - 5, 1], dtype)
    for op in [
        "Add",
        "Sub",
        "Mul",
        "Mod",
        "Max",
        "Min",
        "Less",
        "Greater",
        "Equal",
        "BitwiseXor",
        "MatMul",
    ]:
        agree_with_reference(op, a, b)
    gives([a // b], "Div", a, b)
    for op in "Abs", "Sign", "BitwiseNot", "ArgMax", "ArgMin", "NonZero":
        agree_with_reference(op, a)
    for direction in "LEFT", "RIGHT":
        agree_with_reference("BitShift", a, np.array([1, 0, 7, 3], dtype), direction=direction)
    agree_with_reference("Clip", a, dtype(5), dtype(top - 2))
    agree_with_reference("Where", a > 7, a, dtype(top))
    agree_with_reference("Trilu", a.reshape(2, 2))
    agree_with_reference("Slice", a, ints(2), ints(0), ints(0), ints(-1))
    agree_with_reference("Pad", a, ints(1, 2), dtype(top))
    agree_with_reference("ScatterND", a, ints(1, 0)[:, None], b[:2])
    gives([a[[3, 0]]], "GatherElements", a, ints(-1, 0))
    gives([a[[0, 2]], ints(0, 2)], "TopK", a, ints(2), outputs=2)
    gives([np.sort(a)], "Unique", a)
    gives([a.max(keepdims=True)], "ReduceMax", a)
    gives([a.sum(keepdims=True, dtype=dtype)], "ReduceSum", a)


@pytest.mark.parametrize(
    "op", ["Sign", "Round", "Relu", "Softplus", "IsNaN", "IsInf", "ThresholdedRelu"]
)
def test_nan_and_inf(op):
    agree(op, ODD)


def test_bounds_and_choices():
    agree("Clip", X, F(-0.5), F(0.5))
    agree("Clip", X, F(1), F(-1))
    agree("Clip", WHOLE, None, np.int32(2))
    agree("Clip", X, opset=7, min=-0.25)
    agree("Where", X > 0, X, F(-np.inf))
    agree("Where", X > 0, np.finfo(F).min, X)
    agree("Clip", X, np.finfo(F).min, np.finfo(F).max)
    agree("Where", X > 0, np.int32(1), np.int32(2))
    agree("And", X > 0, np.bool_(True))
    agree("Mean", X, F(1), X[0])


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_flattens_only_before_opset_13(op, opset):
    for axis in 0, 1, 2, -1, -2:
        agree(op, X, opset=opset, axis=axis)
    agree(op, X[:0], opset=opset)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name):
    op, x = f"Reduce{name}", np.abs(X)
    agree(op, x, opset=11, axes=[-1, 0], keepdims=0)
    agree(op, x, ints(1))
    agree(op, x, ints())
    agree(op, x, keepdims=0)
    agree(op, F(2))
    agree(op, np.abs(WHOLE) + 1, ints(2), keepdims=0)
    agree_with_reference(op, x, ints(), noop_with_empty_axes=1)
    agree(op, x, ints(0, 2), noop_with_empty_axes=1)
    if name != "Mean":
        agree(op, x[:, :0], ints(1))


def test_running_sums_and_ties():
    agree("CumSum", WHOLE, np.int64(-2), exclusive=1, reverse=1)
    agree("CumSum", X[:0], np.int32(0), exclusive=1)
    ties = np.sign(WHOLE)
    agree("ArgMax", ties, axis=-1, select_last_index=1)
    agree("ArgMin", ties, axis=1, keepdims=0, opset=7)
    agree("TopK", ties, ints(3), outputs=2, largest=0)
    agree("TopK", X, outputs=2, k=2, axis=1, opset=9)
    agree("Unique", ties.astype(F), outputs=4, sorted=0)


def test_made_tensors():
    for bounds in (0, 5, 1), (3, -4, -2), (5, 2, 1), (0, -1, 1), (2, 9, 3):
        agree("Range", *map(np.int64, bounds))
    agree("Range", F(0.1), F(1), F(0.3))
    agree("Range", np.int32(1), np.int32(7), np.int32(2))
    for value in tensor(np.finfo(F).min, dtype=F), tensor(1, dtype=bool), tensor(7, dtype=np.uint8):
        agree("ConstantOfShape", ints(2, 0, 1), value=value)
        agree("ConstantOfShape", ints(), value=value)
    agree("EyeLike", X[0], k=-1, dtype=TensorProto.INT64)
    agree("OneHot", ints(0, -1, 5, -9), np.int64(3), np.array([2, 7], F), axis=0)


@pytest.mark.parametrize(
    "name",
    ["FLOAT4E2M1", "FLOAT6E2M3", "FLOAT6E3M2", "FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT8E4M3FNUZ"],
)
def test_narrow_floats_round_to_even(name):
    x = np.concatenate([np.arange(-1024, 1024) / 32, floats(200) * 300, ODD[1:]]).astype(F)
    agree_with_reference("Cast", x, to=getattr(TensorProto, name), opset=28)


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_casts_to_a_power_of_two(mode):
    x = np.array([0.3, 0.5, 0.74, 0.75, 1, 5, 6, 7, 1e30, np.nan], F)
    agree_with_reference("Cast", x, to=TensorProto.FLOAT8E8M0, round_mode=mode, opset=25)


def test_a_narrow_integer_keeps_the_low_bits():
    x = np.arange(-20, 20, dtype=np.int32)
    gives([x.astype(ml_dtypes.int4)], "Cast", x, to=TensorProto.INT4)


@pytest.mark.parametrize(("opset", "expected"), [(21, np.nan), (24, 240)])
def test_infinity_saturates_in_every_float8_only_from_opset_24(opset, expected):
    result = np.array([expected], ml_dtypes.float8_e4m3fnuz)
    gives([result], "Cast", ODD[1:2], to=TensorProto.FLOAT8E4M3FNUZ, opset=opset)


def test_log_softmax_has_the_gradient_of_torch():
    x = torch.tensor([[1.0, 1.0, -3.0], [0.0, 9.0, 2.0]], dtype=torch.float64, requires_grad=True)
    module = generate(one_node("LogSoftmax", x.detach().numpy())[0]).module
    assert torch.autograd.gradcheck(module, x)


@pytest.mark.parametrize(
    ("op", "options", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomUniformLike", {"low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("Bernoulli", {}, 0.1, 0.3),
        ("Multinomial", {"sample_size": 2}, 0.5, 0.5),
    ],
)
def test_random_numbers_have_their_distribution(op, options, mean, deviation):
    x = np.full((5000, 2), 0.1, F)
    torch.manual_seed(0)
    (drawn,) = generate(one_node(op, x, **options)[0]).module(as_torch(x))
    assert drawn.shape == x.shape
    assert drawn.double().mean().item() == pytest.approx(mean, abs=deviation / 20)
    assert drawn.double().std().item() == pytest.approx(deviation, rel=0.05)


def test_constants_give_the_plain_form():
    assert "x0 ** 2.0" in written("Pow", X, F(2))
    assert "x0.mean(-1, keepdim=True)" in written("ReduceMean", X, ints(-1))
    assert "x0.clamp(min=0.0, max=6.0)" in written("Clip", X, F(0), F(6))
