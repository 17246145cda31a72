"""Texts, images and sounds, from their files or from the objects that people hold them in."""

import numbers
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image, ImageOps

from tensorscope.errors import LoadError, MissingFileError
from tensorscope.record.exceptions import message_of

T = TypeVar("T")
Kind = Literal["text", "image", "sound"]

SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "text": (".txt",),
    "image": (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    "sound": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff"),
}


class Sound(NamedTuple):
    """One channel, from -1 to 1. `rate` is in hertz, and None if nobody has said."""

    samples: npt.NDArray[np.float32]
    rate: float | None


def is_media_file(word: str) -> bool:
    return _kind_by_suffix(word) is not None and os.path.isfile(os.path.expanduser(word))


def kind_of(argument: object, taken: Collection[Kind]) -> Kind | None:
    """What an argument is meant as, for a model that takes these kinds. None for any other
    argument, such as a tensor. A list has the kind of its items."""
    if _is_sound_with_rate(argument):
        return "sound"
    if isinstance(argument, list | tuple):
        kinds = {kind_of(x, taken) for x in argument}
        return kinds.pop() if len(kinds) == 1 else None
    if isinstance(argument, str | os.PathLike):
        path = os.fspath(argument)
        named = _kind_by_suffix(path)
        is_path = not isinstance(argument, str) or "text" not in taken or is_media_file(path)
        # A sentence may end in a file's name, and a misspelt file must not be read as a sentence.
        if named and (is_path or (named in taken and " " not in path)):
            return named
        return "text" if "text" in taken or len(taken) != 1 else next(iter(taken))
    if isinstance(argument, np.ndarray):
        if "image" in taken and _is_picture(argument):
            return "image"
        is_wave = argument.ndim == 1 and (argument.dtype.kind == "f" or argument.dtype == np.int16)
        return "sound" if "sound" in taken and is_wave else None
    if isinstance(argument, torch.Tensor):  # no model takes a wave without a batch
        is_wave = argument.ndim == 1 and argument.is_floating_point()
        return "sound" if "sound" in taken and is_wave else None
    return "image" if isinstance(argument, Image.Image) else None


def items_of(argument: Any) -> list[Any]:
    """The samples of a batch, or anything else as the only one."""
    is_batch = isinstance(argument, list | tuple) and not _is_sound_with_rate(argument)
    return list(argument) if is_batch else [argument]


def is_text_file(source: object) -> bool:
    """A path object is one, and so is a `.txt` name, unless it reads as a sentence."""
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    return _kind_by_suffix(source) == "text" and (" " not in source or is_media_file(source))


def read_text(source: Any) -> str:
    """An editor's final newline is no part of a prompt."""
    if is_text_file(source):
        text = _read(source, "UTF-8 text", lambda path: path.read_text(encoding="utf-8-sig"))
        return text.removesuffix("\n")
    if not isinstance(source, str):
        raise LoadError(f"A text is a string or a path, not {_described(source)}.")
    return source


def read_image(source: Any) -> Image.Image:
    """Upright, as a viewer shows it, and in RGB."""
    if isinstance(source, np.ndarray) and _is_picture(source):
        source = Image.fromarray(source)
    if isinstance(source, Image.Image):
        return _upright(source)
    if not isinstance(source, str | os.PathLike):
        raise LoadError(
            "An image is a path, a PIL image or a uint8 array of height by width by channels, not "
            f"{_described(source)}."
        )

    def read(path: Path) -> Image.Image:
        with Image.open(path) as image:
            return _upright(image)

    return _read(source, "an image", read)


def read_sound(source: Any, rate: float | None = None) -> Sound:
    """Channels are averaged. `rate` is for an array that comes without one."""
    if isinstance(source, str | os.PathLike):
        import soundfile

        source = _read(source, "a sound", lambda path: soundfile.read(path, dtype="float32"))
    if isinstance(source, Mapping):
        source, rate = source["array"], source["sampling_rate"]
    elif isinstance(source, tuple):
        rate, source = source if isinstance(source[0], numbers.Real) else source[::-1]
    samples = source.numpy(force=True) if isinstance(source, torch.Tensor) else np.asarray(source)
    if samples.dtype in (np.uint8, np.int16, np.int32):  # as a WAV file has them
        limits = np.iinfo(samples.dtype)
        samples = (samples - float(limits.min)) / (limits.max - limits.min + 1) * 2 - 1
    if rate is not None and not (isinstance(rate, numbers.Real) and float(rate) > 0):
        raise LoadError(f"A sound's rate is a number of hertz, such as 16000, not {rate!r}.")
    if samples.ndim == 2:  # libraries disagree on which axis has the channels
        samples = samples.mean(int(np.argmin(samples.shape)))
    if samples.ndim != 1 or samples.dtype.kind != "f" or not samples.size:
        raise LoadError(f"A sound is a row of float or PCM samples, not {_described(source)}.")
    return Sound(samples.astype(np.float32), rate)


def resampled(sound: Sound, rate: int) -> npt.NDArray[np.float32]:
    if sound.rate in (None, rate):
        return sound.samples
    import soxr

    samples: npt.NDArray[np.float32] = soxr.resample(sound.samples, sound.rate, rate)
    return samples


def _kind_by_suffix(path: str) -> Kind | None:
    return next((kind for kind, x in SUFFIXES.items() if path.lower().endswith(x)), None)


def _is_sound_with_rate(argument: object) -> bool:
    """As `datasets` holds one, or as the readers of sound files return one, in either order."""
    if isinstance(argument, Mapping):
        return {"array", "sampling_rate"} <= argument.keys()
    if not (isinstance(argument, tuple) and len(argument) == 2):
        return False
    rate, samples = argument if isinstance(argument[0], numbers.Real) else argument[::-1]
    return isinstance(rate, numbers.Real) and getattr(samples, "ndim", 0) in (1, 2)


def _is_picture(array: npt.NDArray[Any]) -> bool:
    return array.dtype == np.uint8 and array.ndim > 1 and array.shape[2:] in ((), (3,), (4,))


def _upright(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # converting would clip it at 255
        shares = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not ((shares >= 0) & (shares <= 1)).all():
            raise LoadError("An image has 8 or 16 bits a pixel, or floats from 0 to 1.")
        image = Image.fromarray((shares * 255).round().astype(np.uint8))
    return image.convert("RGB")


def _described(source: object) -> str:
    if isinstance(source, np.ndarray | torch.Tensor):
        return f"{source.dtype} of shape {tuple(source.shape)}"
    return f"a {type(source).__name__}"


def _read(source: str | os.PathLike[str], what: str, read: Callable[[Path], T]) -> T:
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path):
        raise MissingFileError(
            f"There is no file {os.fspath(source)!r} to read as {what}. The folder is {Path.cwd()}."
        )
    try:
        return read(path)
    except Exception as error:
        raise LoadError(f"{source} cannot be read as {what}: {message_of(error)}") from error
