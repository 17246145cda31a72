"""A model in memory does all that its file does, and is left as it was."""

import io
import runpy

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import tensorscope as ts
from tests.onnx.files import external, graph, model, node, value

X = torch.tensor([1.0, -2.0])


def proto(scale=3.0):
    """Unsorted, unnamed and with a default, all of which reading it puts right."""
    weight = numpy_helper.from_array(np.full(2, scale, np.float32), "w")
    nodes = [node("Relu", "t"), node("Mul", "x w", "t")]
    return model(graph(nodes, [value("x"), value("w")], initializer=[weight]))


@pytest.mark.parametrize("form", [None, bytes, bytearray, memoryview, io.BytesIO])
def test_it_loads_runs_converts_and_compares(form, tmp_path):
    original = proto()
    before = original.SerializeToString()
    given = form(before) if form else original
    scope = ts.load(given)

    assert list(scope.graph.nodes.op[scope.graph.nodes.op.isin(["Mul", "Relu"])]) == ["Mul", "Relu"]
    assert scope.run(X).output[0].tolist() == [3, 0]
    assert scope.run(X, w=-X).output[0].tolist() == [0, 0]
    assert runpy.run_path(str(ts.convert(given, tmp_path)))["Model"]()(X)[0].tolist() == [3, 0]
    ts.compare(lambda x: (x * 3).relu(), given, X).assert_close()
    assert ts.compare(given, proto(4.0), X).first.op == "Mul"
    assert ts.bisect(given, given, X).error == 0
    assert original.SerializeToString() == before


def test_later_edits_do_not_reach_the_scope():
    scope = ts.load(original := proto())
    original.graph.node[0].op_type = "Neg"
    assert scope.run(X, w=X).output[0].tolist() == [1, 4]


def test_external_data_is_not_sought_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w.bin").write_bytes(bytes(8))
    with pytest.raises(ts.LoadError, match=r"'w\.bin'.*no folder.*Give the path"):
        ts.load(model(graph([node("Add", "x w")], initializer=[external("w", "w.bin")])))


def test_bytes_that_are_no_model():
    torch.save(X, buffer := io.BytesIO())
    cases = {
        "zip archive": buffer,
        "truncated": proto().SerializeToString()[:40],
        "not an ONNX model": b"model.onnx",
        "empty": onnx.ModelProto(),
    }
    for reason, given in cases.items():
        with pytest.raises(ts.LoadError, match=f"the model in memory: .*{reason}"):
            ts.load(given)
