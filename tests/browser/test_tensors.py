"""Tokens, attention and pictures in the sidebar."""

from playwright.sync_api import expect

MODEL = """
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


def test_attention_tokens_and_feature_maps(lab):
    lab.open("tensors.ipynb")
    lab.run(MODEL)
    lab.show_sidebar()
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
