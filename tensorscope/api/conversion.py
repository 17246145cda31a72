"""`ts.convert`: an ONNX file as PyTorch code that needs no Tensorscope."""

import os
from pathlib import Path

from tensorscope.errors import UsageError
from tensorscope.loading.onnx_objects import OnnxObject, is_onnx_object
from tensorscope.record.paths import given_path


def convert(path: str | os.PathLike[str] | OnnxObject, folder: str | os.PathLike[str]) -> Path:
    """Write `folder/model.py`, with the class `Model`, and `folder/weights.safetensors`.

    Args:
        path: The ONNX file, with any external data beside it. Or a model in memory: a
            `ModelProto`, its bytes, or the program that `torch.onnx.export` returns.
        folder: Where the files go. It is made if it is missing. Files of those names are replaced
            only if they are an earlier conversion that has not been changed.

    Returns:
        The path of model.py.

    Raises:
        LoadError: If the file cannot be read, or has operators that are not supported.
        UsageError: If it would overwrite your own or edited files.
        SaveError: If the files cannot be written. The folder is then as it was.

    >>> ts.convert("encoder.onnx", "encoder/")
    >>> from encoder.model import Model
    >>> (hidden,) = Model()(input_ids=ids, attention_mask=mask)
    """
    from tensorscope.onnx.convert.pipeline import convert_file
    from tensorscope.onnx.reader.sources import serialized

    if is_onnx_object(path):
        return convert_file(serialized(path), given_path(folder, "model/"))
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            "ts.convert takes the path of an ONNX file, a ModelProto or its bytes, not a "
            f"{type(path).__name__}."
        )
    return convert_file(given_path(path, "model.onnx"), given_path(folder, "model/"))
