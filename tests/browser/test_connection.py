"""The sidebar says what is missing, and finds its kernel again."""

import jupyterlab
import numpy as np
import onnx
from playwright.sync_api import expect

from tests.browser.lab import press, settle

RUN = "import torch, tensorscope as ts\ntrace = ts.trace(torch.nn.{}, torch.ones(2, 3))"
TRAINING = """
import os, time, torch, tensorscope as ts
calls = []

def forward():
    calls.append(1)
    print("going forward")
    return torch.ones(2).sin().cos()

def train():
    calls.clear()
    print("training", flush=True)
    while not os.path.exists("enough"):
        time.sleep(0.01)
    print(len(calls), "calls beside")

trace = ts.trace(forward)
trace
"""


def test_it_follows_the_active_notebook_through_a_reload_and_a_restart(lab):
    lab.show_sidebar()
    expect(lab.sidebar).to_contain_text("Open a notebook")
    for name, module in (("one.ipynb", "Tanh()"), ("two.ipynb", "Linear(4, 1)")):
        lab.open(name)
        lab.run(RUN.format(module))
    expect(lab.sidebar).to_contain_text("matmul-inner-size")
    lab.open("one.ipynb")
    expect(lab.section("Steps")).to_contain_text("tanh")
    expect(lab.sidebar).not_to_contain_text("matmul-inner-size")

    lab.reload()
    expect(lab.section("Steps")).to_contain_text("tanh")
    lab.kernel("restart")
    expect(lab.section("Steps")).to_contain_text("Run a model")
    lab.run(RUN.format("ReLU()"))
    expect(lab.section("Steps")).to_contain_text("relu")

    lab.close()
    expect(lab.sidebar).to_contain_text("one.ipynb has no running kernel")


def test_it_waits_for_a_busy_kernel_and_can_interrupt_it(lab):
    lab.open("busy.ipynb")
    cell = lab.start("import time\nprint('asleep', flush=True)\ntime.sleep(600)")
    expect(cell.locator(".jp-OutputArea")).to_contain_text("asleep")
    lab.show_sidebar()
    expect(lab.sidebar).to_contain_text("The kernel is busy")
    lab.sidebar.get_by_role("button", name="Interrupt").click()
    expect(lab.section("Findings")).to_contain_text("Run a model")
    expect(lab.run("%load_ext tensorscope\nprint('quietly')")).to_have_text("quietly")

    lab.run("def endless():\n    print('begun', flush=True)\n    while True: time.sleep(0.01)")
    model = lab.section("Model")
    model.get_by_role("combobox", name="Model").select_option("endless")
    press(model, "Run")
    expect(lab.sidebar).to_contain_text("begun")
    lab.sidebar.get_by_role("button", name="Interrupt").click()
    expect(model.get_by_role("alert")).to_have_text("Interrupted.")


def test_clicks_wait_for_a_running_cell(lab):
    lab.open("training.ipynb")
    inline = lab.run(TRAINING)
    lab.show_sidebar()
    steps, tensor, model = (lab.section(name) for name in ("Steps", "Tensor", "Model"))
    model.get_by_role("combobox", name="Model").select_option("forward")
    expect(model.get_by_label("Inputs")).to_be_visible()
    settle(lab.page)
    for place in (steps, inline.locator(".tsp-live")):  # a busy kernel would not send the rows
        expect(place.get_by_role("row", name="1 sin")).to_be_visible()
    cell = lab.start("train()")
    expect(cell.locator(".jp-OutputArea")).to_contain_text("training")
    for place in (steps, inline.locator(".tsp-live")):
        place.get_by_role("row", name="1 sin").click()
    model.get_by_role("button", name="Run").click()
    for place in (lab.sidebar, inline):
        expect(place).to_contain_text("This panel waits until it is free")
    (lab.server.folder / "enough").touch()
    expect(cell.locator(".jp-OutputArea")).to_contain_text("0 calls beside")
    expect(lab.sidebar.get_by_label("Printed by the model")).to_contain_text("going forward")
    steps.get_by_role("row", name="1 sin").click()
    expect(tensor.get_by_role("group", name="Tensor")).to_contain_text("sin")
    for place in (lab.sidebar, inline):
        expect(place).not_to_contain_text("The kernel is busy")
    if jupyterlab.__version__.startswith("4.6."):  # as in `make test-subshells`
        subshells = "get_ipython().kernel.shell_channel_thread.manager.list_subshell()"
        expect(lab.run(f"bool({subshells})")).to_contain_text("True")


def test_a_kernel_without_the_package(lab):
    lab.open("bare.ipynb", kernel="bare")
    lab.show_sidebar()
    expect(lab.sidebar).to_contain_text("not installed in this kernel")
    lab.run("import sys\nsys.meta_path.pop(0)")
    lab.sidebar.get_by_role("button", name="Try again").click()
    expect(lab.section("Findings")).to_contain_text("Run a model")


def test_an_onnx_file_and_a_file_of_inputs_need_no_cell(lab):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        roots (float[batch, 3] x) => (float[batch, 3] y) { a = Abs(x) r = Log(a) y = Sqrt(r) }"""
    onnx.save(onnx.parser.parse_model(text), lab.server.folder / "roots.onnx")
    np.save(lab.server.folder / "my x.npy", np.full((2, 3), 0.5, "float32"))
    lab.open("files.ipynb")
    lab.show_sidebar()
    model = lab.section("Model")
    model.get_by_role("combobox", name="Model").select_option("roots.onnx")
    press(lab.sidebar, "Open the graph")
    expect(lab.graph).to_contain_text("Sqrt")
    press(model, "my x.npy")
    press(model, "Run")
    expect(lab.section("Findings")).to_contain_text("sqrt")
    model.get_by_label("Inputs").fill("")
    press(model, "example inputs")
    press(model, "Debug")
    expect(lab.section("Stepper").get_by_label("Position")).to_contain_text("Step 0: abs")
    expect(lab.section("Stepper")).to_contain_text("node Abs, line")
