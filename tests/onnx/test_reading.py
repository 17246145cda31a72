"""Sound files open in running order, and each bad one gets a message that names its fault."""

import random
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

from tensorscope.errors import LoadError
from tensorscope.onnx.hierarchy.structure import structure_of
from tensorscope.onnx.hierarchy.weight_table import weight_rows
from tensorscope.onnx.model_file import check_external_data, read_model
from tensorscope.onnx.reader.weights import to_torch
from tests.onnx import files
from tests.onnx.files import external, function, graph, node, value, with_weights, write

ONES = np.ones(2, np.float32)
ROUNDS = 1000


def refused(path, message):
    with pytest.raises(LoadError, match=message) as caught:
        read_model(path)
    assert str(path) in str(caught.value)


def weight(path):
    return to_torch(read_model(path).graph.initializers["w"].const_value).tolist()


def test_nodes_are_sorted_and_named_and_shapes_inferred(tmp_path):
    nodes = [
        node("Neg", "b", "y", name="n"),
        node("Abs", "a", "b", name="n"),
        node("Abs", "x", "a"),
    ]
    model = read_model(write(tmp_path, graph(nodes, [value("x", ["batch", 3])])))
    assert [n.name for n in model.graph] == ["Abs", "n_1", "n"]
    assert model.graph.outputs[0].shape == ["batch", 3]


def test_a_node_comes_after_what_its_branches_read(tmp_path):
    branch = graph([], [], "late")
    nodes = [node("If", then_branch=branch, else_branch=branch), node("Not", "x", "late")]
    model = read_model(write(tmp_path, graph(nodes, [value("x", [], TensorProto.BOOL)])))
    first, second = model.graph
    (copy,) = second.attributes["then_branch"].value
    assert copy.inputs[0] is first.outputs[0]


def test_failing_inference_is_not_fatal(tmp_path):
    nodes = [node("MatMul", "x z", "a"), node("Mystery", "a", "y", domain="undeclared")]
    model = read_model(write(tmp_path, graph(nodes, [value("x", [2, 3]), value("z", [4, 5])])))
    assert [n.op_type for n in model.graph] == ["MatMul", "Mystery"]


def test_inference_does_not_grow_with_the_sizes(tmp_path):
    main = graph([node("Add", "x x")], [value("x", [10**12])])
    assert read_model(write(tmp_path, main)).graph.outputs[0].shape == [10**12]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"Entry not found", "not an ONNX model"),
        (numpy_helper.from_array(ONES, "t").SerializeToString(), "one tensor"),
        (numpy_helper.from_array(ONES[0]).SerializeToString(), "one tensor"),
    ],
)
def test_other_contents(tmp_path, contents, message):
    (tmp_path / "m.onnx").write_bytes(contents)
    refused(tmp_path / "m.onnx", message)


def test_other_formats(tmp_path):
    with zipfile.ZipFile(tmp_path / "zip.onnx", "w") as archive:
        archive.writestr("model.onnx", "")
    refused(tmp_path / "zip.onnx", "zip archive")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 3
    main = onnx.helper.make_graph([node("Relu")], "main", [value("x")], [value("y")])
    onnxruntime.InferenceSession(write(tmp_path, main), options)
    refused(tmp_path / "m.ort", r"\.ort format")
    refused(tmp_path / "absent.onnx", "no such file")
    refused(tmp_path, "not a file")


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    path = with_weights(tmp_path, numpy_helper.from_array(ONES, "w"))
    whole = path.read_bytes()
    last_opset = len(files.opsets()[-1].SerializeToString()) + 2
    for end in set(range(1, len(whole))) - {len(whole) - last_opset}:
        path.write_bytes(whole[:end])
        refused(path, "truncated")


def test_newer_versions(tmp_path):
    newer = onnx.defs.onnx_opset_version() + 1
    refused(write(tmp_path, graph([node("Relu")]), opset=newer), f"opset {newer}.*upgrade")
    model = files.model(graph([node("Relu")]))
    model.ir_version = 99
    onnx.save(model, tmp_path / "m.onnx")
    refused(tmp_path / "m.onnx", "IR version 99.*upgrade")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Abs", "y", "a", name="p"), node("Abs", "a", name="q")], "cycle.*'[pq]' and '[pq]'"),
        ([node("Abs", "y", name="p")], "cycle, through 'p'"),
        ([node("If", then_branch=graph([node("Abs", "y", "t")], [], "t"))], "cycle"),
        ([node("Abs", "ghost", name="p")], "'p' reads 'ghost', which is undefined"),
        ([node("Abs", "x", "z")], "output 'y'.*undefined"),
        ([node("Abs", name="p"), node("Neg", name="q")], "'y' is defined twice.*'p'.*'q'"),
        ([node("Abs", "x", "x"), node("Neg")], "'x' is defined twice, as an input"),
    ],
)
def test_broken_graphs(tmp_path, nodes, message):
    refused(write(tmp_path, graph(nodes)), message)


def test_recursive_functions(tmp_path):
    f, g = (function(a, [node(b, domain="local")]) for a, b in ("fg", "gf"))
    path = write(tmp_path, graph([node("f", domain="local")]), functions=[f, g])
    refused(path, "recursive.*'f' -> 'g' -> 'f'")


def test_the_limit_on_nodes(tmp_path):
    path = write(tmp_path, graph([node("f40", domain="local")]), functions=files.doubling(40))
    refused(path, "1,000,000 nodes")
    main = graph([])
    main.MergeFromString(b"\n\0" * 1_000_001)  # that many empty nodes
    refused(write(tmp_path, main), "1,000,000 nodes")


def nested(folder, levels):
    """As bytes, because protobuf will not copy a message this deep."""

    def field(number, payload):
        prefix = TensorProto(raw_data=payload).SerializeToString()[1:]
        return bytes([number << 3 | 2]) + prefix

    inner = graph([node("Not", "x", "y0")], [], "y0").SerializeToString()
    for level in range(1, levels + 1):
        attribute = onnx.AttributeProto(name="then_branch", type="GRAPH").SerializeToString()
        holder = node("If", "x", f"y{level}", else_branch=graph([], [], "x")).SerializeToString()
        rest = graph([], None if level == levels else [], f"y{level}").SerializeToString()
        inner = field(1, holder + field(5, attribute + field(6, inner))) + rest
    header = onnx.ModelProto(ir_version=10, opset_import=files.opsets()).SerializeToString()
    (folder / "nested.onnx").write_bytes(header + field(7, inner))
    return folder / "nested.onnx"


def test_the_limit_on_nesting(tmp_path):
    structure = structure_of(read_model(nested(tmp_path, 64)))
    assert len(list(structure.with_subgraphs())) == 1 + 2 * 64
    refused(nested(tmp_path, 65), "limit of 64")
    refused(nested(tmp_path, 1000), "limit of 64")
    chain = [function(f"f{i}", [node(f"f{i + 1}", domain="local")]) for i in range(2000)]
    refused(write(tmp_path, graph([node("f0", domain="local")]), functions=chain), "limit of 64")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "data.bin is missing"),
        (b"1234", "too short: it has 4 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_without_its_data_a_model_still_has_a_graph(tmp_path, data, message):
    if data:
        (tmp_path / "data.bin").write_bytes(data)
    path = with_weights(tmp_path, external("w", "data.bin"))
    model = read_model(path)
    assert structure_of(model).parameters[0].location == "data.bin"
    with pytest.raises(LoadError, match=message):
        check_external_data(model)
    with pytest.raises(LoadError, match=message):
        weight(path)


def test_data_outside_the_folder_is_refused(tmp_path):
    (outside := tmp_path / "outside.bin").write_bytes(ONES.tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in (
        outside,
        "../outside.bin",
        "link.bin",
        "up/outside.bin",
        "a/../../outside.bin",
    ):
        refused(with_weights(folder, external("w", location)), "outside the model's folder")
    constant = node("Constant", "", value=external("w", "link.bin"))
    path = write(folder, graph([node("f", domain="local")]), functions=[function("f", [constant])])
    refused(path, "outside the model's folder")


def test_a_hugging_face_cache_opens(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "main" / "onnx").mkdir(parents=True)
    with_weights(blobs, external("w", "model.onnx_data")).rename(blobs / "aa")
    (blobs / "bb").write_bytes(ONES.tobytes())
    (snapshot / "model.onnx").symlink_to("../../../blobs/aa")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/bb")
    assert weight(snapshot / "model.onnx") == [1, 1]


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    (tmp_path / "data.bin").write_bytes(ONES.tobytes())
    with_weights(tmp_path, external("w", "data.bin"))
    monkeypatch.chdir(tmp_path)
    model = read_model("model.onnx")
    monkeypatch.chdir(tmp_path.parent)
    assert to_torch(model.graph.initializers["w"].const_value).tolist() == [1, 1]


def test_damage_anywhere_gives_a_graph_or_a_load_error(tmp_path):
    branch = graph([node("Mul", "a v", "t", name="/fc/Mul")], [], "t")
    nodes = [
        node("Constant", "", "c", value=numpy_helper.from_array(np.array([2, 1]))),
        node("f1", "x", "a", domain="local", name="/fc_1/f"),
        node("Reshape", "w c", "b", name="fc/Reshape", doc_string="text"),
        node("If", "b", then_branch=branch, else_branch=branch, label=["a"]),
    ]
    stored = [numpy_helper.from_array(ONES, "w"), external("v", "data.bin")]
    path = write(tmp_path, graph(nodes, initializer=stored), functions=files.doubling(1))
    whole, rng, opened = path.read_bytes(), random.Random(0), 0
    for _ in range(ROUNDS):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice([rng.randrange(256), rng.randrange(32)])
        path.write_bytes(damaged)
        try:
            model = read_model(path)
        except LoadError:
            continue
        opened += bool(structure_of(model).nodes)
        weight_rows(model)
    assert 0 < opened < ROUNDS
