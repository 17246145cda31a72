"""Writes a script and its tensors, and never over anything that cannot be made again."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tensorscope.codegen.staging import nearest_existing, staged
from tensorscope.errors import UsageError
from tensorscope.record.notation import listed


@dataclass(frozen=True)
class GeneratedFiles:
    """The contents of a script and of the safetensors file that it loads."""

    source: str
    tensors: Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class OutputFolder:
    """Where generated files go. The tensors' file notes the script's hash, which shows an edit.

    Attributes:
        subject: What an error calls the files, such as "The reproducer".
    """

    path: Path
    script_name: str
    tensors_name: str
    subject: str

    def check_free(self) -> None:
        """Raises unless the files are absent, or are ours and nobody has changed them since."""
        if not os.path.isdir(nearest := nearest_existing(self.path)):
            raise UsageError(f"Cannot write to the folder {self.path}: {nearest} is a file.")
        files = self.path / self.script_name, self.path / self.tensors_name
        if (found := [x for x in files if os.path.lexists(x)]) and not _is_unchanged(*files):
            raise UsageError(
                f"{self.subject} would overwrite {listed(found)}, which you may have written or "
                "edited. Choose another folder, or move the files away."
            )

    def write(self, files: GeneratedFiles, verify: Callable[[Path], None] | None = None) -> Path:
        """Returns the script's path. `verify` gets the script first, and may raise to stop."""
        code = files.source.encode()
        with staged(self.path, self.subject) as staging:
            script, tensors = staging / self.script_name, staging / self.tensors_name
            script.write_bytes(code)
            try:
                save_file(dict(files.tensors), tensors, {self.script_name: _digest(code)})
            except KeyError as error:
                raise OSError(f"safetensors cannot store {error}") from error
            except SafetensorError as error:
                raise OSError(str(error)) from error
            tensors.chmod(script.stat().st_mode)  # safetensors lets only the owner read
            if verify:
                verify(script)
            self.check_free()
        return self.path / self.script_name


def _is_unchanged(script: Path, tensors: Path) -> bool:
    """Whoever saves trained weights over the file drops its note."""
    try:
        with safe_open(tensors, "pt") as file:
            return _digest(script.read_bytes()) in (file.metadata() or {}).values()
    except (OSError, SafetensorError):
        return False


def _digest(code: bytes) -> str:
    return hashlib.sha256(code).hexdigest()
