"""Gives modules that are alike one class, whose parameters are the sizes in which they differ."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from tensorscope.codegen.names import Identifiers, camel_case
from tensorscope.onnx.convert.constructors import (
    REPEATED,
    Constructor,
    ConstructorArgument,
)
from tensorscope.onnx.convert.conversion import Conversion
from tensorscope.onnx.convert.module_tree import ConvertedModule, ModuleClass, ModuleMember
from tensorscope.onnx.convert.state_tensors import content
from tensorscope.onnx.lowering.symbols import arguments, literal

_IDENTITY = Constructor("nn.Identity")


@dataclass(frozen=True)
class InitLine:
    """A line of `__init__`: some text with a constructor inside."""

    name: str
    before: str
    made_by: Constructor
    after: str = ""


def group_into_classes(conversion: Conversion) -> None:
    """Children come first, since modules are alike only if their children are of one class."""
    root, names = conversion.root, Identifiers(conversion.reserved, separator="")
    levels: dict[int, list[ConvertedModule]] = {}
    _sort_by_height(root, levels)
    made: dict[ConvertedModule, Constructor] = {}
    found: dict[ConvertedModule, ModuleClass] = {}
    for height in sorted(levels):
        alike: dict[object, dict[ConvertedModule, list[InitLine]]] = {}
        for module in levels[height]:
            if module is not root and (ready := _from_torch(module, made)):
                made[module] = ready
                continue
            lines = list(_init(module, made))
            form = ((line.before, line.made_by.form(), line.after) for line in lines)
            alike.setdefault((module.kind, *module.methods, *form), {})[module] = lines
        for inits in alike.values():
            first = next(iter(inits))
            name = "Model" if first is root else _class_name(first, names)
            found[first] = _merge(name, inits, made)
    order = {module: index for index, module in enumerate(_after_children(root))}
    conversion.classes = sorted(found.values(), key=lambda each: order[each.example])


def _sort_by_height(module: ConvertedModule, levels: dict[int, list[ConvertedModule]]) -> int:
    height = 1 + max((_sort_by_height(x, levels) for x in module.children.values()), default=0)
    levels.setdefault(height, []).append(module)
    return height


def _after_children(module: ConvertedModule) -> Iterator[ConvertedModule]:
    for child in module.children.values():
        yield from _after_children(child)
    yield module


def _from_torch(
    module: ConvertedModule, made: dict[ConvertedModule, Constructor]
) -> Constructor | None:
    if module.layer:
        return module.layer.made_by
    if module.tensors or len(module.numbered()) < len(module.children) or not module.children:
        return None
    if not module.methods:
        return Constructor("nn.ModuleList", members=_listed(module, made))
    if all(method.is_chain for method in module.methods.values()):
        return Constructor("nn.Sequential", members=_listed(module, made))
    return None


def _listed(
    module: ConvertedModule, made: dict[ConvertedModule, Constructor]
) -> tuple[Constructor, ...]:
    """A gap is a module that left no node, such as Dropout."""
    members = {int(child.name): made[child] for child in module.numbered()}
    row = (members.get(index, _IDENTITY) for index in range(max(members, default=-1) + 1))
    stretches = ((member, len(list(equal))) for member, equal in itertools.groupby(row))
    return tuple(
        Constructor(REPEATED, (ConstructorArgument("count", str(count)),), (member,))
        if count > 1
        else member
        for member, count in stretches
    )


def _init(module: ConvertedModule, made: dict[ConvertedModule, Constructor]) -> Iterator[InitLine]:
    yield InitLine("", "", Constructor("super().__init__", members=_listed(module, made)))
    for child in module.children.values():
        if not child.is_numbered:
            yield InitLine(child.name, f"self.{child.name} = ", made[child])
    yield from map(_tensor, module.tensors.values())


def _tensor(member: ModuleMember) -> InitLine:
    value, name = member.source, member.name
    assert value is not None
    if value.tensor is None:
        return InitLine(name, f"self.{name} = ", Constructor("", fixed=value.constructor))
    shape = value.shape or ((),)
    axes = ["rows", "columns"] if len(shape) == 2 else ["size"] * len(shape)
    dtype = ConstructorArgument("dtype", str(value.dtype), str(torch.float32))
    empty = Constructor(
        "torch.empty", (*map(ConstructorArgument, axes, map(literal, shape)), dtype)
    )
    if value.kind == "parameter":
        return InitLine(name, f"self.{name} = nn.Parameter(", empty, ")")
    before = f"self.register_buffer({literal(name)}, "
    if not member.is_literal:
        return InitLine(name, before, empty, ")")
    if value.tensor.size:
        is_implied = value.dtype in (torch.float32, torch.int64, torch.bool)
        data = arguments(content(value).numpy(), **{} if is_implied else {"dtype": value.dtype})
        empty = Constructor("torch.tensor", fixed=data)
    return InitLine(name, before, empty, ", persistent=False)")


def _merge(
    name: str,
    inits: dict[ConvertedModule, list[InitLine]],
    made: dict[ConvertedModule, Constructor],
) -> ModuleClass:
    """Arguments that are equal in each of the modules share a parameter."""
    example, lines = next(iter(inits.items()))
    rows = [
        [x.text for line in init for x in line.made_by.all_arguments()] for init in inits.values()
    ]
    all_arguments = [
        (line, argument) for line in lines for argument in line.made_by.all_arguments()
    ]
    names = Identifiers(["nn", "torch"])
    parameters: dict[tuple[str, ...], ConstructorArgument] = {}
    texts = []
    for (line, argument), column in zip(all_arguments, zip(*rows, strict=True), strict=True):
        if len(set(column)) > 1 and column not in parameters:
            word = argument.name if names.is_free(argument.name) else f"{line.name}_{argument.name}"
            parameters[column] = replace(argument, name=names.claim(word))
        texts.append(parameters[column].name if column in parameters else argument.text)
    ordered = sorted(parameters.items(), key=lambda pair: pair[1].default is not None)
    for index, module in enumerate(inits):
        made[module] = Constructor(name, tuple(replace(x, text=row[index]) for row, x in ordered))
    signature = [x.name if x.default is None else f"{x.name}={x.default}" for _, x in ordered]
    filling = iter(texts)
    init = [line.before + line.made_by.text(filling) + line.after for line in lines]
    base = "nn.ModuleList" if example.numbered() else "nn.Module"
    return ModuleClass(name, example, base, signature, init, [*example.methods.values()])


def _class_name(module: ConvertedModule, names: Identifiers) -> str:
    """The original's, or one made from the path: `layers.0` is a `Layer`."""
    words = [_word(module)]
    if module.kind:
        words = [re.sub("[^A-Za-z0-9]", "", module.kind) or "Block"]
    elif words == ["Model"]:
        words = ["Backbone"]
    elif module.parent and module.parent.parent and not module.is_numbered:
        longer = _word(module.parent) + words[0]
        words = [longer] if words[0] == "Self" or len(words[0]) < 3 else [*words, longer]
    return names.claim(next(filter(names.is_free, words), words[0]))


def _word(module: ConvertedModule) -> str:
    if module.is_numbered and module.parent:
        single = re.sub("(?<!s)s$", "", _word(module.parent))
        return single if len(single) > 2 else "Block"
    return camel_case(module.name)
