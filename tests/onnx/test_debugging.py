"""An ONNX file is debugged as the model that it was exported from."""

import copy
import random

import numpy as np
import pytest
import torch
from onnx import TensorProto, numpy_helper
from torch import nn

import tensorscope as ts
from tests.onnx.files import doubling, graph, node, value, write

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.act(self.down(self.act(self.up(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.h:
            x = block(x)
        return x.softmax(-1)


@pytest.fixture(scope="module", params=[False, True], ids=["torchscript", "dynamo"])
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    path, net = tmp_path_factory.mktemp("net") / "net.onnx", Net().eval()
    torch.onnx.export(net, (X,), path, dynamo=request.param, verbose=False)
    return path, net


@pytest.fixture
def both(exported):
    return tuple(map(ts.load, exported))


def constant(name, data, dtype=np.int64):
    return numpy_helper.from_array(np.asarray(data, dtype), name)


def test_steps_carry_their_node_module_and_line(both):
    scope, original = both
    trace, lines = scope.run(X), scope.source.splitlines()
    assert list(trace.modules.module) == list(original.run(X).modules.module)
    nodes = scope.graph.nodes
    assert list(dict.fromkeys(trace.steps.node)) == list(nodes.name)
    assert all(
        op in lines[line - 1]
        for op, line in trace.steps.query("op == 'tanh'")[["op", "line"]].values
    )
    assert list(trace.graph.clusters.name) == list(scope.graph.clusters.name)
    assert trace.findings.empty
    assert "node" not in original.run(X).steps


@pytest.mark.parametrize("on", ["output", "input"])
def test_hooks_keep_and_replace_as_in_the_original(both, on):
    traces = []
    for scope in both:
        scope.hook("*.act", on=on)
        scope.hook("h.0.up", lambda name, x, layer: x * 2 + layer, on=on)
        traces.append(scope.run(X))
    ours, theirs = traces
    torch.testing.assert_close(ours.output[0], theirs.output)
    torch.testing.assert_close(ours.tensors.all("h.1.act"), theirs.tensors.all("h.1.act"))
    torch.testing.assert_close(ours.value(-1), theirs.output)


def test_gradients_have_the_originals_names_and_sizes(both):
    scope, original = both
    ours = scope.run(X).backward(lambda out: out[0][:, 0].sum())
    theirs = original.run(X).backward(lambda out: out[:, 0].sum())
    norms = [dict(x.gradients[["parameter", "norm"]].values) for x in (ours, theirs)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    assert set(norms[0]) == set(scope.weights.path)
    assert ours.findings.empty
    assert scope.probe(X).findings.empty


def test_stepping_by_modules_and_nodes(both):
    scope, _ = both
    last = scope.graph.nodes.name.iloc[-2]
    dbg = scope.debug(X)
    assert dbg.stack == ["", "h.0", "h.0.up"]
    assert [x is X for x in dbg.locals.values()] == [False, True]
    assert scope.source.splitlines()[dbg.trace.steps.line[0] - 1].strip() in dbg.source
    dbg.out().out()
    assert dbg.module == "h.0"
    dbg.break_at(last)
    dbg.resume()
    assert (dbg.op, len(dbg.inputs)) == ("add", 2)
    assert f"Node {last}" in repr(dbg)
    dbg.output = dbg.output * 0
    dbg.step().back().resume()
    dbg.resume()
    assert dbg.output[0].unique().tolist() == [0.25]


def test_the_model_prints_the_originals_class_names(both):
    scope, _ = both
    printed = repr(scope.model)
    assert printed.startswith(f"{scope.model.original_name}(\n")
    assert "OnnxModule" not in printed


def test_a_copy_of_the_model_has_its_own_weights(both):
    scope, original = both
    copied = copy.deepcopy(scope.model).double()
    nn.init.zeros_(copied.get_parameter("h.1.down.weight"))
    assert not torch.allclose(copied(X.double())[0].float(), original.model(X))
    torch.testing.assert_close(scope.model(X)[0], original.model(X))


@pytest.fixture
def fork(tmp_path):
    nodes = [
        node("Relu", "x", "a", name="relu"),
        node("Neg", "x", "b", name="Neg:0"),
        node("Add", "a b", "y", name="sum[0]"),
    ]
    return ts.load(write(tmp_path, graph(nodes)))


@pytest.mark.parametrize(
    "pattern", ["relu", "rel*", "*:relu", ":relu", "Neg:0", "sum[0]", "*:sum*"]
)
def test_a_pattern_reaches_a_node_once(fork, pattern):
    fired = []
    fork.hook(pattern, lambda name, x, layer: fired.append(name))
    fork.run(X[0, :2])
    assert len(fired) == 1


def test_a_replaced_input_reaches_only_its_node(fork):
    fork.hook("relu", lambda name, x, layer: x * 10, on="input")
    fork.hook("Neg:0")
    trace = fork.run([1, 2])
    assert trace.tensors["Neg:0"].tolist() == [-1, -2]
    assert trace.value(-1).tolist() == [9, 18]
    with pytest.raises(ts.UsageError, match=r"No module or node matches 'rleu'.*'relu'"):
        fork.hook("rleu")


def test_a_nan_names_its_node_and_its_cause(tmp_path):
    nodes = [node("Neg", "x", "t", name="/a/Neg"), node("Log", "t", "y", name="/b/Log")]
    trace = ts.trace(write(tmp_path, graph(nodes)), [1, 2])
    assert trace.findings[["module", "node"]].values.tolist() == [["b", "/b/Log"]]
    assert "node /b/Log" in trace.report()
    assert "node /b/Log" in trace.findings._repr_html_()


def reshaping(folder, nodes, *constants, inputs=()):
    nodes = [*nodes, node("Reshape", "x shape", name="/head/Reshape")]
    inputs = [value("x", ("batch", "width")), *inputs]
    return ts.load(write(folder, graph(nodes, inputs, initializer=constants)))


def test_a_reshape_says_when_its_size_was_frozen(tmp_path):
    scope = reshaping(tmp_path, [], constant("shape", [2, 2, 2]))
    found = scope.run(X).findings.iloc[0]
    assert (found.check, found.node, found.origin) == ("reshape-count", "/head/Reshape", "input")
    assert "`x` is (3, 4)" in found.details
    assert "frozen at export" in found.details


def test_one_frozen_size_in_a_computed_shape_is_named(tmp_path):
    nodes = [node("Shape", "x", "width", start=1), node("Concat", "batch width", "shape", axis=0)]
    details = reshaping(tmp_path, nodes, constant("batch", [2])).run(X).findings.details[0]
    assert "The 2 in that shape is a constant: it was frozen at export" in details


def test_a_shape_that_the_caller_gave_is_not_called_frozen(tmp_path):
    scope = reshaping(tmp_path, [], inputs=[value("shape", (2,), TensorProto.INT64)])
    found = scope.run(X, [5, 5]).findings.iloc[0]
    assert found.node == "/head/Reshape"
    assert "frozen" not in found.details + found.hint


def test_modules_and_nodes_inside_loops_and_branches(tmp_path):
    branches = {
        "then_branch": graph([node("Add", "v v", "t", name="/cell/grow/Add")], [], "t"),
        "else_branch": graph([node("Neg", "v", "e", name="/cell/flip/Neg")], [], "e"),
    }
    body = graph(
        [
            node("Less", "i two", "early", name="/cell/Less"),
            node("If", "early", "w", name="/cell/If", **branches),
        ],
        [value("i", (), TensorProto.INT64), value("c", (), TensorProto.BOOL), value("v")],
        "c w",
    )
    loop = node("Loop", "three - x", name="loop", body=body)
    loop.input[1] = ""
    constants = [constant("two", 2), constant("three", 3)]
    scope = ts.load(write(tmp_path, graph([loop], initializer=constants)))
    scope.hook(["cell", "loop", "/cell/grow/Add"])
    trace = scope.run([1, 1])
    assert [x[0].item() for x in trace.tensors.all("cell")] == [2, 4, -4]
    assert [x[0].item() for x in trace.tensors.all("/cell/grow/Add")] == [2, 4]
    assert trace.tensors["loop"].tolist() == trace.output[0].tolist() == [-4, -4]
    assert list(trace.modules.module[-2:]) == ["cell", "cell.flip"]


def test_a_functions_nodes_are_named_after_their_callers(tmp_path):
    main = graph([node("f1", name="outer", domain="local")])
    trace = ts.trace(write(tmp_path, main, functions=doubling(1)), [1, -1])
    assert list(trace.steps.node) == ["outer/f0/Relu", "outer/f0_1/Relu"]


@pytest.mark.parametrize("seed", range(25))
def test_any_names_and_any_order_give_the_same_result(tmp_path, seed):
    """Clusters that interleave, feed each other, or bear the names of a module's own members."""
    draw = random.Random(seed)
    words = ["a", "b", "a", "training", "forward", "_root", "bodies", "x:y", "0", ".", "'\n", "é"]
    values, nodes, weights = {"x": np.array([1, 2], "f4")}, [], []
    for index in range(12):
        weights.append(constant(f"{'.'.join(draw.choices(words, k=2))}.{index}", [index, 1], "f4"))
        values[weights[-1].name] = numpy_helper.to_array(weights[-1])
        a, b = draw.choices(list(values), k=2)
        values[f"v{index}"] = values[a] - values[b]
        name = "/".join(["", *draw.choices(words, k=draw.randrange(3)), f"Sub{index}"])
        nodes.append(node("Sub", "", f"v{index}", name=name))
        nodes[-1].input.extend([a, b])
    scope = ts.load(write(tmp_path, graph(nodes, outputs="v11 v6", initializer=weights)))
    scope.hook("*Sub6")
    trace = scope.run(values["x"])
    assert [x.tolist() for x in trace.output] == [values[x].tolist() for x in ("v11", "v6")]
    assert [x.tolist() for x in trace.tensors.values()] == [values["v6"].tolist()]
    assert trace.value(-1).shape == (2,)


def test_clusters_that_a_tool_interleaved_run_as_one_call_each(tmp_path):
    nodes = [
        node("Neg", "x", "a", name="/left/Neg"),
        node("Abs", "x", "b", name="/right/Abs"),
        node("Relu", "a", "c", name="/left/Relu"),
        node("Sub", "b c", "y", name="/right/Sub"),
    ]
    assert list(ts.trace(write(tmp_path, graph(nodes)), [1, 2]).modules.module) == [
        "",
        "left",
        "right",
    ]


class TwoCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, a, b):
        return self.block(a) - self.block(b * 2)


def test_a_module_that_was_called_twice_is_not_gathered_into_one_call(tmp_path):
    torch.onnx.export(TwoCalls(), (X, X + 1), tmp_path / "two_calls.onnx", dynamo=False)
    assert list(ts.trace(tmp_path / "two_calls.onnx", X, X).modules.module).count("block") == 2
