"""What onnxruntime refuses is a finding, even where torch computes something."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import tensorscope as ts
from tests.onnx.conformance import saved
from tests.onnx.files import function, graph, model, node, value
from tests.onnx.oracle import Const, floats, one_node, runtime_session

HALF, INTS = floats(2).astype(np.float16), np.array([0, 1])


def runtime_takes(proto, feeds):
    try:
        runtime_session(proto.SerializeToString()).run(None, feeds)
    except Exception:
        return False
    return True


def traced(proto, feeds, **options):
    with saved(proto) as path:
        return ts.load(path, **options).run(**feeds)


def pool(op_type, x):
    return one_node(op_type, x, kernel_shape=[2, 2])


def with_open_sizes(proto, feeds):
    for declared in proto.graph.input:
        declared.type.tensor_type.ClearField("shape")
    return proto, feeds


# Each builds a model from one argument: first a sound one, then a faulty one.
TYPES = {
    "add": (lambda y: one_node("Add", floats(2), y), floats(2), HALF),
    "constant": (lambda y: one_node("Mul", floats(2), Const(y)), np.float32(2), np.float64(2)),
    "concat": (lambda y: one_node("Concat", INTS, INTS, y, axis=0), INTS, INTS.astype(np.int32)),
    "where": (lambda y: one_node("Where", INTS > 0, floats(2), y), floats(2), INTS),
    "equal": (lambda y: one_node("Equal", INTS, y), INTS, floats(2)),
    "gather": (lambda y: one_node("Gather", floats(2), y), INTS, INTS > 0),
    "sqrt": (lambda x: one_node("Sqrt", x), np.abs(floats(2)), INTS),
    "reshape": (lambda y: one_node("Reshape", floats(2), y), INTS[1:] * 2, np.int32([2])),
}
ROWS = Const([[0], [1]])
SHAPES = {
    "squeeze": (lambda x: one_node("Squeeze", x, Const([0, -1])), floats(1, 3, 1), floats(1, 3, 2)),
    "squeeze by input": (lambda x: one_node("Squeeze", x, INTS[:1]), floats(1, 3), floats(2, 3)),
    "split": (lambda x: one_node("Split", x, opset=13, outputs=2), floats(4), floats(5)),
    "conv": (lambda x: one_node("Conv", x, Const(floats(2, 1, 3))), floats(1, 1, 4), floats(1, 4)),
    "integer conv": (
        lambda x: one_node("ConvInteger", x, Const(np.ones((2, 1, 3), np.uint8))),
        np.ones((1, 1, 4), np.uint8),
        np.ones((1, 4), np.uint8),
    ),
    "transposed": (
        lambda x: one_node("ConvTranspose", x, Const(floats(1, 2, 3))),
        floats(1, 1, 4),
        floats(1, 4),
    ),
    "max pool": (lambda x: pool("MaxPool", x), floats(1, 1, 4, 4), floats(1, 4, 4)),
    "average pool": (lambda x: pool("AveragePool", x), floats(1, 1, 4, 4), floats(1, 4, 4)),
    "gemm": (lambda x: one_node("Gemm", x, floats(3, 2)), floats(2, 3), floats(1, 2, 3)),
    "linear": (
        lambda x: one_node("Gemm", x, floats(2, 3), transB=1),
        floats(2, 3),
        floats(1, 2, 3),
    ),
    "tile": (lambda x: one_node("Tile", x, Const([2, 2])), floats(1, 3), floats(3)),
    "slices": (lambda y: one_node("ScatterND", floats(4, 3), ROWS, y), floats(2, 3), floats(1, 3)),
    "slice": (lambda y: one_node("ScatterND", floats(4, 3), ROWS, y), floats(2, 3), floats(3)),
    "elements": (lambda y: one_node("ScatterElements", floats(4), INTS, y), floats(2), floats(3)),
}
CASES = {name: ("onnx-type", *case) for name, case in TYPES.items()}
CASES |= {name: ("onnx-shape", *case) for name, case in SHAPES.items()}


@pytest.mark.parametrize(("check", "build", "sound", "faulty"), CASES.values(), ids=CASES)
def test_a_node_is_reported_just_when_onnxruntime_refuses_it(check, build, sound, faulty):
    assert runtime_takes(*build(sound))
    assert traced(*build(sound)).findings.empty
    for proto, feeds in (build(faulty), with_open_sizes(*build(faulty))):
        assert not runtime_takes(proto, feeds)
        trace = traced(proto, feeds)
        assert trace.error is None
        assert trace.findings[["check", "node"]].values.tolist() == [[check, "node"]]


def test_a_mixed_type_is_followed_back_to_its_cast():
    nodes = [
        node("Cast", "x", "low", to=TensorProto.FLOAT16, name="narrow"),
        node("Relu", "low", "active"),
        node("Add", "x active", name="join"),
    ]
    trace = traced(model(graph(nodes)), {"x": floats(2)})
    (found,) = trace.findings.itertuples()
    assert found.node == "join"
    assert found.details.startswith("`x` is float32 but `active` is float16")
    assert trace.steps.node[found.cause_step] == "narrow"


def test_an_input_is_not_blamed_for_the_dtype_of_a_constant():
    (found,) = traced(*one_node("Mul", floats(2), Const(np.float64(2)))).findings.itertuples()
    assert found.details.startswith("`x0` is float32 but `x1` is float64")
    assert not found.cause


def test_a_squeezed_size_is_followed_back_to_its_transpose():
    nodes = [node("Transpose", "x", "t", name="swap"), node("Squeeze", "t", axes=[0])]
    trace = traced(model(graph(nodes, [value("x", (1, 3))]), opset=11), {"x": floats(1, 3)})
    (found,) = trace.findings.itertuples()
    assert "(3, 1), and Squeeze needs a size of 1 on axis 0" in found.details
    assert trace.steps.node[found.cause_step] == "swap"


@pytest.mark.parametrize(
    "maker",
    [node("Relu", "x", "t"), node("Cast", "x", "t", to=1), node("ConstantOfShape", "size", "t")],
)
def test_a_stale_declaration_is_reported_once(maker):
    stale = value("t", dtype=TensorProto.FLOAT16)
    nodes = [node("Shape", "x", "size"), maker, node("Neg", "t", "u"), node("Add", "x u")]
    proto = model(graph(nodes, value_info=[stale]))
    assert not runtime_takes(proto, {"x": floats(2)})
    (found,) = traced(proto, {"x": floats(2)}).findings.itertuples()
    assert found.node == maker.op_type
    assert found.details == "The file declares that `t` is float16, but this node makes float32."


@pytest.mark.parametrize("as_node", [False, True])
@pytest.mark.parametrize(
    ("stored", "declared"), [(floats(2), TensorProto.FLOAT16), (HALF, TensorProto.FLOAT)]
)
def test_a_stored_tensor_wins_over_its_declaration(stored, declared, as_node):
    weight = numpy_helper.from_array(stored, "w")
    nodes = [node("Constant", "", "w", value=weight)] * as_node + [node("Add", "x w")]
    stale, weights = [value("w", dtype=declared)], [] if as_node else [weight]
    proto, feeds = model(graph(nodes, initializer=weights, value_info=stale)), {"x": floats(2)}
    is_sound = stored.dtype == np.float32
    assert runtime_takes(proto, feeds) == is_sound
    assert traced(proto, feeds).findings.empty == is_sound


def test_what_follows_from_a_mixed_type_is_not_reported():
    nodes = [node("Add", "h x", "t"), node("Mul", "t x", "u"), node("Sub", "u x")]
    inputs = [value("x"), value("h", dtype=TensorProto.FLOAT16)]
    trace = traced(model(graph(nodes, inputs)), {"x": floats(2), "h": HALF})
    assert list(trace.findings.node) == ["Add"]


def test_a_sound_input_of_the_faulty_dtype_is_not_blamed():
    trace = traced(*one_node("Reshape", np.int32([1, 0]), np.int32([1, 2])))
    (found,) = trace.findings.itertuples()
    assert found.details.startswith("`x1` is int32")
    assert not found.cause


def test_a_branch_that_was_not_taken_counts_as_it_does_for_onnxruntime():
    branches = {
        "then_branch": helper.make_graph([node("Neg", "x", "a")], "a", [], [value("a")]),
        "else_branch": helper.make_graph([node("Add", "x h", "b")], "b", [], [value("b")]),
    }
    inputs = [value("x"), value("h", dtype=TensorProto.FLOAT16), value("c", (), TensorProto.BOOL)]
    proto = model(graph([node("If", "c", **branches)], inputs))
    feeds = {"x": floats(2), "h": HALF, "c": np.array(True)}
    assert not runtime_takes(proto, feeds)
    trace = traced(proto, feeds)
    assert trace.findings[["check", "node"]].values.tolist() == [["onnx-type", "Add"]]
    assert "(node Add, line" in trace.report()


def test_a_node_with_no_code_is_still_named():
    nodes = [node("Identity", "x", "t", name="same"), node("Neg", "t")]
    proto = model(graph(nodes, value_info=[value("t", dtype=TensorProto.FLOAT16)]))
    assert "(node same)" in traced(proto, {"x": floats(2)}).report()


def test_nodes_behind_a_crash_are_only_counted_if_one_before_it_is_shown():
    nodes = [node("Add", "x h", "t"), node("MatMul", "t h", "u"), node("Mul", "x h")]
    inputs = [value("x"), value("h", dtype=TensorProto.FLOAT16)]
    trace = traced(model(graph(nodes, inputs)), {"x": floats(2), "h": HALF})
    assert list(trace.findings.node) == ["MatMul", "Add"]
    assert trace.notes == ["2 nodes break the ONNX standard. The findings show 1."]


def test_a_shape_inside_a_local_function_is_reported():
    drop = function("drop", [node("Constant", "", "a", value_ints=[0]), node("Squeeze", "x a")])
    proto = model(graph([node("drop", domain="local")]), [drop])
    assert list(traced(proto, {"x": floats(2)}).findings.node) == ["drop/Squeeze"]


def test_a_node_that_crashed_is_not_reported_twice():
    trace = traced(*one_node("MatMul", floats(2), HALF))
    assert list(trace.findings.check) == ["dtype-mismatch"]


def test_the_files_own_types_are_judged_whatever_the_run_computes_in():
    proto = model(graph([node("Relu", "x", "t"), node("MatMul", "t x", "u"), node("Add", "u x")]))
    assert traced(proto, {"x": floats(2)}, dtype="bfloat16").findings.empty
    with torch.autocast("cpu"):
        assert traced(proto, {"x": floats(2)}).findings.empty


def test_many_faults_are_counted_and_the_first_shown():
    nodes = [node("Add", "x h", f"y{index}") for index in range(30)]
    inputs = [value("x"), value("h", dtype=TensorProto.FLOAT16)]
    trace = traced(model(graph(nodes, inputs, "y0")), {"x": floats(2), "h": HALF})
    assert len(trace.findings) == 20
    assert "30 nodes break the ONNX standard. The findings show 20." in trace.report()


def test_the_finding_survives_saving(tmp_path):
    trace = traced(*one_node("Add", floats(2), HALF))
    trace.save(tmp_path / "run.tscope")
    assert ts.open(tmp_path / "run.tscope").report() == trace.report()
