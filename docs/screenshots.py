"""Takes the manual's pictures in a real JupyterLab: `python -m docs.screenshots`."""

from pathlib import Path

from playwright.sync_api import expect

from tests.browser.lab import Lab, labs

IMAGES = Path(__file__).parent / "images"
SHAPE_BUG = """
import torch
from torch import nn

class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.blocks = nn.Sequential(*(
            nn.TransformerEncoderLayer(16, 2)
            for _ in range(6)))
        self.conv = nn.Conv1d(16, 16, 1)
        self.head = nn.Linear(16, 4)

    def forward(self, ids):
        x = self.blocks(self.embed(ids))
        x = self.conv(x.transpose(1, 2))
        return self.head(x.relu())

model = Classifier()
ids = torch.randint(100, (2, 10))
"""
GPT2 = """
import tensorscope as ts
import torch, transformers
transformers.logging.disable_progress_bar()

name = "openai-community/gpt2"
scope = ts.load(f"hf:{name}")
ids = torch.arange(1000, 1048)[None]

dbg = scope.debug(ids)
dbg.break_at("*.h.3.attn:scaled*")
dbg.resume();
"""
TEXT = """
import tensorscope as ts
import transformers
transformers.logging.disable_progress_bar()

scope = ts.load("hf:distilbert/distilgpt2")
text = "The cat sat on the mat, and the dog sat on the"
"""


def main() -> None:
    with labs() as new_lab:
        for scene in (cause, attention, stepping):
            lab = new_lab(viewport={"width": 1720, "height": 980})
            lab.open(f"{scene.__name__}.ipynb")
            lab.command("application:close-other-tabs")
            lab.show_sidebar()
            scene(lab)
            lab.sidebar.locator(".tsp-sections").evaluate("x => x.scrollTo(0, 0)")
            lab.page.mouse.move(0, 0)
            lab.page.wait_for_timeout(3000)
            lab.page.screenshot(path=IMAGES / f"{scene.__name__}.png")
            lab.close()


def cause(lab: Lab) -> None:
    run_alone(lab, SHAPE_BUG)
    model = lab.section("Model")
    model.get_by_role("combobox", name="Model").select_option("model")
    model.get_by_role("button", name="ids").click()
    model.get_by_role("button", name="Run").click()
    lab.sidebar.get_by_role("button", name="Show in graph").click()
    lab.graph.get_by_label("Details", exact=True).get_by_role("button").first.click()
    close(lab, "Hooks", "Steps")
    widen_notebook(lab, by=115)  # for the hints at the ends of the lines
    lab.graph.get_by_role("button", name="Fit").click()


def attention(lab: Lab) -> None:
    run_alone(lab, TEXT)
    model = lab.section("Model")
    model.get_by_role("button", name="text The cat").click()
    model.get_by_role("button", name="Run").click()
    tensor = lab.section("Tensor")
    tensor.get_by_role("combobox", name="Attention").select_option(label="transformer.h.3.attn")
    tensor.get_by_role("button", name="Open in a tab").click()
    close(lab, "Hooks", "Findings", "Tensor")
    expect(lab.page.get_by_role("table", name="Largest elements")).to_be_visible()


def stepping(lab: Lab) -> None:
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    run_alone(lab, GPT2)
    close(lab, "Model", "Hooks", "Findings", "Steps")
    lab.section("Stepper").get_by_text("Module stack").click()
    lab.section("Tensor")
    lab.sidebar.get_by_role("button", name="Open the graph").click()
    expect(lab.graph.get_by_role("treeitem").first).to_be_attached()


def run_alone(lab: Lab, code: str) -> None:
    lab.run(code)
    lab.page.evaluate("jupyterapp.shell.currentWidget.model.sharedModel.deleteCell(0)")


def widen_notebook(lab: Lab, by: int) -> None:
    handle = lab.page.locator(".lm-DockPanel-handle:not(.lm-mod-hidden)")
    handle.hover()
    lab.page.mouse.down()
    box = handle.bounding_box()
    lab.page.mouse.move(box["x"] + by, box["y"] + box["height"] / 2)
    lab.page.mouse.up()


def close(lab: Lab, *sections: str) -> None:
    for name in sections:
        lab.section(name).locator("h3 > button").click()


if __name__ == "__main__":
    main()
