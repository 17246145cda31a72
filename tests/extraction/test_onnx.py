"""Extracted functions run in onnxruntime, and parts of ONNX files can be extracted."""

import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn
from torch.testing import assert_close

import tensorscope as ts
from tests.checks.sketches import noise
from tests.zoo import Lambda, Net, same, tiny_gpt

X = noise(3, 4)
IDS = torch.tensor([[5, 6, 7, 8], [9, 3, 0, 0]])


def resnet():
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[2])
    return ResNetModel(config), {"pixel_values": noise(2, 3, 16, 16)}, "encoder.stages.0.layers.0"


def bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=10, num_hidden_layers=2, **sizes))
    return model, {"input_ids": IDS, "attention_mask": (IDS > 0).long()}, "encoder.layer.1"


def gpt():
    return tiny_gpt(), {"input_ids": IDS}, "transformer.h.1"


def run(model, **inputs):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    feed = {name: x.numpy() for name, x in inputs.items()}
    return [torch.from_numpy(x) for x in onnxruntime.InferenceSession(source).run(None, feed)]


def host():
    """It negates `y`, which nothing makes yet."""
    x, z = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape) for name in "xz")
    graph = helper.make_graph([helper.make_node("Neg", ["y"], ["z"])], "host", [x], [z])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=7)


@pytest.mark.parametrize("build", [gpt, resnet, bert])
def test_a_block_of_each_architecture(build, tmp_path):
    model, inputs, name = build()
    block, seen = model.eval().get_submodule(name), []
    with block.register_forward_hook(lambda _, args, output: seen.extend([args[0], output])):
        model(**inputs)
    x, output = seen
    (output,) = output if isinstance(output, tuple) else [output]  # as in transformers 5.0
    function = ts.trace(model, **inputs).extract(name)
    first, *rest = function.example_inputs
    found = function(first := first.clone().requires_grad_(), *rest)
    same(found, output)
    same(
        torch.autograd.grad(found.sin().sum(), [first, *function.parameters()]),
        torch.autograd.grad(output.sin().sum(), [x, *block.parameters()]),
    )
    path = function.to_onnx(tmp_path / "my block.ONNX")
    names = [port.name for port in function.signature.inputs]
    assert_close(run(path, **dict(zip(names, function.example_inputs, strict=True))), [output])
    assert [file.name for file in tmp_path.iterdir()] == ["my block.ONNX"]


def test_names_stay_unique_in_the_file(tmp_path):
    function = ts.trace(lambda add: (y := (add + 1).sin(), y, add), X).extract()
    session = onnxruntime.InferenceSession(path := function.to_onnx(tmp_path / "new/model.onnx"))
    assert [x.name for x in session.get_outputs()] == ["output_0", "output_1", "output_2"]
    assert_close(run(path, add=X), list(function(X)))


def test_a_module_that_reads_values_is_exported_as_it_ran(tmp_path):
    def forward(net, x, sizes):
        return net.norm(x) if sizes.tolist()[0] else x

    model = Lambda(forward, norm=nn.BatchNorm1d(4))
    nn.init.normal_(model.norm.weight)
    nn.init.normal_(model.norm.bias)
    function = ts.trace(model, X, flag := torch.tensor([1])).extract()
    with pytest.warns(ts.TensorscopeWarning) as caught:
        path = function.to_onnx(tmp_path / "model.onnx")
    assert ["is fixed" in str(x.message) for x in caught] == [True]
    x, flag_name = (port.name for port in function.signature.inputs)
    assert_close(
        run(path, **{x: X, flag_name: flag}), [model(X, flag)]
    )  # by the batch's statistics
    with pytest.raises(Exception, match=r"read another value at test_onnx.py:\d+"):
        run(path, **{x: X, flag_name: flag * 0})


def test_a_local_function_checks_each_guard():
    def original(x):
        kept = torch.distributions.Exponential(x[x > 0]).rate  # which checks its argument
        return x * kept.sum() / len(kept) if x.max().item() < 9 else x

    with pytest.warns(ts.TensorscopeWarning):
        function = ts.trace(original, X).extract()
    function.add_to(proto := host(), "x", "y")
    onnx.checker.check_model(proto, full_check=True)
    assert_close(run(proto, x=X * 2), [-original(X * 2)])
    for other in (X.abs(), X * 99):
        with pytest.raises(Exception, match="read another value"):
            run(proto, x=other)


def test_local_functions_are_defined_once_with_those_they_call():
    model = Net()
    inner = ts.trace(model, X).extract(inputs=[5], outputs=[11], name="block")
    twice = Lambda(lambda net, x: net.inner(net.inner(x).tanh()), inner=inner)
    outer = ts.trace(twice, X).extract(name="twice")
    other = ts.trace(model, X).extract("h.0.attn", name="block")

    proto = host()
    outer.add_to(proto, ["x"], ["a"])
    inner.add_to(proto, "a", "b")
    assert other.add_to(proto, "b", "y").name == "block_2"
    assert [x.name for x in proto.functions] == ["block", "twice", "block_2"]
    assert [node.op_type for node in proto.functions[1].node] == ["block", "Tanh", "block"]
    onnx.checker.check_model(proto, full_check=True)
    assert_close(run(proto, x=X), [-other(inner(outer(X)))])


@pytest.mark.parametrize(
    ("wiring", "words"),
    [
        ((["x", "x"], ["y"]), "has 1 input"),
        ((["x"], None), "has 1 output"),
        ((["q"], ["y"]), "no value called 'q'"),
        ((["x"], ["z"]), "'z' is taken"),
        ((["z"], ["y"]), "cycle"),
    ],
)
def test_wrong_wiring_leaves_the_model_as_it_was(wiring, words):
    with pytest.raises(ts.UsageError, match=words):
        ts.trace(nn.Tanh(), X).extract().add_to(proto := host(), *wiring)
    assert proto == host()


def test_a_failed_export_leaves_the_old_file(tmp_path, capsys):
    def gamma(_, x):
        return x.lgamma()

    model = Lambda(lambda net, x: net.inner(x.sin()), inner=nn.Sequential(Lambda(gamma)))
    function, line = ts.trace(model, X).extract("inner"), gamma.__code__.co_firstlineno + 1
    (path := tmp_path / "old.onnx").write_text("mine")
    with pytest.raises(ts.UsageError, match=rf"in `inner.0` at test_onnx.py:{line}\. .*lgamma"):
        function.to_onnx(path)
    assert path.read_text() == "mine"
    with pytest.raises(ts.UsageError, match="is a folder"):
        function.to_onnx(tmp_path)
    with pytest.raises(ts.UsageError, match="Expected a path"):
        function.to_onnx(None)


def test_clusters_and_regions_of_an_onnx_file(tmp_path):
    model, y = Net().eval(), X.cos()
    torch.onnx.export(model, (X,), tmp_path / "net.onnx", verbose=False)
    trace = ts.load(tmp_path / "net.onnx").run(X)
    block = trace.extract("h.1")
    assert_close(block.example_inputs, (model.h[0](X),))
    assert_close(block(y), model.h[1](y))
    assert_close(trace.extract()(y), model(y))
    assert_close(
        trace.extract(inputs=[block.attributes["last_step"]])(y), model.head(model.h[2](y))
    )
    (port,) = block.signature.inputs
    assert_close(run(block.to_onnx(tmp_path / "block.onnx"), **{port.name: y}), [model.h[1](y)])


@pytest.mark.parametrize("opset", [18, 20])
def test_a_gelu_in_float64_runs_in_onnxruntime(tmp_path, opset):
    function = ts.trace(lambda x: nn.functional.gelu(x.double()).float(), X).extract()
    ports = [onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, X.shape) for x in "xy"]
    proto = onnx.helper.make_model(
        onnx.helper.make_graph([], "host", ports[:1], ports[1:]),
        opset_imports=[onnx.helper.make_opsetid("", opset)],
        ir_version=10,
    )
    function.add_to(proto, ["x"], ["y"])
    onnx.save(proto, path := tmp_path / "host.onnx")
    assert_close(run(path, x=X), [function(X)])
