"""A run says when onnxruntime would not load the file."""

import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto

import tensorscope as ts
from tests.onnx.files import graph, model, node, value, write

REFUSES = f"onnxruntime {onnxruntime.__version__} refuses this file"


def test_an_operator_without_a_kernel():
    x = torch.ones(2, dtype=torch.bfloat16)
    made = model(
        graph([node("Acosh", name="odd")], [value("x", dtype=TensorProto.BFLOAT16)]), opset=22
    )
    trace = ts.trace(made, x)
    assert trace.output[0].tolist() == [0, 0]
    assert REFUSES in trace.report()
    assert "'odd'" in trace.report()


def test_two_nodes_of_one_name(tmp_path):
    path = write(tmp_path, graph([node("Abs", "x", "t", name="n"), node("Neg", "t", name="n")]))
    report = ts.trace(path, torch.ones(2)).report()
    assert REFUSES in report
    assert "same node name" in report


@pytest.mark.parametrize("is_replaced", [False, True])
def test_nothing_is_said_of_a_sound_file(tmp_path, is_replaced):
    scope = ts.load(path := write(tmp_path, graph([node("Abs")])))
    if is_replaced:
        onnx.save(model(graph([node("Unknown")])), path)
    assert "onnxruntime" not in scope.run(torch.ones(2)).report()
