"""The graph of a file that is never run."""

from itertools import pairwise

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tensorscope.api.graph import Graph, explorer_of
from tensorscope.onnx.hierarchy.structure import MAX_COPIED, structure_of
from tensorscope.onnx.model_file import read_model
from tensorscope.record.graph import Attachment, Cluster, Port
from tests.onnx import files
from tests.onnx.files import external, function, graph, node, value, write


def checked(path):
    """The structure, once its names are seen to be unique and to lead somewhere."""
    structure = structure_of(read_model(path))
    parts = list(structure.with_subgraphs())
    nodes = [n for part in parts for n in part.nodes]
    ports = [p for part in parts for p in part.inputs] + [p for n in nodes for p in n.outputs]
    for named in (nodes, ports, [cluster for part in parts for cluster in part.clusters]):
        assert len({each.name for each in named}) == len(named)
    read = {name for n in nodes for name in n.inputs} | {o for part in parts for o in part.outputs}
    assert read <= {port.name for port in ports}
    for part in parts:
        assert {n.cluster for n in part.nodes} <= {"", *(c.name for c in part.clusters)}
    return structure


def test_shapes_tensors_clusters_and_metadata(tmp_path):
    nodes = [node("MatMul", "x onnx::MatMul_3", "h", name="/net/fc/MatMul"), node("NonZero", "h")]
    weight = external("onnx::MatMul_3", "absent.bin", (3, 4))
    structure = checked(write(tmp_path, graph(nodes, [value("x", ["n", 3])], initializer=[weight])))
    matmul, nonzero = structure.nodes
    assert structure.inputs == (Port("x", ("n", 3), "float32"),)
    assert (matmul.inputs, matmul.outputs) == (("x",), (Port("h", ("n", 4), "float32"),))
    assert nonzero.outputs == (Port("y", (2, None), "int64"),)
    attached = Attachment("net.fc.weight", "parameter", (3, 4), "float32", 48, "absent.bin")
    assert matmul.tensors == structure.parameters == (attached,)
    assert structure.clusters == (Cluster("net", "net"), Cluster("net.fc", "net.fc", "", "net"))
    assert (matmul.cluster, nonzero.cluster) == ("net.fc", "")
    assert structure.metadata == {"ir_version": "10", "opsets": "ai.onnx 21, local 1"}


def test_small_constants_show_their_values(tmp_path):
    arrays = {"shape": np.array([0, -1, 2**40]), "eps": np.float32(1e-5), "long": np.arange(17)}
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items()]
    stored += [external("far", "absent.bin"), TensorProto(name="blank", data_type=7, dims=[2])]
    odd = node("Odd", "x shape eps long far blank", domain="local")
    structure = checked(write(tmp_path, graph([odd], initializer=stored)))
    values = [x.values for x in structure.nodes[0].tensors]
    assert values == ["[0, -1, 1099511627776]", "1e-05", "", "", ""]
    restored = explorer_of(Graph.from_json(Graph(structure).to_json()))
    assert "float32 = 1e-05" in str(restored.everything()["details"])


def test_an_unknown_operator_with_every_kind_of_attribute(tmp_path):
    tensor = numpy_helper.from_array(np.zeros(2, np.int8), "t")
    kind = helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [1]))
    given = {"i": 1, "f": 0.5, "s": "é", "raw": b"\xff", "ints": [1, 2], "raws": [b"a", b"\xfe"]}
    custom = node("Odd", domain="local", t=tensor, ts=[tensor], kind=kind, **given)
    main = graph([custom])
    main.output[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, kind))
    (odd,) = checked(write(tmp_path, main)).nodes
    attached = Attachment("t", "constant", (2,), "int8", 2, "inline", values="[0, 0]")
    assert odd.attributes == {
        "i": 1,
        "f": 0.5,
        "s": "é",
        "raw": r"\xff",
        "ints": (1, 2),
        "raws": ("a", r"\xfe"),
        "t": attached,
        "ts": (attached,),
        "kind": "sequence[float32]",
    }
    assert (odd.metadata, odd.outputs) == ({"domain": "local"}, (Port("y"),))


def test_branches_are_subgraphs_that_read_the_ports_round_them(tmp_path):
    branch = graph([node("Abs", "x", "t", name="/gate/inner/Abs")], [], "t")
    choice = node("If", "c", then_branch=branch, else_branch=branch, name="/gate/If")
    main = graph([choice], [value("x"), value("c", [], TensorProto.BOOL)])
    (holder,) = checked(write(tmp_path, main)).nodes
    assert (set(holder.subgraphs), holder.attributes) == ({"then_branch", "else_branch"}, {})
    for inner in holder.subgraphs.values():
        assert (inner.nodes[0].inputs, inner.nodes[0].outputs[0].shape) == (("x",), (2,))
        assert [(c.module, c.parent) for c in inner.clusters] == [("gate.inner", "")]


def test_a_loop_body_and_a_returned_initializer(tmp_path):
    inputs = [value("i", [], TensorProto.INT64), value("go", [], TensorProto.BOOL), value("s")]
    body = graph([node("Add", "s w", "next")], inputs, "go next")
    loop = helper.make_node("Loop", ["", "", "x"], ["y"], body=body)
    main = graph([loop], outputs="y w", initializer=[external("w", "absent")])
    structure = checked(write(tmp_path, main))
    inner = structure.nodes[0].subgraphs["body"]
    assert [port.name for port in inner.inputs] == ["i", "go", "s"]
    assert inner.nodes[0].tensors == structure.nodes[1].tensors == structure.parameters


def test_each_call_of_a_function_shows_its_own_attributes(tmp_path):
    leaky = node("LeakyRelu")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    f = function("f", [leaky], attribute_protos=[helper.make_attribute("slope", 0.25)])
    calls = [node("f", "x", "t", domain="local", slope=0.5), node("f", "t", domain="local")]
    structure = checked(write(tmp_path, graph(calls), functions=[f]))
    bodies = [call.subgraphs["function"] for call in structure.nodes]
    assert [body.nodes[0].attributes for body in bodies] == [{"alpha": 0.5}, {"alpha": 0.25}]
    assert [body.inputs[0].shape for body in bodies] == [(2,), (2,)]
    assert structure.outputs == ("y",)


def test_a_function_called_very_often_is_not_copied_without_end(tmp_path):
    path = write(tmp_path, graph([node("f15", domain="local")]), functions=files.doubling(15))
    nodes = {n.name: n for part in checked(path).with_subgraphs() for n in part.nodes}
    assert len(nodes) < MAX_COPIED + 100
    pointers = [n for n in nodes.values() if n.op != "Relu" and not n.subgraphs]
    assert pointers
    assert all(nodes[n.metadata["function shown at"]].subgraphs for n in pointers)


def test_a_long_chain_written_backwards(tmp_path):
    names = ["x", *(f"v{i}" for i in range(3000)), "y"]
    nodes = [node("Relu", a, b) for a, b in pairwise(names)]
    structure = checked(write(tmp_path, graph(nodes[::-1])))
    assert [n.outputs[0].name for n in structure.nodes] == names[1:]
