"""Every release must open these files, so they are never written again."""

import math
from pathlib import Path

import pytest
import torch

import tensorscope as ts
from tensorscope.api.trace import run_of
from tests.saved.sameness import assert_same_views, reopened

FILES = Path(__file__).parent / "version_1"


def test_a_crash():
    trace = ts.open(FILES / "crash.tscope")
    ops = ["linear", "clamp", "to", "eye", "to_sparse", "transpose", "linear"]
    assert list(trace.steps.op) == ops
    assert list(trace.steps.loc[0, ["shape", "min", "max", "mean"]]) == [(1, 3, 4), 1, 5, 3]
    assert list(trace.modules.module) == ["", "embed", "head"]
    (found,) = trace.findings.itertuples()
    assert (found.check, found.module, found.cause_step) == ("matmul-inner-size", "head", 5)
    assert list(trace.lineage(0).op) == ["transpose", "linear"]
    assert "(mixer.py:19), step 6\n   | return (self.head(x) * 0).sqrt().sum()" in trace.report()
    assert trace.graph.nodes.attributes[1] == {"max": math.inf}
    assert list(trace.graph.parameters.name)[:2] == ["embed.weight", "embed.bias"]
    assert type(trace.error) is RuntimeError
    assert str(trace.error) == "mat1 and mat2 shapes cannot be multiplied (4x3 and 4x1)"
    assert (run_of(trace).provenance.rank, run_of(trace).provenance.iteration) == (3, 40_000)


def test_kept_tensors():
    tensors = ts.open(FILES / "crash.tscope").tensors
    expected = torch.tensor([[[1.0], [3], [5]]]).expand(1, 3, 4)
    torch.testing.assert_close(tensors["embed"], expected, rtol=0, atol=0)
    torch.testing.assert_close(tensors["half"], expected.bfloat16(), rtol=0, atol=0)
    torch.testing.assert_close(tensors["sparse"], torch.eye(2).to_sparse(), rtol=0, atol=0)


def test_gradients():
    trace = ts.open(FILES / "gradient.tscope")
    assert (trace.findings.check[0], trace.findings.op[0]) == ("nonfinite-gradient", "sqrt")
    assert list(trace.gradients.nan) == [8, 4, 4, 1]
    assert trace.steps.grad_inf[6] == 3


def test_onnx_nodes():
    trace = ts.open(FILES / "onnx.tscope")
    assert list(trace.steps.node) == ["/block/Neg", "/block/Log"]
    assert list(trace.findings.node) == ["/block/Log"]


@pytest.mark.parametrize(
    ("name", "reason", "note"),
    [
        ("interrupted", "interrupted", "A KeyboardInterrupt ended the run."),
        ("stopped", "stopped", "The run was stopped before its end."),
        ("hook_failed", "stopped", "The last call of the model did not return."),
        ("truncated", "truncated", "Recording stopped at the limit of 2 steps."),
        ("check_crashed", "a check crashed", "Tensorscope failed while checking the run: Zero"),
        ("skipped", "a check was skipped", "The probe needs an input with two or more samples"),
        ("uncalled", "the model was never called", "scope.model was never called in this run."),
    ],
)
def test_a_file_with_no_gaps_table_still_says_what_was_not_checked(name, reason, note):
    trace = ts.open(FILES / f"{name}.tscope")
    assert trace.report().splitlines()[0].endswith(f"s, not fully checked ({reason}).")
    (only,) = trace.notes
    assert only.startswith(note)


@pytest.mark.parametrize(
    ("name", "verdict"), [("healthy", "no findings"), ("crash", "1 error"), ("onnx", "1 error")]
)
def test_no_gap_is_made_up(name, verdict):
    assert ts.open(FILES / f"{name}.tscope").report().splitlines()[0].endswith(f"s, {verdict}.")


@pytest.mark.parametrize("name", sorted(file.stem for file in FILES.iterdir()))
def test_each_shows_in_every_view_and_can_be_saved_again(name, tmp_path):
    trace = ts.open(FILES / f"{name}.tscope")
    assert_same_views(reopened(trace, tmp_path), trace)
