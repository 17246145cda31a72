"""Finds the rules for an op and hands them its arguments.

A rule is a generator with the op's own signature, as far as it needs it:

    @rule("narrow")
    def narrow(input: Operand, dim: int, start: int, length: int) -> Violations:
        if length < 0:
            yield NEGATIVE_LENGTH(f"The length is {length}.")

It yields every broken condition, and nothing if torch would accept the call. Tensors arrive as
`Operand`s, also inside lists and tuples. Keywords and trailing arguments that it does not name
are dropped. A keyword-only `op` receives the op's name. The rules of `add` also serve `add_`.
A parameter annotated `Operand` or `Operand | None` is checked to be one before the rule runs.
A rule for a module class receives the module, then the arguments of its forward.
"""

import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from tensorscope.checks.catalog import Violation
from tensorscope.checks.crashes.non_tensor_args import NonTensorViolation, not_a_tensor
from tensorscope.checks.operands import Operand, UnreadableError
from tensorscope.record.steps import Value
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.ops import Op, identify

Violations = Iterator[Violation]
Rule = Callable[..., Violations]
RuleTarget = str | type[torch.nn.Module]
RuleT = TypeVar("RuleT", bound=Rule)

EVERY_OP = "*"  # such a rule is called as rule(op, operands)
RULES: defaultdict[RuleTarget, list[Rule]] = defaultdict(list)

_DEEPEST_LIST = 32  # a list may contain itself
_KEPT_WHOLE = (torch.Size, torch.nn.utils.rnn.PackedSequence)
_OTHER_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}
_OTHER_SPELLINGS |= {"x1": "input", "x2": "other", "self": "input", "tensor": "input"}
_OTHER_SPELLINGS |= {"A": "input", "B": "other"}


def rule(*targets: RuleTarget) -> Callable[[RuleT], RuleT]:
    """Register a rule for ops, by name, or for module classes."""

    def register(function: RuleT) -> RuleT:
        for target in targets:
            RULES[target].append(function)
        return function

    return register


@dataclass
class Call:
    """A call to be judged, with live arguments in the order that the user wrote them."""

    op: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    describe: Callable[[torch.Tensor], Value]
    names: Mapping[int, str] = field(default_factory=dict)  # by the id of the argument
    module: torch.nn.Module | None = None  # set if the module itself refused the call
    operands: dict[int, Operand] = field(default_factory=dict)

    def wrap(self, argument: Any, fallback: str, depth: int = 0) -> Any:
        """The argument with an `Operand` for each tensor in it."""
        name = self.names.get(id(argument), fallback)
        if isinstance(argument, torch.Tensor):
            if id(argument) not in self.operands:
                value = self.describe(argument)
                name = self.names.get(id(argument)) or _state_name(value) or fallback
                self.operands[id(argument)] = Operand(name, value, argument)
            return self.operands[id(argument)]
        if isinstance(argument, list | tuple) and not isinstance(argument, _KEPT_WHOLE):
            if depth > _DEEPEST_LIST:
                return argument
            items = [
                self.wrap(item, f"{name}[{index}]", depth + 1)
                for index, item in enumerate(argument)
            ]
            return items if isinstance(argument, list) else tuple(items)
        return argument

    def all_operands(self) -> list[Operand]:
        """Every tensor of the call, in order."""
        for position, argument in enumerate(self.args):
            self.wrap(argument, f"argument {position + 1}" if position else "input")
        for keyword, argument in self.kwargs.items():
            self.wrap(argument, keyword)
        return list(self.operands.values())


def op_of(func: Callable[..., Any] | str) -> Op:
    """The op that a torch function, a custom op or a name stands for."""
    if type(func).__name__ == "CustomOpDef":  # only its repr has its name in public
        return Op(repr(func).rpartition("::")[2].removesuffix(")>"))
    return Op(func) if isinstance(func, str) else identify(func)


def op_call(
    func: Callable[..., Any] | str,
    arguments: Arguments,
    describe: Callable[[torch.Tensor], Value],
    names: Mapping[int, str],
) -> Call:
    """A call of a torch function, in the one form that its rules take."""
    (args, kwargs), op = arguments, op_of(func)
    if op.reflected:
        args = args[::-1]
    elif len(args) > 1 and func is torch.Tensor.where:
        args = (args[1], args[0], *args[2:])
    elif len(args) > 1 and _is_aten_embedding(func, op):
        args, kwargs = (args[1], args[0]), {}  # it does not check its `padding_idx`
    elif func is torch.nn.functional.unfold:  # as in a trace, or it would read as `Tensor.unfold`
        settings = zip(("dilation", "padding", "stride"), args[2:], strict=False)
        args, kwargs = args[:2], {**dict(settings), **kwargs}
    return Call("to" if op.cast else op.name, args, kwargs, describe, names)


def rules_for(call: Call) -> list[Rule]:
    """The rules that are particular to this op or module."""
    targets: list[RuleTarget] = [call.op]
    if call.module is not None:
        # A subclass with a forward of its own may hand torch's other arguments than it got.
        classes = type(call.module).__mro__
        targets = [x for x in classes if getattr(x, "forward", None) is type(call.module).forward]
        if targets[-1].__module__.startswith("torch."):
            targets = list(classes)
    elif call.op.endswith("_"):
        targets.append(call.op[:-1])
    return list(dict.fromkeys(found for target in targets for found in RULES.get(target, ())))


def apply(function: Rule, call: Call) -> list[Violation] | None:
    """Run one rule. None if the call has a form that the rule does not take."""
    signature = inspect.signature(function)
    bound = _bind(signature, call)
    if bound is None:
        return None
    wrong: list[Violation] = []
    for name, argument in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.annotation is int and parameter.kind is not parameter.VAR_POSITIONAL:
            try:
                bound.arguments[name] = operator.index(argument)  # torch takes 0-d tensors too
            except TypeError:
                return None
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            bound.arguments[name] = {key: call.wrap(x, key) for key, x in argument.items()}
            continue
        bound.arguments[name] = call.wrap(argument, name)
        if parameter.kind is not parameter.VAR_POSITIONAL and _misses_tensor(parameter, argument):
            wrong.append(not_a_tensor(name, argument))
    if any(operand.value.shape is None for operand in call.operands.values()):
        return None  # the rules know nothing of ragged tensors
    violations = []
    with suppress(UnreadableError):
        for found in wrong or function(*bound.args, **bound.kwargs):
            violations.append(_with_users_name(found, call))
    return violations


def apply_general(call: Call) -> list[Violation]:
    """Run the rules that hold for every op."""
    operands = call.all_operands()
    return [found for function in RULES[EVERY_OP] for found in function(call.op, operands)]


def _with_users_name(found: Violation, call: Call) -> Violation:
    """Rules know an argument that is no tensor only by the name of their parameter."""
    if isinstance(found, NonTensorViolation) and id(found.argument) in call.names:
        return not_a_tensor(call.names[id(found.argument)], found.argument)
    return found


def _is_aten_embedding(func: object, op: Op) -> bool:
    return op.name == "embedding" and callable(func) and func is not torch.nn.functional.embedding


def _bind(signature: inspect.Signature, call: Call) -> inspect.BoundArguments | None:
    parameters = signature.parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    args = [*call.args] if call.module is None else [call.module, *call.args]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        del args[sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds) :]
    kwargs = {}
    for keyword, argument in call.kwargs.items():
        name = keyword if keyword in parameters else _OTHER_SPELLINGS.get(keyword, keyword)
        if name in parameters or inspect.Parameter.VAR_KEYWORD in kinds:
            kwargs[name] = argument
    if "op" in parameters:
        kwargs["op"] = call.op
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        return None


def _misses_tensor(parameter: inspect.Parameter, argument: object) -> bool:
    if parameter.annotation == Operand | None and argument is None:
        return False
    wants_tensor = parameter.annotation in (Operand, Operand | None)
    return wants_tensor and not isinstance(argument, torch.Tensor)


def _state_name(value: Value) -> str:
    return value.name if value.origin in ("parameter", "buffer") else ""
