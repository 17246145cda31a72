"""The generated source: its names, its lines, its weights and what it refuses."""

import ast
import inspect
import keyword
import random
import sys
import traceback

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import tensorscope as ts
from tensorscope.codegen.function_source import preamble
from tensorscope.errors import LoadError, UsageError
from tensorscope.onnx.lowering import registry
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import literal
from tensorscope.onnx.ops.catalog import load_operators
from tests.onnx.conformance import generate
from tests.onnx.oracle import Const, check_model, check_node, floats, one_node

load_operators()

AWKWARD = [
    *keyword.kwlist,
    *["self", "torch", "F", "nn", "forward", "training", "_modules", "range", "__class__", "__x"],
    *["a.b", "a/b", "a_b", "a_b_1", "1", "ﬁ", "fi", "权重", "é", "reshape_keeping", "Model", " "],
    *["'", '"""', "\\", "a\nraise SystemExit", "\r", "{x}", "#", "\0" + "1\0", "\u2028"],
]


def parse(text, opsets='"": 21'):
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}")


@pytest.fixture
def own_registry():
    operators = registry.registered()
    before = {key: list(entries) for key, entries in operators.items()}
    yield
    operators.clear()
    operators.update(before)


@pytest.mark.parametrize("seed", range(20))
def test_any_name_stays_data(seed):
    names = random.Random(seed).sample(AWKWARD, 12)
    model = parse("""
        g (float[2, 3] v0, float[3] v1, int64[1] v2) => (float[6] v7) <float[3] v3 = {1, 2, 3}> {
            v4 = Add(v0, v1)
            v5 = Mul(v4, v3)
            v6 = Relu(v5)
            v7 = Reshape(v6, v2)
        }""")
    graph = model.graph
    for value in *graph.input, *graph.output, *graph.initializer:
        value.name = names[int(value.name[1:])]
    for node, name in zip(graph.node, names[8:], strict=True):
        node.name = name
        node.input[:] = [names[int(value[1:])] for value in node.input]
        node.output[:] = [names[int(value[1:])] for value in node.output]
    generated = generate(model)
    given = torch.randn(2, 3), torch.randn(3), torch.tensor([-1])
    inputs = {generated.listing.inputs[name]: x for name, x in zip(names, given, strict=False)}
    expected = ((given[0] + given[1]) * torch.tensor([1, 2, 3])).relu().flatten()
    assert torch.equal(generated.module(**inputs)[0], expected)
    assert [origin.name for origin in generated.listing.origins.values()] == names[8:]


@pytest.mark.parametrize("data", [*AWKWARD[-20:], b"\xff'", (1,), [(), -0.0, 1e-30, None, True]])
def test_a_literal_gives_its_data_back(data):
    assert ast.literal_eval(literal(data)) == data


def test_constants_become_literals_and_leave_no_weight():
    generated = check_node("Reshape", floats(2, 3, 4), Const([0, -1]))
    assert "y0 = x0.reshape(x0.shape[0], -1)" in generated.source
    assert not generated.listing.weights
    assert "x0 * 0.1\n" in check_node("Mul", floats(2), Const(np.float32(0.1))).source
    check_node("Sub", Const(np.float32("-inf")), floats(2))


def test_a_traceback_shows_the_line_and_the_table_names_its_node():
    generated = generate(one_node("MatMul", floats(2, 3), floats(3, 2))[0])
    with pytest.raises(RuntimeError) as caught:
        generated.module(torch.ones(2, 3), torch.ones(2, 3))
    frame = traceback.extract_tb(caught.tb)[-1]
    assert frame.line == "y0 = x0 @ x1"
    assert generated.listing.origins[frame.lineno].name == "node"


def test_a_line_knows_the_module_of_its_node():
    model, _ = one_node("Relu", floats(2))
    model.graph.node[0].name = "/block/act/Relu"
    (origin,) = generate(model).listing.origins.values()
    assert [call.module for call in origin.scope] == ["block", "block.act"]


def test_weights_start_on_meta_and_train():
    generated = check_node("Gemm", floats(2, 3), Const(floats(4, 3)), Const(floats(4)), transB=1)
    (on_meta,) = generated.model_class()(torch.ones(5, 3, device="meta"))
    assert on_meta.is_meta
    assert on_meta.shape == (5, 4)
    generated.module(torch.ones(5, 3))[0].sum().backward()
    assert torch.equal(generated.module.x2.grad, torch.full((4,), 5.0))


def test_all_that_is_unsupported_is_listed_at_once():
    text = """g (float[2] x) => (float[2] z) {
        [one] a = my.First(x)
        [two] b = my.First(a)
        [three] c = my.Second(b)
        [four] z = Relu<slope = 2>(c)
    }"""
    with pytest.raises(LoadError) as caught:
        generate(parse(text, '"": 21, "my": 1'))
    assert str(caught.value).splitlines()[1:-1] == [
        "  my.First: 'one', 'two'",
        "  my.Second: 'three'",
        "  Relu with the unknown attribute 'slope': 'four'",
    ]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('Softmax<axis = "exit()">(x)', "Softmax with the attribute 'axis' as string, not int"),
        ('Gemm<transB = "1">(x, w)', "Gemm with the attribute 'transB' as string, not int"),
        ("Reshape(x, one)", "Reshape with a malformed attribute or input"),
        ("Pack<bits = 2, radix = 3, group_size = 1>(x)", "Pack"),
    ],
)
def test_a_malformed_node_is_refused_by_name(tmp_path, line, reason):
    text = f"""g (float[1, 1] x) => (float[1, 1] y) <float[1, 1] w = {{2}}, int64 one = {{1}}> {{
        [faulty] y = {line}
    }}"""
    onnx.save(parse(text, '"": 29'), path := tmp_path / "model.onnx")
    for use in lambda: ts.load(path).source, lambda: ts.convert(path, tmp_path):
        with pytest.raises(ts.UnsupportedError, match=f"{reason}.*: 'faulty'"):
            use()


def test_a_version_older_than_the_function_is_refused():
    with pytest.raises(LoadError, match="Add at opset 6"):
        generate(one_node("Add", floats(2), floats(2), opset=6)[0])


def test_a_version_newer_than_the_function_is_refused():
    written = registry.Operator(print, since=7, until=13)
    assert [written.covers("", "Reshape", opset) for opset in (4, 5, 13, 14)] == [0, 1, 1, 0]
    assert written.covers("", "MatMul", 21)


def test_every_operator_is_written_for_its_newest_version():
    for (domain, op_type), entries in registry.registered().items():
        is_standard = not domain and onnx.defs.has(op_type)
        newest = onnx.defs.get_schema(op_type, domain).since_version if is_standard else None
        assert not newest or any(entry.covers(domain, op_type, newest) for entry in entries)


def test_functions_that_compute_on_tensors_can_all_be_copied_into_one_file():
    families = {
        sys.modules[entry.write.__module__]
        for entries in registry.registered().values()
        for entry in entries
    }
    functions = [
        function
        for family in families
        for _, function in inspect.getmembers(family, inspect.isfunction)
        if function.__module__.startswith("tensorscope.onnx.ops.")
        and "torch.Tensor" in str(inspect.signature(function))
        and "node" not in inspect.signature(function).parameters
    ]
    above = preamble({function.__name__ for function in functions}, functions)
    namespace = {}
    exec("\n".join([*above.imports.values(), *above.definitions.values()]), namespace)
    assert namespace["divide"](torch.tensor(-7), torch.tensor(2)) == -3


def test_a_sparse_constant_is_dense():
    values = onnx.numpy_helper.from_array(np.float32([5, 6]), "values")
    sparse = helper.make_sparse_tensor(
        values, onnx.numpy_helper.from_array(np.int64([0, 3])), [2, 2]
    )
    generated = generate(one_node("Constant", sparse_value=sparse)[0])
    assert generated.module()[0].tolist() == [[5, 0], [0, 6]]


STEP = 2


def shifted(x, label):
    return doubled(x) + len(label)


def doubled(x):
    return torch.mul(x, STEP)


def entangled(x):
    return RANDOM.random() * x


RANDOM = random.Random(0)


def test_a_users_operator_is_copied_with_all_it_needs(own_registry):
    @operator("Shift", domain="my")
    def shift(node, x):
        act = node.field("nn.ReLU()", "act")
        return node.call(str(act), node.call(shifted, x, node["label"]))

    label = '")\nraise SystemExit'
    generated = generate(one_node("Shift", floats(1), domain="my", opset=1, label=label)[0])
    assert "tensorscope" not in generated.source
    assert generated.module(torch.ones(1))[0].item() == 2 + len(label)


def test_a_function_that_cannot_be_copied_says_why():
    with pytest.raises(UsageError, match="entangled cannot be copied, because it uses 'RANDOM'"):
        preamble({"entangled"}, [entangled])


def test_local_functions_take_attributes_and_defaults():
    text = """g (float[2] x) => (float[2] z) {
        y = my.Scale<by: float = 3.0>(x)
        z = my.Twice(y)
    }
    <domain: "my", opset_import: ["": 21]>
    Scale<by: float = 2.0>(x) => (y) {
        c = Constant<value_float: float = @by>()
        y = Mul(x, c)
    }
    <domain: "my", opset_import: ["": 21, "my": 1]>
    Twice(x) => (z) {
        y = my.Scale(x)
        z = Div(y, x)
    }"""
    check_model(parse(text, '"": 21, "my": 1'), {"x": floats(2)})


def test_an_operator_without_a_function_is_expanded_under_its_own_name(own_registry):
    registry.registered().pop(("", "CastLike"), None)
    generated = check_node("CastLike", floats(3), np.zeros(1, np.int32))
    assert [origin.name for origin in generated.listing.origins.values()] == ["node"]


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("flag", [True, False])
def test_a_loop_swaps_its_state_and_branches_on_outer_values(count, flag):
    text = """g (int64 n, bool flag, float[2] x, float[2] y)
        => (float[2] p, float[2] q, float[N, 2] s) {
        p, q, s = Loop(n, , x, y) <body = b (int64 i, bool c, float[2] u, float[2] v)
            => (bool d, float[2] u2, float[2] v2, float[2] step) {
            d = Identity(c)
            u2 = Identity(v)
            v2 = Identity(u)
            f = Cast<to = 1>(i)
            step = If(flag) <
                then_branch = t () => (float[2] r) { r = Mul(u, f) },
                else_branch = e () => (float[2] r) { r = Identity(x) }>
        }>
    }"""
    feeds = {"n": np.array(count), "flag": np.array(flag), "x": floats(2), "y": floats(2) + 1}
    check_model(parse(text), feeds)


def test_scan_follows_axes_and_directions():
    text = """g (float[2] s, float[2, 3] x, float[3, 2] y) => (float[2] t, float[2, 3] z) {
        t, z = Scan(s, x, y) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] a, float[2] p, float[2] q) => (float[2] n, float[2] o) {
                n = Add(a, p)
                o = Mul(n, q)
            }>
    }"""
    check_model(parse(text), {"s": floats(2), "x": floats(2, 3), "y": floats(3, 2)})


def test_a_log_softmax_that_is_spelled_out_keeps_small_terms_and_its_gradient():
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        top = ReduceMax<axes = [1]>(x)
        shifted = Sub(x, top)
        terms = Exp(shifted)
        total = ReduceSum<axes = [1]>(terms)
        log = Log(total)
        y = Sub(shifted, log)
    }"""
    rows = [[0, -gap, -2 * gap] for gap in (0, 0.5, 9, 15, 17, 20)] + [[4, 4, -torch.inf]]
    x = torch.tensor(rows, requires_grad=True)
    (actual,) = generate(parse(text, '"": 11')).module(x)
    expected = x.double().log_softmax(1).float()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y[:, 1].sum(), x) for y in (actual, expected)))


def test_unsigned_division_is_exact_over_the_whole_range():
    edges = np.array([1, 2, 3, 7, 2**32, 2**63 - 1, 2**63, 2**63 + 5, 2**64 - 1], np.uint64)
    check_node("Div", edges[:, None], edges)


def test_an_empty_node_name_falls_back_to_something_that_can_be_found():
    model, _ = one_node("Relu", floats(2))
    model.graph.node[0].CopyFrom(helper.make_node("Relu", ["x0"], ["y0"]))
    (origin,) = generate(model).listing.origins.values()
    assert "relu" in origin.name.lower()
