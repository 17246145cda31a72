"""A writer that fails raises `SaveError`, and leaves every file and folder as it was."""

import contextlib
import os

import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.codegen.staging import staged

resource = pytest.importorskip("resource")


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    trace = ts.trace(nn.Linear(200, 200), torch.ones(200))
    function, failure = trace.extract(), ts.trace(torch.log, -torch.ones(40_000))
    model = function.to_onnx(tmp_path_factory.mktemp("onnx") / "model.onnx")
    return {
        "convert": lambda folder: ts.convert(model, folder),
        "reproducer": failure.reproducer,
        "to_onnx": lambda folder: function.to_onnx(folder / "model.onnx"),
        "to_html": lambda folder: trace.graph.to_html(folder / "graph.html"),
    }


@pytest.mark.parametrize("name", ["convert", "reproducer", "to_onnx", "to_html"])
def test_a_full_disk_changes_nothing(writers, name, tmp_path):
    write, old = writers[name], tmp_path / "old"
    assert write(old).is_file()
    before = contents(tmp_path)
    # With the smaller limit the script fails, and with the larger one its tensors do.
    for size, folder in (50, old), (100_000, old), (100_000, tmp_path / "new" / "folder"):
        with pytest.raises(ts.SaveError, match="too large"), files_limited_to(size):
            write(folder)
        assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["convert", "reproducer", "to_onnx", "to_html"])
def test_a_folder_that_cannot_be_made_leaves_nothing(writers, name, tmp_path):
    with pytest.raises(ts.SaveError, match="too long"):
        writers[name](tmp_path / "new" / ("x" * 300))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("has_earlier", [False, True])
def test_a_file_that_has_moved_goes_back_if_the_next_cannot(tmp_path, has_earlier):
    def write():
        with staged(tmp_path, "The pair") as staging:
            for name in "ab":
                (staging / name).write_text("new")

    (tmp_path / "a").mkdir()
    if has_earlier:
        (tmp_path / "b").write_text("old")
    before = contents(tmp_path)
    with pytest.raises(ts.SaveError, match="The pair could not be written"):
        write()
    assert contents(tmp_path) == before
