"""What is on screen belongs to its model and its run. The scenarios share a page and a kernel."""

import re

import nbformat
import pytest
import torch
from playwright.sync_api import expect

import tensorscope as ts
from tests.browser.lab import press, settle
from tests.browser.test_sidebar import MODEL

_EXPORT = """
def export(op, weight):
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[2, 8, 8] x) => (float[2, 8, 8] y)'
    body = "{ two = Constant<value = float[1] {2.5}>() a = %s(x, w) y = Mul(a, two) }" % op
    proto = onnx.parser.parse_model(text + body)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.full((8, 8), weight, "f4"), "w"))
    proto.graph.node[1].name = "shift"
    Path("again.data").unlink(missing_ok=True)
    external = {"save_as_external_data": True, "location": "again.data", "size_threshold": 99}
    onnx.save(proto, "again.onnx", **external)
from pathlib import Path
export("Add", 3)
"""


@pytest.fixture
def lab(shared_lab):
    shared_lab.forget()
    shared_lab.run(f"import copy, numpy as np, onnx, tensorscope as ts{MODEL}")
    return shared_lab


def pick(lab, source, inputs=None, dtype=None):
    model = lab.section("Model")
    model.get_by_role("combobox", name="Model").select_option(source)
    expect(model.get_by_role("combobox", name="Model")).to_have_value(source)
    settle(lab.page)
    if dtype is not None:
        model.get_by_label("Dtype").select_option(dtype)
        settle(lab.page)
    if inputs is not None:
        model.get_by_label("Inputs").fill(inputs)


def run(lab, button="Run"):
    press(lab.section("Model"), button)
    settle(lab.page)


def badge(lab, section="Findings"):
    return lab.section(section).locator("h3 .tsp-badge")


def search(lab, text):
    box = lab.graph.get_by_label("Search the graph")
    box.fill(text)
    box.press("Enter")
    return lab.graph.get_by_label("Details", exact=True)


def test_a_verdict_goes_with_its_model_its_inputs_and_its_line(lab):
    twin = (
        "def twin(x, shape=()):\n    x = x.clone().flatten()\n    x[70] = -1\n    return x.sqrt()"
    )
    lab.run("def decoy(x):\n    return x.sqrt()\nplain = torch.ones(128)")
    lab.run(twin)
    lab.run("calls = []\nnet.register_forward_hook(lambda *_: calls.append(1));")
    model, findings, hooks = (lab.section(name) for name in ("Model", "Findings", "Hooks"))
    inputs = model.get_by_label("Inputs")
    pick(lab, "net", "square")
    hooks.get_by_label("Hook pattern").fill("head")
    press(hooks, "Hook")
    settle(lab.page)
    model.get_by_role("button", name="Run", exact=True).dblclick()
    expect(badge(lab)).to_have_text("no findings")
    expect(findings).to_contain_text("Run of net: Net on square")
    for place, name in ((model, "Debug"), (lab.section("Compare").locator("form"), "Compare")):
        second_click = "click", {"detail": 2}
        place.get_by_role("button", name=name, exact=True).dispatch_event(*second_click)
    lab.run("from tensorscope.session.workspace import workspace")
    started = lab.run("print(len(calls), workspace.latest(ts.Debugger, ts.Comparison))")
    expect(started).to_have_text("1 None")

    for cell, reason in (
        ("net.head.weight.data[1, 3] += 1", "weights have changed"),
        ("square = square + 1", "square has changed"),
        ("net = Net()", "net holds another model"),
    ):
        lab.run(cell)
        expect(findings).to_contain_text(reason)
        expect(badge(lab)).to_have_text("out of date")
        run(lab)
        expect(badge(lab)).to_have_text("no findings")
    shown = lab.run(
        "import ipywidgets\nb = ipywidgets.Button()\nb.on_click(lambda _: net.eval())\nb"
    )
    shown.get_by_role("button").click()
    expect(findings).to_contain_text("modes have changed")
    inputs.fill("typo")
    run(lab)
    expect(model.get_by_role("alert")).to_contain_text("typo")
    expect(findings).to_contain_text("did not start")

    lab.run(
        "np.savez('a.npz', a=[1])\nwith np.load('a.npz') as closed: lazy = nn.LazyLinear(2).bias"
    )
    expect(model).to_contain_text("Could not read lazy and closed")
    pick(lab, "twin")
    expect(findings).to_contain_text("The model is now twin")
    expect(model.get_by_role("alert")).to_have_count(0)
    expect(hooks.get_by_role("listitem")).to_have_count(0)
    expect(inputs).to_have_value("")
    inputs.fill("shape=(1, 2, 'a,b')")
    expect(model.locator(".tsp-chip").first).to_contain_text("plain")
    model.get_by_role("button", name="plain").click()
    expect(inputs).to_have_value("plain, shape=(1, 2, 'a,b')")
    run(lab)
    expect(findings).to_contain_text("Run of twin")
    lab.command("notebook:clear-all-cell-outputs")  # and with them the cells' numbers
    findings.get_by_title("Go to this line").click()
    expect(lab.notebook.locator(".jp-Cell.jp-mod-active")).to_contain_text("def twin")

    press(lab.sidebar, "Open the graph")
    press(lab.section("Tensor"), "Open in a tab")
    lab.reload()
    tab = lab.page.locator("#tensorscope-tensor")
    expect(tab).to_contain_text("first NaN[70]")
    expect(tab.locator(".tsp-ring")).to_have_count(1)
    expect(lab.graph).to_contain_text("sqrt")
    expect(inputs).to_have_value("plain, shape=(1, 2, 'a,b')")
    pick(lab, "net")
    expect(hooks.get_by_role("listitem")).to_contain_text("head")
    inputs.fill("square")
    run(lab)
    printed = lab.sidebar.get_by_label("Printed by the model")
    expect(printed).to_have_text("going forward")
    lab.run("del closed, lazy\nts.load(net, stats=False).run(square)\nprint()")
    expect(printed).to_have_count(0)
    steps = lab.section("Steps")
    steps.get_by_label("NaN or inf").check()
    expect(steps).to_contain_text("took no statistics")
    steps.get_by_label("NaN or inf").uncheck()


def test_a_float16_run_and_its_comparison(lab):
    lab.run("chain = nn.Sequential(nn.Linear(8, 8), *(nn.ReLU() for _ in range(110)))")
    findings, compare, steps = (lab.section(name) for name in ("Findings", "Compare", "Steps"))
    pick(lab, "chain", "square.abs() + 1", dtype="float16")
    lab.run("chain[0].weight.data.fill_(3e4)\nchain.append(nn.Dropout()).eval();")
    run(lab)
    expect(findings).to_contain_text("Run of chain: Sequential (float16)")
    expect(steps.locator("h3")).to_contain_text("112 in")
    expect(steps).not_to_contain_text("sidebar:")
    press(compare.locator("form"), "Compare")
    expect(compare).to_contain_text("Sequential (float32) against Sequential (float16)")
    expect(badge(lab, "Compare")).to_have_text("they diverge")
    compare.locator("summary").click()
    press(compare, "Later")
    expect(compare.get_by_label("Rows", exact=True)).to_contain_text("dropout")
    expect(lab.run("diff = %tensorscope current comparison\ndiff.first.module")).to_contain_text(
        "'0'"
    )

    press(compare, "Show in graph")
    differences = lab.page.locator("#tensorscope-differences")
    expect(differences).to_contain_text("against Sequential (float16)")
    differences.get_by_label("Save as HTML").click()
    expect(differences).to_contain_text(".html")
    expect(differences.get_by_role("img", name=re.compile("to inf"))).to_be_visible()
    expect(differences.locator(".tsg-layer")).to_contain_text("inf")
    lab.run("chain[0].weight.data.fill_(1);")
    expect(badge(lab, "Compare")).to_have_text("out of date")
    expect(differences).to_contain_text("Out of date")
    press(compare.locator("form"), "Compare")
    expect(badge(lab, "Compare")).to_have_text(re.compile("agree"))


def test_an_onnx_file_that_is_exported_again(lab):
    lab.run(_EXPORT)
    findings, steps = lab.section("Findings"), lab.section("Steps")
    pick(lab, "again.onnx", "square")
    press(lab.sidebar, "Open the graph")
    expect(search(lab, "mul")).to_contain_text("Mul")
    details = search(lab, "w")
    press(details, "Weight statistics")
    expect(details).to_contain_text("min 3, max 3")
    lab.graph.get_by_label("Save as HTML").click()
    expect(lab.graph).to_contain_text("again_onnx.html")
    assert (lab.server.folder / "again_onnx.html").read_text().startswith("<!DOCTYPE html>")

    lab.run("export('Sub', 5)")
    expect(lab.graph).to_contain_text("file has been written since")
    run(lab)
    expect(steps).to_contain_text("sub")
    expect(lab.graph).not_to_contain_text("Out of date")
    expect(search(lab, "shift")).to_contain_text("min 5")
    lab.run("np.full(64, 7, 'f4').tofile('again.data')")
    expect(findings).to_contain_text("file has been written since")


def test_debuggers_and_inline_graphs_keep_to_their_own_model(lab):
    stepper, hooks = lab.section("Stepper"), lab.section("Hooks")
    position = stepper.get_by_label("Position")
    inline = lab.run("first = ts.load(net)\ntrace = first.run(square)\ntrace")
    lab.run("other = Net()\nlast = ts.load(other)")
    expect(lab.section("Findings")).to_contain_text("The model is now Net, from other")
    press(inline, "Graph")
    inline.get_by_role("treeitem", name="head").click()
    press(inline, "Hook")
    expect(inline.get_by_role("button", name="Hook")).to_have_count(0)
    expect(hooks.get_by_role("listitem")).to_contain_text("head")
    expect(lab.section("Model").get_by_role("combobox", name="Model")).to_have_value("net")
    press(inline, "Break here")
    expect(inline.get_by_label("Position")).to_contain_text("Leaving head")
    expect(lab.run("first.has_hooks, last.has_hooks")).to_contain_text("(True, False)")

    pick(lab, "net", "square")
    run(lab, "Debug")
    stepper.get_by_label("Breakpoint pattern").fill("blocks.1")
    press(stepper, "Break")
    run(lab, "Debug")
    press(stepper, "Continue")
    expect(position).to_contain_text("Leaving blocks.1")
    before = lab.run("dbg = %tensorscope current debugger\ndbg.output = dbg.output * 0\ndbg")
    expect(before.get_by_label("Position")).to_contain_text("Leaving blocks.1")
    lab.run("dbg.step();")
    expect(position).to_contain_text("edited")
    expect(before.locator(".tsp-saved")).to_be_visible()
    expect(before.locator(".tsp-saved")).to_contain_text("Leaving blocks.1")
    press(stepper, "Step back")
    expect(position).to_contain_text("blocks.1")
    expect(stepper).to_contain_text("net: Net on square")
    pick(lab, "other")
    expect(stepper).to_contain_text("Out of date")


def test_a_notebook_that_is_not_trusted_keeps_its_pictures(lab):
    x = torch.randn(16, 32)
    x[3, 7] = torch.nan
    output = nbformat.v4.new_output("display_data", {"text/html": ts.show(x)._repr_html_()})
    cells = [nbformat.v4.new_code_cell("ts.show(x)", outputs=[output])]
    metadata = {"kernelspec": {"name": "bare", "display_name": "bare"}}  # it starts quickly
    notebook = nbformat.v4.new_notebook(cells=cells, metadata=metadata)
    nbformat.write(notebook, lab.server.folder / "foreign.ipynb")
    lab.open("foreign.ipynb")
    panel = lab.page.evaluate("jupyterapp.shell.currentWidget.id")
    shown = lab.page.locator(f"#{panel} .jp-OutputArea")
    expect(shown).to_contain_text("[3, 7]")
    expect(shown.locator("style")).to_have_count(0)  # so it has been sanitised
    expect(shown.locator("img").first).to_be_visible()
    shown.locator("img").evaluate_all("all => Promise.all(all.map((x) => x.decode()))")
    assert shown.locator("img").evaluate_all("all => all.every((x) => x.naturalWidth > 0)")
    lab.open("shared.ipynb")
