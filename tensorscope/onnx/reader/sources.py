"""Where a model is read from: a file, or the bytes of one that is in memory."""

import io
from pathlib import Path
from typing import Any, TypeAlias, cast

import onnx
from google.protobuf.message import EncodeError

from tensorscope.errors import LoadError

OnnxSource: TypeAlias = Path | bytes


def name_of(source: OnnxSource) -> str:
    return source.name if isinstance(source, Path) else "ModelProto"


def folder_of(source: OnnxSource) -> Path | None:
    """Where its external data lies. A model in memory can have none."""
    return source.parent if isinstance(source, Path) else None


def serialized(model: object) -> bytes:
    """A copy of a model in memory, so that neither we nor its owner see the other's changes."""
    if isinstance(model, io.BytesIO):
        return model.getvalue()
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    proto = model if isinstance(model, onnx.ModelProto) else cast(Any, model).model_proto
    try:
        return proto.SerializeToString()
    except (EncodeError, ValueError):
        raise LoadError(
            "This model has more than the 2 GiB that a ModelProto can be written with. Save it "
            "with external data, and give the path."
        ) from None
