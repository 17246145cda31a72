"""Shapes at the ends of lines, in cells and in an open file."""

import re

from playwright.sync_api import expect

LAYERS = """\
def pooled(x):
    means = x.mean(1)  # <img src=x onerror=alert(1)> é
    means.sum()
    return means
"""
MODEL = """
import torch
from hinted_layers import pooled
%load_ext tensorscope

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(8, 3)

    def forward(self, x, turn=False):
        for _ in range(3):
            x = torch.cat([x, x[:, :1]], 1)
        x = pooled(x)
        x = x.T if turn else x.relu()
        return self.head(x)

net, x = Net(), torch.ones(2, 5, 8)
"""
CALL = "%%tensorscope\nlogits = net(x)"
_SET_TEXT = """([index, text]) =>
    jupyterapp.shell.currentWidget.content.widgets.at(index).model.sharedModel.setSource(text)"""


def hint_of(editor, code):
    return editor.locator(".cm-line", has_text=code).locator(".tsh-hint")


def test_lines_have_hints_while_their_text_is_what_ran(lab):
    (file := lab.server.folder / "hinted_layers.py").write_text(LAYERS, encoding="utf-8")
    lab.open("hints.ipynb")
    lab.run(MODEL)
    lab.run(CALL)
    model, first, second = (lab.notebook.locator(".jp-Cell").nth(n) for n in (1, 2, 3))
    expect(hint_of(model, "pooled(x)")).to_have_text("(2, 8) float32")
    expect(hint_of(first, "net(x)")).to_have_text("(2, 3) float32")

    lab.run(CALL)
    expect(hint_of(second, "net(x)")).to_have_text("(2, 3) float32")
    expect(first.locator(".tsh-hint")).to_have_count(0)
    lab.command("notebook:move-cell-up")
    expect(hint_of(first, "net(x)")).to_have_text("(2, 3) float32")
    lab.page.evaluate(_SET_TEXT, [2, f"{CALL}[0]"])
    expect(lab.notebook.locator(".cm-line", has_text="net(x)").locator(".tsh-hint")).to_have_count(
        0
    )

    expect(looped := hint_of(model, "torch.cat")).to_have_text("(2, 6…8, 8) float32 · 3 calls")
    looped.hover()
    expect(calls := lab.page.locator(".tsh-popup tbody tr")).to_have_count(3)
    expect(calls.nth(1)).to_contain_text("(2, 7, 8) float32")
    calls.nth(1).click()
    expect(lab.section("Tensor")).to_contain_text("(2, 7, 8)")

    lab.run("%%tensorscope\nnet(x, turn=True)")
    expect(hint_of(model, "self.head(x)")).to_have_text("error: matmul-inner-size")
    expect(hint_of(model, "x.T")).to_have_text(re.compile(r"\(8, 2\) float32cause of matmul"))
    expect(model.locator(".tsh-line-error")).to_have_count(1)
    assert "float32" not in lab.page.evaluate(
        "jupyterapp.shell.currentWidget.content.widgets[1].model.sharedModel.getSource()"
    )

    lab.command("notebook:clear-all-cell-outputs")
    lab.command("docmanager:save")
    expect(hint_of(model, "pooled(x)")).to_have_text("(2, 8) float32")

    lab.activate(file.name)
    editor = lab.page.locator(".jp-FileEditor")
    expect(hint_of(editor, "return means")).to_have_text("(2, 8) float32")
    editor.locator(".cm-line").first.click(position={"x": 12, "y": 5})
    lab.page.keyboard.type(" ")
    expect(editor.locator(".tsh-hint")).to_have_count(0)
    lab.page.keyboard.press("Backspace")
    expect(editor.locator(".tsh-hint")).to_have_count(3)
    assert file.read_text(encoding="utf-8") == LAYERS

    lab.command("tensorscope:shapes")
    expect(lab.page.locator(".tsh-hint")).to_have_count(0)
    lab.command("docmanager:save")
    lab.activate("hints.ipynb")
    lab.reload()
    expect(lab.section("Findings")).to_contain_text("matmul-inner-size")
    expect(lab.page.locator(".tsh-hint")).to_have_count(0)
    lab.command("tensorscope:shapes")
    lab.activate(file.name)
    expect(hint_of(editor, "return means")).to_have_text("(2, 8) float32")
