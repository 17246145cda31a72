"""`pytest --tensorscope`, on one suite that runs in this process."""

import contextlib
import io
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import tensorscope as ts

ROOT = Path(__file__).parents[1]
PLUGIN = ["-p", "tensorscope.pytest_plugin", "-p", "no:cacheprovider", "--import-mode=importlib"]
PLUGIN += ["--disable-plugin-autoload"]
SUITE = """
import os, pathlib, tempfile, time, unittest
import pytest, torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
import tensorscope as ts

RUNS, STATE = [], {}
LOG = pathlib.Path(__file__).with_name("log")

@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(16, 4), nn.ReLU())

@pytest.fixture(scope="module")
def trained():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

def test_transposed(model):
    RUNS.append("transposed")
    print("once")
    x = torch.randn(2, 10, 16).transpose(1, 2)
    assert model(x).shape == (2, 10, 4)

def test_training(trained):
    model, optimizer = trained
    model(torch.randn(3, 4)).exp().sum().backward()
    optimizer.step()
    STATE.setdefault("weights", {k: x.clone() for k, x in model.state_dict().items()})
    STATE.setdefault("random", torch.get_rng_state())
    F.cross_entropy(torch.ones(2, 4), torch.tensor([0, 4]))

def test_nothing_has_run_twice(trained):
    assert RUNS == ["transposed"]
    assert torch.equal(torch.get_rng_state(), STATE["random"])
    torch.testing.assert_close(trained[0].state_dict(), STATE["weights"], rtol=0, atol=0)

def test_a_test_that_passes_is_not_traced(model):
    assert not torch.overrides.has_torch_function((torch.ones(1),))

def test_random(tmp_path, monkeypatch):
    monkeypatch.setenv("SIZE", "1001")
    (tmp_path / "scratch").write_text("")
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile():
        pathlib.Path(folder, "scratch").write_text("")
    x = torch.ones(int(torch.randint(100, 1000, ())))
    x.view(int(os.environ["SIZE"]))

def test_backward():
    y = torch.ones(3, requires_grad=True).exp()
    y.add_(1)
    y.sum().backward()

def test_writing():
    with LOG.open("a") as log:
        log.write("x")
    a = torch.ones(2, 3)
    torch.cat([a, a.T])

def test_the_file_was_written_once():
    assert LOG.read_text() == "x"

@pytest.mark.parametrize("save", [torch.save, save_file])
def test_saving(save):
    STATE["stamp"] = str(time.perf_counter_ns())
    torch.set_default_dtype(torch.float64)
    save({STATE["stamp"]: torch.ones(1)}, LOG.with_name(save.__name__))
    torch.set_default_dtype(torch.float32)
    torch.ones(2) + torch.ones(3)

def test_nothing_was_saved_or_set_twice():
    assert torch.get_default_dtype() is torch.float32
    assert list(load_file(LOG.with_name("save_file"))) == [STATE["stamp"]]

@pytest.fixture
def batch():
    return {"x": torch.ones(3)}

def test_consuming(model, batch):
    model(batch.pop("x"))

def test_unrepeatable():
    torch.ones(3).view(LOG.write_text("xx"))

@pytest.fixture
def broken():
    return torch.ones(2) + torch.ones(3)

def test_fixture(broken):
    pass

@pytest.mark.parametrize("name", ["../a/b", "../a:b", "x" * 300])
def test_parameters(model, name):
    model(torch.ones(3))

class TestCase(unittest.TestCase):
    def setUp(self):
        self.layer = nn.Linear(3, 2)

    def tearDown(self):
        del self.layer

    def test_unit(self):
        self.layer(torch.ones(2, 3).T)

    def test_subtests(self):
        for size in (1, 2, 3):
            with self.subTest(size=size):
                self.layer(torch.ones(size))

def test_assert_ok(model):
    ts.trace(model, torch.ones(3)).assert_ok()

def test_recorded(model):
    with ts.load(model).record():
        model(torch.ones(3))

@pytest.mark.xfail(strict=True)
def test_xfail():
    torch.ones(2) + torch.ones(3)

def test_raises(model):
    with pytest.raises(RuntimeError):
        model(torch.ones(3))

def test_comparison():
    torch.testing.assert_close(torch.ones(2), torch.zeros(2))

def test_python():
    x = torch.ones(2)
    int("two")

def test_raise():
    x = torch.ones(2)
    raise ValueError(x)
"""


class Reports:
    """Each as it arrives from an xdist worker."""

    def __init__(self):
        self.all = []

    def pytest_configure(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        hook, config = self.config.hook, self.config
        data = hook.pytest_report_to_serializable(config=config, report=report)
        self.all.append(hook.pytest_report_from_serializable(config=config, data=data))


def session(folder, *flags):
    (folder / "pytest.ini").touch()
    (folder / "test_suite.py").write_text(SUITE)
    reports, printed = Reports(), io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(printed):
        pytest.main(
            [*PLUGIN, "--tb=short", "--capture=sys", f"--basetemp={folder}/t", *flags], [reports]
        )
    del sys.modules["test_suite"]
    failures = {x.nodeid.rpartition("::")[2]: x.longreprtext for x in reports.all if x.failed}
    outcomes = [(x.nodeid, x.when, x.outcome) for x in reports.all]
    return SimpleNamespace(
        folder=folder, failures=failures, outcomes=outcomes, printed=printed.getvalue()
    )


@pytest.fixture(scope="module")
def explained(tmp_path_factory):
    return session(tmp_path_factory.mktemp("explained"), "--tensorscope")


def section(explained, test):
    return re.split(r"-+ Tensorscope -+", explained.failures[test] + "- Tensorscope -")[1]


def saved(explained, test):
    command = section(explained, test).rpartition("The trace is saved: ")[2]
    return ts.open(explained.folder / shlex.split(command)[2])


def test_no_outcome_changes(explained, tmp_path):
    plain = session(tmp_path)
    assert explained.outcomes == plain.outcomes
    assert not {"test_nothing_has_run_twice", "test_the_file_was_written_once"} & {*plain.failures}
    assert "test_nothing_was_saved_or_set_twice" not in explained.failures
    assert "- Tensorscope -" not in plain.printed
    assert not (tmp_path / "tensorscope-failures").exists()
    assert explained.printed.splitlines().count("once") == 1


@pytest.mark.parametrize(
    ("test", "check", "cause"),
    [
        ("test_transposed", "matmul-inner-size", "`transpose(1, 2)`"),
        ("test_training", "loss-class-range", "`tensor`"),
        ("test_random", "reshape-count", "`ones("),
        ("test_backward", "backward-error", "`y.add_(1)`"),
        ("test_unit", "matmul-inner-size", "`T`"),
    ],
)
def test_a_failure_has_the_finding_and_the_trace_of_the_whole_test(explained, test, check, cause):
    trace = saved(explained, test)
    assert trace.findings.check[0] == check
    assert cause in trace.findings.cause[0]
    assert trace.findings.user_file[0].endswith("test_suite.py")
    assert trace.report() in section(explained, test)
    assert trace.notes == []


@pytest.mark.parametrize(
    ("test", "check", "note"),
    [
        ("test_writing", "cat-size", "A second run would change"),
        ("test_saving[save]", "broadcast", "A second run would change"),
        ("test_saving[save_file]", "broadcast", "A second run would change"),
        ("test_consuming", "matmul-inner-size", "did not fail in the same way"),
        ("test_fixture", "broadcast", "only the line that raised"),
        ("test_subtests", "matmul-inner-size", "the Linear call that crashed"),
        ("test_recorded", "matmul-inner-size", "the Sequential call that crashed"),
    ],
)
def test_where_the_whole_test_cannot_serve_the_call_that_raised_does(explained, test, check, note):
    assert saved(explained, test).findings.check[0] == check
    assert note in section(explained, test)


def test_a_failure_that_cannot_be_repeated_says_why(explained):
    assert "could not be traced. A second run would" in section(explained, "test_unrepeatable")


def test_a_trace_that_the_test_asserts_on_is_saved(explained):
    assert saved(explained, "test_assert_ok").findings.check[0] == "matmul-inner-size"
    assert explained.failures["test_assert_ok"].count("[matmul-inner-size]") == 1


def test_only_failures_inside_torch_are_saved_and_each_in_a_file_of_its_own(explained):
    for test in ("test_comparison", "test_python", "test_raise"):
        assert section(explained, test) == ""
    files = list(explained.folder.rglob("*.tscope"))
    assert {x.parent for x in files} == {explained.folder / "tensorscope-failures"}
    assert len(files) == explained.printed.count("The trace is saved") == 17
    assert sum("test_parameters" in x.name for x in files) == 3


def test_the_plugin_imports_no_torch_in_a_session_that_has_none(tmp_path):
    (tmp_path / "test_light.py").write_text("def test_fails():\n    [][0]\n")
    script = (
        "import sys, pytest\n"
        "for flags in [], ['--tensorscope']:\n"
        f"    assert pytest.main([*{PLUGIN}, {str(tmp_path)!r}, *flags]) == 1\n"
        "assert not {'torch', 'numpy', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True)


def test_installing_registers_the_plugin():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["entry-points"]["pytest11"] == {PLUGIN[1]: PLUGIN[1]}
