"""A graph as JSON, and as a page."""

import json
import random

import pytest
import torch

import tensorscope as ts
from tensorscope.api.graph import explorer_of
from tensorscope.errors import SaveError
from tensorscope.record.graph import Attachment, Node, Structure
from tensorscope.views import graph_page
from tests.graph import models


def every_attribute():
    tensor = Attachment("t", "constant", (2, None, "n"), "int8", 2, "inline")
    attributes = {"text": "é\ud800", "flag": True, "none": None, "big": 2**70, "whole": 1.0}
    attributes |= {"inf": -float("inf"), "tensor": tensor, "tensors": (tensor, tensor)}
    return ts.Graph(
        Structure("odd", (Node("n", "Odd", attributes=attributes | {"deep": ((1,), ())}),))
    )


def test_json_comes_back_equal(tmp_path):
    not_finite = ts.trace(lambda x: (x / 0).clamp(max=float("inf")), torch.zeros(2))
    graphs = [x.graph for x in (models.healthy(), models.failing(), models.hostile(), not_finite)]
    graphs += [models.control_flow(tmp_path), every_attribute()]
    for graph in graphs:
        json.loads(graph.to_json(), parse_constant=pytest.fail)
        copy = ts.Graph.from_json(graph.to_json())
        assert [other for other in graphs if other == copy] == [graph]
        assert repr(copy) == repr(graph)
        assert repr(copy._structure) == repr(graph._structure)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("graph.json", "not JSON"),
        (None, "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("{}", "not a Tensorscope graph"),
        ('{"format": "tensorscope-graph", "version": 99}', "Upgrade Tensorscope"),
        ('{"format": "tensorscope-graph", "version": 1, "graph": {"name": 3}}', "in name, expec"),
    ],
    ids=range(6),
)
def test_other_text_is_refused(text, message):
    with pytest.raises(ts.LoadError, match=message):
        ts.Graph.from_json(text)


def places(item):
    keys = item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ()
    for key in keys:
        yield item, key
        yield from places(item[key])


def test_damaged_json_is_refused_or_gives_a_graph_that_works(tmp_path):
    chance, outcomes = random.Random(0), set()
    texts = [models.hostile().graph.to_json(), models.control_flow(tmp_path).to_json()]
    for _ in range(600):
        document = json.loads(chance.choice(texts))
        holder, key = chance.choice(list(places(document)))
        holder[key] = chance.choice([None, -1, 1.5, 10**400, "", "loop", "x", [], [[]], {}, True])
        try:
            graph = ts.Graph.from_json(json.dumps(document))
        except ts.LoadError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        assert repr(graph).startswith("Graph of")
        assert ts.Graph.from_json(graph.to_json()) == graph
        assert all(x.columns.size for x in (graph.nodes, graph.edges, graph.parameters))
        json.dumps(explorer_of(graph).everything(), allow_nan=False)
    assert outcomes == {"read", "refused"}


def test_a_page_goes_where_the_path_says(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = models.hostile().graph.to_html("~/new folder/My Model.HTML")
    assert [*tmp_path.glob("*/*")] == [path] == [tmp_path / "new folder/My Model.HTML"]
    assert "<img" not in path.read_text(encoding="utf-8")


def test_a_page_that_cannot_be_written_harms_nothing(tmp_path, monkeypatch):
    graph, old = models.healthy().graph, tmp_path / "old.html"
    old.write_text("kept")
    for path in (tmp_path, old / "inner.html", None, ""):
        with pytest.raises(SaveError, match="Give the path of a file"):
            graph.to_html(path)
    monkeypatch.setattr(graph_page, "MAX_NODES", 10)
    with pytest.raises(ts.UsageError, match="up to 10 nodes, and this graph has 36"):
        graph.to_html(old)
    assert ([*tmp_path.iterdir()], old.read_text()) == ([old], "kept")
