"""The public surface is a promise, so a change to it has to show in docs/api.md."""

import runpy
import subprocess
import sys
from pathlib import Path

import tensorscope as ts

ROOT = Path(__file__).parents[1]


def test_the_page_lists_every_name_and_signature():
    page = runpy.run_path(str(ROOT / "docs/generate_api.py"))["page"]
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == "\n\n".join(page()) + "\n"


def test_every_name_in_the_stub_exists():
    assert {"Trace", "load", "tap", "UsageError"} < set(ts.__all__)
    assert [getattr(ts, name).__name__ for name in ts.__all__] == dir(ts)


def test_the_import_brings_in_no_large_package():
    script = """
import sys, tensorscope
print({"IPython", "numpy", "pandas", "torch"} & {*sys.modules})
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_trace_imports_no_notebook_plotting_or_onnx_package():
    script = """
import sys, torch, tensorscope as ts
assert "pandas" not in sys.modules
trace = ts.trace(torch.nn.Linear(2, 2), torch.ones(3))
trace.report(), trace.findings, trace.graph
print({"IPython", "ipywidgets", "matplotlib", "onnx", "PIL", "plotly"} & {*sys.modules})
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
