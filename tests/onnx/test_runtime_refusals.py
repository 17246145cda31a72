"""A run says when onnxruntime would not load the file."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto

import tensorscope as ts
from tests.onnx.convert.converting import parse
from tests.onnx.files import graph, model, node, value, write

REFUSES = f"onnxruntime {onnxruntime.__version__} refuses this file"


@pytest.fixture
def onnxruntime_is_not_asked():
    """Here it is."""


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


def test_a_file_that_can_abort_its_loader():
    """Folding this division traps on x86, and gives a number on other processors."""
    text = """g (float[2] x, bool c) => (float[] y) {
        y = If<then_branch = a () => (float[] p) { d = Div(least, minus) p = Cast<to = 1>(d) },
               else_branch = b () => (float[] q) { q = Neg(x) }>(c)
    }"""
    made = parse(text, least=np.array(-(2**63)), minus=np.array(-1))
    report = ts.trace(made, torch.ones(2), False).report()
    assert "no findings" in report
    assert "crashes its process" in report or "onnxruntime" not in report


def test_a_load_that_takes_too_long(monkeypatch):
    monkeypatch.setattr("tensorscope.comparison.backends.onnx_refusal._SECONDS", 0)
    assert "had not loaded" in ts.trace(model(graph([node("Abs")])), torch.ones(2)).report()
