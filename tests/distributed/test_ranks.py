"""One real job of two ranks runs every scenario in job.py, and these tests read what it left."""

import json
import os
import shutil

import pytest

import tensorscope as ts
from tests.distributed import replicas
from tests.distributed.launching import torchrun

WAYS = ["ddp", "talking", "fsdp", "dtensor"]
REASONS = {"talking": "uses allreduce", "fsdp": "uses FSDP", "dtensor": "uses DTensor"}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    status, said = torchrun("-m", "tests.distributed.job", folder, cwd=folder)
    assert status == 0, said
    return folder


@pytest.fixture(scope="module")
def seen(out):
    return [json.loads((out / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("way", WAYS)
def test_healthy_training_has_the_same_weights_and_collectives(out, seen, way):
    for rank in seen:
        unwatched, watched = rank[f"healthy-{way}"]["runs"]
        assert watched == unwatched
        assert unwatched[0] >= 8
        assert rank[f"healthy-{way}"]["found"] == []
        assert (rank[f"healthy-{way}"]["rows"], rank[f"healthy-{way}"]["trace"]) == (4, "None")
    assert list((out / "healthy").iterdir()) == []


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("stage", ["input", "forward", "loss", "backward"])
def test_the_rank_where_it_began_is_named(out, seen, way, stage):
    trace = ts.open(out / f"{way}-{stage}")
    other = "clear" if (way, stage) == ("dtensor", "backward") else "received"  # no reduction
    assert (trace.rank, list(trace.ranks.fault)) == (1, [other, "born"])
    assert (trace.ranks.stage[1], trace.ranks.iteration[1]) == (stage, 2)
    assert trace.report().startswith("The fault began on rank 1")
    assert all(rank[f"{way}-{stage}"]["finite"] for rank in seen)
    found = trace.findings.iloc[0]
    if stage in ("forward", "backward"):
        assert (
            found.module.removeprefix("module.") == {"forward": "gate", "backward": "root"}[stage]
        )
    if way == "ddp":
        ops = {"input": "setitem", "forward": "log", "loss": "div", "backward": "sqrt"}
        assert found.op == trace.steps.op[found.step] == ops[stage]
    else:
        assert REASONS[way] in trace.report()
        assert trace.steps.empty
        assert len(trace.modules) >= 9


@pytest.mark.parametrize("way", ["unused", "static"])
def test_ddp_is_replayed_whatever_its_options(out, way):
    trace = ts.open(out / f"{way}-backward")
    assert (trace.rank, trace.findings.op[0]) == (1, "sqrt")


@pytest.mark.parametrize("way", ["fsdp", "dtensor"])
def test_a_bad_shard_is_blamed_though_every_rank_meets_it_at_once(out, way):
    trace = ts.open(out / f"{way}-parameter")
    assert list(trace.ranks.fault) == ["received", "born"]
    assert (trace.findings.origin[0], trace.findings.module[0]) == ("parameter", "down")


def test_a_rank_that_never_meets_the_nan_stops_with_the_other(out, seen):
    assert "Another rank met a NaN" in seen[0]["lagging"]["message"]
    assert "Iteration 2 failed on rank 1" in seen[1]["lagging"]["message"]
    assert list(ts.open(out / "lagging").ranks.iteration) == [3, 2]
    assert all(rank["lagging"]["finite"] for rank in seen)


@pytest.mark.parametrize("case", ["late receiver", "late loss", "late shard", "by hand"])
def test_no_rank_applies_the_failed_iterations_update(seen, case):
    for rank in seen:
        assert rank["stops"][case] == {"raised": True, "at": 2, "moved": False}


def test_a_rank_that_has_run_out_of_batches_is_not_left_in_a_collective(seen):
    assert seen[0]["stops"]["uneven inputs"]["raised"]
    assert seen[1]["stops"]["uneven inputs"] == {"raised": True, "at": 4, "moved": False}


@pytest.mark.parametrize("case", ["too late", "too late by hand"])
def test_a_rank_that_goes_on_for_the_others_leaves_its_weights_alone(seen, case):
    ahead, failed = (rank["stops"][case] for rank in seen)
    assert (ahead["raised"], ahead["moved"]) == (True, True)
    assert (failed["raised"], failed["moved"], failed["at"] > 2) == (True, False, True)


def test_a_rank_that_is_not_watched_is_not_waited_for(seen):
    assert seen[1]["stops"]["unwatched"] == {"raised": True, "at": 2, "moved": False}
    assert not seen[0]["stops"]["unwatched"]["raised"]


@pytest.mark.parametrize("case", replicas.FAULTS)
def test_replicas_that_differ_are_found_on_every_rank_with_the_cause(out, seen, case):
    words, iteration, line = replicas.FAULTS[case]
    assert seen[0]["replicas"][case] == seen[1]["replicas"][case]
    ((cause, first, text),) = seen[0]["replicas"][case]
    assert (words in cause, first, line in text) == (True, iteration, True), (cause, text)
    found = ts.open(out / f"replicas-{case}").findings.query("check == 'ranks-out-of-sync'")
    assert list(found.ranks) == [(0, 1)]
    assert "between ranks 0 and 1" in found.details.iloc[0]


@pytest.mark.parametrize("case", replicas.HEALTHY)
def test_weights_that_are_meant_to_differ_or_do_not_get_no_finding(seen, case):
    assert [rank["replicas"][case] for rank in seen] == [[], []]


def test_a_warning_of_one_rank_is_saved_as_that_ranks_alone(out):
    trace = ts.open(out / "replicas-broadcasting")
    assert trace.findings[["check", "iteration", "ranks"]].values.tolist() == [
        ["outer-broadcast", 0, (1,)]
    ]
    assert "6 iterations, 1 warning." in trace.report()
    assert "Found on rank 1." in trace.report()
    assert (list(trace.ranks.fault), trace.rank) == (["clear", "clear"], None)


def test_an_overflow_in_one_shard_is_a_skipped_step_on_every_rank(seen):
    for history, losses, skipped, found in (rank["sharded-scaler"] for rank in seen):
        assert history == pytest.approx(losses)
        assert (skipped, found) == ([False, True, False, False], [])


def test_they_stop_together_after_the_last_step_too(out, seen):
    assert "Another rank met a NaN" in seen[0]["last"]["message"]
    assert list(ts.open(out / "last").ranks.fault) == ["clear", "born"]


def test_a_rank_that_received_it_says_so(out, seen):
    assert "came from another" in seen[0]["ddp-forward"]["message"]
    assert "came from another" in ts.open(out / "ddp-forward").of_rank(0).findings.cause[0]


def test_two_ranks_can_both_be_at_fault(out):
    trace = ts.open(out / "both")
    assert list(trace.ranks.fault) == ["born", "born"]
    assert "every rank" in trace.notes[0]


def test_a_job_that_goes_on_is_saved_too(out):
    assert ts.open(out / "going-on").rank == 1


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_differences_begin_where_the_ranks_diverge(out, way):
    first = ts.open(out / f"{way}-forward").differences.iloc[0]
    assert (first["name"].removeprefix("module."), first.kind) == ("gate", "nonfinite")
    assert (first.ranks, first.details) == ((1,), "rank 1: 48 NaN; rank 0: finite")
    gradients = ts.open(out / f"{way}-backward").differences
    assert set(gradients.kind) == {"gradient"}
    assert {name.split(".")[-2] for name in gradients["name"]} == {"embed", "norm"}


def test_an_earlier_failure_is_left_out_however_the_files_were_copied(out, tmp_path):
    for age, file in enumerate(sorted((out / "twice").iterdir(), key=os.path.getmtime)):
        os.utime(shutil.copy(file, tmp_path), (1000 - age, 1000 - age))
    trace = ts.open(tmp_path)
    assert (list(trace.ranks.fault), trace.ranks.stage[1]) == (["received", "born"], "loss")
    assert "2 earlier traces" in trace.report()


def test_a_missing_rank_is_not_filled_in_from_an_earlier_job(out, tmp_path):
    shutil.copy(out / "ddp-forward/iteration-2-rank-1.tscope", tmp_path)
    shutil.copy(out / "ddp-loss/iteration-2-rank-0.tscope", tmp_path)
    (tmp_path / "torn.tscope").write_bytes(b"PK")
    trace = ts.open(tmp_path)
    assert (trace.rank, list(trace.ranks.fault)) == (None, ["received", "missing"])
    assert "Rank 1 left no file" in trace.report()
    assert "torn.tscope is a damaged trace" in trace.report()
    assert "Rank 1 left no file" in trace._repr_html_()
    with pytest.raises(ts.UsageError, match="only of rank 0"):
        trace.of_rank(1)


@pytest.mark.parametrize("way", [*WAYS, "unused", "static"])
def test_one_rank_alone_can_use_its_trace(out, seen, way):
    alone = seen[1][f"traced-{way}"]
    for action in ("value", "probe"):
        assert REASONS.get(way, "done") in alone[action]
    assert (REASONS[way] if way in ("fsdp", "dtensor") else "done") in alone["backward"]
    assert (alone["collectives"], alone["untouched"], alone["shown"]) == (0, True, True)
    assert all(rank[f"traced-{way}"]["same"] for rank in seen)
    trace = ts.open(out / f"traced-{way}")
    assert (trace.rank, trace.findings.op[0]) == (1, "log")


@pytest.mark.parametrize("way", [*WAYS, "unused", "static"])
def test_a_healthy_run_has_no_finding_and_backward_replays_where_it_can(seen, way):
    assert [rank[f"no-grad-{way}"]["findings"] for rank in seen] == [0, 0]
    assert REASONS.get(way, "done") in seen[1][f"no-grad-{way}"]["backward"]


def test_a_dtensor_has_the_statistics_of_its_shard(out):
    trace = ts.open(out / "traced-dtensor")
    assert trace.steps.query("module == 'up' and op == 'linear'").nan.item() == 6 * 16 // 2
    assert "only this rank's part" in trace.report()


def test_the_debugger_does_not_go_back_alone(seen):
    assert "collective" in seen[0]["stepped"]
