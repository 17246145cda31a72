"""Every notebook runs from top to bottom, and shows what its text says."""

import functools
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = ROOT / "notebooks"
NAMES = sorted(x.name for x in NOTEBOOKS.glob("*.ipynb"))

every_notebook = pytest.mark.parametrize("name", NAMES)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@dataclass
class Run:
    cells: list
    folder: Path

    def shown(self, code):
        """All the output of the one cell that has this code."""
        (cell,) = [cell for cell in self.cells if code in cell.source]
        parts = (x.get("data") or {"": x.get("text") or x.evalue} for x in cell.outputs)
        return "\n".join(str(text) for part in parts for text in part.values())


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    """Runs a notebook once, in an empty folder."""

    @functools.cache
    def execute(name):
        # With no folders to search, no installed kernelspec can point at another Python.
        kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        kernel.kernel_spec.argv[0] = sys.executable
        notebook, folder = nbformat.read(NOTEBOOKS / name, 4), tmp_path_factory.mktemp("run")
        client = NotebookClient(notebook, km=kernel, timeout=300, allow_errors=True)
        return Run(code_cells(client.execute(cwd=folder, cleanup_kc=True)), folder)

    return execute


@every_notebook
def test_notebook_is_valid_and_saved_without_outputs(name):
    notebook = nbformat.read(NOTEBOOKS / name, 4)
    nbformat.validate(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(notebook))


@every_notebook
def test_notebook_fails_only_on_purpose_and_leaves_nothing(executed, name):
    run = executed(name)
    for cell in run.cells:
        errors = ["\n".join(x.traceback) for x in cell.outputs if x.output_type == "error"]
        tags = cell.metadata.get("tags", [])
        assert bool(errors) == ("raises-exception" in tags), errors
        warned = [x.text for x in cell.outputs if x.get("name") == "stderr" and "Warning" in x.text]
        assert bool(warned) == ("warns" in tags), warned
    assert list(run.folder.iterdir()) == []


SHOWN = {
    "01_tour.ipynb": {
        "ts.load(model)": ["57,316 parameters", "blocks.*.attn"],
        'scope.hook("*.attn")': ["keeps the output of blocks.0.attn"],
        "trace = scope.run(ids)": ["no findings", "softmax", "(2, 4, 15, 15)", "tensors (4)"],
        "trace.source(": ["softmax(-1)", "(2, 4, 15, 15)"],
        "trace.graph": ["4 \N{MULTIPLICATION SIGN} Block"],
        "trace.tensors[": ["(2, 15, 32) float32", "histogram"],
        "trace.show(": ["(2, 4, 15, 15) float32 on cpu: min 0, max 1"],
        "trace.attention(": ["4 heads, 15 queries by 15 keys"],
        "%tensorscope run": ["[broadcast] add", "15 meets 13", "at `unfold"],
        "debugger.goto": ["Step 1: unfold", "(2, 15, 32)", "(2, 13, 32, 3)"],
        "%tensorscope continue": ["Finished"],
        "%%tensorscope": ["[2, 15, 100]", "no findings"],
        "poisoned = ": ["[nonfinite] softmax in blocks.0.attn", "fully masked row"],
        "poisoned.value(": ["180 NaN"],
        "mended = ": ["no findings"],
    },
    "02_shape_bug.ipynb": {
        "photos = ": ["Expected size 44 but got size 45"],
        "%tensorscope why": ["cat in up.1", "45 / 2 was rounded down to 22", "in `down.1`", "by 8"],
        "crashed.lineage(": ["rounded down to 22", "from 22 to 44"],
        "crashed.reproducer(": ["F.max_pool2d(", "torch.cat("],
        "%%tensorscope": ["-0.", "[outer-broadcast] mul", "(4, 4, 120, 90)", "squeeze(1)"],
    },
    "03_nan_hunt.ipynb": {
        "model = Encoder(": ["True"],
        "half = ": ["0/0", "overflow, at `pow", "[absorbed-overflow] pow in norm", "Then `rsqrt`"],
        "half.plot()": ["float16 limit"],
        "half.value(": [" inf"],
        "diff = ": ["they agree"],
        "step.backward(": ["loss: 0.", "[nonfinite-gradient] sqrt", "8 NaN in (8, 8)"],
        '"nan", "status"': ["embed.weight", "nonfinite"],
    },
    "04_language_model.ipynb": {
        "trace.attention(": ["12 heads", ">dog<", "rebuilt"],
        "trace.show(": ["(1, 13, 768)", "</td><td>&#x27;The&#x27;</td>"],
        "expected = ": ["alone:   {' America': '9", "batched: {' of'"],
        '"*.wpe"': ["Leaving transformer.wpe"],
        "debugger.locals": ["0, 1, 1, 1, 1]", "13, 14, 15, 16]"],
        "wpe(positions)": ["{' America': '9"],
        "backwards=True": ["Leaving transformer.h.0.attn"],
        "output[0] * 0": ["{' the'"],
        "fixed = ": ["{' America': '9"],
    },
    "05_onnx.ipynb": {
        "export(ViT())": ["All keys matched"],
        "scope.graph": ["2 \N{MULTIPLICATION SIGN} Block"],
        "images)\ndiff": ["they diverge at blocks.0.attn", "(2, 6, 16, 8)", "(2, 4, 16, 12)"],
        "ts.convert(": ["class Attention", "reshape(2, 16, 3, 4, 12)"],
        "export(ViT(heads=6))": ["they agree"],
    },
    "06_training.ipynb": {
        "def train(": ["nan"],
        "except FloatingPointError": ["The loss is NaN", "[nonfinite] log"],
        "watch.plot(": ["grad_norm by layer"],
        "watch.history": ["head/max", "NaN"],
        "ts.open(": ["[nonfinite] log", "`1 - p` is 0"],
        "saved.tensors": [", 1.0)"],
        "final_loss = ": ["300 iterations", "no failure"],
    },
    "07_not_learning.ipynb": {
        "%%tensorscope --watch": [
            *("[probabilities-as-logits]", "[not-in-optimizer]", "[learning-rate-zero]"),
            "`model.hidden` is a plain list",
        ],
        "class Fixed": ["update_ratio by layer", "hidden.1"],
    },
}


@every_notebook
def test_notebook_shows_what_its_text_says(executed, name):
    run = executed(name)
    claims = [(code, text) for code, texts in SHOWN[name].items() for text in texts]
    assert [(code, text) for code, text in claims if text not in run.shown(code)] == []


def test_a_quick_replay_leaves_no_progress_bar(executed):
    assert "Replaying" not in executed("06_training.ipynb").shown("except FloatingPointError")


def test_the_tour_links_to_every_other_notebook():
    text = (NOTEBOOKS / NAMES[0]).read_text(encoding="utf-8")
    assert [name for name in NAMES[1:] if f"]({name})" not in text] == []


def test_binder_opens_the_tour_beside_the_sidebar():
    workspace = json.loads((ROOT / "binder/workspace.json").read_text())["data"]
    layout = workspace["layout-restorer:data"]
    assert ROOT / workspace[layout["main"]["current"]]["data"]["path"] == NOTEBOOKS / NAMES[0]
    plugin = (ROOT / "extension/src/plugin.tsx").read_text()
    assert f'sidebar.id = "{layout["left"]["current"]}"' in plugin
