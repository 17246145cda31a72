"""The user's own line behind a failure in a library, in every view."""

import dataclasses
import runpy
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.graph import explorer_of
from tensorscope.api.trace import run_of
from tensorscope.errors import warn
from tensorscope.jupyter.panels.serialization import path_json, place_json
from tensorscope.session.postmortem import rerun_crashed_call
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.source import line_text

LIBRARY = """\
from torch import nn

def swap(x):
    return _permuted(x)

def _permuted(x):
    return x.permute(0, 2, 1)

def checked(x):
    try:
        return _viewed(x)
    except RuntimeError as error:
        raise ValueError("no such layout") from error

def _viewed(x):
    return x.view(7)

def call(function, *args):
    return function(*args)

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        if x.ndim != 3:
            raise ValueError("three axes, please")
        return self.layer(x.tanh())
"""
HERE = __file__
GOOD, BAD = torch.ones(2, 3, 4), torch.ones(2, 3, 5)


def written(file, source=LIBRARY):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(source)
    module = {"__name__": file.stem, "__file__": str(file)}
    exec(compile(source, file, "exec"), module)
    return SimpleNamespace(**module)


@pytest.fixture
def library(tmp_path):
    """In an environment inside the project's folder."""
    return written(tmp_path / ".venv/lib/site-packages/shapes/layers.py")


def line_of(function, offset=1):
    return function.__code__.co_firstlineno + offset


def users_line(row):
    return row.user_file, row.user_line


@pytest.mark.parametrize(("x", "line"), [(BAD, 29), (BAD[0], 28)], ids=["op", "raise"])
def test_a_failure_in_a_library_leads_with_the_users_line(library, x, line):
    encoder = library.Encoder()

    def encode(x):
        return encoder(x)

    trace = ts.trace(encode, x)
    found = trace.findings.iloc[0]
    assert (found.file, found.line) == (library.__file__, line)
    assert users_line(found) == (HERE, line_of(encode))
    assert f"(test_frames.py:{line_of(encode)} via layers.py:{line})" in trace.report()
    for view in (trace.report(), trace._repr_html_(), repr(trace.findings)):
        assert view.index("return encoder(x)") < view.index(f"via shapes/layers.py:{line}")


def test_the_line_that_ran_the_trace_is_shown_once_and_places_no_step(library, tmp_path):
    trace = ts.trace(library.Encoder(), BAD)
    trace.save(tmp_path / "run.tscope")
    for each in (trace, ts.open(tmp_path / "run.tscope")):
        assert each.findings.user_file[0] == HERE
        assert "(layers.py:29), step 1\n   | trace = ts.trace(" in each.report()


@pytest.mark.parametrize("debug", [False, True])
def test_a_library_s_step_has_its_own_code_and_not_the_line_that_ran_the_trace(library, debug):
    scope = ts.load(library.Encoder())
    trace = scope.debug(BAD).resume().stop().trace if debug else scope.run(BAD)
    site = run_of(trace).record.steps[-1].site
    assert place_json(site)["line"] == site.line == 29
    details = repr(explorer_of(trace.graph).everything()["details"])
    assert line_text(site) in details
    assert "scope.run(" not in details


def test_each_call_of_one_library_function_has_its_own_line(library):
    head = nn.Linear(4, 1)

    def mix(x):
        x = library.swap(x)
        x = library.swap(x.relu())
        x = library.swap(x.relu())
        return head(x)

    trace = ts.trace(mix, GOOD)
    permutes = trace.steps.query("op == 'permute'")
    assert list(permutes.user_line) == [line_of(mix, n) for n in (1, 2, 3)]
    assert set(permutes.line) == {7}
    assert users_line(trace.lineage(0).iloc[0]) == (HERE, line_of(mix, 3))
    place = f"(test_frames.py:{line_of(mix, 3)} via layers.py:7)"
    assert f"at `swap`'s `permute(0, 2, 1)` {place}" in trace.findings.cause[0]
    assert "| x = library.swap(x.relu())" in trace.report()


def test_a_module_that_is_called_twice_has_the_line_of_each_call(library):
    encoder = nn.Sequential(library.Encoder(), library.Encoder())

    def twice(x):
        x = encoder(x)
        return encoder(x)

    assert (
        list(ts.trace(twice, GOOD).steps.user_line)
        == [line_of(twice)] * 4 + [line_of(twice, 2)] * 4
    )


def test_a_path_has_each_of_the_users_lines_from_the_start_of_the_run(library):
    def inner(x):
        return x.relu()

    def outer(x):
        x = inner(x)
        return torch.vmap(inner)(x)

    trace, line = ts.trace(outer, GOOD), sys._getframe().f_lineno
    paths = [list(x.site.path()) for x in run_of(trace).record.steps if x.op == "relu"]
    assert [[x.line for x in path] for path in paths] == [
        [line_of(inner), line_of(outer, n), line] for n in (1, 2)
    ]
    assert [path[1].indirect for path in paths] == [False, True]


def test_a_module_call_has_its_line_and_all_that_it_returned():
    lstm = nn.LSTM(4, 5)
    with ts.load(lstm).record() as trace:
        line, _ = sys._getframe().f_lineno, lstm(GOOD)
    (call,) = run_of(trace).record.calls
    assert [(x.file, x.line) for x in call.site.path()] == [(HERE, line)]
    output, (hidden, cell) = call.returned
    assert (output.shape, hidden.shape, cell.shape) == ((2, 3, 5), (1, 3, 5), (1, 3, 5))


def test_an_expression_is_one_site_however_often_it_runs():
    def loop(x):
        for _ in range(100):
            x = torch.relu(x).tanh()
        return x

    assert len({step.site for step in run_of(ts.trace(loop, GOOD)).record.steps}) == 2


def test_the_users_code_that_a_library_calls_is_the_users(library):
    def inner(x):
        return x @ x

    found = ts.trace(lambda x: library.call(inner, x), GOOD).findings.iloc[0]
    assert users_line(found) == (found.file, found.line) == (HERE, line_of(inner))


def test_an_error_that_a_library_raises_anew_keeps_the_path_to_the_op(library):
    def shape(x):
        return library.checked(x)

    site = run_of(ts.trace(shape, GOOD)).findings()[0].site
    assert [x.line for x in site.path()][:3] == [16, 11, line_of(shape)]


@pytest.mark.parametrize("x", [BAD, BAD[0]], ids=["op", "raise"])
def test_a_model_that_is_wholly_a_librarys_has_the_line_that_ran_it(library, x):
    scope, line = ts.load(library.Encoder()), sys._getframe().f_lineno
    assert scope.run(x).findings.user_line[0] == line + 1
    with pytest.raises((RuntimeError, ValueError)), scope.record() as trace:
        scope.model(x)
    assert trace.findings.user_line[0] == line + 3


def test_a_rerun_of_a_crash_has_the_lines_that_led_to_it(library):
    def train():
        library.call(library.Encoder(), BAD)

    with pytest.raises(RuntimeError) as raised:
        train()
    own = rerun_crashed_call(raised.value).findings()[0].site.own
    assert (own.file, own.line) == (HERE, line_of(train))


def test_a_paused_pass_leads_with_the_users_line(library):
    def mix(x):
        return library.swap(x)

    debugger = ts.load(mix).debug(GOOD)
    try:
        assert f"(test_frames.py:{line_of(mix)} via layers.py:7)" in repr(debugger)
    finally:
        debugger.stop()


def test_a_saved_trace_keeps_the_lines_once_the_source_has_gone(library, tmp_path):
    encoder = library.Encoder()
    trace = ts.trace(lambda x: encoder(library.swap(x)), GOOD)
    report, path = trace.report(), trace.save(tmp_path / "run.tscope")
    Path(library.__file__).unlink()
    opened = ts.open(path)
    assert opened.report() == report
    pd.testing.assert_frame_equal(opened.lineage(0), trace.lineage(0))
    assert list(opened.steps.user_file) == [HERE] * 3
    assert users_line(opened.findings.iloc[0]) == users_line(trace.findings.iloc[0])


def test_the_sidebar_jumps_to_the_users_line(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = written(tmp_path / "src/model.py", "def run(layer, x):\n    return layer(x)\n")
    site = run_of(ts.trace(project.run, library.Encoder(), BAD)).findings()[0].site
    place = place_json(site)
    assert (place["path"], place["line"], place["text"]) == ("src/model.py", 2, "return layer(x)")
    *_, own, last = path_json(site)
    assert (own["inLibrary"], last["inLibrary"], last["path"]) == (False, True, None)


def test_a_warning_points_past_a_library(library):
    with warnings.catch_warnings(record=True, action="always") as caught:
        library.call(warn, "careful")
    assert caught[0].filename == HERE


def site_in(file, **module):
    """The site of a frame that this file's code has called."""
    module |= {"users_site": users_site, "sys": sys}
    exec(compile("site = users_site(sys._getframe())", str(file), "exec"), module)
    return module["site"]


@pytest.mark.parametrize(
    ("file", "is_librarys"),
    [
        ("/home/me/project/src/project/model.py", False),  # as an editable install has it
        ("/home/me/my-site-packages-notes/model.py", False),
        ("/tmp/ipykernel_12/3456.py", False),
        ("<stdin>", False),
        ("<string>", False),
        ("/usr/lib/python3/dist-packages/einops/einops.py", True),
        (r"C:\env\Lib\site-packages\einops\einops.py", True),
        ("/data/hf/modules/transformers_modules/org/model/modeling.py", True),
        (Path(torch.hub.get_dir(), "owner_repo_main/hubconf.py"), True),
        (Path(sysconfig.get_path("scripts"), "accelerate"), True),
        (runpy.__file__, True),
        ("<frozen runpy>", True),
    ],
)
def test_whose_a_file_is(file, is_librarys):
    site = site_in(file)
    assert site.in_library == is_librarys
    assert site.own.file == (HERE if is_librarys else str(file))


def test_what_pip_has_put_in_a_folder_of_the_users_is_a_librarys(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shapes-1.0.dist-info").mkdir()
    (tmp_path / "shapes-1.0.dist-info/RECORD").write_text("shapes/layers.py,sha256=0,10\n")
    assert site_in(tmp_path / "shapes/layers.py").in_library
    assert not site_in(tmp_path / "project/layers.py").in_library


def test_code_that_a_library_generates_is_not_the_users():
    def layer_of(module):
        return site_in(Path(tempfile.gettempdir(), "Net_propagate_a1b2c3d4.py"), __name__=module)

    assert layer_of("Net_propagate").in_library
    assert not layer_of("__main__").in_library

    @dataclasses.dataclass
    class Batch:
        site: object = dataclasses.field(default_factory=lambda: users_site(sys._getframe(1)))

    site = Batch().site
    assert (site.file, site.own.file) == ("<string>", HERE)


def test_with_no_line_of_the_users_a_view_shows_the_librarys(library):
    site = dataclasses.replace(site_in(library.__file__), caller=None)
    assert (site.own.file, place_json(site)["label"]) == ("", "layers.py:1")
