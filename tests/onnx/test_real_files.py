"""Published and exported files give onnxruntime's results, and no findings."""

from pathlib import Path

import onnx
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import tensorscope as ts
from tests.onnx.oracle import runtime_session

LIGHT = sorted(Path(onnx.__file__).with_name("backend").glob("test/data/light/*.onnx"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(scope, path, *feeds, atol=1e-4):
    """Returns the last trace."""
    session = runtime_session(path, optimised=False)
    for inputs in feeds:
        with torch.no_grad():
            trace = scope.run(**inputs)
        expected = session.run(None, {name: x.numpy() for name, x in inputs.items()})
        expected = tuple(map(torch.from_numpy, expected))
        torch.testing.assert_close(trace.output, expected, rtol=1e-3, atol=atol)
        assert trace.findings.empty
    return trace


# One activation that rounds the other way moves a quantized output by up to 0.3. So it does
# between onnxruntime's own levels of optimization.
@pytest.mark.parametrize(("name", "atol"), [("model", 1e-4), ("model_quantized", 0.4)])
def test_minilm(name, atol):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
    scope = ts.load(path)
    padded = scope.example_inputs(batch_size=2, sequence_length=9)
    padded["input_ids"] = torch.randint(1000, 20000, (2, 9))
    padded["attention_mask"][1, 5:] = 0
    scope.hook("encoder.layer.5")
    trace = check(scope, path, scope.example_inputs(), padded, atol=atol)
    assert trace.modules.module.is_unique
    assert torch.equal(trace.tensors["encoder.layer.5"], trace.output[0])


def test_piper():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = hf_hub_download("rhasspy/piper-voices", voice)
    feeds = [
        {
            "input": torch.randint(1, 100, (1, length)),
            "input_lengths": torch.tensor([length]),
            "scales": torch.tensor([0.0, 1.0, 0.0]),
        }
        for length in (5, 12)
    ]
    check(ts.load(path), path, *feeds)


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_light_models(path):
    scope = ts.load(path, stats=False)
    check(scope, path, scope.example_inputs(), atol=1e-6)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        if x.is_floating_point():
            return self.model(x).logits
        return self.model(x, attention_mask=x >= 0).logits  # the older exporter needs the mask


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50, use_cache=False)
    sizes = [(2, 5), (3, 8)]
    return transformers.GPT2LMHeadModel(config), [torch.randint(50, size) for size in sizes]


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    sizes = [(2, 3, 32, 32), (1, 3, 40, 32)]
    return transformers.ResNetForImageClassification(config), [torch.randn(x) for x in sizes]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize(("make", "block"), [(gpt2, "*.h.1.attn"), (resnet, "*.layers.1")])
def test_torchs_exports(tmp_path, make, block, dynamo):
    model, inputs = make()
    model, path = Logits(model).eval(), tmp_path / "model.onnx"
    axes = {"x": {0: "batch", inputs[0].ndim // 2: "length"}}
    dynamic = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(model, (inputs[0],), path, input_names=["x"], dynamo=dynamo, **dynamic)
    scope, original = ts.load(path), ts.load(model)
    scope.hook(block)
    original.hook(block)
    trace = check(scope, path, *({"x": x} for x in inputs))
    torch.testing.assert_close(dict(trace.tensors), dict(original.run(inputs[-1]).tensors))
    assert trace.backward().findings.empty
