"""Writes the calls of a list's modules, one after the other, as a `for` loop."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorscope.onnx.convert.module_tree import ConvertedModule, ModuleMember
from tensorscope.onnx.lowering.program import CodeBlock, Statement, walk
from tensorscope.onnx.lowering.symbols import Symbol, arguments, mentioned

_CALL = re.compile(r"\0\d+\0\(\0\d+\0(, \0\d+\0)*\)")


@dataclass(frozen=True)
class _ChildCall:
    module: ConvertedModule
    inputs: list[Symbol]
    result: Symbol


def roll_loops(
    module: ConvertedModule,
    body: list[Statement | CodeBlock],
    inputs: Sequence[Symbol],
    results: Sequence[Symbol],
    values: dict[int, Symbol],
) -> tuple[list[Statement | CodeBlock], bool]:
    """The body with its loops, and whether all of it is one chain through `module` itself."""
    calls = [_call(line, values) for line in body]
    reads = collections.Counter(n for line in walk(body) for n in mentioned(line.expression))
    reads.update(value.number for value in results)
    rolled: list[Statement | CodeBlock] = []
    start, is_chain = 0, False
    lists: dict[ConvertedModule, list[ConvertedModule]] = {}
    while start < len(body):
        first = calls[start]
        owner = first.module.parent if first else None
        if owner and owner not in lists:
            lists[owner] = owner.numbered()
        members = lists[owner] if owner else []
        is_start = first and members and first.module is members[0]
        chain = list(filter(None, calls[start : start + len(members)])) if is_start else []
        is_pure = owner is not None and len(owner.children) == len(members)
        carried = _carried(chain, members, reads) if is_pure else None
        if owner is None or carried is None:
            rolled.append(body[start])
            start += 1
            continue
        is_whole = owner is module and len(chain) == len(body) and len(chain[0].inputs) == 1
        is_chain = is_whole and len(inputs) == 1 and list(results) == [chain[-1].result]
        rolled += _loop(owner, chain, carried, body[start], values) if chain[1:] else [body[start]]
        start += len(chain)
    return rolled, is_chain


def _call(line: Statement | CodeBlock, values: Mapping[int, Symbol]) -> _ChildCall | None:
    if (
        isinstance(line, CodeBlock)
        or len(line.targets) != 1
        or not _CALL.fullmatch(line.expression)
    ):
        return None
    callee, *inputs = (values[number] for number in mentioned(line.expression))
    if not isinstance(callee, ModuleMember) or callee.name:
        return None
    return _ChildCall(callee.module, inputs, line.targets[0])


def _carried(
    chain: list[_ChildCall], members: list[ConvertedModule], reads: Mapping[int, int]
) -> int | None:
    """Which argument is the result of the call before, if the calls are alike in all else."""
    if not chain or [call.module for call in chain] != members:
        return None
    first = chain[0].inputs
    has_gaps = int(members[-1].name) >= len(members)  # they hold nn.Identity
    if has_gaps and len(first) > 1:
        return None
    for place in range(len(first)):
        if all(
            reads[before.result.number] == 1
            and after.inputs == [*first[:place], before.result, *first[place + 1 :]]
            for before, after in itertools.pairwise(chain)
        ):
            return place
    return None


def _loop(
    owner: ConvertedModule,
    chain: list[_ChildCall],
    carried: int,
    line: Statement | CodeBlock,
    values: dict[int, Symbol],
) -> list[Statement | CodeBlock]:
    layer, layers = Symbol("layer"), ModuleMember(owner.name, "field", module=owner)
    values |= {layer.number: layer, layers.number: layers}
    state, inputs = chain[-1].result, list(chain[0].inputs)
    initial, inputs[carried] = inputs[carried], state
    step = Statement((state,), f"{layer}({arguments(*inputs)})", line.origin)
    return [
        Statement((state,), str(initial), line.origin),
        CodeBlock(f"for {layer} in {layers}", [step], line.origin),
    ]
