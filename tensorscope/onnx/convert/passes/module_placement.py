"""Gives each layer and tensor its place in the tree of modules: the original's, if it is known."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from tensorscope.codegen.names import Identifiers
from tensorscope.onnx.convert.conversion import Conversion
from tensorscope.onnx.convert.module_tree import ConvertedModule, ModuleMember
from tensorscope.onnx.convert.node_code import NodeCode, Path, is_inside, path_of, split
from tensorscope.onnx.convert.patterns.layers import Layer
from tensorscope.onnx.convert.state_tensors import TINY, StateTensor, content, is_constant, is_key
from tensorscope.onnx.lowering.program import substituted, walk
from tensorscope.onnx.lowering.symbols import Symbol, mentioned

_NAMED_WEIGHT = re.compile(
    r"(?:.*/)?(\w*[a-z]\w*?)[_/](?:w|weights?|kernel|gamma|s|scale)(?:[_:]0)?", re.I
)
_GENERATED_NAME = re.compile(r"onnx::.*|val_\d+|_v_\d+|\d+|.*/[A-Z]\w*:\d+|const_fold_opt__\d+")
_LITERAL_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)


def build_module_tree(conversion: Conversion) -> None:
    """Build the tree, and have the nodes mention its members in place of layers and tensors."""
    nodes, values, root = conversion.nodes, conversion.values, conversion.root
    layers = _layer_paths(nodes, values)
    taken = set(layers.values())
    for node in nodes:
        inside = [layers[value] for value in node.attributes if isinstance(value, Layer)]
        while node.scope and (
            node.path in taken or not all(is_inside(path, node.path) for path in inside)
        ):
            node.scope = node.scope[:-1]
    for node in nodes:
        for call in node.scope:
            root.at(split(call.module)).kind = call.kind
        for value in node.attributes:
            if isinstance(value, Layer):
                root.at(layers[value]).layer = value
    in_layers = {part for layer in layers for part in layer.parts.values()}
    for value in _stored_tensors(nodes):
        if value not in in_layers:
            root.at(_owner(value))
    for module in root.walk():
        module.name_children()
    placement = _TensorPlacement(root, nodes)
    for node in nodes:
        members = {
            value: ModuleMember(value.hint, "field", module=root.at(layers[value]))
            if isinstance(value, Layer)
            else placement.member(value, root.at(node.path))
            for value in node.attributes
        }
        values.update((member.number, member) for member in members.values())
        node.body = substituted(node.body, members)
        node.attributes = list(members.values())


def _stored_tensors(nodes: Iterable[NodeCode]) -> Iterator[StateTensor]:
    return (value for node in nodes for value in node.attributes if isinstance(value, StateTensor))


def _owner(weight: StateTensor) -> Path:
    place = weight.place
    return split(place.path.rpartition(".")[0] if is_key(place.path) else place.owner)


def _layer_paths(nodes: Sequence[NodeCode], values: Mapping[int, Symbol]) -> dict[Layer, Path]:
    """A layer goes where its weights or its scope say, or inside that if others share that path."""
    scopes = {
        value: path_of(line.origin.scope)
        for node in nodes
        for line in walk(node.body)
        for number in mentioned(line.expression)
        if isinstance(value := values[number], Layer)
    }
    users = collections.defaultdict(set)
    for layer, scope in scopes.items():
        for part in layer.parts.values():
            users[part].add(scope)
    by_path: dict[Path, dict[object, list[Layer]]] = {}
    for layer, scope in scopes.items():
        own = (x for x in layer.parts.values() if isinstance(x, StateTensor) and len(users[x]) == 1)
        path = next((_owner(weight) for weight in own if is_key(weight.place.path)), scope)
        identity = layer.made_by, layer.transposed, *layer.parts.values()
        by_path.setdefault(path, {}).setdefault(identity, []).append(layer)
    outside_layers = [
        (*_owner(weight), "") for weight in _stored_tensors(nodes) if weight not in users
    ]
    paths = {*by_path, *outside_layers, *(node.path for node in nodes)}
    words: dict[Path, set[str]] = {(): set()}
    for path in paths:
        for end, word in enumerate(path):
            words.setdefault(path[:end], set()).add(word)
    found: dict[Layer, Path] = {}
    for path, groups in by_path.items():
        names = Identifiers(words.get(path, ()), attributes=True)
        for uses in groups.values():
            is_alone = len(groups) == 1 and path not in words
            found |= dict.fromkeys(uses, path if is_alone else (*path, names.claim(_word(uses[0]))))
    return found


def _word(layer: Layer) -> str:
    """`conv1` for a layer whose weight is `gpu_0/conv1_w_0`."""
    weight = layer.parts.get("weight")
    named = isinstance(weight, StateTensor) and _NAMED_WEIGHT.fullmatch(weight.place.path)
    return named[1] if named else layer.hint


class _TensorPlacement:
    """The tensors of each module. A weight with two owners is tied, unless it is one number all
    through: exporters merge equal tensors, such as the biases of a model that was not trained."""

    def __init__(self, root: ConvertedModule, nodes: Sequence[NodeCode]) -> None:
        self._root = root
        self._first: dict[tuple[Symbol, bool], ModuleMember] = {}
        self._own: dict[tuple[Symbol, ConvertedModule], ModuleMember] = {}
        self._literals: dict[object, ModuleMember] = {}
        self._common: dict[Symbol, Path] = {}
        for node in nodes:
            for value in node.attributes:
                common = self._common.setdefault(value, node.path)
                while common != node.path[: len(common)]:
                    common = self._common[value] = common[:-1]
        for module, layer in ((x, x.layer) for x in root.walk() if x.layer):
            for name, part in layer.parts.items():
                member = _add(module, name, part)
                member.transposed = name == "weight" and layer.transposed
                first = self._first.setdefault((part, member.transposed), member)
                if first is not member and not name.startswith("running") and not _is_uniform(part):
                    member.tied_to = first

    def member(self, value: Symbol, user: ConvertedModule) -> ModuleMember:
        """What `value` is in the methods of `user`."""
        if (value, user) not in self._own:
            self._own[value, user] = self._place(value, user)
        return self._own[value, user]

    def _place(self, value: Symbol, user: ConvertedModule) -> ModuleMember:
        if is_constant(value) and _is_tiny(value):
            same = user, value.dtype, value.shape, content(value).numpy().tobytes()
            if same not in self._literals:
                self._literals[same] = _add(user, user.claim("constant"), value)
                self._literals[same].is_literal = True
            return self._literals[same]
        name = value.hint
        if isinstance(value, StateTensor) and is_key(value.place.path):
            name = value.place.path.rpartition(".")[2]
        elif _GENERATED_NAME.fullmatch(name):
            part = "bias" if isinstance(value, StateTensor) and value.only_adds else "weight"
            name = part if value.kind == "parameter" else "constant"
        if (value, False) not in self._first and (flipped := self._first.get((value, True))):
            return ModuleMember(
                "weight", "parameter", value.type, module=flipped.module, name="weight.T"
            )
        if (value, False) not in self._first:
            owner = self._root.at(
                _owner(value) if isinstance(value, StateTensor) else self._common[value]
            )
            self._first[value, False] = _add(owner, owner.claim(name), value)
        first = self._first[value, False]
        is_anothers = not first.expression_in(user) or (first.module.layer and first.name != name)
        if is_anothers and _is_uniform(value):
            return _add(user, user.claim(name), value)
        return first


def _add(module: ConvertedModule, name: str, value: Symbol) -> ModuleMember:
    member = ModuleMember(name, value.kind, value.type, module=module, name=name, source=value)
    module.tensors[name] = member
    return member


def _is_tiny(value: Symbol) -> bool:
    tensor = value.tensor
    return tensor is not None and tensor.size <= TINY and value.dtype in _LITERAL_DTYPES


def _is_uniform(value: Symbol) -> bool:
    elements = content(value).flatten() if value.kind == "parameter" or value.is_floating else None
    return elements is not None and len(elements) > 1 and bool((elements == elements[0]).all())
