"""How long the hints of a 50,000-step trace take to show, in a real JupyterLab."""

from statistics import median

from benchmarks.graph import SET_UP, against
from tests.browser.lab import Lab, labs

ROUNDS, TARGET_MS = 3, 300
MODELS = """
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.first(x).relu()
        hidden = self.second(hidden)
        return (x + hidden).tanh()

def gate(x):
    weight = x.sigmoid()
    gated = weight * x
    return gated

def recurrent(x, layer=torch.nn.Linear(4, 4)):
    for _ in range(10_000):
        residual = x
        x = layer(x)
        x = gate(x)
        x = x + residual
        x = x.tanh()
    return x
"""
CASES = {"10,000 blocks": "torch.nn.Sequential(*[Block()] * 10_000)", "one long loop": "recurrent"}
# From switching them on to the frame after the one that has them. The kernel's work is included.
_TIMED = """async () => {
    const start = performance.now();
    void jupyterapp.commands.execute("tensorscope:shapes");
    do await new Promise(requestAnimationFrame); while (!document.querySelector(".tsh-hint"));
    await new Promise(requestAnimationFrame);
    return performance.now() - start;
}"""


def milliseconds(lab: Lab, model: str) -> float:
    lab.command("tensorscope:shapes")
    lab.run(f"trace = ts.trace({model}, torch.ones(4)); trace.findings;")
    lab.page.wait_for_timeout(2000)  # for the sidebar's own requests
    return float(lab.page.evaluate(_TIMED))


def main() -> None:
    with labs() as new_lab:
        lab = new_lab()
        lab.open("hints.ipynb")
        lab.run(SET_UP + MODELS)
        lab.show_sidebar()
        for title, model in CASES.items():
            took = median(milliseconds(lab, model) for _ in range(ROUNDS))
            print(f"Hints for 50,000 steps, {title}: {against(took, TARGET_MS, 'ms')}.")
    print(f"Medians of {ROUNDS}. Largest message: {max(lab.message_sizes):,} bytes.")


if __name__ == "__main__":
    main()
