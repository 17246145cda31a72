"""Writes files all or nothing: complete first, and only then in their folder."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorscope.errors import SaveError
from tensorscope.torch_compat.undo import UndoStack


@contextmanager
def staged(folder: Path, subject: str) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `folder` if the block ends without an error.

    Args:
        folder: Where the files belong. It is made if it is missing.
        subject: What an error calls the files, such as "The reproducer".

    Raises:
        SaveError: For any `OSError`, in the block too. No file or folder has then changed.
    """
    try:
        # On the folder's own file system, so that each move is atomic.
        with tempfile.TemporaryDirectory(dir=nearest_existing(folder), prefix=".") as name:
            new, old = Path(name, "new").resolve(), Path(name, "old")
            new.mkdir()
            old.mkdir()
            yield new
            _move_all(new, folder, old)
    except OSError as error:
        raise SaveError(
            f"{subject} could not be written to {folder}: {error.strerror or error}. Nothing "
            "there has changed."
        ) from error


def nearest_existing(path: Path) -> Path:
    """The path or, until it is made, the nearest that exists above it."""
    return next(x for x in (path, *path.absolute().parents) if os.path.lexists(x))


def _move_all(source: Path, folder: Path, backup: Path) -> None:
    """The move of the last file commits. Until then, an error or an interrupt undoes the rest."""
    *others, last = sorted(os.listdir(source), reverse=True)
    missing = [level for level in (folder, *folder.parents) if not os.path.lexists(level)]
    replaced = {x for x in others if os.path.isfile(folder / x) or os.path.islink(folder / x)}

    def roll_back() -> None:
        if not (source / last).exists():
            return
        for name in others:
            if os.path.lexists(backup / name):
                (backup / name).replace(folder / name)
            elif name not in replaced and not (source / name).exists():
                (folder / name).unlink(missing_ok=True)
        for level in missing:
            with suppress(OSError):
                level.rmdir()

    with UndoStack() as undo:
        undo.callback(roll_back)
        folder.mkdir(parents=True, exist_ok=True)
        for name in (*others, last):
            if name in replaced:
                (folder / name).replace(backup / name)
            (source / name).replace(folder / name)
