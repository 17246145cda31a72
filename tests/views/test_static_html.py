"""The HTML that a saved notebook keeps: users' text stays text, and it reads without its style."""

import html
import re
import runpy
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import tensorscope as ts

NAME = "<img src=x onerror=alert(1)>\"'`</td>"
LINE = '</div><script>alert(1)</script>" onmouseover="alert(1)'
SOURCE = f"""\
import torch
class Failing(torch.nn.Module):
    def forward(self, x):
        y = {{{LINE!r}: x.t()}}
        return x + y[{LINE!r}]  # {LINE}
"""


class Page(HTMLParser):
    """What is left of the markup in a notebook that is not trusted."""

    def __init__(self, markup):
        super().__init__()
        self.text, self.tags, self.attributes = "", set(), set()
        self.feed(re.sub("<style>.*?</style>", "", markup))

    def handle_starttag(self, tag, attrs):
        if tag == "img" and dict(attrs)["src"].startswith("data:image/png;"):
            return
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)
        self.text += "\n" * (tag in ("div", "td", "th"))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def hostile(tmp_path):
    """Each displayed object, for a model whose class, module, file and lines look like HTML."""
    file = tmp_path / "<img src=x onerror=alert(2)>.py"
    file.write_text(SOURCE)
    model = type(NAME, (nn.Sequential,), {})()
    model.add_module("first", nn.Sequential())
    model.first.add_module(NAME, nn.Tanh())
    model.add_module(NAME, runpy.run_path(str(file))["Failing"]())
    scope, x = ts.load(model), torch.ones(2, 3)
    handle = scope.hook(f"first.{NAME}")
    trace = scope.run(x)
    with scope.debug(x) as debugger:
        yield {
            "scope": scope,
            "handle": handle,
            "trace": trace,
            "findings": trace.findings,
            "some columns": trace.findings[["module", "op"]],
            "debugger": debugger.step(),
            "tensor": ts.show(x, NAME),
        }


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("scope", [NAME]),
        ("handle", [NAME]),
        ("trace", [NAME, LINE, "alert(2)>.py"]),
        ("findings", [NAME, LINE, "alert(2)>.py"]),
        ("some columns", [NAME]),
        ("debugger", [NAME, LINE, "alert(2)>.py"]),
        ("tensor", [NAME]),
    ],
)
def test_users_text_stays_text(hostile, kind, texts):
    page = Page(hostile[kind]._repr_html_())
    assert not page.tags & {"img", "script"}
    assert not [name for name in page.attributes if name.startswith("on") or name == "src"]
    assert [text for text in texts if text not in page.text] == []


def mismatch(x, weight):
    x = x.transpose(1, 2).double()
    return x @ weight


@pytest.fixture
def crashed():
    return ts.trace(mismatch, torch.ones(2, 10, 16), torch.ones(16, 4))


def test_a_trace_reads_without_its_style(crashed):
    lines = Page(crashed._repr_html_()).text.splitlines()
    assert any(line.startswith("mismatch · 2 errors · 3 steps · ") for line in lines)
    assert "x (2, 16, 10) float64 cpu" in lines
    assert any(line.startswith("Cause: The 10 became the last axis") for line in lines)


def test_the_diagram_marks_what_clashes(crashed):
    marked = re.findall(r'ts-clash">(\w+)<', crashed.findings._repr_html_())
    assert marked == ["10", "16", "float64", "float32"]


def test_a_filtered_table_shows_its_own_rows_in_full(crashed):
    rows = crashed.findings.query("check == 'dtype-mismatch'")
    for shown in (repr(rows), Page(rows._repr_html_()).text):
        assert "The operands must have the same dtype." in shown
        assert "inner sizes" not in shown
    assert repr(rows).startswith("1. error [dtype-mismatch]")  # its label in the whole table
    assert repr(rows[:0]) == "No rows."


def test_a_scope_folds_repeated_blocks_and_says_when_it_is_cut_short():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(3)))
    assert "*.0\nLinear\n6\n" in Page(ts.load(blocks)._repr_html_()).text
    wide = nn.ModuleDict({f"head{index}": nn.Tanh() for index in range(400)})
    assert Page(ts.load(wide)._repr_html_()).text.endswith("The rest are in scope.model.")


def test_a_long_trace_keeps_both_ends():
    def long(x):
        for _ in range(1200):
            x = x.neg()
        return x.sum()

    shown = html.unescape(ts.load(long, stats=False).run(torch.ones(1))._repr_html_())
    assert shown.count(">neg<") == 999
    assert ">sum<" in shown
    assert "201 more steps" in shown
