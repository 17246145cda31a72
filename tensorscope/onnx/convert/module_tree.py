"""The modules of the converted model, and how one reaches another."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from tensorscope.codegen.names import MODULE_ATTRIBUTES, Identifiers
from tensorscope.onnx.convert.node_code import Path
from tensorscope.onnx.convert.patterns.layers import Layer
from tensorscope.onnx.lowering.program import CodeBlock, Statement
from tensorscope.onnx.lowering.symbols import Symbol

_RESERVED_IN_LISTS = frozenset(dir(nn.Sequential))
_INDEX = re.compile("0|[1-9][0-9]{0,5}")
_MAX_PLACES_PER_MODULE = 8  # a list may have this many places for each of its modules


@dataclass(frozen=True)
class Method:
    """What a module does in a call."""

    parameters: Sequence[Symbol]
    body: Sequence[Statement | CodeBlock]
    results: Sequence[Symbol]
    is_chain: bool = False
    """It does what `nn.Sequential` does."""
    names: Mapping[int, str] = field(default_factory=dict)
    """Of its variables, by their numbers."""


def method_name(index: int) -> str:
    """A module whose calls differ has a method for each."""
    return f"forward_{index + 1}" if index else "forward"


@dataclass(eq=False)
class ConvertedModule:
    """One module of the converted model, with its children, tensors and methods."""

    parent: "ConvertedModule | None" = None
    name: str = ""
    """In the parent: an attribute or an index."""
    kind: str = ""
    """The original's class, if the file tells it."""
    layer: Layer | None = None
    children: dict[str, "ConvertedModule"] = field(default_factory=dict)
    """By their word in the original's path, which `name` is unless Python forbids it."""
    tensors: dict[str, "ModuleMember"] = field(default_factory=dict)
    methods: dict[str, Method] = field(default_factory=dict)
    """By their text, so that calls which do the same share one."""
    _names: Identifiers | None = None

    @property
    def is_numbered(self) -> bool:
        return self.name.isdecimal()

    @property
    def key(self) -> str:
        """What the keys of its tensors start with in the state dict."""
        return f"{self.parent.key}{self.name}." if self.parent else ""

    def at(self, path: Path) -> "ConvertedModule":
        """The module at a path from here, made if it is missing."""
        module = self
        for word in path:
            if word not in module.children:
                module.children[word] = ConvertedModule(module, word)
            module = module.children[word]
        return module

    def numbered(self) -> list["ConvertedModule"]:
        return sorted(
            (x for x in self.children.values() if x.is_numbered), key=lambda x: int(x.name)
        )

    def walk(self) -> Iterator["ConvertedModule"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def all_tensors(self) -> list["ModuleMember"]:
        return [member for module in self.walk() for member in module.tensors.values()]

    def claim(self, word: str) -> str:
        """`word` if an attribute can have that name, else a name like it."""
        if self._names is None:
            self._names = Identifiers(MODULE_ATTRIBUTES, attributes=True)
        is_list = word in _RESERVED_IN_LISTS and self.numbered()
        is_method = re.fullmatch(r"forward_\d+", word)
        return self._names.claim(f"{word}_1" if is_list or is_method else word)

    def name_children(self) -> None:
        """Numbered children become a list, unless it would be mostly gaps."""
        indices = {word: int(word) for word in self.children if _INDEX.fullmatch(word)}
        if max(indices.values(), default=0) >= _MAX_PLACES_PER_MODULE * len(indices):
            indices = {}
        others = {word: child for word, child in self.children.items() if word not in indices}
        for child in others.values():
            child.name = ""
        for word, child in others.items():
            child.name = self.claim(f"layer_{word}" if word.isdecimal() else word)

    def expression_for(self, target: "ConvertedModule") -> str | None:
        """The expression for `target` in this module's methods, if it lies inside."""
        if target is self:
            return "self"
        outer = self.expression_for(target.parent) if target.parent else None
        return outer and outer + (f"[{target.name}]" if target.is_numbered else f".{target.name}")


@dataclass(eq=False, kw_only=True)
class ModuleMember(Symbol):
    """A module, or with a name one of its tensors, as expressions mention it."""

    module: ConvertedModule
    name: str = ""
    source: Symbol | None = None
    """What it holds."""
    transposed: bool = False
    is_literal: bool = False
    """Its content is written in the code, and is no part of the state dict."""
    tied_to: "ModuleMember | None" = None

    @property
    def is_saved(self) -> bool:
        """Whether the weights file has it. Of tied weights it has only the first."""
        return self.kind != "field" and not self.is_literal and not self.tied_to

    def expression_in(self, module: ConvertedModule) -> str | None:
        owner = module.expression_for(self.module)
        return owner and (f"{owner}.{self.name}" if self.name else owner)


@dataclass
class ModuleClass:
    """The class of some modules that are alike. `example` is the first of them."""

    name: str
    example: ConvertedModule
    base: str
    parameters: list[str]
    init: list[str]
    methods: list[Method]
