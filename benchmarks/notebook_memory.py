"""The peak memory of each notebook's kernel and of an idle JupyterLab, against Binder's limit.

Run it with the Python of Binder's environment. It fails if a notebook does, or needs too much.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import psutil
from nbclient import NotebookClient

from benchmarks.markdown import print_header, print_row

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
LIMIT_MB = 2000
PEAK = "import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)"


def main() -> None:
    server = server_megabytes()
    print_header(["notebook", "kernel's peak", f"with JupyterLab's {server:.0f} MB"])
    totals = []
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        peak = kernel_megabytes(path)
        totals.append(peak + server)
        print_row([path.stem, f"{peak:,.0f} MB", f"{totals[-1]:,.0f} MB"])
    if max(totals) > LIMIT_MB:
        sys.exit(f"A notebook needs more than {LIMIT_MB:,} MB.")


def kernel_megabytes(path: Path) -> float:
    """Its models are downloaded anew, as they are in each session on Binder."""
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(PEAK))
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"HF_HUB_CACHE": os.path.join(folder, "hub")}
        NotebookClient(notebook).execute(cwd=folder, env=environment)
    return int(notebook.cells[-1].outputs[-1].text) / 1e6


def server_megabytes() -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", folder]
        environment = os.environ | {"JUPYTER_RUNTIME_DIR": folder}
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None and not any(Path(folder).glob("jpserver-*.json")):
                    time.sleep(0.2)
                return psutil.Process(server.pid).memory_info().rss / 1e6
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
