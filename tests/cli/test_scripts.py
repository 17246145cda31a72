"""`tensorscope run SCRIPT`, with Python itself as the oracle."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tensorscope as ts
from tensorscope.cli.main import main

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tensorscope", "run"]

FACTS = """\
import atexit, pickle, sys
class Mine: pass
atexit.register(lambda: print(len(pickle.dumps(Mine()))))
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), flush=True)
def fail():
    raise KeyError("no model has run")
fail()
"""
TRAINING = """\
import sys, torch
from torch import nn

class Batches:
    def __len__(self): return 4
    def __getitem__(self, index): return nn.Identity()(torch.full((2, 3), 1.5 - index))

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x.sqrt())

net = Net(3, 1)
optimizer = torch.optim.SGD(net.parameters())
for x in torch.utils.data.DataLoader(Batches(), num_workers=int(sys.argv[1])):
    net(x.abs() if "healthy" in sys.argv else x).sum().backward()
    optimizer.step(); optimizer.zero_grad()
print("finished")
sys.exit(int(sys.argv[-1]))
"""
BROADCASTING = """\
import sys, torch
net = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(net.parameters())
for step in range(6):
    x = torch.randn(4, 3)
    (net(x) - x.prod(1)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print("the loop has ended", file=sys.stderr)
"""
INFERENCE = """\
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(5, 1))
try:
    with torch.inference_mode():
        model(torch.ones(2, 3))
except RuntimeError:
    if "handled" not in sys.argv:
        raise
    sys.exit(7)
"""


def started(command, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=environment, text=True, **pipes)


def ended(process):
    try:
        return *process.communicate(timeout=120), process.returncode
    finally:
        process.kill()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """In this process, which is put back afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for name, kept in (("argv", []), ("path", list(sys.path)), ("excepthook", sys.excepthook)):
        monkeypatch.setattr(sys, name, kept)

    def run(source, *words, options=()):
        Path("script.py").write_text(source)
        return main(["run", *options, "script.py", *words])

    return run


@pytest.mark.parametrize("target", [["my code/facts.py"], ["-m", "my code.facts"]])
def test_a_script_cannot_tell_it_from_python(target, tmp_path):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/facts.py").write_text(FACTS)
    words = [*target, "--out", "-m", "--", "two words", "--help"]
    expected = ended(started([sys.executable, *words], tmp_path))
    assert "KeyError" in expected[1]
    assert ended(started([*COMMAND, *words], tmp_path)) == expected
    assert os.listdir(tmp_path) == ["my code"]


def test_an_interrupt_ends_it_as_it_would_python(tmp_path):
    (tmp_path / "wait.py").write_text(
        "import signal, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it\n"
        "print(flush=True); time.sleep(100)"
    )
    process = started([*COMMAND, "wait.py"], tmp_path)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    _, said, status = ended(process)
    assert status == -signal.SIGINT
    assert said.endswith("KeyboardInterrupt\n")
    assert said.count("File ") == 1


def test_a_nan_stops_training_and_is_saved(run):
    with pytest.raises(FloatingPointError, match="tensorscope report") as stop:
        run(TRAINING, "1", "0")
    assert "watch.trace" not in str(stop.value)
    found = ts.open("tensorscope-failures/iteration-2-rank-0.tscope").findings.iloc[0]
    assert (found.op, found.module, found.line) == ("sqrt", "net", 10)


@pytest.mark.parametrize("options", [[], ["--keep-batch"]])
def test_the_batch_is_saved_only_on_request(run, options):
    with pytest.raises(FloatingPointError):
        run(TRAINING, "0", "0", options=options)
    kept = ts.open("tensorscope-failures").tensors
    assert [kept[name].unique().tolist() for name in kept] == [[-0.5]] * len(options)


def test_it_can_keep_going(run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(TRAINING, "0", "0", options=["--keep-going", "--out", "a/b"])
    printed, said = capsys.readouterr()
    assert (printed, said.count("Iteration 2 failed")) == ("finished\n", 1)
    assert ts.open("a/b").findings.op[0] == "sqrt"
    assert "1 error in 4 iterations: nonfinite at script.py:10" in said.splitlines()[-1]


@pytest.mark.parametrize("status", ["0", "5"])
def test_a_healthy_script_keeps_its_status_and_leaves_nothing(run, capsys, status):
    with pytest.raises(SystemExit, match=status):
        run(TRAINING, "0", "healthy", status)
    assert ("No failure in 4 iterations" in capsys.readouterr().err) == (status == "0")
    assert os.listdir() == ["script.py"]


def test_a_warning_is_printed_at_once_summed_up_and_saved(run, capsys):
    assert run(BROADCASTING) == 0
    said = capsys.readouterr().err
    assert said.index("1. warning [outer-broadcast]") < said.index("the loop has ended")
    assert said.splitlines()[-1] == (
        "tensorscope: 1 warning in 6 iterations: outer-broadcast at script.py:6. In full: "
        "tensorscope report tensorscope-failures/findings-rank-0.tscope"
    )
    for path in ("tensorscope-failures", "tensorscope-failures/findings-rank-0.tscope"):
        found = ts.open(path).findings
        assert found[["check", "line", "iteration"]].values.tolist() == [["outer-broadcast", 6, 0]]
        assert main(["report", path]) == 0
        assert capsys.readouterr().out.startswith("Watch of script.py: 6 iterations, 1 warning.")


def test_a_file_from_before_the_end_says_so(run):
    run(f"{BROADCASTING}import shutil; shutil.copytree('tensorscope-failures', 'killed')")
    assert "1 warning, not fully checked (interrupted)" in ts.open("killed").report()


def test_a_failure_is_saved_with_the_warnings_before_it_and_not_those_of_an_earlier_run(run):
    run(BROADCASTING)
    with pytest.raises(FloatingPointError):
        run(TRAINING, "0", "0")
    assert list(ts.open("tensorscope-failures").findings.check) == ["nonfinite"]
    with pytest.raises(FloatingPointError):
        run(BROADCASTING.replace("3)\n", "3) / (4 - step)\n"))
    for path in ("tensorscope-failures", "tensorscope-failures/iteration-4-rank-0.tscope"):
        found = ts.open(path).findings
        assert list(found.severity) == ["error", "warning"]
        assert found.check[1] == "outer-broadcast"


@pytest.mark.parametrize(("word", "raised"), [("plain", RuntimeError), ("handled", SystemExit)])
def test_a_crash_in_inference_is_saved(run, word, raised):
    with pytest.raises(raised):
        run(INFERENCE, word)
    found = ts.open("tensorscope-failures").findings.iloc[0]
    assert (found.check, found.module, found.cause_step) == ("matmul-inner-size", "model.1", 1)


@pytest.mark.parametrize("word", ["--local_rank=1", "--local-rank=12"])
def test_a_launchers_rank_goes_to_the_script_where_the_launcher_would_put_it(run, capsys, word):
    Path("script.py").write_text("import sys; print(sys.argv)")
    assert main([word, "run", "--out", "elsewhere", "script.py", "--epochs", "3"]) == 0
    assert capsys.readouterr().out == f"{['script.py', word, '--epochs', '3']}\n"


def test_a_place_where_nothing_can_be_saved_is_refused_before_the_script_runs(run, capsys):
    assert run("print('ran')", options=["--out", "script.py/failures"]) == 2
    printed, said = capsys.readouterr()
    assert (printed, said.endswith("it is a file.\n")) == ("", True)
