"""Writes files all or nothing: complete first, and only then in their folder."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tensorscope.errors import SaveError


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
    with ExitStack() as undo:
        for level in (*reversed(folder.parents), folder):
            if not level.is_dir():
                level.mkdir(exist_ok=True)
                undo.callback(level.rmdir)
        *others, last = sorted(os.listdir(source), reverse=True)
        for name in others:
            target = folder / name
            if target.is_file() or target.is_symlink():
                target.replace(backup / name)
                undo.callback(os.replace, backup / name, target)
            (source / name).replace(target)
            undo.callback(target.unlink)
        (source / last).replace(folder / last)
        undo.pop_all()
