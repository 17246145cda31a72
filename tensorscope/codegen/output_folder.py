"""Writes a conversion's two files, and never over anything that cannot be made again."""

import hashlib
import tempfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tensorscope.errors import LoadError, UsageError
from tensorscope.onnx.convert.source import WEIGHTS, Converted

CODE = "model.py"


def check_free(folder: Path) -> None:
    """Raises unless the files are absent, or are a conversion that nobody has changed since."""
    code, weights = folder / CODE, folder / WEIGHTS
    if code.is_file() and _noted_digest(weights) == _digest(code.read_bytes()):
        return
    if found := [str(path) for path in (code, weights) if path.exists() or path.is_symlink()]:
        raise UsageError(
            f"Converting would overwrite {' and '.join(found)}, which may hold your own work. "
            "Choose another folder, or move the files away."
        )


def write(converted: Converted, folder: Path) -> Path:
    """Both files are complete before either takes its place."""
    code = converted.source.encode()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".converting-") as scratch:
        new_code, new_weights = Path(scratch, CODE), Path(scratch, WEIGHTS)
        new_code.write_bytes(code)
        try:
            save_file(dict(converted.state), new_weights, {CODE: _digest(code)})
        except (SafetensorError, KeyError) as error:
            raise LoadError(f"safetensors could not store the weights: {error}") from error
        new_weights.chmod(new_code.stat().st_mode)  # safetensors lets only the owner read
        new_weights.replace(folder / WEIGHTS)
        return new_code.replace(folder / CODE)


def _digest(code: bytes) -> str:
    return hashlib.sha256(code).hexdigest()


def _noted_digest(weights: Path) -> str | None:
    """Whoever saves trained weights over the file drops this note."""
    try:
        with safe_open(weights, "pt") as file:
            return (file.metadata() or {}).get(CODE)
    except (OSError, SafetensorError):
        return None
