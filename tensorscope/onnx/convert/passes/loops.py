"""Writes the calls of a list's modules, one after the other, as a `for` loop."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorscope.onnx.convert.module_tree import Member, Module
from tensorscope.onnx.lowering.program import Block, Statement, walk
from tensorscope.onnx.lowering.symbols import Value, arguments, mentioned

_CALL = re.compile(r"\0\d+\0\(\0\d+\0(, \0\d+\0)*\)")


@dataclass(frozen=True)
class _Call:
    module: Module
    inputs: list[Value]
    result: Value


def roll(
    module: Module,
    body: list[Statement | Block],
    inputs: Sequence[Value],
    results: Sequence[Value],
    values: dict[int, Value],
) -> tuple[list[Statement | Block], bool]:
    """The body with its loops, and whether all of it is one chain through `module` itself."""
    calls = [_call(line, values) for line in body]
    reads = collections.Counter(n for line in walk(body) for n in mentioned(line.expression))
    reads.update(value.number for value in results)
    rolled: list[Statement | Block] = []
    start, is_chain = 0, False
    lists: dict[Module, list[Module]] = {}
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


def _call(line: Statement | Block, values: Mapping[int, Value]) -> _Call | None:
    if isinstance(line, Block) or len(line.targets) != 1 or not _CALL.fullmatch(line.expression):
        return None
    callee, *inputs = (values[number] for number in mentioned(line.expression))
    if not isinstance(callee, Member) or callee.name:
        return None
    return _Call(callee.module, inputs, line.targets[0])


def _carried(chain: list[_Call], members: list[Module], reads: Mapping[int, int]) -> int | None:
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
    owner: Module,
    chain: list[_Call],
    carried: int,
    line: Statement | Block,
    values: dict[int, Value],
) -> list[Statement | Block]:
    layer, layers = Value("layer"), Member(owner.name, "field", module=owner)
    values |= {layer.number: layer, layers.number: layers}
    state, inputs = chain[-1].result, list(chain[0].inputs)
    initial, inputs[carried] = inputs[carried], state
    step = Statement((state,), f"{layer}({arguments(*inputs)})", line.origin)
    return [
        Statement((state,), str(initial), line.origin),
        Block(f"for {layer} in {layers}", [step], line.origin),
    ]
