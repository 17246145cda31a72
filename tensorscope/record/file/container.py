"""The ZIP archive of a trace: written whole or not at all, and recognised before it is read."""

import itertools
import json
import os
import secrets
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorscope.errors import LoadError, MissingFileError, SaveError, UsageError
from tensorscope.record.notation import bytes_text, shortened
from tensorscope.record.paths import given_path

FORMAT, VERSION, SUFFIX = "tensorscope-trace", 1, ".tscope"
HEADER = "tensorscope.json"
MAX_JSON = 2 << 30  # bytes; several times what the most steps of a trace take
_FIRST_NAME = slice(30, 30 + len(HEADER))  # where ZIP puts the name of the first member


def file_path(path: str | os.PathLike[str]) -> Path:
    return given_path(path, f"run{SUFFIX}")


def unused_path(directory: Path, stem: str) -> Path:
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (directory / f"{name}{SUFFIX}" for name in names)
    return next(path for path in paths if not os.path.lexists(path))


def require_writable(directory: Path) -> None:
    """Now, and not after a day of training."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"A watch cannot save in {directory}: {reason}.") from error


@contextmanager
def new_archive(path: Path, header: dict[str, Any]) -> Iterator[zipfile.ZipFile]:
    """An archive that takes the place of `path` once the block has filled it."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.partial")
    new_folders = [folder for folder in target.parents if not os.path.lexists(folder)]
    try:
        if target.exists() and not target.is_file():
            example = f"{path / 'run'}{SUFFIX}" if target.is_dir() else f"run{SUFFIX}"
            raise SaveError(f"{path} is not a file. Give a file's name, such as {example}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_STORED) as archive:
                archive.writestr(HEADER, _text({"format": FORMAT, "version": VERSION} | header))
                yield archive
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except SaveError:
        raise
    except OSError as error:
        raise SaveError(
            f"The trace could not be saved as {path}: {error.strerror or error}. Nothing there "
            "has changed, and the trace can still be saved elsewhere."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
        for folder in new_folders:
            with suppress(OSError):  # it stays if the trace, or another rank's, is in it
                folder.rmdir()


def write_json(archive: zipfile.ZipFile, member: str, document: object) -> None:
    archive.writestr(member, _text(document), zipfile.ZIP_DEFLATED, compresslevel=1)


class Container:
    """An open file. It stays readable if another is saved under its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        _recognise(path)
        with self.reading():
            self.archive = zipfile.ZipFile(path)
            self.header: dict[str, Any] = self.json(HEADER)
            version = self.header["version"]
            if self.header["format"] != FORMAT or type(version) is not int or version < 1:
                raise ValueError("its header names no format and version")
        if version > VERSION:
            raise LoadError(
                f"{path} has format version {version}, and this Tensorscope reads up to version "
                f"{VERSION}. Upgrade Tensorscope to open it."
            )

    def json(self, member: str) -> Any:
        if (size := self.archive.getinfo(member).file_size) > MAX_JSON:
            raise ValueError(f"{member} claims {bytes_text(size)}, more than any trace needs")
        return json.loads(self.archive.read(member))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Damage can surface as nearly any exception: from zipfile, zlib, json or torch."""
        try:
            yield
        except LoadError:
            raise
        except Exception as error:
            reason = shortened(str(error), 200) or type(error).__name__
            if reason == "File is not a zip file":
                reason = "its end is missing"
            raise LoadError(
                f"{self.path} is a damaged trace: {reason}. Copy it or save it again."
            ) from error


def _recognise(path: Path) -> None:
    try:
        if path.exists() and not path.is_file():
            raise LoadError(f"{path} is not a file. Give the file that trace.save wrote.")
        with path.open("rb") as file:
            start = file.read(_FIRST_NAME.stop)
        if start[_FIRST_NAME] == HEADER.encode() or _was_repacked(path):
            return
    except FileNotFoundError:
        raise MissingFileError(f"There is no file {path}.") from None
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from error
    if len(start) < _FIRST_NAME.stop and b"PK\x03\x04".startswith(start[:4]):
        state = "a damaged trace: its end is missing" if start else "empty"
        raise LoadError(f"{path} is {state}. Copy it or save it again.")
    raise LoadError(
        f"{path} is not a Tensorscope trace. ts.open takes what trace.save wrote, and ts.load "
        "takes a model."
    )


def _was_repacked(path: Path) -> bool:
    """Another ZIP tool may have put the members in another order."""
    try:
        with zipfile.ZipFile(path) as archive:
            return HEADER in archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


def _text(document: object) -> str:
    return json.dumps(document, allow_nan=False, separators=(",", ":"))
