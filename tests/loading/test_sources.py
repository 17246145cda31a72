import functools
import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn

import tensorscope as ts


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(3, 2)

    def encode(self, x):
        return self.encoder(x)


def test_a_module_is_used_as_it_is():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    scope = ts.load(model, device="cpu", dtype="float32")
    assert scope.model is model
    assert torch.equal(scope.run(x).output, model(x))


def test_a_function_is_named_and_only_its_inputs_move():
    scope = ts.load(functools.partial(torch.add, alpha=2), dtype="double")
    assert repr(scope) == "Scope(add, function)"
    output = scope.run(torch.ones(1), torch.ones(1)).output
    assert (output.dtype, output.item()) == (torch.float64, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_bound_method_keeps_its_modules_paths(dtype):
    model, x = Coder(), torch.randn(4, 3)
    scope = ts.load(model.encode, dtype=dtype)
    scope.hook("encoder")
    kept = scope.run(x).tensors["encoder"]
    torch.testing.assert_close(kept, model.encode(x).to(dtype), atol=1e-6, rtol=0)
    assert repr(scope).startswith("Scope(Coder.encode,")
    assert model.encoder.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nn.Linear(1, 1).state_dict(), r"holds weights \(a state dict\).*load_state_dict"),
        (nn.Linear, r"Linear is a class. Pass an instance"),
        (torch.ones(1), "not Tensor"),
        (None, "not NoneType"),
        (onnx.ModelProto(), "the model in memory: it is empty"),
    ],
)
def test_what_is_not_a_model_is_refused(source, message):
    with pytest.raises(ts.LoadError, match=message):
        ts.load(source)


def test_importing_and_running_wake_nothing_heavy():
    script = (
        "import sys, torch, tensorscope\n"
        "tensorscope.load(torch.nn.Linear(1, 1), device='auto').run(torch.ones(1))\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "tensorscope" in modules
    assert not {"IPython", "transformers", "torch._dynamo", "torch.export.passes"} & set(modules)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a path"),
        ("https://example.invalid/model.pt", "is not a path"),
        ("a" * 5000, "There is no file"),
        ("a" * 5000 + "/model.pt", "There is no file"),
    ],
    ids=["empty", "url", "long name", "long folder"],
)
def test_text_that_cannot_be_a_path_is_refused(text, message):
    with pytest.raises(ts.LoadError, match=message):
        ts.load(text)
