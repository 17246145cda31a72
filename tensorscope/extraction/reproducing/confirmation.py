"""Runs a reproducer in a new process and, if it fails as it should, puts it in its folder."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tensorscope.errors import ReplayError, UsageError
from tensorscope.extraction.reproducing.planning import Reproducer
from tensorscope.extraction.reproducing.script import DATA_FILE, ReproducerScript
from tensorscope.record.notation import shortened

SCRIPT_FILE = "repro.py"
_SIGNED = "tensorscope.script"  # in the data's metadata: the hash of the script written with it


def check_free(folder: Path) -> None:
    """Only a reproducer that is just as it was written may be replaced."""
    if not _nearest(folder).is_dir():
        raise UsageError(f"{_nearest(folder)} is a file, so {folder} cannot be a folder.")
    there = [x for x in (folder / SCRIPT_FILE, folder / DATA_FILE) if os.path.lexists(x)]
    if there and not _is_untouched(folder):
        raise UsageError(
            f"{there[0]} is already there, and is your own or has been edited. Choose another "
            "folder, or remove it."
        )


def deliver(reproducer: Reproducer, folder: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=_nearest(folder), prefix=".") as name:
        staging = Path(name).resolve()
        write(reproducer.script, staging)
        _confirm(reproducer, staging / SCRIPT_FILE)
        check_free(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for file in (DATA_FILE, SCRIPT_FILE):
            os.replace(staging / file, folder / file)
    return folder / SCRIPT_FILE


def write(script: ReproducerScript, folder: Path) -> None:
    text = script.text.encode()
    (folder / SCRIPT_FILE).write_bytes(text)
    save_file(script.tensors, folder / DATA_FILE, {_SIGNED: hashlib.sha256(text).hexdigest()})
    # Safetensors makes a file that only its owner can read, and this one is for sending.
    (folder / DATA_FILE).chmod((folder / SCRIPT_FILE).stat().st_mode)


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


def _is_untouched(folder: Path) -> bool:
    try:
        with safe_open(folder / DATA_FILE, "pt") as data:
            signed = (data.metadata() or {}).get(_SIGNED)
        script = folder / SCRIPT_FILE
        if not os.path.lexists(script):
            return signed is not None
        return bool(signed == hashlib.sha256(script.read_bytes()).hexdigest())
    except (OSError, SafetensorError):
        return False


def _nearest(folder: Path) -> Path:
    """The folder or, until it is made, the nearest that exists above it."""
    return next(x for x in (folder, *folder.absolute().parents) if os.path.lexists(x))
