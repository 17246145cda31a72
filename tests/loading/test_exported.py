import zipfile

import pytest
import torch
from torch import nn

import tensorscope as ts

X = torch.randn(3, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.drop = nn.Linear(4, 4), nn.Dropout()

    def forward(self, x):
        return self.drop(self.attn(x)).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = nn.Sequential(Block(), Block())

    def forward(self, x, scale):
        return self.h(x) * scale


@pytest.fixture(scope="module")
def model():
    return Net().eval()


@pytest.fixture(scope="module")
def program(model):
    shapes = {"x": {0: torch.export.Dim("batch", max=64)}, "scale": None}
    return torch.export.export(model, (X,), {"scale": X[0].clone()}, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def path(program, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "my net.PT2"
    with path.open("wb") as file:
        torch.export.save(program, file)
    return path


def rewritten(path, target, ending, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return target


def test_it_is_hooked_by_module_path_and_bit_identical_at_any_batch_size(model, path):
    scope, x = ts.load(path), torch.randn(7, 4)
    assert scope.hook("*.attn").names == ["h.0.attn", "h.1.attn"]
    trace = scope.run(x, scale=X[0])
    assert torch.equal(trace.output, model(x, X[0]))
    assert torch.equal(trace.tensors["h.0.attn"], model.h[0].attn(x))
    assert scope.model.get_submodule("h.0.attn").original_name == "Linear"


def test_it_shows_the_mode_that_it_was_exported_in(path):
    assert "eval mode" in repr(ts.load(path))
    assert "train mode" in repr(ts.load(torch.export.export(Block(), (X,))))


def test_arguments_go_by_position_or_by_name(model, path):
    scope, expected = ts.load(path), model(X, X[0])
    assert torch.equal(scope.run(X, X[0]).output, expected)
    assert torch.equal(scope.run(scale=X[0], x=X).output, expected)
    message = "takes exactly (x, scale), but got 1 by position and mask"
    assert message in str(scope.run(X, mask=X).error)


def test_a_crash_inside_names_the_module(path):
    scope = ts.load(path)
    found = scope.run(X.double(), X[0]).findings.iloc[0]
    assert (found.op, found.module, found.check) == ("linear", "h.0.attn", "dtype-mismatch")
    assert "64" in scope.run(torch.ones(65, 4), X[0]).findings.details[0]


@pytest.mark.parametrize("source", ["path", "program"])
def test_it_moves_and_the_users_model_does_not(model, source, request):
    source = request.getfixturevalue(source)
    output = ts.load(source, dtype="float64").run(X, X[0]).output
    torch.testing.assert_close(output, model(X, X[0]).double(), atol=1e-6, rtol=0)
    assert ts.load(source, device="meta").run(X, X[0]).output.is_meta
    assert {(x.device.type, x.dtype) for x in model.parameters()} == {("cpu", torch.float32)}


def test_a_dtype_that_is_fixed_in_the_graph_is_refused():
    class Upcasting(nn.Linear):
        def forward(self, x):
            return super().forward(x).float()

    program = torch.export.export(Upcasting(4, 4), (X,))
    assert ts.load(program, dtype="float32").run(X).error is None
    with pytest.raises(ts.LoadError, match=r"float32 fixed in its casts.*export it again"):
        ts.load(program, dtype="bfloat16")


def test_an_unknown_output_class_is_named(path, tmp_path):
    def rename(text):
        return text.replace(b"builtins.tuple", b"mine.Output")

    for trust in (False, True):
        with pytest.raises(ts.LoadError, match=r"mine\.Output"):
            ts.load(rewritten(path, tmp_path / "a.pt2", "model.json", rename), trust=trust)
