"""Runs a reproducer in a new process and, if it fails as it should, puts it in its folder."""

import functools
import subprocess
import sys
from pathlib import Path

from tensorscope.codegen.output_folder import OutputFolder
from tensorscope.errors import ReplayError
from tensorscope.extraction.reproducing.planning import Reproducer
from tensorscope.extraction.reproducing.script import DATA_FILE, SCRIPT_FILE
from tensorscope.record.notation import shortened


def reproducer_folder(path: Path) -> OutputFolder:
    return OutputFolder(path, SCRIPT_FILE, DATA_FILE, "The reproducer")


def write_confirmed(reproducer: Reproducer, folder: OutputFolder) -> Path:
    return folder.write(reproducer.files, functools.partial(_confirm, reproducer))


def _confirm(reproducer: Reproducer, script: Path) -> None:
    run = subprocess.run(
        [sys.executable, "-X", "utf8", script],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if run.returncode == 0 or not reproducer.failure.search(run.stderr):
        last = shortened("".join(run.stderr.strip().splitlines()[-1:]), 300)
        outcome = f"failed in another way ({last})" if run.returncode else "did not fail"
        raise ReplayError(
            f"In a new process the script {outcome}, so nothing was written. The failure needs "
            "more than these ops and tensors, such as a global setting or an object of yours."
        )
