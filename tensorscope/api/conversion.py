"""`ts.convert`: an ONNX file as PyTorch code that needs no Tensorscope."""

import os
from pathlib import Path

from tensorscope.errors import TensorscopeError, UsageError


def convert(path: str | os.PathLike[str], folder: str | os.PathLike[str]) -> Path:
    """Write `folder/model.py`, with the class `Model`, and `folder/weights.safetensors`.

    Returns the path of model.py. Files of those names are replaced only if they are an earlier
    conversion that has not been changed.

    >>> ts.convert("encoder.onnx", "encoder/")
    >>> from encoder.model import Model
    >>> (hidden,) = Model()(input_ids=ids, attention_mask=mask)
    """
    from tensorscope.codegen.output_folder import check_free, write
    from tensorscope.onnx.convert.source import convert_model
    from tensorscope.onnx.model_file import check_external_data, read_model

    path, folder = _as_path(path, "an ONNX file"), _as_path(folder, "a folder")
    try:
        check_free(folder)
        model = read_model(path)
        check_external_data(model)
        return write(convert_model(model, path.name), folder)
    except OSError as error:
        if isinstance(error, TensorscopeError):
            raise
        raise UsageError(f"Cannot write to the folder {folder}: {error.strerror}.") from error


def _as_path(given: object, what: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"ts.convert takes the path of {what}, not a {type(given).__name__}.")
    return Path(os.path.expanduser(given))
