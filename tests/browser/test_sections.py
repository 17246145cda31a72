"""The Training and Tensor sections, and the probe. The scenarios share a page and a kernel."""

import time

import nbformat
from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=alert(1)>"
SETUP = f"""
import os, time, torch, tensorscope as ts
from torch import nn

net = nn.Sequential()
net.add_module("{HOSTILE}", nn.Linear(4, 4))
net.add_module("head", nn.Linear(4, 1))
flip, x = nn.Sequential(nn.Softmax(1)), torch.randn(3, 5)

def train(count, rate=0.01, bad=None):
    optimizer = torch.optim.SGD(net.parameters(), rate)
    for iteration in range(count):
        loss = net(torch.randn(8, 4)).square().mean()
        optimizer.zero_grad()
        (loss - 1e9 * (iteration == bad)).sqrt().backward()
        optimizer.step()

def wait(name):
    while not os.path.exists(name):
        time.sleep(0.05)
"""
TOKENS = """
import torch, tensorscope as ts
from torch import nn
from tensorscope.session.run import Run

Run.tokenizer = lambda run: ["<img src=x>", "cat", "sat"]

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.attn = nn.Embedding(3, 8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.conv = nn.Conv2d(3, 5, 3)

    def forward(self, ids, photo):
        x = self.words(ids)
        return self.attn(x, x, x)[0], self.conv(photo)

scope = ts.load(Net())
scope.hook("conv")
trace = scope.run(torch.tensor([[1, 2, 0], [2, 2, 1]]), torch.rand(1, 3, 20, 20))
"""


def save(lab):
    lab.activate("shared.ipynb")
    lab.command("docmanager:save")
    return nbformat.read(lab.server.folder / "shared.ipynb", 4)


def test_a_watch_is_followed_through_reloads_to_its_end(shared_lab):
    lab, folder = shared_lab, shared_lab.server.folder
    lab.run(SETUP)
    expect(lab.section("Training")).to_contain_text("%%tensorscope --watch")
    lab.run("def mark(result): os.path.exists('b') and open('ended', 'w').close()")
    lab.run("get_ipython().events.register('post_run_cell', mark)")
    loop = "train(5)\nwait('a')\ntrain(7)\nwait('b')\ntrain(9, bad=2)"
    inline = lab.start(f"%%tensorscope --watch\n{loop}").locator(".tsp-watch")
    views = inline, lab.sidebar.get_by_role("region", name="Training")
    for view in views:
        expect(view).to_contain_text("5 iterations")
        expect(view.get_by_role("status")).to_have_text("running")
        expect(view.get_by_label("By layer")).to_contain_text(HOSTILE)
    assert "still running at" in save(lab).cells[-1].outputs[0].data["text/html"]

    lab.reload()  # no request is answered until the cell ends
    (folder / "a").touch()
    for view in views:
        expect(view).to_contain_text("12 iterations")
        expect(view.get_by_role("status")).to_have_text("running")

    address = lab.page.url
    lab.page.goto("about:blank")
    (folder / "b").touch()
    deadline = time.monotonic() + 120
    while not (folder / "ended").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    lab.page.goto(address)
    for view in views:
        expect(view.get_by_role("status")).to_have_text("failed")
        expect(view).to_contain_text("failed at iteration 14")
        expect(view.get_by_label("Findings of the watch")).to_contain_text("sqrt")
        expect(view.get_by_label("loss", exact=True)).to_contain_text("NaN")
    assert "failed at iteration 14" in save(lab).cells[-1].outputs[0].data["text/html"]
    inline.get_by_title("Go to this line").click()
    lab.page.wait_for_function("getSelection().toString().includes('sqrt().backward()')")
    lab.section("Training").get_by_role("button", name="Explore the bad iteration").click()
    expect(lab.section("Findings")).to_contain_text("net, iteration 14")


def test_each_watch_keeps_its_output_and_the_sidebar_says_whose_it_shows(shared_lab):
    lab, training = shared_lab, shared_lab.section("Training")
    lab.run(SETUP)
    both = "for rate in (0, 0.01):\n    with ts.load(net).watch():\n        train(40, rate)"
    outputs = lab.run(both).locator(".tsp-watch")
    expect(outputs.first).to_contain_text("learning-rate-zero")
    expect(outputs.last.locator(".tsp-badge")).to_have_text(["no failure"])
    expect(training.locator("h3")).to_contain_text("no failure")
    expect(training).to_contain_text("watch = %tensorscope current watch")
    outputs.last.locator(".tsp-plot").first.hover(position={"x": 1, "y": 9})
    expect(outputs.last.locator(".tsp-foot").first).to_have_text("at 0")
    lab.run("ts.load(flip);")
    expect(training.locator("h3")).to_contain_text("out of date")
    expect(training).to_contain_text("The model is now Sequential (flip).")
    training.get_by_label("Watch", exact=True).select_option(index=1)
    expect(training).to_contain_text("learning-rate-zero")


def test_a_probe_from_the_sidebar(shared_lab):
    lab, model = shared_lab, shared_lab.section("Model")
    lab.run(SETUP + "ts.load(flip);")
    expect(model.get_by_role("combobox", name="Model")).to_have_value("flip")
    model.get_by_label("Inputs").fill("x")
    model.get_by_text("Probe for silent bugs").click()
    model.get_by_label("Causal axis").fill("last")
    model.get_by_label("Causal axis").press("Enter")
    expect(model.get_by_role("alert")).to_contain_text("The causal axis is a number")
    model.get_by_label("Causal axis").fill("1")
    model.get_by_role("button", name="Probe", exact=True).click()
    expect(lab.section("Findings")).to_contain_text("future-leak")
    expect(lab.section("Findings")).to_contain_text("determinism, batch leaks and causality")
    expect(model).to_contain_text("probe = %tensorscope current trace")
    named = lab.run("probe = %tensorscope current trace\nlist(probe.findings.check)")
    expect(named).to_contain_text("['future-leak']")


def test_attention_tokens_and_feature_maps(shared_lab):
    lab = shared_lab
    lab.run(TOKENS)
    tensor = lab.section("Tensor")
    tensor.get_by_role("combobox", name="Attention").select_option(label="attn")
    weights = tensor.get_by_role("group", name="Attention weights")
    rows = weights.get_by_label("Tokens of the rows").locator("span")
    expect(rows).to_have_text(["cat", "sat", "<img src=x>"])
    weights.get_by_role("button", name="Head 1").click()
    weights.get_by_role("slider").fill("1")
    expect(rows).to_have_text(["sat", "sat", "cat"])
    weights.locator("canvas").press("ArrowDown")
    expect(weights.get_by_role("status")).to_contain_text("[1, 1, 0, 0] = ")
    expect(weights.get_by_role("status")).to_contain_text("at sat → sat")
    expect(tensor.get_by_role("table", name="Largest elements")).to_contain_text("token")

    tensor.get_by_role("combobox", name="Kept tensors").select_option("conv")
    expect(tensor.get_by_role("img", name="channels 0 to 4 of 5")).to_be_visible()
    expect(weights).to_have_count(0)


def test_a_watch_whose_kernel_has_died_is_not_shown_as_running(shared_lab):
    lab = shared_lab
    lab.run(SETUP)
    dying = lab.start("%%tensorscope --watch\ntrain(3)\nwait('end')\nos._exit(1)")
    inline = dying.locator(".tsp-watch")
    expect(inline).to_contain_text("3 iterations")
    (lab.server.folder / "end").touch()
    expect(inline.locator(".tsp-status")).to_have_text("was running")
    expect(inline).to_contain_text("how it ended is not known")
    lab.await_kernel()  # shutting it down in mid-restart makes the page log errors
