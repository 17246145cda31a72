"""The pytree specs that say in which containers a program takes and returns its tensors."""

import json
import re
from typing import Any

from tensorscope.loading.pt2_safety.rules import (
    NotAllowedError,
    fields,
    list_of,
    of_type,
    optional,
    text_that,
)
from tensorscope.torch_compat.export_format import is_registered_dataclass

TRANSFORMERS_OUTPUT = r"(transformers\.(?:models\.\w+\.)?modeling_\w+)\.\w+"

# A defaultdict is not among them: torch imports its factory by the name in the file.
_CONTAINERS = re.compile(
    r"builtins\.(tuple|list|dict)|collections\.(OrderedDict|deque)|torch\.Size"
    r"|torch\.fx\.immutable_collections\.immutable_(list|dict)"
    rf"|transformers\.cache_utils\.DynamicCache|{TRANSFORMERS_OUTPUT}"
)


def check_spec(text: Any) -> None:
    """Raise `NotAllowedError` unless the spec has only plain containers with plain keys."""
    _check_node(_root(text))


def check_input_spec(text: Any) -> None:
    """As `check_spec`. The keywords of a call also become parameters in generated source."""
    check_spec(text)
    for member in _root(text)["children_spec"]:
        if member["type"] == "builtins.dict":
            list_of(text_that("the keyword", str.isidentifier))(json.loads(member["context"]))


def _root(text: Any) -> Any:
    of_type(str)(text)
    protocol, root = json.loads(text)
    if protocol != 1:
        raise NotAllowedError("containers in the format", protocol)
    return root


def _check_node(node: Any) -> None:
    _NODE(node)
    # A namedtuple's context is only looked up among the registered names.
    if node["type"] not in (None, "collections.namedtuple"):
        json.loads(node["context"], object_hook=_refuse_key)


def _is_container(name: str) -> bool:
    is_known = name == "collections.namedtuple" or _CONTAINERS.fullmatch(name)
    return bool(is_known) or is_registered_dataclass(name)


def _refuse_key(key: dict[str, Any]) -> None:
    """An object among the keys stands for an enum, whose module torch would import."""
    raise NotAllowedError("the key", key)


_NODE = fields(
    type=optional(text_that("the container", _is_container)),
    context=optional(of_type(str)),
    children_spec=list_of(_check_node),
)
