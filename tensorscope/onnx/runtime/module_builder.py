"""Generated code as a tree of modules, with the paths and the weights of the original's.

The tracer then needs nothing new: to it, a cluster of the file is a module that is called.
"""

import ast
import linecache
from collections.abc import Callable, Mapping
from typing import Any, cast

import onnx_ir as ir
import torch
from torch import nn

from tensorscope.hooks.nodes import MadeOfNodes, at_node
from tensorscope.onnx.graph_walk import constant
from tensorscope.onnx.hierarchy.parameters import Place, places
from tensorscope.onnx.hierarchy.scopes import origins, root_class
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.reader.limits import MAX_NESTED
from tensorscope.onnx.runtime.generated_model import Generated
from tensorscope.onnx.runtime.module_functions import AT_NODE, CALL, split_by_module
from tensorscope.onnx.runtime.precision import recast_code, recast_weight
from tensorscope.torch_compat.internals import own_buffers, own_children, own_parameters
from tensorscope.tracing.sites import NODE_BY_LINE, ONNX_OPERATORS

_MEMBER = ".member"

_Path = tuple[str, ...]


class OnnxModule(MadeOfNodes):
    """A module of the original. Each of its calls has a body of its own, as in the file."""

    def __init__(self, root: nn.Module | None = None) -> None:
        super().__init__()
        self.original_name = "Module"
        self.bodies: list[Callable[..., Any]] = []
        # A node may read any module's weight. Set thus, the root is no submodule.
        vars(self)["_root"] = self if root is None else root

    def forward(self, *inputs: Any, call: int = 0) -> Any:
        return self.bodies[call](self, *inputs)

    def __setattr__(self, name: str, value: Any) -> None:
        """A file may call a module `training`, and torch would take the flag for that module."""
        if name == "training":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return self.original_name + super().__repr__().removeprefix(type(self).__name__)


def assemble(model: ir.Model, generated: Generated, floats: torch.dtype | None) -> nn.Module:
    """Reads the weights. With `floats`, the model computes in that dtype."""
    *preamble, declared = ast.parse(generated.source).body
    assert isinstance(declared, ast.ClassDef)
    forward = declared.body[-1]
    assert isinstance(forward, ast.FunctionDef)
    if floats:
        recast_code(forward, floats)
    rewriter = _MemberRewriter()
    rewriter.visit(forward)
    lines = generated.listing.origins
    functions = split_by_module(forward, lines)

    namespace: dict[str, Any] = {"__name__": "generated"}
    # Under a file name of their own, so that a step's line is its node's and not one of these.
    operators = ONNX_OPERATORS + generated.filename
    linecache.cache[operators] = linecache.cache[generated.filename]
    exec(compile(ast.Module(preamble, []), operators, "exec"), namespace)

    def compiled(function: ast.FunctionDef) -> Any:
        exec(compile(ast.Module([function], []), generated.filename, "exec"), namespace)
        return namespace.pop(function.name)

    root: OnnxModule = type("Model", (OnnxModule,), {"forward": compiled(forward)})()
    root.original_name = root_class(model) or "Model"
    points = (
        f"{'.'.join(_path(module)) if module else ''}:{name}" for module, name in functions.nodes
    )
    root.node_points = tuple(dict.fromkeys(points))
    calls: list[tuple[_Path, dict[str, int]]] = []
    for (*_, cluster), function in functions.calls:
        part = _get_or_add_module(root, path := _path(cluster.module))
        assert isinstance(part, OnnxModule)
        vars(part)["original_name"] = cluster.kind or part.original_name
        calls.append((path, {"call": len(part.bodies)} if part.bodies else {}))
        part.bodies.append(compiled(function))
    state = {key: recast_weight(x, floats) if floats else x for key, x in generated.state().items()}
    flat = generated.instantiate(state)
    members = {key: getattr(flat, key) for key in rewriter.keys}
    locations = _attach_weights(root, members, generated.listing.weights, model)

    def call(number: int, module: nn.Module, *inputs: Any) -> Any:
        path, which = calls[number]
        return _module_at(module, path)(*inputs, **which)

    def member(module: nn.Module, key: str) -> Any:
        path, name = locations[key]
        return getattr(_module_at(module, path), name)

    namespace |= {AT_NODE: at_node, CALL: call, _MEMBER: member}
    namespace[NODE_BY_LINE] = {line: node.name for line, node in lines.items()}
    return root.eval()


class _MemberRewriter(ast.NodeTransformer):
    """`self.key` becomes a look-up in the tree."""

    def __init__(self) -> None:
        self.keys: dict[str, None] = {}

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if not (isinstance(node.value, ast.Name) and node.value.id == "self"):
            return self.generic_visit(node)
        self.keys[node.attr] = None
        call = ast.Call(ast.Name(_MEMBER, ast.Load()), [node.value, ast.Constant(node.attr)], [])
        return ast.fix_missing_locations(ast.copy_location(call, node))


def _attach_weights(
    root: nn.Module, members: Mapping[str, Any], weights: Mapping[str, Symbol], model: ir.Model
) -> dict[str, tuple[_Path, str]]:
    """Each weight goes where `scope.weights` says it is. Returns the module and name of each."""
    known = {id(constant(x)): place for x, place in places(model, origins(model)).items()}
    locations = {}
    for key, member in members.items():
        stored = known.get(id(weights[key].tensor)) if key in weights else None
        place = stored or Place(key, "", "constant")
        inside = place.owner and place.path.startswith(f"{place.owner}.")
        path = _path(place.owner) if inside else ()
        owner, name = (
            _get_or_add_module(root, path),
            place.path[len(place.owner) + 1 if inside else 0 :],
        )
        while not name or hasattr(owner, name):
            name += "_"
        # Torch's own methods would refuse a name with a dot.
        if isinstance(member, nn.Parameter) and place.category == "parameter":
            own_parameters(owner)[name] = member
        elif isinstance(member, torch.Tensor):
            own_buffers(owner)[name] = member.detach()
        else:
            setattr(owner, name, member)
        locations[key] = path, name
    return locations


def _path(module: str) -> _Path:
    return tuple(filter(None, module.split(".", 2 * MAX_NESTED))) or ("_",)


def _get_or_add_module(root: nn.Module, path: _Path) -> nn.Module:
    module = root
    for key in path:
        children = own_children(module)
        if key not in children:
            children[key] = OnnxModule(root)
        module = cast(nn.Module, children[key])
    return module


def _module_at(start: nn.Module, path: _Path) -> nn.Module:
    """By path at each use, so that a copy of the model, or a swapped module, is followed."""
    module: nn.Module = vars(start)["_root"]
    for key in path:
        module = cast(nn.Module, own_children(module)[key])
    return module
