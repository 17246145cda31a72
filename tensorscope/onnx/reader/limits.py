"""The stated limits on a file. Every later walk relies on them to recurse and expand safely."""

import onnx

from tensorscope.errors import LoadError
from tensorscope.onnx.graph_walk import Body, proto_subgraphs

MAX_NODES = 1_000_000
MAX_NESTED = 64

_SMALLER_HINT = "Export a part of the model, or cut one out with onnx.utils.extract_model."

_Key = tuple[str, str, str]


def too_deep() -> LoadError:
    return LoadError(
        f"its subgraphs and function calls are nested deeper than the limit of {MAX_NESTED}. "
        + _SMALLER_HINT
    )


def check_limits(model: onnx.ModelProto) -> None:
    """Counts as if each function call were expanded, though each function is read only once."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    if len(functions) < len(model.functions):
        raise LoadError("it defines one function twice. Export it again.")
    measured: dict[_Key, tuple[int, int]] = {}
    calling: list[_Key] = []

    def call(key: _Key, level: int) -> tuple[int, int]:
        if key in calling:
            chain = " -> ".join(repr(name) for _, name, _ in [*calling[calling.index(key) :], key])
            raise LoadError(
                f"its functions are recursive ({chain}), which ONNX forbids. Write the recursion "
                "as a Loop."
            )
        if key not in measured:
            calling.append(key)
            measured[key] = measure(functions[key], level)
            calling.pop()
        return measured[key]

    def measure(body: Body, level: int) -> tuple[int, int]:
        """The nodes in a body, and the levels below it."""
        if level > MAX_NESTED:
            raise too_deep()
        count, below = _within_limit(len(body.node)), 0
        for node in body.node:
            inner = [measure(subgraph, level + 1) for subgraph in proto_subgraphs(node)]
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                inner.append(call(key, level + 1))
            for nodes, levels in inner:
                count, below = _within_limit(count + nodes), max(below, levels + 1)
        if level + below > MAX_NESTED:
            raise too_deep()
        return count, below

    total, _ = measure(model.graph, 0)
    for key, function in functions.items():
        if key not in measured:
            call(key, 1)
            total = _within_limit(total + len(function.node))


def _within_limit(count: int) -> int:
    if count > MAX_NODES:
        raise LoadError(
            f"it has more than the limit of {MAX_NODES:,} nodes, counting a function's at each "
            f"call. {_SMALLER_HINT}"
        )
    return count
