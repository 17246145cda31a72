"""The text, the HTML, the curve, the graph and the magic."""

import gc
import json
import weakref

import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.graph import explorer_of
from tests.comparison.models import changed, exported, transposed
from tests.kernel import Kernel


@pytest.fixture
def diff(net, x):
    return ts.compare(net, transposed(net, "blocks.1.attn.v"), x)


def test_text_and_html_say_where_and_why(diff):
    for shown in (repr(diff), diff._repr_html_()):
        assert "they diverge at blocks.1.attn.v" in shown
        assert "is transposed in the candidate" in shown
        assert "models.py:" in shown


def test_the_tolerance_in_the_text_passes(net, x):
    other = changed(net, "", head=nn.Linear(8, 3))
    rtol = float(repr(ts.compare(net, other, x)).split("rtol=")[1].partition(";")[0])
    assert ts.compare(net, other, x, rtol=rtol).first is None


def test_names_stay_text(x):
    model = nn.Sequential()
    model.add_module("<script>$a$", nn.Linear(8, 8))
    diff = ts.compare(model, transposed(model, "<script>$a$"), x)
    assert "<script>" not in diff._repr_html_()
    assert "<script>" not in str(diff.plot().to_dict())


def test_the_curve_has_each_row_and_marks_the_first(diff):
    table, curves = diff.table, {trace.name: trace for trace in diff.plot().data}
    assert list(curves["error"].x) == list(table.index)
    assert curves["error"].y[-1] == table.rel_error.iloc[-1]
    assert list(curves["adds error"].x) == list(table.index[table.status == "new"])
    assert list(curves["over tolerance"].x) == list(table.index[table.status == "inherited"])
    assert "rtol" not in curves  # it applies to elements, and the heights are those of norms


def test_every_view_takes_a_crash_and_an_agreement(net, x):
    for other in (net, changed(net, "blocks.0", norm=nn.LayerNorm(3)), lambda x: x / 0):
        diff = ts.compare(net, other, x)
        assert min(diff.plot().data[0].x) == 0
        assert repr(diff).splitlines()[0].partition(": ")[2][:-1] in diff._repr_html_()
        assert len(diff.graph._marks) == (other is not net)


def test_the_graph_has_the_errors_and_marks_the_first(net, x, diff, tmp_path):
    path = exported(transposed(net, "blocks.1.attn.v"), (x,), tmp_path / "m.onnx")
    for shown, node in (
        (diff, "blocks.1.attn.v:linear"),
        (ts.compare(path, net, x), "/blocks.1/attn/v/Add"),
    ):
        document = json.loads(shown.graph.to_json())
        errors = {x["name"]: x.get("error") for x in document["graph"]["nodes"]}
        assert errors[node] == shown.first.rel_error
        assert [mark["name"] for mark in document["marks"]] == [node]
        assert ts.Graph.from_json(shown.graph.to_json()) == shown.graph
        assert "error" in explorer_of(shown.graph).answer("overview")["measures"]


def test_a_comparison_keeps_no_model_alive(x):
    model = nn.Linear(8, 8)
    held, diff = weakref.ref(model.weight), ts.compare(model, torch.sin, x)
    del model
    gc.collect()
    assert held() is None
    assert diff.first is not None


def test_the_magic(tmp_path, net, x):
    exported(nn.Tanh(), (x,), tmp_path / "my file.onnx")
    with Kernel(tmp_path) as kernel:
        kernel.run(
            "%load_ext tensorscope\nimport torch\nx = torch.ones(2, 5, 8)\n"
            "def f(x, gain=1): return x.tanh() * gain\ndef g(x, gain=1): return x.tanh()"
        )
        for line, diverges in {
            "f g x": False,
            "f, g, x, gain=1.01": True,
            "f g x, gain=1.01 --rtol 0.1": False,
            "torch.nn.Sigmoid() 'my file.onnx' x": True,
            'f, "my file.onnx", x, atol=1e-5  # a comment': False,
        }.items():
            kernel.run(f"diff = %tensorscope compare {line}\nassert bool(diff.first) is {diverges}")
        assert "Name two models" in str(kernel.attempt("%tensorscope compare f"))
        kernel.run(
            "a, b = (torch.nn.Sequential(torch.nn.ELU(y), torch.nn.Tanh()) for y in (1.0, 1.1))\n"
            "plan = %tensorscope bisect a b -x --target 1e-3\n"
            "assert (plan.modules, plan.target) == (['0'], 1e-3)"
        )
