"""The commands that run no script."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.cli.main import main
from tensorscope.record.commands import report_command

MODEL = """
<ir_version: 10, opset_import: ["": 20]>
scaled (float[batch, 3] x, float[batch, 3] mask) => (float[batch, 3] y) {
    masked = Mul(x, mask)
    y = Sqrt(masked)
}"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.save("ones.npy", np.ones((2, 3), "float32"))
    np.save("sign=minus.npy", -np.ones((2, 3), "float32"))
    ts.trace(nn.Linear(3, 2), torch.ones(1, 3)).save("good.tscope")
    return lambda *words: (main(words), *capsys.readouterr())


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "tensorscope", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "exit status" in done.stdout
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr
    assert "numpy" not in done.stderr


def test_a_model_is_traced_on_files(command):
    status, printed, said = command("run", "model.onnx", "ones.npy", "mask=ones.npy")
    assert (status, "no findings" in printed, said) == (0, True, "")
    words = ["model.onnx", "sign=minus.npy", "--out", "saved", "mask=ones.npy", "--device", "cpu"]
    status, printed, _ = command("run", *words)
    assert (status, "[nonfinite] sqrt" in printed) == (1, True)
    assert command("report", "saved/model.tscope") == command("report", "saved") == (1, printed, "")


def test_inputs_are_made_up_for_onnx(command):
    status, printed, said = command("run", "model.onnx")
    assert (status, "[nonfinite] sqrt" in printed, "Give real ones" in said) == (3, True, True)
    assert "Trace of model.onnx: 2 steps" in printed
    assert "made up: x (1, 3) and mask (1, 3)" in said


def test_a_model_is_known_by_its_contents_and_a_pickle_needs_trust(command):
    torch.save(nn.Linear(4, 2), "my model")
    status, _, said = command("run", "my model", "ones.npy")
    assert (status, "--trust" in said) == (2, True)
    status, printed, _ = command("run", "--trust", "my model", "ones.npy")
    assert (status, "matmul-inner-size" in printed) == (1, True)
    assert "needs inputs" in command("run", "--trust", "my model")[2]


def test_convert(command):
    assert command("convert", "model.onnx", "out") == (0, f"{Path('out/model.py')}\n", "")
    assert "class Model" in Path("out/model.py").read_text()


def test_a_page_has_the_status_of_its_trace(command):
    assert command("report", "good.tscope", "--html", "new/page.html")[0] == 0
    assert "no findings" in Path("new/page.html").read_text()


def test_a_report_survives_a_terminal_that_has_only_ascii(tmp_path):
    ts.trace(lambda größe: größe @ größe, torch.ones(2, 3)).save(file := tmp_path / "a.tscope")
    command = [sys.executable, "-m", "tensorscope", "report", file]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, env=ascii_only, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert r"`gr\xf6\xdfe` is (2, 3)" in done.stdout


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("", "required: COMMAND"),
        ("run", "give a script"),
        ("run --bogus train.py", "--bogus"),
        ("run train.py", "There is no file train.py"),
        ("run .", "cannot be run"),
        ("run --device cpu train.py", "for a model file"),
        ("run model.onnx --keep-going", "for a script"),
        ("run modle.onnx", "model.onnx"),
        ("run model.onnx x=1", "is no input"),
        ("run model.onnx x=gone.npy", "There is no file gone.npy"),
        ("run model.onnx x=ones.npy x=ones.npy", "given twice"),
        ("run model.onnx ones.npy", "mask"),
        ("run model.onnx --device abacus", "abacus"),
        ("report gone.tscope", "There is no file"),
        ("report model.onnx", "not a Tensorscope trace"),
        ("report good.tscope --html good.tscope", "the name of a trace"),
        ("report good.tscope --html .", "not a file"),
        ("convert ones.npy out", "ones.npy"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(command, words, reason):
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    status, printed, said = command(*words.split())
    assert (status, printed, said.count("\n")) == (2, "", 1)
    assert said.startswith("tensorscope: ")
    assert reason in said
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


@pytest.mark.parametrize(("platform", "code"), [("linux", errno.EPIPE), ("win32", errno.EINVAL)])
def test_a_closed_pipe_ends_a_command_quietly(platform, code, monkeypatch, tmp_path):
    def report(options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("tensorscope.cli.commands.report", report)
    with open(tmp_path / "out", "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "platform", platform)
        patch.delattr(signal, "SIGPIPE", raising=False)
        assert main(["report", "any.tscope"]) == 141


def test_a_path_is_quoted_for_the_shell_of_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert report_command(r"out\a.tscope") == r"tensorscope report out\a.tscope"
    assert report_command(r"my runs\a.tscope") == r'tensorscope report "my runs\a.tscope"'
