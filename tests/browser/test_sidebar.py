"""A whole debugging job in JupyterLab, by clicks.

The scenarios share a page and a kernel. The first finds a notebook that has not mentioned
Tensorscope, and the last shuts the kernel down.
"""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import press, settle

MODEL = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.mlp = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.mlp(self.attn(x).tanh())

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block(), Block()), nn.Linear(8, 2)

    def forward(self, x):
        print("going forward")
        x = self.blocks(x).transpose(1, 2)
        return self.head(x.relu())

net, square, wide = Net(), torch.randn(2, 8, 8), torch.randn(2, 5, 8)
"""
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def net(shared_lab):
    """The model is picked."""
    lab = shared_lab
    lab.forget()
    lab.run(MODEL)
    lab.section("Model").get_by_role("combobox", name="Model").select_option("net")
    settle(lab.page)
    return lab


def test_from_a_crash_to_its_cause(net):
    model, hooks = net.section("Model"), net.section("Hooks")
    hooks.get_by_label("Hook pattern").fill("*.atn")
    expect(hooks).to_contain_text("blocks.0.attn")  # as a near name
    expect(hooks.get_by_role("button", name="Hook", exact=True)).to_be_disabled()
    hooks.get_by_label("Hook pattern").fill("*.attn")
    expect(hooks.get_by_label("Matches").locator("li")).to_have_count(3)
    press(hooks, "Hook")
    press(model, "Run")
    expect(model.get_by_role("alert")).to_contain_text("needs an input for x")
    model.get_by_role("button", name="wide").click()
    press(model, "Run")

    findings = net.section("Findings")
    expect(findings).to_contain_text("matmul-inner-size")
    expect(findings.locator(".tsp-clash")).to_have_text(["5", "8"])
    expect(findings.get_by_label("Cause chain")).to_contain_text("transpose")
    expect(net.sidebar.get_by_label("Printed by the model")).to_have_text("going forward")
    findings.get_by_title("Go to this line").click()
    net.page.wait_for_function("getSelection().toString().includes('self.head(x.relu())')")
    findings.get_by_title("Go to the cause").click()
    net.page.wait_for_function("getSelection().toString().includes('transpose(1, 2)')")

    steps, tensor = net.section("Steps"), net.section("Tensor")
    steps.get_by_label("Filter steps").fill("tanh")
    expect(steps.get_by_role("row")).to_have_count(4)  # with the heading
    steps.get_by_role("row").last.click()
    expect(tensor).to_contain_text("tanh in blocks.2")
    steps.get_by_label("Filter steps").clear()
    tensor.get_by_label("Kept tensors").select_option("blocks.1.attn")
    expected = net.run("print(f'{net.blocks[1].attn(net.blocks[0](wide)).max():.4g}')")
    expect(expected).to_contain_text(re.compile(r"\d"))
    expect(tensor.locator("dd").nth(1)).to_have_text(expected.inner_text().strip())

    press(findings, "Show in graph")
    expect(net.graph).to_contain_text("transpose")
    press(hooks, "Remove the hook *.attn")
    expect(hooks.get_by_role("listitem")).to_have_count(0)


def test_buttons_keys_and_magics_move_one_debugger(net):
    model, stepper = net.section("Model"), net.section("Stepper")
    position = stepper.get_by_label("Position")
    model.get_by_label("Inputs").fill("square * 2")
    press(model, "Debug")
    expect(position).to_contain_text("Step 0: linear")
    press(stepper, "Step one op")
    expect(position).to_contain_text("Step 1: tanh")
    expect(stepper.locator("[aria-current=true]")).to_contain_text("self.attn(x).tanh()")
    net.page.keyboard.press("s")
    expect(position).to_contain_text("Step 2: linear")
    expect(stepper.get_by_label("Module stack").locator("li")).to_have_count(4)

    shown = net.run("%tensorscope step")
    expect(position).to_contain_text("Step 3: add")
    net.page.keyboard.press("Control+Alt+,")
    expect(position).to_contain_text("Step 2: linear")
    expect(shown).to_contain_text("Step 3: add")

    stepper.get_by_label("Breakpoint pattern").fill("blocks.2.mlp")
    press(stepper, "Break")
    press(stepper, "Continue")
    expect(position).to_contain_text("Leaving blocks.2.mlp")
    expect(net.run("%tensorscope break")).to_contain_text("Breakpoint 1 at blocks.2.mlp")
    net.command("tensorscope:resume")
    expect(position).to_contain_text("Finished")


def test_only_a_run_that_was_fully_checked_is_green(net):
    model, findings = net.section("Model"), net.section("Findings")
    model.get_by_label("Inputs").fill("square")
    press(model, "Run")
    expect(findings.locator(".tsp-good")).to_have_text("no findings")
    press(model, "Debug")
    expect(findings.locator(".tsp-badge")).to_have_text("not fully checked (paused)")
    press(net.section("Stepper"), "Stop debugging")
    expect(findings.locator(".tsp-badge")).to_have_text("not fully checked (stopped)")
    press(model, "Run")
    expect(findings.locator(".tsp-good")).to_have_text("no findings")

    net.run("import time\ndef sleep(*_): print('asleep', flush=True); time.sleep(600)")
    net.run("net.head.register_forward_hook(sleep);")
    press(model, "Run")
    expect(findings.locator(".tsp-badge")).to_have_text("in progress")
    expect(net.sidebar.get_by_label("Printed by the model")).to_contain_text("asleep")
    net.sidebar.get_by_role("button", name="Interrupt").click()
    expect(model.get_by_role("alert")).to_have_text("Interrupted.")
    inline = net.run("from tensorscope.jupyter.current import current\ncurrent.trace")
    for view in (findings, inline.locator(".tsp-live")):
        expect(view.locator(".tsp-incomplete")).to_have_text("not fully checked (interrupted)")
        expect(view.locator(".tsp-gap")).to_contain_text("KeyboardInterrupt")
        expect(view.locator(".tsp-good")).to_have_count(0)
        expect(view).not_to_contain_text("No check has failed")


def test_names_stay_text(shared_lab):
    lab = shared_lab
    lab.forget()
    inline = lab.run(f"""
import torch, tensorscope as ts
model = torch.nn.Sequential()
model.add_module({HOSTILE!r}, type({HOSTILE!r}, (torch.nn.Linear,), {{}})(3, 3))
model.add_module({HOSTILE * 2!r}, torch.nn.Linear(4, 3))
scope = ts.load(model)
scope.hook({HOSTILE!r})
dbg = scope.debug(torch.ones(2, 3))  # {HOSTILE}
dbg.resume()""")
    for name in ("Hooks", "Stepper", "Findings", "Steps", "Tensor"):
        expect(lab.section(name)).to_contain_text(HOSTILE)
    for name in ("Stepper", "Findings", "Steps", "Graph"):
        press(inline, name)
        expect(inline.locator(".tsp-live")).to_contain_text("<img src=x")
    expect(lab.page.locator("img[src=x]")).to_have_count(0)


def test_comparing_and_extracting(net):
    net.run("import copy\nother = copy.deepcopy(net)\nother.blocks[1].mlp.weight.data += 1")
    model, compare = net.section("Model"), net.section("Compare")
    model.get_by_label("Inputs").fill("square")
    press(model, "Run")
    compare.get_by_label("Candidate").select_option("other")
    press(compare.locator("form"), "Compare")
    expect(compare).to_contain_text("they diverge")
    expect(compare.locator(".tsp-line")).to_contain_text("blocks.1.mlp")
    expect(model.get_by_role("combobox", name="Model")).to_have_value("net")
    press(compare, "Show in graph")
    differences = net.page.locator("#tensorscope-differences")
    expect(differences).to_contain_text("mlp")
    expect(differences.get_by_role("img", name="relative error: from")).to_be_visible()

    compare.get_by_label("Target error").fill("small")
    press(compare, "Bisect")
    expect(compare).to_contain_text("The target is a relative error")
    compare.get_by_label("Target error").fill("1e-3")
    press(compare, "Bisect")
    plan = compare.get_by_role("group", name="Plan")
    expect(plan).to_contain_text("leave 1 module as in the reference")
    expect(plan.get_by_role("listitem")).to_contain_text(["blocks.1.mlp"])
    expect(plan.locator("svg path")).to_be_visible()

    model.get_by_label("Inputs").fill("wide")
    press(model, "Run")
    findings = net.section("Findings")
    press(findings, "Extract")
    expect(findings.get_by_role("status")).to_contain_text("The variable fn")
    expect(net.run("print(fn(wide).shape)")).to_contain_text("[2, 8, 5]")
    press(findings, "Write a reproducer")
    findings.get_by_role("button", name="repro.py").click()
    expect(net.page.locator(".jp-FileEditor")).to_contain_text("transpose")


def test_a_profile_from_its_totals_to_a_module_a_line_and_the_graph(net):
    section = net.section("Profile")
    section.get_by_label("Inputs to profile").fill("square, repeats=1")
    section.get_by_label("backward").check()
    section.get_by_label("Inputs to profile").press("Enter")
    expect(section).to_contain_text("Profile of net: Net")
    expect(section).to_contain_text("12.8 kFLOPs")  # 2 * 16 * (6 * 64 + 16)
    expect(section.get_by_label("Memory over the pass")).to_contain_text("The peak is in")
    section.get_by_label("Measure").select_option("flops")
    rows = section.get_by_label("Costs").locator("li")
    expect(rows.locator(".tsp-amount")).to_have_text(["12.3 k", "512"])
    press(rows, "blocks")
    expect(rows.locator(".tsp-amount")).to_have_text(["4.1 k"] * 3)
    section.get_by_label("Rows").select_option("lines")
    expect(rows.first).to_contain_text("return x + self.mlp(")
    press(section, "Show in graph")
    expect(net.page.locator("#tensorscope-costs").get_by_label("Colour by")).to_have_value(
        "seconds"
    )
    expect(net.run("p = %tensorscope current profile\np.flops")).to_contain_text("12800")
    net.run("net.head = nn.Linear(8, 3)")
    expect(section).to_contain_text("Out of date.")


def test_inline_views_share_the_selection_and_outlive_their_kernel(net):
    inline = net.run("import tensorscope as ts\ntrace = ts.trace(net, wide)\ntrace")
    expect(inline.get_by_label("Cause chain")).to_contain_text("transpose")
    press(inline, "Steps")
    inline.get_by_role("row").filter(has_text="transpose").click()
    expect(inline.get_by_role("group", name="Tensor")).to_contain_text("(2, 8, 5)")
    expect(net.section("Steps").get_by_role("row", selected=True)).to_contain_text("transpose")
    expect(inline.locator(".tsp-saved")).to_be_hidden()
    expect(net.run("%tensorscope graph").locator("svg").first).to_be_visible()
    paused = net.run("dbg = ts.load(net).debug(square)\ndbg")
    expect(paused.get_by_label("Position")).to_contain_text("Step 0")
    expect(net.run("dbg.resume()").get_by_label("Position")).to_contain_text("Finished")
    expect(paused.locator(".tsp-saved")).to_be_visible()
    expect(paused.locator(".tsp-saved")).to_contain_text("Step 0")

    net.command("docmanager:save")
    net.close()
    expect(inline.locator(".tsp-saved")).to_be_visible()
    net.reload()
    expect(inline.locator(".tsp-saved")).to_be_visible()
    expect(inline.locator(".tsp-saved")).to_contain_text("matmul-inner-size")
