"""The texts, images and sounds that the sidebar offers as an `hf:` model's inputs."""

from collections.abc import Sequence

from PIL import Image

from tensorscope.loading import media
from tensorscope.loading.media import Kind
from tensorscope.record.notation import counted, shortened

_EXAMPLES: dict[Kind, str] = {
    "text": '"some text"',
    "image": '"photo.jpg"',
    "sound": '"speech.wav"',
}


def media_detail(value: object, taken: Sequence[Kind]) -> str | None:
    """A few words on a variable that holds what the model takes. None for any other."""
    if (kind := media.kind_of(value, taken)) is None or kind not in taken:
        return None
    strings = (x for x in media.items_of(value) if isinstance(x, str))
    if kind != "text" and not all(map(media.is_media_file, strings)):
        return None
    if isinstance(value, str):
        return shortened(value, 20)
    if isinstance(value, Image.Image):
        return f"{value.width} by {value.height}"
    return counted(len(media.items_of(value)), kind)


def media_suffixes(taken: Sequence[Kind]) -> list[str]:
    """Of the files that the model takes."""
    return [suffix for kind in taken for suffix in media.SUFFIXES[kind]]


def media_examples(taken: Sequence[Kind]) -> list[str]:
    """How each kind is typed, with the text last."""
    return [_EXAMPLES[kind] for kind in reversed(taken)]
