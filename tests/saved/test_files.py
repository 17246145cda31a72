import json
import os
import pickle
import random
import resource
import signal
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.record.file import container, writing
from tensorscope.record.file.schema import SCHEMA
from tests.saved.sameness import assert_same_views


@pytest.fixture
def trace():
    scope = ts.load(nn.Sequential(nn.Linear(4, 500), nn.Flatten(0), nn.Linear(5, 2)))
    scope.hook("0")
    return scope.run(torch.ones(2, 4))


@pytest.fixture
def path(trace, tmp_path):
    return trace.save(tmp_path / "run.tscope")


def rewritten(path, edit):
    """A valid archive, in another order, whose header and tables `edit` has changed."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    documents = {name: json.loads(members[name]) for name in ("tensorscope.json", "tables.json")}
    edit(*documents.values())
    members |= {name: json.dumps(document) for name, document in documents.items()}
    with zipfile.ZipFile(path.with_name("edited.tscope"), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("later/addition", *reversed(members)):
            archive.writestr(name, members.get(name, b""))
    return path.with_name("edited.tscope")


def test_paths_work_as_people_type_them(trace, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("~/new folder/Run 1.TSCOPE", "~/no suffix", f"~/{'long' * 60}.tscope"):
        assert trace.save(name) == Path(name).expanduser()
        assert len(ts.open(name).steps) == 3


def test_a_link_is_written_through(trace, path, tmp_path):
    (tmp_path / "latest").symlink_to(path)
    path.write_text("old")
    trace.save(tmp_path / "latest")
    assert len(ts.open(path).steps) == 3


@pytest.mark.parametrize("target", [None, 3, "", b"run"])
def test_what_is_no_path_is_refused(trace, target):
    for action in (trace.save, ts.open):
        with pytest.raises(ts.UsageError, match="Expected a path"):
            action(target)


def test_only_a_file_is_replaced(trace, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ts.TensorscopeError, match="is not a file"):
            trace.save(target)
    with pytest.raises(ts.LoadError, match="is not a file"):
        ts.open(tmp_path / "pipe")


def test_a_full_disk_leaves_the_old_file_and_no_other(trace, path):
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, 2000, len(old) - 10):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(ts.TensorscopeError, match="could not be saved") as caught:
                trace.save(path)
            with pytest.raises(ts.TensorscopeError, match="could not be saved"):
                trace.save(path.parent / "new" / "folder" / path.name)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert isinstance(caught.value, OSError)
        assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], old)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_killed_while_writing_leaves_the_old_file(trace, path):
    old = path.read_bytes()
    if (child := os.fork()) == 0:
        try:
            writing.encoded = lambda tables: os.kill(os.getpid(), signal.SIGKILL)
            trace.save(path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert path.read_bytes() == old
    assert list(path.parent.glob("*.tscope")) == [path]


def test_a_foreign_file_is_named_as_one(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights")
    (tmp_path / "pickle").write_bytes(pickle.dumps([1] * 50))
    (tmp_path / "text").write_text("hello")
    for foreign in tmp_path.iterdir():
        with pytest.raises(ts.LoadError, match="is not a Tensorscope trace"):
            ts.open(foreign)
    with pytest.raises(FileNotFoundError, match="There is no file"):
        ts.open(tmp_path / "absent")


def test_a_file_cut_short_anywhere_is_called_damaged(path):
    whole = path.read_bytes()
    for length in (0, 3, 40, *range(50, len(whole), 499), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ts.LoadError, match="damaged trace" if length else "is empty"):
            ts.open(path)


def test_a_flipped_bit_is_reported_or_harmless(trace, path):
    whole, chance, reported = path.read_bytes(), random.Random(0), 0
    for _ in range(150):
        spoiled = bytearray(whole)
        spoiled[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        path.write_bytes(spoiled)
        try:
            opened = ts.open(path)
            assert opened.tensors["0"].equal(trace.tensors["0"])
            assert opened.report() == trace.report()
        except ts.LoadError:
            reported += 1
    assert reported > 100


def test_a_newer_version_asks_for_an_upgrade(path):
    newer = rewritten(path, lambda header, tables: (header.update(version=2), tables.clear()))
    with pytest.raises(ts.LoadError, match=r"version 2.*Upgrade Tensorscope"):
        ts.open(newer)


def test_what_a_later_release_may_add_is_passed_over(trace, path):
    def add(header, tables):
        header["host"] = "node-3"
        tables["memory"] = {"peak": [1, 2]}
        tables["steps"]["stream"] = [0, 0, 1]
        tables["tensors"]["form"] = ["compressed"]

    opened = ts.open(rewritten(path, add))
    assert_same_views(opened, trace)
    with pytest.raises(ts.LoadError, match="Upgrade Tensorscope"):
        opened.tensors["0"]


def test_a_trace_from_another_device_and_rank_opens(path):
    def move(header, tables):
        header.update(rank=3, world_size=8)
        tables["types"]["device"] = ["npu:3"] * len(tables["types"]["device"])

    opened = ts.open(ts.open(rewritten(path, move)).save(path))
    assert (opened.steps.device[0], opened.tensors["0"].device.type) == ("npu:3", "cpu")
    assert (run_of(opened).provenance.rank, run_of(opened).provenance.world_size) == (3, 8)


@pytest.mark.parametrize(
    ("table", "column", "cell"),
    [
        ("steps", "op", 5),
        ("steps", "site", 99),
        ("steps", "inputs", [-1]),
        ("steps", "seconds", "soon"),
        ("values", "before", 0),
        ("calls", "parent", 0),
        ("findings", "severity", "dire"),
        ("types", "shape", "wide"),
        ("arrays", "shape", [2**40]),
    ],
)
def test_a_cell_that_makes_no_sense_is_damage(path, table, column, cell):
    edited = rewritten(path, lambda _, tables: tables[table][column].__setitem__(0, cell))
    with pytest.raises(ts.LoadError, match="damaged trace"):
        ts.open(edited).tensors["0"]


def test_oversized_tables_are_refused_unread(path, monkeypatch):
    monkeypatch.setattr(container, "MAX_JSON", 500)
    with pytest.raises(ts.LoadError, match="more than any trace needs"):
        ts.open(path)


def test_the_manual_lists_every_table_and_column():
    manual = (Path(__file__).parents[2] / "docs" / "saving.md").read_text().splitlines()
    for table, columns in SCHEMA.items():
        (row,) = (line for line in manual if line.startswith(f"| `{table}` |"))
        assert [name for name in columns if f"`{name}`" not in row] == []
