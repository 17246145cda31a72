import pickle
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tensorscope as ts

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh())


def test_torchscript_loads_from_any_path(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    torch.jit.script(model).save(tmp_path / "my model.PT")
    x = torch.randn(2, 3)
    trace = ts.load("~/my model.PT", trust=True).run(x)
    assert torch.equal(trace.output, model(x))
    assert "tanh" in trace.steps.op.tolist()
    output = ts.load(tmp_path / "my model.PT", dtype="float64", trust=True).run(x).output
    assert torch.equal(output, model.double()(x.double()))
    with pytest.raises(ts.LoadError, match="TorchScript cannot move to the meta device"):
        ts.load("~/my model.PT", device="meta", trust=True)


def test_a_copy_of_torchscript_is_cut_off_from_the_users(model):
    script = torch.jit.script(model)
    twin = ts.load(script, dtype="float64").model
    assert {(x.dtype, x.is_leaf) for x in twin.parameters()} == {(torch.float64, True)}
    assert {x.dtype for x in script.parameters()} == {torch.float32}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_model_needs_trust(model, tmp_path, zipped):
    path, x = tmp_path / "model.pt", torch.randn(2, 3)
    torch.save(model, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ts.LoadError, match="trust=True"):
        ts.load(path)
    assert torch.equal(ts.load(path, trust=True).run(x).output, model(x))
    assert ts.load(path, trust=True, device="meta").run(x).output.is_meta


@pytest.mark.parametrize("trust", [True, False])
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_state_dict_is_not_a_model(model, tmp_path, save, trust):
    save(model.state_dict(), tmp_path / "weights")
    with pytest.raises(ts.LoadError, match=r"holds weights \(a state dict\)"):
        ts.load(tmp_path / "weights", trust=trust)


def test_other_saved_things_are_named(model, tmp_path):
    path = tmp_path / "saved.pt"
    for contents, message in [
        ({"epoch": 1, "net": model}, r"pass its \['net'\]"),
        (torch.ones(1), "holds a Tensor, not a model"),
    ]:
        torch.save(contents, path)
        with pytest.raises(ts.LoadError, match=message):
            ts.load(path, trust=True)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"import torch\n", "is not a model file"),
        (pickle.dumps([1]), "is not a model file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_wrong_file_is_described(tmp_path, contents, message):
    (tmp_path / "model.pt2").write_bytes(contents)
    with pytest.raises(ts.LoadError, match=message):
        ts.load(tmp_path / "model.pt2")


def test_damaged_and_foreign_archives_are_described(model, tmp_path):
    path = tmp_path / "model.pt"
    torch.save(model, path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ts.LoadError, match="cut short"):
        ts.load(path)
    for names, message in [
        (["notes.txt"], "is not a model file"),
        (["m/archive_format", "m/data/aotinductor/model/a.txt"], "compiled by AOTInductor"),
    ]:
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(name, "pt2")
        with pytest.raises(ts.LoadError, match=message):
            ts.load(path)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("modle.pt2", r"no file modle.pt2. Did you mean 'model.pt2'\?$"),
        ("Qwen/Qwen2.5-0.5B", "write 'hf:Qwen/Qwen2.5-0.5B'"),
        ("~nobody-of-this-name/a.pt", "There is no file"),
    ],
)
def test_a_missing_file_gets_advice(tmp_path, monkeypatch, typed, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.pt2").touch()
    with pytest.raises(FileNotFoundError, match=message) as caught:
        ts.load(typed)
    assert isinstance(caught.value, ts.LoadError)
