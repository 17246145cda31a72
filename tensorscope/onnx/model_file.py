"""Opens an ONNX file as a checked model, without reading its external data."""

import os
from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from tensorscope.errors import LoadError
from tensorscope.onnx.hierarchy.cluster_order import gather_clusters
from tensorscope.onnx.reader.external_data import check_present, refuse_external, resolve_locations
from tensorscope.onnx.reader.limits import check_limits
from tensorscope.onnx.reader.proto_parser import parse
from tensorscope.onnx.reader.proto_to_ir import stored_parts, to_ir
from tensorscope.onnx.reader.topological_sort import sort_topologically
from tensorscope.record.exceptions import exception_chain, message_of
from tensorscope.record.notation import shortened


def read_model(source: str | os.PathLike[str] | bytes, given: Collection[str] = ()) -> ir.Model:
    """The model with its nodes in running order, uniquely named, and its shapes inferred.

    Value names are unique only within one graph. Sparse tensors look dense, and a text attribute
    that is not UTF-8 is bytes. External data need not be there yet: see `check_external_data`.
    The initializers named in `given` are left out, which makes plain inputs of them.
    """
    source = source if isinstance(source, bytes) else Path(source)
    subject = "the model in memory" if isinstance(source, bytes) else source
    try:
        proto = parse(source)
        check_limits(proto)
        for index in reversed(range(len(proto.graph.initializer))):
            if proto.graph.initializer[index].name in given:
                del proto.graph.initializer[index]
        sort_topologically(proto)
        model = to_ir(proto)
        gather_clusters(model)
        if isinstance(source, bytes):
            refuse_external(stored_parts(model))
        else:
            resolve_locations(stored_parts(model), source)
    except LoadError as error:
        raise type(error)(f"Cannot open {subject}: {error}") from error.__cause__
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        reason = shortened(message_of(exception_chain(error, explicit=True)[-1]), 200)
        raise LoadError(
            f"Cannot open {subject}: it is damaged ({reason}). Download or export it again."
        ) from error
    return model


def check_external_data(model: ir.Model) -> None:
    """Raises if a data file is missing or too short. The graph needs none of them; a run does."""
    for tensor in stored_parts(model):
        if isinstance(tensor, ir.ExternalTensor) and tensor.size:
            check_present(tensor)
