"""A call that works untraced works traced, and one that fails does so with its own error."""

import dataclasses
import sys

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.zoo import Lambda, ops, same


class Tree(nn.Module):
    def forward(self, x, depth):
        return self(x, depth - 1) + 1 if depth else x.relu()


def deepest_plain_call():
    low, high = 1, sys.getrecursionlimit()
    while high - low > 1:
        try:
            Tree()(torch.ones(1), middle := (low + high) // 2)
            low = middle
        except RecursionError:
            high = middle
    return low


def test_a_recursion_as_deep_as_python_allows():
    depth, x, limit = deepest_plain_call(), torch.ones(1), sys.getrecursionlimit()
    scope, expected = ts.load(Tree()), x + depth
    trace = scope.run(x, depth)
    same([trace.output, trace.value(-1)], [expected] * 2)
    assert "no findings" in trace.report()
    same(scope.debug(x, depth).step().back().resume().output, expected)
    assert sys.getrecursionlimit() == limit


def test_a_recursion_that_is_too_deep_still_fails():
    trace = ts.trace(Tree(), torch.ones(1), deepest_plain_call() + 50)
    assert isinstance(trace.error, RecursionError)


def test_arguments_nested_deeper_than_the_stack_or_inside_themselves():
    tree, loop = torch.ones(1), [torch.ones(1)]
    for _ in range(2 * sys.getrecursionlimit()):
        tree = (tree,)
    loop.append(loop)
    assert ops(ts.trace(lambda tree, loop: loop[0] + 1, tree, loop)) == ["add"]
    assert isinstance(ts.trace(nn.Tanh(), loop).error, TypeError)


def test_a_function_is_not_named_after_the_operator_that_it_resembles():
    assert ops(ts.trace(lambda: 1 & torch.rand(2).long())) == ["rand", "long", "bitwise_and"]


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int = 1


class MuteError(Exception):
    def __str__(self):
        raise AttributeError

    __repr__ = __str__


class FalsyError(Exception):
    def __len__(self):
        return 0


class IncomparableError(Exception):
    __hash__ = None

    def __eq__(self, other):
        raise TypeError


def circular_error():
    error = ValueError("first")
    error.__cause__ = KeyError("second")
    error.__cause__.__cause__ = error
    return error


def fail(module, x):
    x = module.inner(x)
    raise module.make()


@pytest.fixture(params=[FrozenError, MuteError, FalsyError, IncomparableError, circular_error])
def failing(request):
    return Lambda(fail, inner=nn.Linear(2, 2), make=request.param), type(request.param())


def test_an_odd_exception_is_kept_shown_and_saved(failing, tmp_path):
    model, kind = failing
    scope, x = ts.load(model), torch.ones(2, 2)
    for trace in (scope.run(x), scope.probe(x), scope.debug(x).resume().resume().trace):
        assert type(trace.error) is kind
        assert kind.__name__ in trace.report()
        assert kind.__name__ in ts.open(trace.save(tmp_path / "odd.tscope"))._repr_html_()
        same(trace.value(0), model.inner(x))
    assert type(ts.compare(model, model.inner, x).error) is kind


@pytest.mark.parametrize("block", [ts.Scope.record, ts.Scope.watch])
@pytest.mark.parametrize("pattern", [None, "inner", "*:linear"])
def test_an_odd_exception_leaves_a_block_unchanged(failing, block, pattern):
    model, kind = failing
    scope, caught = ts.load(model), None
    if pattern:
        scope.hook(pattern)
    try:
        with block(scope) as result:
            model(torch.ones(2))
    except Exception as error:
        caught = type(error)
    assert caught is kind
    assert kind.__name__ in repr(result)
