"""A model's files, on the Hugging Face Hub or in a folder, and why they cannot be loaded."""

import json
import os
import pickle
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import errors
from safetensors import SafetensorError

from tensorscope.errors import LoadError, MissingFileError
from tensorscope.loading.files import UntrustedFileError, is_lfs_pointer
from tensorscope.loading.hub import CONFIG, HUB_CONFIGS
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import shortened

WEIGHT_FILES = tuple(
    f"{name}{index}"
    for name in ("model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
)


@dataclass(frozen=True)
class Repository:
    """One revision of a model on the Hub, or a saved model's folder.

    Attributes:
        name: What follows `hf:`.
        location: Its id on the Hub, or the folder's absolute path.
        revision: A branch, tag or commit. None for the default branch.
        subfolder: Where the model is within a repository on the Hub.
    """

    name: str
    location: str
    revision: str | None = None
    subfolder: str = ""

    @classmethod
    def named(cls, name: str) -> Self:
        """From what follows `hf:`, which is a folder or `OWNER/MODEL[/SUBFOLDER][@REVISION]`."""
        if os.path.isdir(path := os.path.expanduser(name)):
            return cls(name, os.path.abspath(path))
        if os.path.isfile(path):
            raise LoadError(f"{name} is a file. 'hf:' takes a name or a saved model's folder.")
        location, _, revision = name.partition("@")
        if not location:
            raise LoadError("Give a name after 'hf:', as in 'hf:distilbert/distilgpt2'.")
        if os.path.isdir(os.path.expanduser(location)):
            raise LoadError(f"{location} is a folder, which has no revision {revision!r}.")
        parts = location.rstrip("/").split("/")
        repository, subfolder = "/".join(parts[:2]), "/".join(parts[2:])
        if name.startswith((".", "~", "/")) or os.path.isabs(name) or os.path.isdir(repository):
            raise MissingFileError(
                f"There is no folder {name}. 'hf:' takes a name or a saved model's folder."
            )
        return cls(name, repository, revision or None, subfolder)

    @property
    def label(self) -> str:
        return f"hf:{self.name}"

    @property
    def is_folder(self) -> bool:
        return os.path.isabs(self.location)

    @property
    def arguments(self) -> str:
        """As code, for a call of another library's `from_pretrained`."""
        return ", ".join([repr(self.location), *(f"{k}={x!r}" for k, x in self._options.items())])

    @property
    def _options(self) -> dict[str, Any]:
        given = {"subfolder": self.subfolder, "revision": self.revision}
        return {key: x for key, x in given.items() if x}

    def load(self, kind: Any, trust: bool, **options: Any) -> Any:
        """What a class of transformers makes of these files."""
        return kind.from_pretrained(
            self.location, trust_remote_code=trust, **self._options, **options
        )

    def read(self, file: str) -> Any:
        """What a JSON file holds, or None if there is no such file."""
        if (path := self.path_of(file)) is None:
            return None
        try:
            return json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise LoadError(f"The {file} of {self.label} is not valid JSON: {error}") from error

    def path_of(self, file: str) -> Path | None:
        """Where the file is on this machine, once it is downloaded. None if there is none."""
        if self.is_folder:
            return path if (path := Path(self.location, file)).is_file() else None
        # The config is asked for first, which brings the cache's list of absent files up to date.
        if file != CONFIG and self._is_absent(file):
            return None
        try:
            return self._download(file)
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.LocalEntryNotFoundError, errors.RepositoryNotFoundError):
            if any(isinstance(self._cached(x), str) for x in HUB_CONFIGS):
                return None  # out of reach, so the cached copy is all that there is
            raise

    def why_withheld(self, files: Iterable[str], subject: str = "") -> str:
        """Why the Hub gave none of these files, unless that is because it has none.

        A file that is gated, or out of reach and not cached, looks absent to transformers.
        """
        for file in () if self.is_folder else filterfalse(self._is_absent, files):
            try:
                self._download(file)
                break
            except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
                # A mirror's 404 lacks the Hub's error code, and so comes as a failure to connect.
                answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
                if not (
                    isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code == 404
                ):
                    return self._refusal(error, subject)
        return ""

    def _download(self, file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(self.location, file, **self._options))

    def _cached(self, file: str) -> object:
        """A path, None if nothing is known, or a marker if the file is known to be absent."""
        file = posixpath.join(self.subfolder, file)
        return huggingface_hub.try_to_load_from_cache(self.location, file, revision=self.revision)

    def _is_absent(self, file: str) -> bool:
        return not isinstance(self._cached(file), str | None)

    @contextmanager
    def explaining(self, subject: str = "") -> Iterator[None]:
        """Turn whatever loading from it raises into a `LoadError` that names the cause."""
        try:
            yield
        except LoadError:
            raise
        except Exception as error:
            if "trust_remote_code=True" in message_of(error):
                raise UntrustedFileError(self.label, "runs its own code") from error
            reason = shortened(message_of(error) or type(error).__name__, 300)
            otherwise = f"{subject or self.label} could not be loaded. {reason}"
            raise LoadError(self._refusal(error) or otherwise) from error

    def _lfs_pointer(self) -> str:
        """A clone made without Git LFS has a few lines of text for each file of weights."""
        files = Path(self.location).glob("*model*") if self.is_folder else ()
        return min((x.name for x in files if is_lfs_pointer(x)), default="")

    def _refusal(self, error: BaseException | None, subject: str = "") -> str:
        """Why the Hub gave no file. transformers keeps the Hub's error as the cause of its own."""
        subject = subject or self.label
        match error:
            case None:
                return ""
            case errors.GatedRepoError():
                return (
                    f"{subject} is gated. Ask for access at https://huggingface.co/"
                    f"{self.location}, then log in with `hf auth login` or set HF_TOKEN."
                )
            case errors.RepositoryNotFoundError():
                return (
                    f"{self.label} was not found, on Hugging Face or as a folder. Check the name. "
                    "If the model is private, log in with `hf auth login` or set HF_TOKEN."
                )
            case errors.RevisionNotFoundError():
                return f"hf:{self.location} has no branch, tag or commit {self.revision!r}."
            case errors.HFValidationError() if not self.is_folder:
                return f"{self.label} is no folder, and no name of the form hf:OWNER/MODEL."
            case errors.HfHubHTTPError() if not isinstance(error, errors.EntryNotFoundError):
                said = shortened(error.server_message or error.response.reason_phrase, 200)
                return (
                    f"{subject} could not be downloaded. The server answered "
                    f"{error.response.status_code}: {said}"
                )
            case errors.LocalEntryNotFoundError() if huggingface_hub.is_offline_mode():
                return (
                    f"{subject} is not in the cache, and offline mode is on. Unset "
                    "HF_HUB_OFFLINE and start Python again, or give a saved model's folder."
                )
            case errors.LocalEntryNotFoundError():
                return self._refusal(error.__cause__, subject) or (
                    f"{subject} is not in the cache, and {huggingface_hub.constants.ENDPOINT} "
                    "cannot be reached. If this machine is offline, give a saved model's folder."
                )
            case SafetensorError() | pickle.UnpicklingError() if pointer := self._lfs_pointer():
                return f"The {pointer} of {self.label} is a Git LFS pointer. Run `git lfs pull`."
            case pickle.UnpicklingError():
                return (
                    f"The weights of {self.label} are damaged, or hold pickled objects that could "
                    "run code. transformers loads neither, even with trust."
                )
            case OSError() if re.search(r"file named.*model\.safetensors", message_of(error)):
                return self.why_withheld(WEIGHT_FILES) or (
                    f"{self.label} has no PyTorch weights in a model.safetensors or a "
                    "pytorch_model.bin. If it has an ONNX file, download that and give its path."
                )
        return self._refusal(error.__cause__, subject)
