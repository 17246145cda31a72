"""What must hold for any healthy model. Plain torch is the oracle for each trial."""

import copy
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import tensorscope as ts
from tensorscope.api.graph import explorer_of
from tensorscope.api.trace import run_of
from tensorscope.torch_compat.nesting import main_tensors, mapped, tensors_in
from tests.checks.sketches import gaps
from tests.saved.sameness import assert_same_views, reopened


@dataclass(frozen=True)
class Case:
    """The model itself is never run, so each trial's copy starts from the same state."""

    model: torch.nn.Module
    args: tuple
    kwargs: dict

    def fresh(self):
        """A copy of each part, with the generators at their start."""
        model = copy.deepcopy(self.model)
        args, kwargs = mapped((self.args, self.kwargs), torch.Tensor, with_a_graph_of_its_own)
        reseed()
        return model, args, kwargs

    def plain(self):
        model, args, kwargs = self.fresh()
        return model, model(*args, **kwargs)

    def traced(self):
        model, args, kwargs = self.fresh()
        return model, ts.trace(model, *args, **kwargs)


def with_a_graph_of_its_own(tensor):
    """It is no leaf, since a module may write to it."""
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def reseed():
    torch.default_generator.manual_seed(1)
    np.random.seed(1)
    random.seed(1)


def generators():
    return torch.rand(1).item(), np.random.rand(), random.random()


def assert_identical(actual, expected):
    ours, theirs = dict(tensors_in(actual)), dict(tensors_in(expected))
    assert theirs, "there is nothing to compare"
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def assert_same_state(model, other):
    if state := other.state_dict():
        assert_identical(model.state_dict(), state)


def assert_healthy(trace):
    """No finding, and no check that crashed or was skipped."""
    assert trace.findings.empty, trace.report()
    assert not gaps(trace), trace.report()


def assert_true_findings(trace, results):
    """Some of torch's samples do give NaN. Those must be found, and nothing else."""
    if all(x.isfinite().all() for x in results if not x.is_nested):
        assert_healthy(trace)
    else:
        checks = trace.findings["check"]
        assert len(checks) > 0
        assert not gaps(trace, "crashed"), trace.report()
        assert checks.str.startswith("nonfinite").all(), trace.report()


def forward(case):
    plain, expected = case.plain()
    drawn = generators()
    model, trace = case.traced()
    assert_identical(trace.output, expected)
    assert_same_state(model, plain)
    assert generators() == drawn
    assert_true_findings(trace, main_tensors(expected))


def without_gradients(case):
    with torch.inference_mode():
        expected = case.plain()[1]
        trace = case.traced()[1]
    assert_identical(trace.output, expected)
    assert_true_findings(trace, main_tensors(expected))


def backward(case):
    def loss(output):
        tensors = [x for x in main_tensors(output) if x.requires_grad]
        return sum((x.abs() if x.is_complex() else x).sin().sum() for x in tensors)

    plain, args, kwargs = case.fresh()
    inputs = [x for x in main_tensors((args, kwargs)) if x.requires_grad]
    for tensor in inputs:
        tensor.retain_grad()
    expected = plain(*args, **kwargs)
    if not any(x.requires_grad for x in main_tensors(expected)):
        return
    loss(expected).backward()
    model, trace = case.traced()
    norms = trace.backward(loss).gradients.set_index("parameter")["norm"].dropna()
    gradients = [x.grad for x in (*inputs, *plain.parameters()) if x.grad is not None]
    assert_true_findings(trace, [*main_tensors(expected), *gradients])
    wanted = {k: x.grad.norm().item() for k, x in plain.named_parameters() if x.grad is not None}
    torch.testing.assert_close(norms.to_dict(), wanted, rtol=1e-3, atol=1e-6)
    assert all(x.grad is None for x in model.parameters())
    if trace.findings.empty:
        assert_healthy(trace.backward())


def values(case):
    plain, drawn = case.plain()[0], generators()
    model, trace = case.traced()
    written = [not any(x.unwritten for x in step.outputs) for step in run_of(trace).record.steps]
    steps = trace.steps.loc[written].dropna(subset="max")
    for number, step in steps.iloc[[0, len(steps) // 2, -1] if len(steps) else []].iterrows():
        value = main_tensors(trace.value(number))[0]
        assert value.shape == step["shape"]
        assert value[value.isfinite()].max().item() == step["max"]
    assert_same_state(model, plain)
    assert generators() == drawn


def saving(case):
    trace = case.traced()[1]
    with tempfile.TemporaryDirectory() as folder:
        assert_same_views(reopened(trace, Path(folder)), trace)


def graph(case):
    trace = case.traced()[1]
    graph = trace.graph
    assert list(graph.nodes["op"]) == list(trace.steps["op"])
    assert ts.Graph.from_json(graph.to_json()) == graph
    page = explorer_of(graph).everything()
    assert page["overview"]["nodes"] == len(graph.nodes) <= len(page["details"])


def stepping(case):
    plain, expected = case.plain()
    model, args, kwargs = case.fresh()
    with ts.load(model).debug(*args, **kwargs) as dbg:
        for move in (dbg.step, dbg.next, dbg.next, dbg.out, dbg.resume):
            if not dbg.done:
                before = dbg.position
                assert move().position >= before, dbg
        assert_identical(dbg.output, expected)
        steps = dbg.trace.steps
        if len(steps) > 1:
            assert dbg.goto(len(steps) // 2).back().position == len(steps) // 2 - 1
        assert_identical(dbg.resume().output, expected)
        pd.testing.assert_series_equal(dbg.trace.steps["op"], steps["op"])
    assert_same_state(model, plain)


def comparing(case):
    model, args, kwargs = case.fresh()
    diff = ts.compare(model, copy.deepcopy(model), *args, kwargs=kwargs)
    assert diff.first is None, diff
    assert len(diff.table)


def planting(case):
    """The weight is the one that the output depends on most, so that its change must show."""
    plain, expected = case.plain()
    outputs = [x.abs().sum() for x in main_tensors(expected) if x.requires_grad]
    if not outputs:
        return
    sum(outputs).backward()
    gradients = {k: x.grad for k, x in plain.named_parameters() if x.grad is not None}
    if not (used := {k: x.abs().max() for k, x in gradients.items() if x.any()}):
        return
    later = list(used)[len(used) // 2 :]
    name = max(later, key=used.get)
    model, args, kwargs = case.fresh()
    changed = copy.deepcopy(model)
    with torch.no_grad():
        weight = changed.get_parameter(name)
        weight += torch.randn_like(weight)
    diff = ts.compare(model, changed, *args, kwargs=kwargs)
    assert diff.first is not None, f"{name}: {diff}"
    assert f"`{name}`" in diff.first.cause, f"{name}: {diff}"


def extracting(case):
    """The block is the largest call of a numbered module, else the whole model."""
    trace = case.traced()[1]
    calls = trace.modules.drop_duplicates("module", keep=False)
    blocks = calls[calls["module"].str.contains(r"\.\d+$")]
    path = blocks["module"][(blocks["stop"] - blocks["start"]).idxmax()] if len(blocks) else ""
    function = trace.extract(path)

    plain, args, kwargs = case.fresh()
    seen = {}
    block = plain.get_submodule(path)
    block.register_forward_pre_hook(lambda *_: seen.update(generator=torch.get_rng_state()))
    block.register_forward_hook(
        lambda _, __, output: seen.update(output=[x.clone() for x in main_tensors(output)])
    )
    plain(*args, **kwargs)
    reseed()
    torch.set_rng_state(seen["generator"])
    assert_identical(main_tensors(function(*function.example_inputs)), seen["output"])


TRIALS = (
    *(forward, without_gradients, backward, values, saving, graph),
    *(stepping, comparing, planting, extracting),
)
