"""`ts.load` on ONNX files: what needs no run, and how inputs are taken."""

import copy
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import tensorscope as ts
from tests.onnx.files import external, graph, node, value, with_weights, write

X = torch.tensor([1.0, -2.0])


def weight(name, data, dtype=np.float32):
    return numpy_helper.from_array(np.asarray(data, dtype), name)


@pytest.fixture
def difference(tmp_path):
    inputs = [value("a:0", ("batch", 2)), value("self", ("batch", 2))]
    nodes = [node("Sub", "a:0 self", "y"), node("Neg", "y", "z")]
    return ts.load(write(tmp_path, graph(nodes, inputs, "z y")))


def test_inputs_go_by_position_or_by_any_name_and_outputs_keep_their_order(difference):
    a, b = torch.ones(3, 2), np.full((3, 2), 3, np.float32)
    for trace in (
        difference.run(a, b),
        difference.run(a, self=b),
        difference.run(**{"self": b.tolist(), "a:0": a}),
    ):
        assert type(trace.output) is tuple
        assert [x.unique().item() for x in trace.output] == [2, -2]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([X[None]], {}, r"No value is given for 'self'.*float32 \(batch, 2\)"),
        ([X[None]] * 3, {}, "Got 3 inputs by position"),
        ([X[None]], {"slef": X[None]}, "no input 'slef'. Did you mean 'self'"),
        ([X[None]], {"a:0": X[None]}, "'a:0' is given twice"),
        ([{"a:0": X[None]}], {}, r"Unpack it"),
        ([X, X[None]], {}, r"'a:0' must have the shape \(batch, 2\), but has \(2,\).*batch axis"),
        ([X[None], torch.ones(1, 5)], {}, "'self' must.*axis 1 is 5, and the file fixes it at 2"),
        ([np.ones((1, 2)), X[None]], {}, "'a:0' must have the dtype float32, but has float64"),
        (["text", X[None]], {}, "'a:0' must be a tensor.*str"),
        ([None, X[None]], {}, "'a:0' must be a tensor.*NoneType"),
        ([[[1, 2], [3]], X[None]], {}, "'a:0' must be a tensor.*list"),
    ],
)
def test_inputs_are_checked_against_the_signature(difference, args, kwargs, message):
    with pytest.raises(ts.UsageError, match=message):
        difference.run(*args, **kwargs)


@pytest.mark.parametrize(
    ("declared", "given", "advice"),
    [
        (("n", 3, 8, 8), (2, 8, 8, 3), "move the channels with moveaxis(x, -1, 1)."),
        (("n", 3, "h", "w"), (2, 8, 9, 3), "move the channels with moveaxis(x, -1, 1)."),
        ((1, 8, 8, 3), (1, 3, 8, 8), "move the channels with moveaxis(x, 1, -1)."),
        ((3, 8, 8), (8, 8, 3), "move the channels with moveaxis(x, -1, 0)."),
        ((1, 3, 8, 8), (1, 9, 12, 3), "move the channels with moveaxis(x, -1, 1) and resize it."),
        ((1, 3, 8, 8), (8, 8, 3), "x[None], then move the channels with moveaxis(x, -1, 1)."),
        ((1, 3, 8, 8), (3, 8, 8), "Add a batch axis with x[None]."),
        (("n", 1, 8, 8), (5, 8, 8), "Add a channel axis with x[:, None]."),
        ((1, 3, 8, 8), (1, 4, 8, 8), "convert it to 3 channels."),
        ((1, 3, 8, 8), (1, 3, 9, 9), "with that axis dynamic."),
        ((1, 3, 8, 8), (2, 3, 8, 8), "with that axis dynamic."),
    ],
)
def test_an_image_that_does_not_fit_is_told_how_it_would(tmp_path, declared, given, advice):
    scope = ts.load(write(tmp_path, graph([node("Neg")], [value("x", declared)])))
    with pytest.raises(ts.UsageError) as raised:
        scope.run(np.ones(given, np.uint8))
    assert str(raised.value).endswith(advice)


def test_python_numbers_take_the_declared_dtype_only_if_they_fit(tmp_path):
    scope = ts.load(write(tmp_path, graph([node("Neg")], [value("x", (), TensorProto.INT32)])))
    assert scope.run(3).output[0].dtype == torch.int32
    assert scope.run([3]).output[0].shape == ()
    for misfit in (2.5, 2**40):
        with pytest.raises(ts.UsageError, match="must have the dtype int32"):
            scope.run(misfit)


def test_arrays_of_any_layout_and_dtype(tmp_path):
    scope = ts.load(write(tmp_path, graph([node("Identity")])))
    for array in (np.array([-2, 0, 1], "f4")[::-2], np.array([1, -2], ">f4")):
        assert torch.equal(scope.run(array).output[0], X)
    inputs = [value("x", dtype=TensorProto.BFLOAT16)]
    scope = ts.load(write(tmp_path, graph([node("Identity")], inputs)))
    assert torch.equal(scope.run(X.numpy().astype(ml_dtypes.bfloat16)).output[0], X.bfloat16())


def test_sequences_and_optionals(tmp_path):
    tensor = helper.make_tensor_type_proto(TensorProto.FLOAT, [2])
    inputs = [
        helper.make_value_info("many", helper.make_sequence_type_proto(tensor)),
        helper.make_value_info("maybe", helper.make_optional_type_proto(tensor)),
    ]
    nodes = [
        node("ConcatFromSequence", "many", "y", axis=0),
        node("OptionalHasElement", "maybe", "z"),
    ]
    scope = ts.load(write(tmp_path, graph(nodes, inputs, "y z")))
    joined, has = scope.run([X, X.numpy()]).output
    assert (joined.tolist(), has.item()) == ([1, -2, 1, -2], False)
    assert scope.run(**scope.example_inputs()).output[1].item() is True
    with pytest.raises(ts.UsageError, match=r"'many' is a sequence.*pass a list"):
        scope.run(X)
    with pytest.raises(ts.UsageError, match=r"'many'\[1\] must have the dtype"):
        scope.run([X, X.long()])


def test_an_initializer_that_is_an_input_can_be_overridden_even_as_a_shape(tmp_path):
    inputs = [value("shape", (2,), TensorProto.INT64), value("x", (6,))]
    nodes = [node("Reshape", "x shape", "t"), node("Shape", "t", "y", name="size")]
    shape = [weight("shape", [2, 3], np.int64)]
    scope = ts.load(write(tmp_path, graph(nodes, inputs, initializer=shape)))
    scope.hook("size")
    assert list(scope.example_inputs()) == ["x"]
    assert scope.run(torch.ones(6), shape=[6, 1]).tensors["size"].tolist() == [6, 1]
    assert scope.run(torch.ones(6)).output[0].tolist() == [2, 3]


def test_example_inputs_take_sizes_and_shapes(difference):
    assert [x.shape for x in difference.example_inputs().values()] == [(1, 2)] * 2
    assert [x.shape for x in difference.example_inputs(batch=5).values()] == [(5, 2)] * 2
    assert difference.example_inputs(self=(4, 2))["self"].shape == (4, 2)
    with pytest.raises(ts.UsageError, match="Did you mean 'batch'"):
        difference.example_inputs(bach=2)
    with pytest.raises(ts.UsageError, match="whole numbers"):
        difference.example_inputs(batch=1.5)


def test_example_inputs_repeat_and_leave_the_generator_alone(difference):
    state = torch.get_rng_state()
    torch.testing.assert_close(difference.example_inputs(), difference.example_inputs())
    assert torch.equal(state, torch.get_rng_state())


def test_all_but_a_run_works_without_the_external_data(tmp_path):
    scope = ts.load(with_weights(tmp_path, external("w", "absent.bin")))
    assert list(scope.graph.nodes.op) == ["Add"]
    row = {"path": "w", "owner": "", "kind": "float", "dtype": "float32", "shape": (2,), "bytes": 8}
    assert scope.weights.to_dict("records") == [{**row, "name": "w"}]
    assert "class Model" in scope.source
    assert "1 node" in repr(scope)
    with pytest.raises(ts.LoadError, match=r"absent\.bin is missing"):
        scope.run(X)
    (tmp_path / "absent.bin").write_bytes(X.numpy().tobytes())
    assert torch.equal(scope.run(X).output[0], 2 * X)


def test_an_unknown_operator_is_refused_only_on_use_and_can_be_registered(tmp_path):
    nodes = [node("Stretch", name="<b>first", domain="local", factor=3.0)]
    scope = ts.load(write(tmp_path, graph(nodes, [value("x")])))
    assert list(scope.graph.nodes.name) == ["<b>first"]
    assert "float32" in scope._repr_html_()
    for use in (lambda: scope.source, lambda: scope.run(X)):
        with pytest.raises(ts.UnsupportedError, match=r"local\.Stretch: '<b>first'") as refusal:
            use()
    assert copy.copy(refusal.value).nodes == {"local.Stretch": ["<b>first"]}

    @ts.operator("Stretch", domain="local")
    def stretch(node, x):
        return f"{x} * {node.literal(node['factor'])}"

    assert torch.equal(scope.run(X).output[0], 3 * X)


def test_an_operator_can_call_a_function_of_the_users(tmp_path):
    def cube(x):
        return torch.pow(x, 3)

    ts.operator("Cube", domain="local")(lambda node, x: node.call(cube, x))
    trace = ts.trace(write(tmp_path, graph([node("Cube", name="mine", domain="local")])), X)
    assert (trace.output[0].tolist(), list(trace.steps.node)) == ([1, -8], ["mine"])


def test_a_mistake_in_a_users_operator_is_named(tmp_path):
    with pytest.raises(ts.UsageError, match=r"@ts\.operator\("):
        ts.operator(lambda node, x: x)
    ts.operator("Eager", domain="local")(lambda node, x: torch.relu(x))
    with pytest.raises(ts.LoadError, match=r"Eager.*writes code"):
        ts.trace(write(tmp_path, graph([node("Eager", domain="local")])), X)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_dtype_reaches_weights_inputs_and_casts(tmp_path, dtype):
    nodes = [
        node("Cast", "ids", "t", to=TensorProto.FLOAT),
        node("MatMul", "t w", "u"),
        node("MatMul", "u x", "y"),
    ]
    inputs = [value("ids", (1, 2), TensorProto.INT64), value("x", (2, 1))]
    path = write(tmp_path, graph(nodes, inputs, initializer=[weight("w", np.eye(2))]))
    (y,) = ts.load(path, dtype=dtype).run([[3, 1]], X[:, None]).output
    assert (y.dtype, y.item()) == (dtype, 1)


def test_a_mask_stays_finite_in_a_narrower_dtype(tmp_path):
    lowest = np.finfo(np.float32).min
    constants = [weight("one", lowest), weight("each", [lowest, 0]), weight("c", [1, 0], bool)]
    nodes = [node("Where", "c one x", "y"), node("Mul", "each x", "z")]
    path = write(tmp_path, graph(nodes, outputs="y z", initializer=constants))
    y, z = ts.load(path, dtype="float16").run(X).output
    assert (y.tolist(), z.tolist()) == ([-65504, -2], [-65504, 0])


def test_a_device_reaches_weights_and_inputs(tmp_path):
    scope = ts.load(with_weights(tmp_path, weight("w", [1, 2])), device="meta")
    assert scope.run(X).output[0].is_meta


def test_weights_first_read_in_inference_mode_can_still_be_trained(tmp_path):
    scope = ts.load(with_weights(tmp_path, weight("w", [1, 2])))
    with torch.inference_mode():
        scope.run(X)
    gradients = scope.run(X).backward(lambda outputs: outputs[0].sum()).gradients
    assert (list(gradients.parameter), list(gradients["mean"])) == (["w"], [1])


@pytest.mark.parametrize("name", ["MY MODEL.ONNX", "model.pb", "blob"])
def test_a_file_is_known_by_its_contents(tmp_path, name):
    path = write(tmp_path, graph([node("Relu")])).rename(tmp_path / name)
    assert ts.trace(str(path), X).output[0].tolist() == [1, 0]


@pytest.mark.parametrize("member", ["source", "graph", "weights"])
def test_other_scopes_say_that_it_is_for_onnx(member):
    scope = ts.load(torch.nn.ReLU())
    assert not hasattr(scope, member)
    with pytest.raises(ts.UsageError, match=f"scope.{member} is for ONNX files"):
        getattr(scope, member)


def test_a_pytorch_model_does_not_load_onnx():
    script = (
        "import sys, torch, tensorscope as ts; scope = ts.load(torch.nn.ReLU());"
        "scope.run(torch.ones(1)).steps; repr(scope); sys.exit('onnx' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
