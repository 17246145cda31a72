"""Weights are listed without being read, and every kind of storage converts exactly."""

import numpy as np
import onnx_ir as ir
import psutil
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import tensorscope as ts
from tensorscope.errors import LoadError
from tensorscope.onnx.hierarchy.weight_table import WeightRow, weight_rows
from tensorscope.onnx.model_file import read_model
from tensorscope.onnx.reader.weights import to_torch, torch_dtype
from tests.onnx.files import external, graph, node, with_weights, write

NUMERIC = [t for t in ir.DataType if t not in (ir.DataType.UNDEFINED, ir.DataType.STRING)]


def stored(path):
    return {name: v.const_value for name, v in read_model(path).graph.initializers.items()}


def rows(path):
    model = read_model(path)
    return weight_rows(model)


@pytest.mark.parametrize("dtype", NUMERIC, ids=lambda dtype: dtype.name)
def test_every_dtype_inline_and_external(tmp_path, dtype):
    array = np.array([[1, -2, 0.5, 1, -1]]).astype(np.float32)
    signed = dtype.name.startswith(("INT", "FLOAT", "BF", "DOUBLE")) and "E8M0" not in dtype.name
    array = (array if signed else abs(array)).astype(dtype.numpy())
    inline = ir.serde.serialize_tensor(ir.Tensor(array, dtype, name="w"))
    (tmp_path / "data").write_bytes(b"odd" + inline.raw_data)
    tensors = stored(with_weights(tmp_path, inline, external("e", "data", (1, 5), 3, dtype)))
    for tensor in map(to_torch, tensors.values()):
        assert tensor.dtype == torch_dtype(dtype)
        assert tensor.tolist() == array.astype(np.complex128).tolist()


def test_scalars_empty_tensors_and_typed_fields(tmp_path):
    tensors = stored(
        with_weights(
            tmp_path,
            helper.make_tensor("w", TensorProto.BFLOAT16, [], [1.5]),
            external("empty", "absent", (0, 3)),
        )
    )
    assert torch.equal(to_torch(tensors["w"]), torch.tensor(1.5, dtype=torch.bfloat16))
    assert to_torch(tensors["empty"]).shape == (0, 3)


def test_what_cannot_be_converted_is_refused_by_name(tmp_path):
    words = helper.make_tensor("w", TensorProto.STRING, [1], [b"hi"])
    short = TensorProto(name="short", data_type=TensorProto.FLOAT, dims=[3], raw_data=b"1234")
    blank = TensorProto(name="blank", data_type=TensorProto.FLOAT, dims=[3])
    for name, tensor in stored(with_weights(tmp_path, words, short, blank)).items():
        with pytest.raises(LoadError, match=f"'{name}' (holds strings|does not fit)"):
            to_torch(tensor)
    with pytest.raises(LoadError, match="string"):
        torch_dtype(ir.DataType.STRING)


@pytest.mark.parametrize("offset", [0, 2, 4100])
def test_large_external_data_is_private_and_holds_no_descriptor(tmp_path, offset):
    array = np.arange(100_000, dtype=np.float32)
    (tmp_path / "data").write_bytes(contents := bytes(offset) + array.tobytes() + b"end")
    tensor = stored(with_weights(tmp_path, external("w", "data", array.shape, offset)))["w"]
    before = psutil.Process().num_fds()
    first, *others = [to_torch(tensor) for _ in range(20)]
    assert psutil.Process().num_fds() <= before
    mapped = str(tmp_path / "data") in {region.path for region in psutil.Process().memory_maps()}
    assert mapped == (offset % 4 == 0)
    assert first.data_ptr() % 4 == 0
    assert first.untyped_storage().nbytes() == array.nbytes
    first.zero_()
    assert np.array_equal(others[0], array)
    assert (tmp_path / "data").read_bytes() == contents


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_and_constants(tmp_path, indices):
    values = numpy_helper.from_array(np.array([7, 9], np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    nodes = [node("Constant", "", "c", sparse_value=sparse), node("Add", "c w")]
    main = read_model(write(tmp_path, graph(nodes, [], sparse_initializer=[sparse]))).graph
    for tensor in (main.initializers["w"].const_value, main[0].attributes["value"].value):
        assert to_torch(tensor).tolist() == [[0, 7, 0], [0, 0, 9]]
    assert main.outputs[0].shape == [2, 3]


def test_rows_touch_no_data(tmp_path):
    # None of these could be converted: the data file is absent, and the inline ones are blank.
    path = with_weights(
        tmp_path,
        external("w", "absent", (4, 2)),
        TensorProto(name="fc.packed", data_type=TensorProto.INT4, dims=[5]),
        TensorProto(name="attn.mask", data_type=TensorProto.BOOL, dims=[2]),
        helper.make_tensor("words", TensorProto.STRING, [1], [b"abc"]),
    )
    assert rows(path) == [
        WeightRow("w", "", "float", "float32", (4, 2), 32, "w"),
        WeightRow("fc.packed", "fc", "int", "int4", (5,), 3, "fc.packed"),
        WeightRow("attn.mask", "attn", "bool", "bool", (2,), 2, "attn.mask"),
        WeightRow("words", "", "string", "string", (1,), 3, "words"),
    ]


def test_weights_in_subgraphs_and_large_constants(tmp_path):
    (tmp_path / "data").write_bytes(np.float32([3, 4]).tobytes())
    branch = graph([node("Abs", "w", "t")], [], "t", initializer=[external("w", "data")])
    table = node("Constant", "", "table", value=numpy_helper.from_array(np.zeros(2000)))
    path = write(tmp_path, graph([table, node("If", then_branch=branch, else_branch=branch)]))
    assert [row.path for row in rows(path)] == ["table", "w", "w_1"]
    inner = read_model(path).graph[1].attributes["then_branch"].value
    assert to_torch(inner.initializers["w"].const_value).tolist() == [3, 4]


@pytest.mark.parametrize("has_run", [False, True])
def test_an_old_graph_does_not_run_on_new_external_data(tmp_path, has_run):
    data, x = tmp_path / "model.onnx.data", torch.zeros(2)
    data.write_bytes(torch.tensor([1.0, 2.0]).numpy().tobytes())
    path = with_weights(tmp_path, external("w", data.name))
    scope = ts.load(path)
    if has_run:
        assert scope.run(x).output[0].tolist() == [1, 2]
    data.write_bytes(torch.tensor([7.0, 8.0, 9.0]).numpy().tobytes())
    for use in (lambda: scope.run(x), lambda: ts.compare(scope, path, x)):
        with pytest.raises(ts.LoadError, match="has changed since the model was loaded"):
            use()
    assert ts.trace(path, x).output[0].tolist() == [7, 8]
