"""What `trace.source()` says of each line."""

import importlib.util
import inspect
import linecache
import re
import warnings
import zipfile

import pandas as pd
import pytest
import torch
from onnx import parser
from torch import nn

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.session.source import listing_of_run
from tests.architectures.catalog import build
from tests.inspection import hinted_lines
from tests.inspection.results_oracle import false_hints, true_results
from tests.saved.sameness import reopened
from tests.saved.test_version_1 import FILES

X = torch.arange(1.0, 9).view(2, 4)
CASES = [x for name, x in vars(hinted_lines).items() if name.startswith("case_")]
MODEL = """\
from torch import nn

def turned(x):
    return x.transpose(0, 1)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = turned(x)  # <b>&
        return self.head(x)

def run(net, x):
    y = x.relu()
    return net(y)
"""


def imported(file, text=MODEL):
    file.write_text(text)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    exec(compile(text, file, "exec"), vars(module))
    return module


def results(trace, **options):
    lines = trace.source(**options).lines
    return dict(zip(lines.code, lines.result, strict=True))


@pytest.mark.parametrize("case", CASES, ids=lambda x: x.__name__)
def test_a_line_has_its_own_result(case):
    texts, first = inspect.getsourcelines(case)
    written = {n: x.partition("#> ")[2].strip() for n, x in enumerate(texts, first) if "#> " in x}
    trace = ts.trace(case, X)
    assert trace.error is None
    lines = trace.source().lines.query(f"{first} <= line < {first + len(texts)} and result != ''")
    found = dict(zip(lines.line, lines.result, strict=True))
    assert found == {n: re.sub(r"\bf\b", "float32", x) for n, x in written.items()}
    truths = true_results(case, X, files={hinted_lines.__file__})
    assert false_hints(listing_of_run(run_of(trace)), truths)[0] == []


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "OlmoeForCausalLM"])
def test_a_librarys_model_agrees_with_what_python_saw(name):
    model, batch = build(name)
    listing = listing_of_run(run_of(ts.trace(model.eval(), **batch)))
    truths = true_results(lambda: model(**batch), files={inspect.getfile(type(model))})
    false, checked = false_hints(listing, truths)
    assert false == []
    assert checked > 40


def test_a_library_is_listed_if_asked_or_if_nothing_else_ran(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    net = imported(folder / "net.py").Net()
    assert results(ts.trace(net, X.T))["return self.head(x)"] == "(2, 3) float32"
    with ts.load(net).record() as trace:
        logits = net(X.T)
        assert logits.ndim == 2
    assert results(trace) == {"logits = net(X.T)": "(2, 3) float32"}
    assert len(results(trace, libraries=True)) == 4
    assert "No line of source" in repr(ts.trace(nn.Linear(4, 1), X).source())


def test_the_failing_line_its_callers_and_its_cause_are_marked(tmp_path):
    module = imported(tmp_path / "net.py")
    source = ts.trace(module.run, module.Net(), X).source()
    assert source.lines[["line", "result", "marks"]].values.tolist() == [
        [4, "(4, 2) float32", "cause of matmul-inner-size"],
        [12, "(4, 2) float32", ""],
        [13, "", "error: matmul-inner-size"],
        [16, "(2, 4) float32", ""],
        [17, "", "leads to matmul-inner-size"],
    ]
    assert "\n13 |         return self.head(x)    # error: matmul-inner-size\n" in repr(source)
    assert "Inside this call, at net.py:13: " in source._repr_html_()
    assert "turned(x)  # &lt;b&gt;&amp;" in source._repr_html_()


def test_a_return_that_an_error_prevented_has_no_hint():
    def unfinished(x):
        y = x.relu()
        z = y
        x.nothing()
        return z

    assert results(ts.trace(unfinished, X))["y = x.relu()"] == "(2, 4) float32"
    assert "return z" not in results(ts.trace(unfinished, X))


def test_a_paused_pass_shows_the_lines_so_far(tmp_path):
    module = imported(tmp_path / "net.py")
    with ts.load(module.run).debug(module.Net(), X.T) as debugger:
        assert list(debugger.trace.source().lines.line) == [16]
        assert list(debugger.step().trace.source().lines.line) == [4, 16]
        assert list(debugger.resume().trace.source().lines.line) == [4, 12, 13, 16, 17]


@pytest.mark.parametrize(
    "edit", [("relu", "tanh"), ("from", "\nfrom"), ("0, 1", "1, 0"), (":", "")]
)
def test_a_file_that_was_edited_since_its_import_gets_no_hints(tmp_path, edit):
    module = imported(file := tmp_path / "net.py")
    file.write_text(MODEL.replace(*edit))
    trace = ts.trace(module.run, module.Net(), X.T)
    for source in (trace.source(), reopened(trace, tmp_path).source()):
        assert source.lines.empty
        assert "The text of net.py is gone, or differs from what ran." in repr(source)


def test_hints_line_up_after_tabs(tmp_path):
    module = imported(tmp_path / "net.py", MODEL.replace("    ", "\t"))
    lines = repr(ts.trace(module.run, module.Net(), X.T).source()).expandtabs().splitlines()
    assert len({x.index("# (") for x in lines if "# (" in x}) == 1


def test_the_text_is_that_which_ran_whatever_python_has_cached(tmp_path):
    old = imported(file := tmp_path / "net.py")
    linecache.getlines(str(file))
    new = imported(file, MODEL.replace("x.relu()", "x.tanh()"))
    assert "y = x.relu()" in results(ts.trace(old.run, old.Net(), X.T))
    assert "y = x.tanh()" in results(ts.trace(new.run, new.Net(), X.T))


def test_a_saved_trace_has_the_same_lines_and_no_others(tmp_path):
    module = imported(file := tmp_path / "net.py")
    trace = ts.trace(module.run, module.Net(), X)
    opened = reopened(trace, tmp_path)
    file.unlink()
    for each in (opened, reopened(opened, tmp_path / "again")):
        pd.testing.assert_frame_equal(each.source().lines, trace.source().lines)
        assert "nn.Linear" not in repr(each.source())


def test_a_saved_trace_lacks_the_input_on_the_line_that_began_it(tmp_path):
    module = imported(tmp_path / "net.py")
    trace = ts.trace(module.run, module.Net(), X * len("a private prompt"))
    trace.save(file := tmp_path / "run.tscope")
    with zipfile.ZipFile(file) as archive:
        tables = archive.read("tables.json").decode()
    assert "return net(y)" in tables
    assert "private" not in tables


def test_a_file_without_results_names_the_op_of_each_shape():
    source = ts.open(FILES / "crash.tscope").source()
    assert list(source.lines.result[:2]) == ["clamp: (1, 3, 4) float32", "to: (1, 3, 4) bfloat16"]
    assert source.lines.marks.iloc[-1] == "error: matmul-inner-size"
    assert "need not be the line's result" in repr(source)


def test_an_onnx_model_has_its_generated_source(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21]>
        graph (float[2, 4] x) => (float[2, 1] y) <int64[1] k = {2}, int64[1] one = {1}> {
            top, places = TopK(x, k)
            y = ReduceL2(top, one)
        }"""
    (file := tmp_path / "top.onnx").write_bytes(parser.parse_model(text).SerializeToString())
    found = list(results(ts.trace(file, X)).values())
    assert "top: (2, 2) float32" in found[0]
    assert found[1] == "(2, 1) float32"


def test_the_modules_of_an_onnx_model_do_not_return_its_result(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Sequential(nn.Linear(4, 3), nn.ReLU()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (X.long(),), file := tmp_path / "net.onnx", dynamo=False)
    found = results(ts.trace(file, X.long()))
    assert {x.strip("[]") for x in found.values()} == {"(2, 4, 4) float32", "(2, 4, 3) float32"}
