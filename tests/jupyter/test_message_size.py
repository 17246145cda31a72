"""No message to a front end is over 1 MB."""

import gzip
import json

import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.errors import UsageError
from tensorscope.jupyter.message_size import fitted
from tensorscope.jupyter.protocol import REQUESTS
from tensorscope.jupyter.service import Service
from tensorscope.jupyter.viewer import Viewer


def test_every_table_of_a_model_with_long_names_fits():
    model = nn.Sequential()
    for number in range(210):
        model.add_module(f"{'層' * 2000}{number}", nn.Tanh())
    scope = ts.load(model)
    scope.hook("*")
    scope.expect("*", dtype="int64")
    trace, diff = scope.run(torch.randn(200, 200)), ts.compare(model, model, torch.ones(2))
    heard = []
    service = Service(Viewer(trace), lambda data, buffers: heard.append((data, buffers)))
    requests = [
        ("connect", {}),
        ("steps.page", {"text": "", "nonfinite": False, "start": 0, "count": 300}),
        ("findings.page", {"text": "", "order": "step", "descending": False}),
        ("findings.details", {"number": 0}),
        ("hooks.match", {"pattern": "*"}),
        ("tensor.kept", {}),
        ("tensor.view", {}),
        ("compare.details", {}),
        ("compare.page", {"start": 0}),
        ("graph.ask", {"method": "overview", "params": {}}),
        ("graph.ask", {"method": "search", "params": {"text": "tanh"}}),
        ("graph.worker", {}),
    ]
    for method, params in requests:
        service.handle({"id": method, "method": method, "params": params})
    service.close()
    assert [
        data for data, _ in heard if "error" in data or "failure" in data.get("state", ())
    ] == []
    assert max(len(json.dumps(data)) + sum(map(len, buffers)) for data, buffers in heard) < 10**6
    page = next(data["result"] for data, _ in heard if data.get("id") == "steps.page")
    assert page["rows"][-1]["module"].endswith("層209")
    assert b"org.eclipse.elk" in gzip.decompress(heard[-1][1][0])
    assert len(diff.table) > 200


def test_what_cannot_be_cut_down_is_refused(monkeypatch):
    heard = []
    monkeypatch.setitem(REQUESTS, "huge", lambda viewer: list(range(200_000)))
    Service(Viewer(), lambda data, _: heard.append(data)).handle({"id": "0", "method": "huge"})
    assert "too large to show here" in heard[-1]["error"]
    with pytest.raises(UsageError):
        fitted(bytes(10**6))
