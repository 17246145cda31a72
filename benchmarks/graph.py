"""How long the graph explorer takes in a real JupyterLab, and how large its messages are."""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.markdown import print_header, print_row
from tests.browser.lab import Lab, labs

EXPAND_TARGET_MS, MESSAGE_TARGET_KB = 300, 1000

SET_UP = f"""
import sys; sys.path.append({str(Path(__file__).parents[1])!r})
import torch, tensorscope as ts
from benchmarks import workloads
torch.set_grad_enabled(False)
"""
LONG = """
from tests.graph.models import Block  # five ops and six parameters
model, x = torch.nn.Sequential(*(Block() for _ in range(10_000))), torch.ones(4)
"""
# The code that makes a model, the target for its first graph, and the boxes to expand in turn.
CASES = {
    "GPT-2, 1x128": ("model, x = workloads.gpt2()", 1000, ["12 ", "h.3,", "attn,"]),
    "50,000 steps": (LONG, 3000, ["10,000 ", "2,500 ", "50 ", "0,"]),
}

# Timed in the page, up to the frame after the one in which the boxes came.
_TIMED = """async (label) => {
    const boxes = () => [...document.querySelectorAll("#tensorscope-graph [role=treeitem]")];
    const [count, start] = [boxes().length, performance.now()];
    const box = boxes().find((x) => x.ariaLabel.startsWith(label));
    if (!label) void jupyterapp.commands.execute("tensorscope:graph");
    else box.querySelector(".tsg-toggle").dispatchEvent(new MouseEvent("click"));
    do await new Promise(requestAnimationFrame); while (boxes().length === count);
    await new Promise(requestAnimationFrame);
    return performance.now() - start;
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("a median needs at least one round")
    print(f"Medians of {rounds} rounds, each with a new page, kernel and layout worker.\n")
    print_header(["trace", "first graph", "slowest expansion", "largest message"])
    with labs() as new_lab:
        for title, (code, target, labels) in CASES.items():
            results = [one_round(new_lab(), code, labels) for _ in range(rounds)]
            first, expansion, size = map(median, zip(*results, strict=True))
            times = against(first, target, "ms"), against(expansion, EXPAND_TARGET_MS, "ms")
            print_row([title, *times, against(size, MESSAGE_TARGET_KB, "kB")])


def one_round(lab: Lab, code: str, labels: list[str]) -> tuple[float, ...]:
    """The first graph includes building it, and fetching and starting the layout worker."""
    lab.open("graph.ipynb")
    lab.run(f"{SET_UP}{code}\ntrace = ts.trace(model.eval(), x)")
    first, *expansions = (lab.page.evaluate(_TIMED, label) for label in ["", *labels])
    lab.close()
    lab.page.close()
    (lab.server.folder / "graph.ipynb").unlink()
    return first, max(expansions), max(lab.message_sizes) / 1000


def against(value: float, target: int, unit: str) -> str:
    return f"{value:,.0f} {unit}" + (f" (**misses** {target:,} {unit})" if value > target else "")


if __name__ == "__main__":
    main()
