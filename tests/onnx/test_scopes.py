"""Real exports give back the paths of the original's modules and parameters."""

import warnings

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

import tensorscope as ts
from tensorscope.onnx.hierarchy.parameters import places
from tensorscope.onnx.hierarchy.scopes import origins, root_class
from tensorscope.onnx.model_file import read_model
from tensorscope.onnx.reader.weights import to_torch
from tests.onnx.files import graph, model, node, value, write

both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["older", "dynamo"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.fc_1, self.relu = nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU()
        self.down = nn.Sequential(nn.Sequential(nn.Linear(4, 4, bias=False)))

    def forward(self, x):
        return self.down(self.relu(self.fc_1(self.relu(self.fc(x)))))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer1 = nn.Sequential(Block())
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 4)})
        self.grid = nn.ModuleList([nn.ModuleList([nn.Linear(4, 4)])])

    def forward(self, x):
        return self.grid[0][0](self.heads["a"](self.layer1(x))).sin()


class FirstOutput(nn.Module):
    def __init__(self, model, **fixed):
        super().__init__()
        self.model, self.fixed = model, fixed

    def forward(self, x):
        return self.model(x, **self.fixed)[0]


def exported(module, x, folder, dynamo):
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for parameter in module.parameters():
            parameter.normal_()  # the exporters merge equal tensors
        torch.onnx.export(module.eval(), (x,), folder / "m.onnx", dynamo=dynamo, verbose=False)
    model = read_model(folder / "m.onnx")
    found = origins(model)
    modules = dict(module.named_modules())
    for call in {call for origin in found.values() for call in origin.calls}:
        assert call.kind == (type(modules[call.module]).__name__ if dynamo else "")
        assert call.module in modules
    return model, found


def parameters(model, found):
    return {
        place.path: to_torch(value.const_value).T
        if place.transposed
        else to_torch(value.const_value)
        for value, place in places(model, found).items()
        if place.category == "parameter" and value.const_value is not None
    }


@both_exporters
def test_containers_repeats_and_lookalike_names(tmp_path, dynamo):
    module = Awkward()
    model, found = exported(module, torch.randn(1, 2, 4), tmp_path, dynamo)
    innermost = [origin.calls[-1].name for origin in found.values() if origin.calls]
    assert list(dict.fromkeys(innermost)) == [
        *(f"layer1.0.{name}" for name in ("fc", "relu", "fc_1", "relu#2", "down.0.0")),
        *("heads.a", "grid.0.0"),
    ]
    torch.testing.assert_close(parameters(model, found), dict(module.state_dict()))
    if dynamo:
        first = found[model.graph[0]]
        assert (first.file, first.line) == (__file__, Block.forward.__code__.co_firstlineno + 1)
        assert root_class(model) == "Awkward"


@both_exporters
def test_gpt2(tmp_path, dynamo):
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 20, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, use_cache=False, attn_implementation="eager")
    mask = torch.zeros(1, 1, 5, 5)  # the older exporter cannot follow how the model makes its own
    module = FirstOutput(transformers.GPT2Model(config), attention_mask=mask)
    model, found = exported(module, torch.randint(20, (1, 5)), tmp_path, dynamo)
    softmaxes = [origin.module for n, origin in found.items() if n.op_type == "Softmax"]
    assert softmaxes == ["model.h.0.attn", "model.h.1.attn"]
    recovered = parameters(model, found)
    for name, parameter in module.model.h.named_parameters("model.h"):
        assert torch.equal(recovered[name], parameter)


@both_exporters
def test_resnet(tmp_path, dynamo):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[2])
    module = FirstOutput(transformers.ResNetModel(config))
    model, found = exported(module, torch.randn(1, 3, 16, 16), tmp_path, dynamo)
    convolutions = {name for name, m in module.named_modules() if isinstance(m, nn.Conv2d)}
    fused = {origin.module for n, origin in found.items() if n.op_type == "Conv"}
    assert {name.replace("normalization", "convolution") for name in fused} == convolutions
    assert {f"{name}.weight" for name in convolutions} <= set(parameters(model, found))


@pytest.mark.parametrize("name", ["model", "model_quantized"])
def test_minilm(name):
    model = read_model(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))
    with torch.device("meta"):
        original = transformers.BertModel(transformers.BertConfig(num_hidden_layers=6), False)
    found = origins(model)
    assert {origin.module for origin in found.values()} <= dict(original.named_modules()).keys()
    assert not any("#" in call.name for origin in found.values() for call in origin.calls)
    paths = {p.path for p in places(model, found).values() if p.category == "parameter"}
    assert {p.removesuffix("_quantized") for p in paths} == dict(original.named_parameters()).keys()


def test_tensorflow_names_and_nodes_without_a_scope(tmp_path):
    nodes = [
        node("Abs", "x", "a", name="StatefulPartitionedCall/model/dense/Abs"),
        node("Transpose", "a", "b", name="Transpose__7"),
        node("Abs", "b", name="StatefulPartitionedCall/model/dense_1/Abs"),
    ]
    nodes[1].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="[" * 1000)
    found = origins(read_model(write(tmp_path, graph(nodes))))
    assert [origin.module for origin in found.values()] == ["model.dense", "model", "model.dense_1"]


@pytest.mark.parametrize(
    ("names", "modules"),
    [
        ("Relu_0 Tanh_1 MatMul_2/MatMulAddFusion", ["", "", ""]),
        ("Relu_0 Tanh_1 in/out", ["", "", ""]),
        ("A/MatMulAddFusion B/MatMulAddFusion/GemmTransposeFusion/ C", ["", "", ""]),
        ("/a/Abs /fc/MatMul/MatMulAddFusion /MidFusion/Abs", ["a", "fc", "MidFusion"]),
        ("before also_before /a/Abs", ["", "", "a"]),
        ("/a/b/Abs added also_added /a/c/Abs", ["a.b", "a", "a", "a.c"]),
        ("8k//enc/enc.0/Abs 8k//enc/enc.1/Abs", ["8k.enc.0", "8k.enc.1"]),
    ],
)
def test_a_slash_makes_no_false_module(names, modules):
    nodes = [node("Abs", f"v{i}", f"v{i + 1}", name=x) for i, x in enumerate(names.split())]
    chain = model(graph(nodes, [value("v0")], f"v{len(nodes)}"))
    found = origins(read_model(chain.SerializeToString()))
    assert [origin.module for origin in found.values()] == modules


def test_a_node_that_tensorflow_lite_fused_is_in_the_module_of_its_result():
    names = ["net/a/Relu;net/a/BiasAdd;net/b/Conv2D", "net/b/MatMul;net/b/BiasAdd"]
    nodes = [node("Relu", "x", "t", name=names[0]), node("Abs", "t", name=names[1])]
    assert list(ts.load(model(graph(nodes))).graph.nodes.module) == ["net.a", "net.b"]
