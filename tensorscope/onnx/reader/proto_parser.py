"""A file's bytes as a `ModelProto`, or the reason why they are not one."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from tensorscope.errors import LoadError, MissingFileError
from tensorscope.onnx.reader.limits import MAX_NESTED, too_deep
from tensorscope.onnx.reader.sources import OnnxSource
from tensorscope.record.notation import bytes_text

_MAX_BYTES = 2**31 - 1  # protobuf's own limit
_MAX_MESSAGES = 3 * MAX_NESTED + 16  # a node, an attribute and a graph per level; then a type
_RETRY_HINT = "Download or export it again."


def parse(source: OnnxSource) -> onnx.ModelProto:
    """Every `LoadError` from here on is a clause that the caller puts a name in front of."""
    if isinstance(source, bytes) and (problem := _other_format(source[:256])):
        raise LoadError(problem)
    contents = source if isinstance(source, bytes) else _read(source)
    model = onnx.ModelProto()
    try:
        _merge(model, memoryview(contents), 0)
    except (DecodeError, EOFError) as error:
        raise LoadError(_why_unreadable(contents, cut=isinstance(error, EOFError))) from None
    if not model.HasField("graph") or not model.ir_version or not model.graph.output:
        raise LoadError(_why_unreadable(contents, cut=not model.HasField("graph")))
    _check_versions(model)
    return model


def _read(path: Path) -> bytes:
    if not path.exists():
        raise MissingFileError("there is no such file.")
    if not path.is_file():
        raise LoadError("it is not a file. Give the path of the .onnx file itself.")
    try:
        with path.open("rb") as file:
            if problem := _other_format(file.read(256)):
                raise LoadError(problem)
            if (size := path.stat().st_size) > _MAX_BYTES:
                raise LoadError(
                    f"it has {bytes_text(size)}, and an ONNX file holds at most 2 GiB. If it is a "
                    "model's external data, open the .onnx file beside it."
                )
            file.seek(0)
            return file.read()
    except OSError as error:
        raise LoadError(f"it cannot be read ({error.strerror}).") from error


def _other_format(head: bytes) -> str:
    if not head:
        return f"it is empty. {_RETRY_HINT}"
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the model. Run `git lfs pull`."
    if head[4:8] == b"ORTM":
        return "it is in onnxruntime's .ort format, not ONNX. Open the .onnx file it was made from."
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        kind = "zip" if head.startswith(b"PK") else "gzip"
        return f"it is a {kind} archive, not an ONNX model. Unpack it and open the model inside."
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return (
            "it is an HTML or XML page, not an ONNX model. Download the file itself, not the page "
            "that shows it."
        )
    return ""


def _merge(message: Message, contents: memoryview, depth: int) -> None:
    """Protobuf gives up 100 messages deep, which is 32 subgraphs, and never says why it failed.

    So whatever it refuses is taken apart here and given to it a field at a time.
    """
    if depth > _MAX_MESSAGES:
        raise too_deep()
    try:
        message.MergeFromString(contents)  # type: ignore[arg-type]
        return
    except DecodeError:
        message.Clear()
    for number, whole, payload in _fields(contents):
        field = message.DESCRIPTOR.fields_by_number.get(number)
        if field is None or field.message_type is None or payload is None:
            message.MergeFromString(whole)  # type: ignore[arg-type]
            continue
        child = getattr(message, field.name)
        try:
            _merge(child if isinstance(child, Message) else child.add(), payload, depth + 1)
        except EOFError:
            raise DecodeError from None  # the file goes on, so it is damaged and not cut short


def _fields(contents: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each field's number, its bytes, and its payload if it has a length."""
    end = 0
    while (start := end) < len(contents):
        tag, end = _varint(contents, start)
        payload = None
        match tag & 7:
            case 0:
                _, end = _varint(contents, end)
            case 1 | 5:
                end += 8 if tag & 7 == 1 else 4
            case 2:
                length, end = _varint(contents, end)
                payload, end = contents[end : end + length], end + length
            case _:
                raise DecodeError
        if end > len(contents):
            raise EOFError
        yield tag >> 3, contents[start:end], payload


def _varint(contents: memoryview, start: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(contents[start : start + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, start + index + 1
    raise EOFError if start + 10 > len(contents) else DecodeError


def _why_unreadable(contents: bytes, cut: bool) -> str:
    if _is_tensor(contents):
        return "it holds one tensor (a TensorProto), not a model. Open the .onnx file that uses it."
    if not contents.startswith(b"\x08"):  # every writer puts the IR version first
        return "it is not an ONNX model. Expected a file written by onnx.save or torch.onnx.export."
    if cut:
        return (
            f"it is truncated: it ends after {len(contents):,} bytes, in mid-model. {_RETRY_HINT}"
        )
    return f"it is damaged, or its graph has no outputs. {_RETRY_HINT}"


def _is_tensor(contents: bytes) -> bool:
    try:
        tensor = onnx.TensorProto.FromString(contents)
    except DecodeError:
        return False
    return tensor.data_type > 0 and any(f.name.endswith("_data") for f, _ in tensor.ListFields())


def _check_versions(model: onnx.ModelProto) -> None:
    remedy = "Run `pip install --upgrade onnx onnx-ir`, or export it for an older version."
    if model.ir_version > onnx.IR_VERSION:
        raise LoadError(
            f"it has IR version {model.ir_version}, newer than the {onnx.IR_VERSION} that onnx "
            f"{onnx.__version__} knows. {remedy}"
        )
    if not model.opset_import:
        if model.ir_version >= 3:
            raise LoadError(f"it names no opset, so it is probably truncated. {_RETRY_HINT}")
        model.opset_import.add(domain="", version=1)
    newest = onnx.defs.onnx_opset_version()
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        for opset in imports:
            if opset.domain == "ai.onnx":
                opset.domain = ""
            if not opset.domain and opset.version > newest:
                raise LoadError(
                    f"it uses opset {opset.version}, newer than the {newest} that onnx "
                    f"{onnx.__version__} knows. {remedy}"
                )
