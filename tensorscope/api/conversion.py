"""`ts.convert`: an ONNX file as PyTorch code that needs no Tensorscope."""

import os
from pathlib import Path

from tensorscope.errors import UsageError
from tensorscope.record.paths import given_path


def convert(path: str | os.PathLike[str], folder: str | os.PathLike[str]) -> Path:
    """Write `folder/model.py`, with the class `Model`, and `folder/weights.safetensors`.

    Args:
        path: The ONNX file. Any external data must lie beside it.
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

    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"ts.convert takes the path of an ONNX file, not a {type(path).__name__}.")
    return convert_file(given_path(path, "model.onnx"), given_path(folder, "model/"))
