"""Paths as people type them, and what a path says of its file."""

import os
from pathlib import Path

from tensorscope.errors import IN_PACKAGES, UsageError
from tensorscope.record.notation import shortened


def is_in_packages(file: str) -> bool:
    """Whether it lies among installed packages, on whichever machine it is from."""
    return IN_PACKAGES.search(file) is not None


def path_in_packages(file: str) -> str:
    """`einops/_backends.py` for an installed file, and "" for any other."""
    return IN_PACKAGES.split(file)[-1] if is_in_packages(file) else ""


def given_path(path: object, example: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not str(path) or "\0" in str(path):
        raise UsageError(f"Expected a path such as {example!r}, got {shortened(repr(path), 60)}.")
    return Path(os.path.expanduser(path))  # `Path.expanduser` raises for an unknown user


def file_to_write(path: object, example: str) -> Path:
    """`Path` drops the slash of "out/", which would make it the name of a file."""
    file = given_path(path, example)
    if str(path).endswith(("/", os.sep)):
        raise UsageError(f"{path} is a folder. Name a file, such as {file / example}.")
    return file
