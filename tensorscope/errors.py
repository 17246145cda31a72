"""The errors and the warning that Tensorscope raises. The model's own errors are never wrapped."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from sys import _getframe
from types import FrameType

_PACKAGE = str(Path(__file__).parent)
_NODES_LISTED = 3
# The last two hold the code that Hugging Face's libraries download with a model.
IN_PACKAGES = re.compile(r"[/\\](?:(?:site|dist)-packages|(?:transformers|diffusers)_modules)[/\\]")


class TensorscopeError(Exception):
    """The base of every error that Tensorscope itself raises."""


class UsageError(TensorscopeError, ValueError):
    """An argument makes no sense, or the object cannot do that in its present state."""


class LoadError(TensorscopeError, ValueError):
    """A model could not be loaded, or not onto that device or dtype."""


class UnsupportedError(LoadError):
    """An ONNX model has nodes that cannot be written as PyTorch. `nodes` has them by operator."""

    def __init__(self, nodes: Mapping[str, Sequence[str]]) -> None:
        super().__init__(nodes)
        self.nodes = nodes

    def __str__(self) -> str:
        lines = ["The model cannot be run as PyTorch. These operators are not supported:"]
        for variant, names in self.nodes.items():
            more = len(names) - _NODES_LISTED
            listed = ", ".join(map(repr, names[:_NODES_LISTED]))
            lines.append(f"  {variant}: {listed}" + (f" and {more} more" if more > 0 else ""))
        return "\n".join([*lines, "Register each with ts.operator, or export the model anew."])


class SaveError(TensorscopeError, OSError):
    """A file could not be written. Whatever had its name is as it was."""


class HookError(TensorscopeError, RuntimeError):
    """A callback failed. Its own exception is the `__cause__`."""


class ReplayError(TensorscopeError, RuntimeError):
    """The run cannot be repeated faithfully, so no value from a replay is given."""


class Refused(BaseException):
    """Ends a replay from inside the model, whose `except Exception` cannot catch it. The user gets
    it as a `ReplayError`."""


class NonFiniteError(TensorscopeError, FloatingPointError):
    """A watch met a NaN or inf in the loss or a gradient, and kept it from the weights."""


class TensorscopeWarning(UserWarning):
    """Something that was asked for did not happen, such as a hook that never fired."""


class MissingFileError(LoadError, FileNotFoundError):
    """A model's path leads nowhere."""


class NotApplicableError(UsageError, AttributeError):
    """This kind of model has no such member. `hasattr` and variable inspectors understand it."""


class MissingKeyError(UsageError, KeyError):
    """A look-up by name found nothing."""

    __str__ = Exception.__str__  # KeyError would put the whole message in quotes


def warn(message: str) -> None:
    """Issue a `TensorscopeWarning` at the user's line, however deep the caller is."""
    level = 1
    frame: FrameType | None = _getframe()
    while frame and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__") == "contextlib"
        or (frame.f_back and IN_PACKAGES.search(frame.f_code.co_filename))
    ):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, TensorscopeWarning, stacklevel=level)
