"""Which functions a program's nodes may call, and with what."""

import re
from typing import Any

from tensorscope.loading.pt2_safety.rules import NotAllowedError
from tensorscope.torch_compat.export_format import operator_parameters

_SIZE_ARITHMETIC = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs"
    r"|eq|ne|lt|le|gt|ge|and_|or_|not_|lshift|rshift)|math\.(ceil|floor|trunc)"
    r"|torch\.(sym_(int|float|ite|max|min|not|sum)|_?sym_sqrt)"
)
# The positions of the functions that each calls. Only the file's own graphs may stand there.
_CONTROL_FLOW = {
    "cond": (1, 2),
    "while_loop": (0, 1),
    "map_impl": (0,),
    "scan": (0,),
    "associative_scan": (0,),
    "invoke_subgraph": (0,),
    "wrap_with_set_grad_enabled": (1,),
    "wrap_with_autocast": (4,),
}
_NUMERIC_TYPES = {"Tensor", "int", "float", "bool", "complex", "number", "Device", "Generator"}
# An op needs a string to name a file, as `from_file` and `save` do. These strings name options.
_OPTIONS = {
    "UPLO",
    "activation",
    "algorithm",
    "api_name",
    "approximate",
    "assert_msg",
    "driver",
    "equation",
    "indexing",
    "interpolation",
    "mode",
    "norm",
    "ord",
    "p",
    "pad_mode",
    "padding",
    "padding_side",
    "reduce",
    "rounding_mode",
    "side",
}
_POSITIONAL = 1  # in torch's ArgumentKind


def check_call(target: str, inputs: list[dict[str, Any]]) -> None:
    """Raise `NotAllowedError` unless the node only computes with tensors and numbers."""
    kinds = [next(iter(x["arg"])) for x in inputs]
    graphs = tuple(place for place, kind in enumerate(kinds) if kind == "as_graph")
    if target.startswith("torch.ops.higher_order."):
        positional = all(x.get("kind") == _POSITIONAL or x["name"] == "" for x in inputs)
        allowed = positional and graphs == _CONTROL_FLOW.get(target.split(".", 3)[3])
    elif _SIZE_ARITHMETIC.fullmatch(target):
        allowed = not graphs and not any("string" in kind for kind in kinds)
    else:
        allowed = not graphs and _is_numeric_operator(target)
    if not allowed:
        raise NotAllowedError("a call to", target)


def _is_numeric_operator(target: str) -> bool:
    """One of torch's own. A custom op runs whatever its author wrote, on the file's arguments."""
    found = re.fullmatch(r"torch\.ops\.(aten|prims)\.(\w+)\.(\w+)", target)
    parameters = operator_parameters(*found.groups()) if found else None
    return parameters is not None and all(
        kind in _NUMERIC_TYPES or (kind == "str" and name in _OPTIONS)
        for name, annotation in parameters.items()
        for kind in [re.sub(r"(Optional|List)\[|\]", "", annotation)]
    )
