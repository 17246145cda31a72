"""Compiled, scripted and exported models."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.zoo import BLOCK_OPS, Block, noted, ops, same

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|deprecated)")


def compiled_in_place(model, backend):
    model.compile(backend=backend)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda model, backend: torch.compile(model, backend=backend),
        lambda model, backend: torch.compile(model, backend=backend, fullgraph=True),
        lambda model, backend: torch.compile(lambda x: model(x), backend=backend),
        lambda model, backend: nn.Sequential(torch.compile(model, backend=backend)),
        compiled_in_place,
        lambda model, backend: lambda x, f=torch.compile(model.forward, backend=backend): f(x),  # noqa: B008
    ],
    ids=["module", "fullgraph", "function", "submodule", "in place", "in a lambda"],
)
def test_compiled_models_run_eagerly_and_stay_compiled(build):
    torch.compiler.reset()
    graphs, x = [], torch.randn(2, 4)
    model = build(Block(), lambda graph, inputs: graphs.append(graph) or graph)
    expected = model(x)
    trace = ts.trace(model, x)
    assert ops(trace) == BLOCK_OPS
    assert "not fully checked (compiled code ran eagerly)" in trace.report()
    same([trace.output, trace.value(5), model(x)], [expected] * 3)
    assert list(ts.trace(model, torch.ones(3)).findings.op) == ["linear"]
    assert len(graphs) == 1


def test_a_compiled_model_is_hooked_by_its_own_paths():
    model, x = Block(), torch.randn(2, 4)
    scope = ts.load(torch.compile(model, backend="eager"))
    handle = scope.hook("*.attn")
    same(scope.run(x).tensors[handle.names[0]], model.attn(x))


@pytest.mark.parametrize(
    "call",
    [
        "torch.compile(lambda x: x.sin(), backend='eager')(x)",
        "torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))",
    ],
    ids=["compile", "cond"],
)
def test_a_model_that_is_the_first_to_import_the_compiler(call):
    script = f"""
import torch, tensorscope as ts
x = torch.ones(2)
trace = ts.trace(lambda x: {call}, x)
assert torch.equal(trace.output, x.sin())
assert torch.equal(trace.value(-1), x.sin())
assert len(trace.steps) < 5, list(trace.steps.op)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


SCRIPTERS = {
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, torch.ones(2, 4)),
    "freeze": lambda model: torch.jit.freeze(torch.jit.script(model.eval())),
    "submodule": lambda model: nn.Sequential(torch.jit.script(model)),
    "function": lambda model: torch.jit.trace(
        lambda x: F.linear(x, torch.eye(4)).tanh(), torch.ones(4)
    ),
}


@pytest.mark.parametrize("script", SCRIPTERS.values(), ids=SCRIPTERS)
def test_scripted_models_show_their_aten_ops_and_errors(script):
    model, x = script(Block()), torch.randn(2, 4)
    for _ in range(3):  # TorchScript optimises a graph after profiling it
        trace = ts.trace(model, x)
        same(trace.output, model(x))
        assert ops(trace).count("tanh") == 1
    assert noted(trace, "TorchScript")
    same(trace.value(trace.steps.query("op != 'detach'").index[-1]), trace.output)

    failed = ts.trace(model, torch.ones(2, 3))
    assert type(failed.error) is RuntimeError
    assert "cannot be multiplied" in str(failed.error)
    assert failed.findings.op[0] in ("addmm", "mm")


def test_modules_inside_torchscript_cannot_be_hooked_but_its_ops_can():
    model, x = Block(), torch.randn(2, 4)
    scope = ts.load(torch.jit.script(model))
    with pytest.raises(ts.UsageError, match="TorchScript"):
        scope.hook("attn")
    scope.hook("*:tanh")
    same(scope.run(x).tensors[":tanh"], model.mlp[:2](x + model.attn(x)))


def test_an_exported_program_has_its_module_paths():
    model, x = Block(), torch.randn(2, 4)
    trace = ts.trace(torch.export.export(model, (x,)), x)
    same(trace.output, model(x))
    assert list(trace.steps.module) == ["attn", "", "mlp.0", "mlp.1", "mlp.2", ""]
    assert ops(trace) == BLOCK_OPS
