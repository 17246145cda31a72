"""Names a method's variables as a person might: `x` flows through, and what waits has a name."""

import collections
import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorscope.codegen.names import Identifiers, is_plain_name
from tensorscope.onnx.convert.conversion import Conversion
from tensorscope.onnx.convert.module_tree import Method, ModuleMember
from tensorscope.onnx.convert.patterns.sizes import SizeVariable
from tensorscope.onnx.lowering.program import CodeBlock, Statement, walk
from tensorscope.onnx.lowering.symbols import Symbol, mentioned

_MAIN_NAMES = ("x", "y", "z")
_CALLEE = re.compile(r"\bself[\w.\[\]]*?\.(\w+)(\[\d+\])*\(")
_NOUNS = {
    **dict.fromkeys(("Gather", "GatherND", "GatherElements"), "picked"),
    **dict.fromkeys(("ScatterND", "ScatterElements"), "updated"),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand"), "view"),
    **dict.fromkeys(("Split", "Slice"), "part"),
    **dict.fromkeys(("Mul", "MatMul", "Gemm"), "product"),
    "Add": "total",
    "Sub": "difference",
    "Div": "ratio",
    "Concat": "joined",
    "ConstantOfShape": "filled",
    "NonZero": "indices",
}
_MIN_FORK_READERS = 3  # a value that this many modules read is not carried on by any one of them


def name_variables(conversion: Conversion) -> None:
    """The parameters of `Model.forward` keep the file's names where Python allows them."""
    inputs = {value: name for name, value in conversion.program.inputs.items()}
    for each in conversion.classes:
        given = inputs if each.example is conversion.root else {}
        each.methods = [replace(x, names=_names(x, given, conversion)) for x in each.methods]


def _names(method: Method, given: Mapping[Symbol, str], conversion: Conversion) -> dict[int, str]:
    namer = _MethodNamer(conversion, method.body)
    for value, name in given.items():
        if is_plain_name(name) and name not in (*conversion.reserved, *keyword.kwlist, "self"):
            namer.keep(value, name)
    for value in method.parameters:
        hint = value.hint if isinstance(value, ModuleMember) else conversion.hints.get(value)
        if value.number not in namer.of:
            namer.claim(value, given.get(value) or hint or namer.free_main_name() or "other")
    namer.name(method.body, {value.number for value in method.parameters})
    return namer.of


class _MethodNamer:
    """Names one method's variables. A name is free again after its value's last read."""

    def __init__(self, conversion: Conversion, body: Sequence[Statement | CodeBlock]) -> None:
        self.of: dict[int, str] = {}
        self._space = Identifiers(conversion.reserved)
        self._hints, self._values = conversion.hints, conversion.values
        self._mentions = collections.Counter(n for line in walk(body) for n in _mentions(line))
        calls = (line.expression for line in walk(body) if _CALLEE.search(line.expression))
        self._calls = collections.Counter(n for call in calls for n in mentioned(call))

    def claim(self, value: Symbol, hint: str) -> None:
        self.of[value.number] = self._space.claim(hint)

    def keep(self, value: Symbol, name: str) -> None:
        """An input may hide a builtin that the code does not use, such as `id`."""
        self.of[value.number] = name
        self._space.reserve(name)

    def name(self, body: Sequence[Statement | CodeBlock], own: set[int]) -> None:
        within = [[n for inner in walk([line]) for n in _mentions(inner)] for line in body]
        counts = collections.Counter(n for numbers in within for n in numbers)
        # A value from outside a loop is read again in its next iteration.
        last = {
            n: index
            for index, numbers in enumerate(within)
            for n in numbers
            if counts[n] == self._mentions[n] and (n in own or n not in self.of)
        }
        for index, line in enumerate(body):
            ending = [n for n in dict.fromkeys(within[index]) if last.get(n) == index]
            if isinstance(line, CodeBlock):
                self._name_block(line)
                self._release(ending)
                continue
            freed = self._release([n for n in ending if n in self.of])
            following = within[index + 1] if index + 1 < len(body) else []
            for place, target in enumerate(line.targets):
                if self._mentions[target.number] == 1:
                    self.of[target.number] = "_"
                elif target.number not in self.of:
                    is_passing = target.number in following and last.get(target.number) == index + 1
                    hint = self._hint(line, place, freed, is_passing=is_passing)
                    self.claim(target, hint)

    def _name_block(self, block: CodeBlock) -> None:
        for number in mentioned(block.expression):
            if number not in self.of:
                self.claim(self._values[number], self._values[number].hint)
        self.name(block.body, set())

    def _release(self, numbers: list[int]) -> list[str]:
        fresh = [n for n in numbers if self._mentions.pop(n, None)]
        for number in fresh:
            self._space.release(self.of[number])
        return [self.of[number] for number in fresh]

    def _hint(self, line: Statement, place: int, freed: list[str], *, is_passing: bool) -> str:
        target = line.targets[place]
        if hint := self._hints.get(target):
            return hint
        read = (self._values[n] for n in dict.fromkeys(mentioned(line.expression)))
        tensors = [x for x in read if not isinstance(x, SizeVariable)]
        callee = _CALLEE.search(line.expression)
        if (
            callee
            and not is_passing
            and any(self._calls[x.number] >= _MIN_FORK_READERS for x in tensors)
        ):
            return callee[1]
        if len(tensors) == 1 == len(line.targets) and tensors[0] not in self._hints:
            name = self.of[tensors[0].number]
            if name in freed and (name in _MAIN_NAMES or not self._space.is_free("x")):
                return name
        noun = _NOUNS.get(line.origin.op_type, line.origin.op_type.lower())
        return self.free_main_name() or (callee[1] if callee else noun)

    def free_main_name(self) -> str | None:
        return next(filter(self._space.is_free, _MAIN_NAMES), None)


def _mentions(line: Statement | CodeBlock) -> list[int]:
    targets = line.targets if isinstance(line, Statement) else ()
    return [*mentioned(line.expression), *(target.number for target in targets)]
