"""Shapes, slices, pads, lookups and sequences."""

import numpy as np
import onnx
import pytest

from tensorscope.errors import UnsupportedError
from tests.onnx.conformance import generate
from tests.onnx.ops.forms import agree, agree_with_reference, gives, ints, written
from tests.onnx.oracle import Const, check_model, check_node, floats, one_node

X = floats(2, 3, 4)
IMAGE = floats(1, 8, 4, 6)
END = 2**63 - 1


@pytest.mark.parametrize("seed", range(24))
def test_slices(seed):
    rng = np.random.default_rng(seed)
    axes = rng.permutation(3)[: rng.integers(1, 4)]
    axes -= 3 * rng.integers(0, 2, len(axes))
    starts = rng.choice([-END - 1, -9, -2, -1, 0, 0, 1, 2, 9, END], len(axes))
    ends = rng.choice([-END - 1, -9, -2, -1, 0, 2, 3, 9, END - 1], len(axes))
    steps = rng.choice([1, 1, 2] if seed % 2 else [-1, -2, 1, 5], len(axes))
    agree("Slice", X, starts, ends, axes, steps)


def test_slices_with_inputs_left_out():
    agree("Slice", X, ints(1, 0), ints(END, -1))
    agree("Slice", X, ints(-1), ints(-END), None, ints(-1))
    agree("Slice", X[:0], ints(-1), ints(-END), ints(0), ints(-2))
    agree("Slice", X, opset=9, starts=[1, -3], ends=[9, -1], axes=[0, 2])


@pytest.mark.parametrize("axis", [0, 1, -1, -2])
def test_lookups(axis):
    agree("Gather", X, np.int64(-1), axis=axis)
    agree("Gather", X, np.array([[1, -2]], np.int32), axis=axis)
    agree("Gather", X, ints(), axis=axis)
    places = np.array([[[1, -1], [-2, 0]]], np.int32)
    agree("GatherElements", X, places, axis=axis)
    agree("ScatterElements", X, places, floats(1, 2, 2), axis=axis, reduction="mul")
    agree("Compress", X, np.array([False, True]), axis=axis)


def test_coordinates():
    agree("GatherND", X, ints(1, -1))
    agree("GatherND", X, ints(2, 0, -1, 1).reshape(2, 2, 1), batch_dims=1)
    agree("GatherND", X, np.zeros((2, 3, 1), np.int64), batch_dims=2)
    agree("ScatterND", X, ints(1, -1), floats(4))
    for reduction in "add", "max":
        agree("ScatterND", X, ints(1, -1)[:, None], floats(2, 3, 4), reduction=reduction)
    agree("ScatterND", X, ints().reshape(0, 2), floats(0, 4))
    agree("ReverseSequence", X, ints(1, 3), batch_axis=0, time_axis=1)


def test_axes():
    agree("Unsqueeze", X, ints(4, 0))
    agree("Unsqueeze", X, ints(-1, -3))
    agree("Unsqueeze", X, ints(-2, 1))
    agree("Unsqueeze", np.float32(1), opset=11, axes=[0])
    agree("Squeeze", X[:1, :, :1], ints(-1))
    agree("Squeeze", X[:1, :, :1], ints())
    agree("Squeeze", X[:1, :, :1], opset=11, axes=[0, 2])
    agree("Reshape", X, ints(0, -1))
    agree("Reshape", X[:0], ints(4, 0), allowzero=1)
    for axis in 0, 1, 3, -1:
        agree("Flatten", X[:, :0], axis=axis)
    agree("Flatten", X[0, 0])
    agree("Shape", np.float32(1))
    agree("Shape", X, start=-2, end=0)
    agree("Shape", X, start=1, end=9)


def test_repeats_and_parts():
    for shape in ints(2, 1, 5, 1), ints(1), ints(), ints(0, 4):
        agree("Expand", X[:, :1], shape)
    agree("Expand", np.float32(1), ints(2, 1))
    agree("Tile", X, ints(2, 0, 1))
    agree("Concat", X, X[:, :0], X, axis=-2)
    agree("Split", X, ints(1, 0, 3), axis=-1, outputs=3)
    agree("Split", X, axis=1, outputs=2, num_outputs=2)
    agree("Split", X, axis=2, outputs=2, opset=11)
    agree("Split", X, axis=2, outputs=2, opset=7, split=[3, 1])
    gives([X[..., :2], X[..., 2:], X[..., :0]], "Split", X, axis=2, outputs=3, num_outputs=3)
    agree("DepthToSpace", IMAGE, blocksize=2, opset=7)
    agree("DepthToSpace", IMAGE, blocksize=2, mode="CRD")
    agree("SpaceToDepth", IMAGE, blocksize=2)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pads(mode):
    agree("Pad", IMAGE, ints(0, 0, 1, 0, 0, 0, 3, 2), mode=mode)
    agree("Pad", IMAGE, ints(2, 1), np.float32(-np.inf), ints(-1), mode=mode)
    agree("Pad", (X * 9).astype(np.int32), ints(1, 2, -1, 0, 0, 2), np.int32(4), mode=mode)
    if mode != "reflect":
        agree_with_reference("Pad", X, ints(0, 0, 7, 0, 0, 9), mode=mode)
    if mode != "wrap":
        agree("Pad", X, opset=7, pads=[1, 0, -1, 0, 2, 1], value=1.5, mode=mode)


def test_a_sequence_is_not_changed_by_what_is_made_of_it():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        graph (float[2, 3, 4] x) => (float[] a, float[] b, float[] c, int64 n)
        <int64 last = {-1}, int64 two = {2}> {
            rows = SplitToSequence <axis = 1, keepdims = 0> (x)
            row = SequenceAt (rows, last)
            more = SequenceInsert (rows, row, last)
            fewer = SequenceErase (rows)
            pairs = SplitToSequence <axis = -2> (x, two)
            a = ConcatFromSequence <axis = -1, new_axis = 1> (more)
            b = ConcatFromSequence <axis = 0> (fewer)
            c = SequenceAt (pairs, last)
            n = SequenceLength (rows)
        }""")
    check_model(model, {"x": X})


def test_constants_give_the_plain_form():
    assert "x0[:, 1:]" in written("Slice", X, ints(1), ints(END), ints(1))
    assert "x0[..., :-1:2]" in written("Slice", X, ints(0), ints(-1), ints(-1), ints(2))
    assert "x0[:, 0]" in written("Gather", X, np.int64(0), axis=1)
    assert "x0.expand(5, -1, -1, 4)" in written("Expand", X, ints(5, 1, 1, 4))
    assert "F.pad(x0, (1, 2))" in written("Pad", X, ints(0, 0, 1, 0, 0, 2))


@pytest.mark.parametrize(
    ("op", "inputs", "options", "words"),
    [
        ("Pad", [ints(0, 0, 0, 0, 0, 0)], {"mode": "mirror"}, "Pad with mode 'mirror'"),
        ("Gather", [ints(0)], {"axis": 2**40}, "Gather with axis 1099511627776"),
        ("Cast", [], {"to": onnx.TensorProto.STRING}, "string"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(op, inputs, options, words):
    with pytest.raises(UnsupportedError, match=words):
        generate(one_node(op, X, *inputs, **options)[0])


def test_spellings_that_torch_would_refuse():
    check_node("Squeeze", floats(2, 1), Const([1, -1]))
    check_node("Squeeze", floats(2, 1), np.array([1, 1]))
    check_node("Split", floats(4), np.zeros(0, np.int64), outputs=2, opset=13)
    check_node("InstanceNormalization", floats(2, 3, 1), floats(3), floats(3) + 1)
