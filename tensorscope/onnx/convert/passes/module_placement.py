"""Gives each layer and tensor its place in the tree of modules: the original's, if it is known."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from tensorscope.codegen.names import Namespace
from tensorscope.onnx.convert.module_tree import Member, Module
from tensorscope.onnx.convert.node_code import Path, Unit, is_inside, path_of, split
from tensorscope.onnx.convert.patterns.layers import Layer
from tensorscope.onnx.convert.state_tensors import TINY, Weight, content, is_constant, is_key
from tensorscope.onnx.lowering.program import substituted, walk
from tensorscope.onnx.lowering.symbols import Value, mentioned

_NAMED_WEIGHT = re.compile(
    r"(?:.*/)?(\w*[a-z]\w*?)[_/](?:w|weights?|kernel|gamma|s|scale)(?:[_:]0)?", re.I
)
_MADE_UP = re.compile(r"onnx::.*|val_\d+|_v_\d+|\d+")
_LITERAL_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)


def house(units: Sequence[Unit], values: dict[int, Value]) -> Module:
    """Build the tree. From here on the units mention `Member`s in place of layers and tensors."""
    layers = _layer_paths(units, values)
    taken = set(layers.values())
    for unit in units:
        inside = [layers[value] for value in unit.attributes if isinstance(value, Layer)]
        while unit.scope and (
            unit.path in taken or not all(is_inside(path, unit.path) for path in inside)
        ):
            unit.scope = unit.scope[:-1]
    root = Module()
    for unit in units:
        for call in unit.scope:
            root.at(split(call.module)).kind = call.kind
        for value in unit.attributes:
            if isinstance(value, Layer):
                root.at(layers[value]).layer = value
    in_layers = {part for layer in layers for part in layer.parts.values()}
    for value in _loose(units):
        if value not in in_layers:
            root.at(_owner(value))
    for module in root.walk():
        module.name_children()
    homes = _Homes(root, units)
    for unit in units:
        members = {
            value: Member(value.hint, "field", module=root.at(layers[value]))
            if isinstance(value, Layer)
            else homes.member(value, root.at(unit.path))
            for value in unit.attributes
        }
        values.update((member.number, member) for member in members.values())
        unit.body = substituted(unit.body, members)
        unit.attributes = list(members.values())
    return root


def _loose(units: Iterable[Unit]) -> Iterator[Weight]:
    return (value for unit in units for value in unit.attributes if isinstance(value, Weight))


def _owner(weight: Weight) -> Path:
    place = weight.place
    return split(place.path.rpartition(".")[0] if is_key(place.path) else place.owner)


def _layer_paths(units: Sequence[Unit], values: Mapping[int, Value]) -> dict[Layer, Path]:
    """A layer goes where its weights or its scope say, or inside that if it has company there."""
    scopes = {
        value: path_of(line.origin.scope)
        for unit in units
        for line in walk(unit.body)
        for number in mentioned(line.expression)
        if isinstance(value := values[number], Layer)
    }
    users = collections.defaultdict(set)
    for layer, scope in scopes.items():
        for part in layer.parts.values():
            users[part].add(scope)
    wishes: dict[Path, dict[object, list[Layer]]] = {}
    for layer, scope in scopes.items():
        own = (x for x in layer.parts.values() if isinstance(x, Weight) and len(users[x]) == 1)
        wish = next((_owner(weight) for weight in own if is_key(weight.place.path)), scope)
        identity = layer.made_by, layer.transposed, *layer.parts.values()
        wishes.setdefault(wish, {}).setdefault(identity, []).append(layer)
    loose = [(*_owner(weight), "") for weight in _loose(units) if weight not in users]
    paths = {*wishes, *loose, *(unit.path for unit in units)}
    words: dict[Path, set[str]] = {(): set()}
    for path in paths:
        for end, word in enumerate(path):
            words.setdefault(path[:end], set()).add(word)
    found: dict[Layer, Path] = {}
    for wish, groups in wishes.items():
        names = Namespace(words.get(wish, ()), attributes=True)
        for uses in groups.values():
            is_alone = len(groups) == 1 and wish not in words
            found |= dict.fromkeys(uses, wish if is_alone else (*wish, names.claim(_word(uses[0]))))
    return found


def _word(layer: Layer) -> str:
    """`conv1` for a layer whose weight is `gpu_0/conv1_w_0`."""
    weight = layer.parts.get("weight")
    named = isinstance(weight, Weight) and _NAMED_WEIGHT.fullmatch(weight.place.path)
    return named[1] if named else layer.hint


class _Homes:
    """The tensors of each module. A weight with two homes is tied, unless it is one number all
    through: exporters merge equal tensors, such as the biases of a model that was not trained."""

    def __init__(self, root: Module, units: Sequence[Unit]) -> None:
        self._root = root
        self._first: dict[tuple[Value, bool], Member] = {}
        self._own: dict[tuple[Value, Module], Member] = {}
        self._literals: dict[object, Member] = {}
        self._common: dict[Value, Path] = {}
        for unit in units:
            for value in unit.attributes:
                common = self._common.setdefault(value, unit.path)
                while common != unit.path[: len(common)]:
                    common = self._common[value] = common[:-1]
        for module, layer in ((x, x.layer) for x in root.walk() if x.layer):
            for name, part in layer.parts.items():
                member = _add(module, name, part)
                member.transposed = name == "weight" and layer.transposed
                first = self._first.setdefault((part, member.transposed), member)
                if first is not member and not name.startswith("running") and not _is_uniform(part):
                    member.tied_to = first

    def member(self, value: Value, user: Module) -> Member:
        """What `value` is in the methods of `user`."""
        if (value, user) not in self._own:
            self._own[value, user] = self._place(value, user)
        return self._own[value, user]

    def _place(self, value: Value, user: Module) -> Member:
        if is_constant(value) and _is_tiny(value):
            same = user, value.dtype, value.shape, content(value).numpy().tobytes()
            if same not in self._literals:
                self._literals[same] = _add(user, user.claim("constant"), value)
                self._literals[same].is_literal = True
            return self._literals[same]
        name = value.hint
        if isinstance(value, Weight) and is_key(value.place.path):
            name = value.place.path.rpartition(".")[2]
        elif _MADE_UP.fullmatch(name):
            name = "weight" if value.kind == "parameter" else "constant"
        if (value, False) not in self._first and (flipped := self._first.get((value, True))):
            return Member("weight", "parameter", value.type, module=flipped.module, name="weight.T")
        if (value, False) not in self._first:
            home = self._root.at(
                _owner(value) if isinstance(value, Weight) else self._common[value]
            )
            self._first[value, False] = _add(home, home.claim(name), value)
        first = self._first[value, False]
        is_anothers = not first.seen_from(user) or (first.module.layer and first.name != name)
        if is_anothers and _is_uniform(value):
            return _add(user, user.claim(name), value)
        return first


def _add(module: Module, name: str, value: Value) -> Member:
    member = Member(name, value.kind, value.type, module=module, name=name, source=value)
    module.tensors[name] = member
    return member


def _is_tiny(value: Value) -> bool:
    tensor = value.tensor
    return tensor is not None and tensor.size <= TINY and value.dtype in _LITERAL_DTYPES


def _is_uniform(value: Value) -> bool:
    elements = content(value).flatten() if value.kind == "parameter" or value.is_floating else None
    return elements is not None and len(elements) > 1 and bool((elements == elements[0]).all())
