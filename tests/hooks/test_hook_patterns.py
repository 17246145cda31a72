"""Which points a hook's pattern selects, and what is said when it selects none."""

import collections

import pytest
from torch import nn

import tensorscope as ts
from tests.zoo import ATTENTIONS, Block, same, seen_by_torch


@pytest.mark.parametrize(
    ("pattern", "exclude", "names"),
    [
        ("*.attn", None, ATTENTIONS),
        ("*.h.*.attn", None, ATTENTIONS),
        ("*.head", None, ["head"]),
        ("h.?", None, ["h.0", "h.1", "h.2"]),
        ("h.[02].attn", None, ["h.0.attn", "h.2.attn"]),
        ("h.1", None, ["h.1"]),
        ("", None, [""]),
        (["h.0.attn", "head", "*.0.attn"], None, ["h.0.attn", "head"]),
        ("*.attn", "*.0.*", ATTENTIONS[1:]),
        ("*.attn", ["h.0.attn", "*.2.*"], ["h.1.attn"]),
    ],
)
def test_globs_keep_the_outputs_of_modules(scope, x, pattern, exclude, names):
    assert scope.hook(pattern, exclude=exclude).names == names
    expected = seen_by_torch(scope.model, x)
    same(dict(scope.run(x).tensors), {name: expected[name] for name in names})


@pytest.mark.parametrize(
    ("pattern", "exclude", "names"),
    [
        ("*:tanh", None, ["h.0.mlp.1:tanh", "h.1.mlp.1:tanh", "h.2.mlp.1:tanh"]),
        ("*:tanh", "h.[01].*", ["h.2.mlp.1:tanh"]),
        ("h.1:*", None, ["h.1:add"]),
        ("*.head:linear", None, ["head:linear"]),
        ("h.0*:*", ["*:linear", "h.0"], ["h.0.mlp.1:tanh"]),
    ],
)
def test_a_colon_reaches_ops(scope, x, pattern, exclude, names):
    handle = scope.hook(pattern, exclude=exclude)
    expected = seen_by_torch(scope.model, x)
    same(dict(scope.run(x).tensors), {name: expected[name.partition(":")[0]] for name in names})
    assert handle.names == names


def test_without_a_colon_no_op_is_reached(scope, x):
    scope.hook("*")
    assert set(scope.run(x).tensors) == set(seen_by_torch(scope.model, x))


def test_an_exact_name_beats_a_glob(x):
    layers = collections.OrderedDict({"a[0]": nn.Tanh(), "a0": nn.ReLU(), "b:c": nn.Sigmoid()})
    scope = ts.load(nn.Sequential(layers))
    scope.hook(["a[0]", "b:c"])
    same(dict(scope.run(x).tensors), {"a[0]": x.tanh(), "b:c": x.tanh().relu().sigmoid()})


@pytest.mark.parametrize("name", ["0", "2"])
def test_a_shared_module_answers_to_each_name_with_every_call(x, name):
    layer = nn.Linear(4, 4)
    scope = ts.load(nn.Sequential(layer, nn.ReLU(), layer))
    scope.hook(name)
    trace = scope.run(x)
    same(trace.tensors.all(name), [layer(x), trace.output])
    same(trace.tensors[name], trace.output)


def test_the_modules_of_a_function_are_hooked_by_their_variable(x):
    block = Block()
    scope = ts.load(lambda x: block(x) * 2)
    scope.hook("block.attn")
    same(scope.run(x).tensors["block.attn"], block.attn(x))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (["*.atn"], {}, r"Did you mean '\*\.attn'"),
        (["attn"], {}, r"Did you mean '\*\.attn'"),
        (["haed"], {}, "Did you mean 'head'"),
        (["tanh"], {}, r"'\*:tanh'"),
        ([["head", "nothing"]], {}, "No module matches 'nothing'"),
        (["*.attn"], {"exclude": "h.*"}, "excluded"),
        ([[]], {}, "at least one"),
        ([nn.ReLU()], {}, "not a ReLU"),
        (["head", "h.0"], {}, "one list"),
        (["head", lambda x: x], {}, "name, tensor, layer_index"),
        (["head"], {"on": "gradient"}, "'grad'"),
    ],
)
def test_a_hook_that_cannot_work_is_refused_at_once(scope, args, options, message):
    with pytest.raises(ts.UsageError, match=message):
        scope.hook(*args, **options)
    assert not scope.has_hooks


@pytest.mark.parametrize(
    ("pattern", "message"), [("*:tahn", r"matched nothing.*\*:tanh"), ("h", "ModuleList")]
)
def test_a_hook_that_never_fired_warns_after_the_run(scope, x, pattern, message):
    scope.hook(pattern)
    with pytest.warns(ts.TensorscopeWarning, match=message) as caught:
        scope.run(x)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_mistyped_name_in_tensors_gets_a_suggestion(scope, x):
    scope.hook("head")
    tensors = scope.run(x).tensors
    assert "haed" not in tensors
    with pytest.raises(KeyError, match="Did you mean 'head'"):
        tensors["haed"]
