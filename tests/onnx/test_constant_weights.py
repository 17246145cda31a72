"""Weights that a file keeps in Constant nodes are parameters, as initializers are."""

import numpy as np
import torch
from onnx import numpy_helper
from torch import nn

import tensorscope as ts
from tests.onnx.convert.converting import checked
from tests.onnx.files import graph, model, node, value
from tests.onnx.oracle import floats

X = floats(2, 2, 4, 4)


def constant(name, data):
    return node("Constant", "", name, value=numpy_helper.from_array(np.asarray(data), name))


def paddle_like():
    nodes = [
        constant("conv_weights", floats(3, 2, 1, 1)),
        constant("conv_offset", floats(3)),
        constant("shape", [1, 3, 1, 1]),
        *(constant(f"bn.{x}", floats(3) ** 2 + 1) for x in ("w_0", "b_0", "w_1", "w_2")),
        constant("gain.w_0", floats(1)),
        constant("six", np.float32([6])),
        constant("scales", np.float32([1, 1, 2, 2])),
        constant("fc.w_0", floats(8, 5)),
        constant("fc.b_0", floats(5)),
        node("Conv", "x conv_weights", "a"),
        node("Reshape", "conv_offset shape", "offset"),
        node("Add", "a offset", "b"),
        node("BatchNormalization", "b bn.w_0 bn.b_0 bn.w_1 bn.w_2", "c"),
        node("Mul", "c gain.w_0", "d"),
        node("Mul", "d six", "e"),
        node("Resize", "e none scales", "f"),
        node("MatMul", "f fc.w_0", "g"),
        node("Add", "g fc.b_0"),
    ]
    nodes[-3].input[1] = ""
    return model(graph(nodes, [value("x", X.shape)]))


LEARNED = {"conv_weights", "conv_offset", "bn.w_0", "bn.b_0", "gain.w_0", "fc.w_0", "fc.b_0"}


def test_they_are_counted_shown_and_differentiated():
    scope = ts.load(paddle_like())
    assert "61 parameters" in repr(scope)
    assert set(scope.weights.path) == LEARNED | {"bn.w_1", "bn.w_2"}
    assert dict(scope.model.named_parameters()).keys() == LEARNED
    assert list(scope.graph.nodes.op).count("Constant") <= 3
    assert set(scope.run(X).backward().gradients.parameter) == LEARNED


def test_they_convert_to_layers_and_compare():
    converted, _ = checked(paddle_like(), [X])
    assert {nn.Conv2d, nn.BatchNorm2d, nn.Linear} <= set(map(type, converted.modules()))
    assert sum(x.numel() for x in converted.parameters()) == 61
    ts.compare(converted, paddle_like(), torch.from_numpy(X)).assert_close()


def test_constants_of_other_files_do_not_train():
    nodes = [constant("mask", floats(32, 32)), node("Mul", "x w", "t"), node("Add", "t mask")]
    weight = numpy_helper.from_array(floats(32), "w")
    by_torch = model(graph(nodes, [value("x", (32, 32))], initializer=[weight]))
    by_torch.producer_name = "pytorch"
    assert [name for name, _ in ts.load(by_torch).model.named_parameters()] == ["w"]
    assert [x.shape for x in checked(by_torch, [floats(32, 32)])[0].parameters()] == [(32,)]

    shifted = model(graph([constant("mean", floats(2)), node("Add", "x mean")]))
    assert not list(ts.load(shifted).model.parameters())


def test_sizes_indices_and_masks_beside_them_do_not_train():
    nodes = [
        constant("w", floats(32, 32)),
        constant("flipped", floats(3, 32)),
        constant("mask", np.triu(np.full((32, 32), -np.inf, np.float32), 1)),
        constant("factors", np.float32([2, 0.5])),
        constant("places", np.arange(2000, dtype=np.float32) % 16),
        node("MatMul", "x w", "a"),
        node("Add", "a mask", "b"),
        node("Softmax", "b", "c"),
        node("Transpose", "flipped", "v"),
        node("MatMul", "c v", "z"),
        node("Shape", "c", "sizes"),
        node("Cast", "sizes", "real", to=1),
        node("Mul", "real factors", "scaled"),
        node("Cast", "scaled", "shape", to=7),
        node("Reshape", "c shape", "d"),
        node("Cast", "places", "indices", to=7),
        node("Gather", "d indices"),
    ]
    made = model(graph(nodes, [value("x", (32, 32))], "y z"))
    assert dict(ts.load(made).model.named_parameters()).keys() == {"w", "flipped"}
    assert sum(x.numel() for x in checked(made, [floats(32, 32)])[0].parameters()) == 35 * 32
