"""What `ts.convert` writes, and what it will not write over."""

import runpy
import subprocess
import sys

import onnx
import pytest
import torch
from safetensors.torch import save_model

import tensorscope as ts
from tests.onnx.convert.converting import parse
from tests.onnx.oracle import floats

TEXT = """g (float[N, 3] features, float[N, 2] offset) => (float[N, 2] y) {
    product = MatMul(features, fc__weight)
    y = Sub(product, offset)
}"""
ALONE = """
import sys
sys.modules.update(dict.fromkeys(["tensorscope", "onnx", "onnx_ir", "onnxruntime"]))
sys.path.insert(0, sys.argv[1])
import torch
from model import Model
print(Model()(offset=torch.zeros(1, 2), features=torch.eye(3)[:1])[0].tolist())
"""


@pytest.fixture
def path(tmp_path):
    onnx.save(parse(TEXT, fc__weight=floats(3, 2)), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_code_runs_alone_from_any_directory(path, tmp_path):
    folder = tmp_path / "new" / "my model"
    assert ts.convert(str(path), folder) == folder / "model.py"
    assert set(contents(folder)) == {"model.py", "weights.safetensors"}
    path.unlink()
    printed = subprocess.check_output([sys.executable, "-c", ALONE, folder], cwd="/", text=True)
    assert printed.strip() == str(floats(3, 2)[:1].tolist())


def test_an_unchanged_conversion_is_replaced_and_other_files_stay(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ts.convert("~/net.onnx", "~")
    before = contents(tmp_path)
    ts.convert(path, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("work", ["edited", "trained", "own code", "own weights"])
def test_the_users_work_is_not_overwritten(path, tmp_path, work):
    code = ts.convert(path, tmp_path / "out")
    weights = code.with_name("weights.safetensors")
    if work == "edited":
        code.write_text(code.read_text() + "# mine\n")
    elif work == "trained":
        save_model(runpy.run_path(str(code))["Model"](), str(weights))
    else:
        (weights if work == "own code" else code).unlink()
    before = contents(code.parent)
    with pytest.raises(ts.UsageError, match=r"would overwrite .*Choose another folder"):
        ts.convert(path, code.parent)
    assert contents(code.parent) == before


def test_saved_weights_are_what_the_model_loads_next(path, tmp_path):
    code = ts.convert(path, tmp_path / "out")
    make = runpy.run_path(str(code))["Model"]
    model = make()
    torch.nn.init.ones_(model.fc.weight)
    save_model(model, str(code.with_name("weights.safetensors")))
    assert make().fc.weight.equal(torch.ones(2, 3))


def test_a_model_that_cannot_be_converted_leaves_nothing(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { [odd] y = my.Odd(x) }")
    onnx.save(model, tmp_path / "odd.onnx")
    with pytest.raises(ts.UnsupportedError, match=r"my\.Odd: 'odd'"):
        ts.convert(tmp_path / "odd.onnx", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_bad_arguments_are_named(path, tmp_path):
    with pytest.raises(ts.LoadError, match=r"absent\.onnx"):
        ts.convert(tmp_path / "absent.onnx", tmp_path)
    with pytest.raises(ts.UsageError, match="Cannot write to the folder"):
        ts.convert(path, path)
    with pytest.raises(ts.UsageError, match=r"path of an ONNX file.*, not a Linear"):
        ts.convert(torch.nn.Linear(1, 1), tmp_path)


@pytest.mark.parametrize("name", ['"""\nraise SystemExit\n"""', "a\\", "权重's"])
def test_the_files_name_stays_text(path, tmp_path, name):
    code = ts.convert(path.rename(tmp_path / name), tmp_path / "out")
    assert runpy.run_path(str(code))["__doc__"].split() == f"Converted from {name}.".split()
