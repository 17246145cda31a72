"""Folding, marks, and the answers that the explorer's front end gets."""

import json
import random

import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.graph import explorer_of
from tensorscope.graph.boxes import MAX_CHILDREN
from tensorscope.graph.captions import TIMES
from tensorscope.graph.repeats import repeats_in
from tensorscope.record.graph import Cluster, Node, Port, Structure
from tests.graph import models


def children(graph, key=""):
    return explorer_of(graph).answer("levels", {"ids": [key]})["levels"][key]


def titles(graph, key=""):
    return [box["title"] for box in children(graph, key) if not box["isArithmetic"]]


def repeats(model):
    return [x for x in titles(ts.trace(model, torch.ones(4)).graph) if TIMES in x]


def test_repeated_blocks_are_folded():
    graph = models.healthy().graph
    expected = ["ids", "embed", "position", "add", f"6 {TIMES} Block", "head", "softmax", "output"]
    assert titles(graph) == expected
    assert titles(graph, "repeat:cluster:blocks.0") == [f"blocks.{n}" for n in range(6)]
    assert f"6 {TIMES} Block" in repr(graph)
    assert "blocks.3" not in repr(graph) + graph._repr_html_()


def test_repeats_are_known_by_structure_and_not_by_class():
    class Wired(models.Block):
        def forward(self, x):
            normed = self.norm(x)
            return (normed if self.late else x) + self.mlp(normed)

    blocks = [Wired() for _ in range(7)]
    for number, block in enumerate(blocks):
        block.late = number >= 3
    assert repeats(nn.Sequential(*blocks)) == [f"3 {TIMES} Wired", f"4 {TIMES} Wired"]


def test_a_pattern_of_several_layers_is_one_repeat():
    layers = [layer for _ in range(8) for layer in (nn.Linear(4, 4), nn.ReLU())]
    assert repeats(nn.Sequential(*layers)) == [f"8 {TIMES} Linear + ReLU"]
    assert repeats(nn.Sequential(*layers[:6])) == []


def test_every_repeat_found_is_real_and_none_overlap():
    chance, count = random.Random(0), 0
    for _ in range(300):
        items = [chance.randrange(3) for _ in range(chance.randrange(40))]
        done = 0
        for found in repeats_in(items, lambda _: True):
            pattern = items[found.start : found.start + found.period]
            assert items[found.start : found.stop] == pattern * found.times
            assert found.start >= done
            done, count = found.stop, count + 1
    assert count > 300


def test_the_boxes_of_each_level_share_out_its_leaves(tmp_path):
    for graph in (models.failing().graph, models.chain(700).graph, models.control_flow(tmp_path)):
        levels = explorer_of(graph).everything()["levels"]
        boxes = {box["id"]: box for level in levels.values() for box in level}
        assert len(boxes) == sum(map(len, levels.values()))
        for key, level in levels.items():
            ends = [boxes[key]["start"] if key else 0, *(box["stop"] for box in level)]
            assert [box["start"] for box in level] == ends[:-1]
            assert not key or ends[-1] == boxes[key]["stop"]
            assert len(level) <= MAX_CHILDREN


def test_a_finding_is_marked_from_its_cause_to_where_it_showed():
    graph = models.failing().graph
    (finding,) = explorer_of(graph).answer("overview")["findings"]
    assert finding["effect"]["id"] == "cluster:blocks.4.mlp.2"
    assert finding["cause"]["id"] == "node:blocks.4.mlp.1:transpose"
    swap = children(graph, "cluster:blocks.4.mlp.1")
    assert [(x["role"], x["reads"][0][3]) for x in swap] == [("cause", False), ("path", True)]
    assert [x["title"] for x in children(graph) if x["role"]] == ["blocks.4"]


def test_a_module_that_fails_before_its_first_op_is_drawn():
    trace = ts.trace(nn.Sequential(nn.ReLU(), nn.BatchNorm2d(3).eval()), torch.ones(2, 3))
    last = children(trace.graph)[-1]
    assert (last["title"], last["role"], last["reads"][0][1]) == ("1", "error", "(2, 3)")


def test_shape_arithmetic_is_told_from_the_work():
    level = children(models.healthy().graph)
    assert [box["title"] for box in level if box["isArithmetic"]] == ["arange"]
    (result, _) = children(ts.trace(lambda: torch.arange(3)).graph)
    assert not result["isArithmetic"]


def test_a_box_measures_all_that_is_inside_it():
    trace = models.healthy()
    (repeat,) = (box for box in children(trace.graph) if box["kind"] == "repeat")
    steps = trace.steps[trace.steps["module"].str.startswith("blocks")]
    assert repeat["measures"]["magnitude"] == max(steps["max"].max(), -steps["min"].min())
    assert repeat["measures"]["parameters"] == 6 * sum(
        map(torch.numel, models.Block().parameters())
    )
    assert repeat["measures"]["memory"] == 4 * sum(torch.Size(x).numel() for x in steps["shape"])


def test_integers_have_no_magnitude():
    level = children(ts.trace(lambda x: (x * 1000).float() / 500, torch.tensor([1])).graph)
    assert [box["measures"].get("magnitude") for box in level[1:4]] == [None, 1000, 2]


def test_details_name_the_source_line_and_a_pattern_that_hooks_the_node():
    scope = ts.load(models.Net())
    graph = scope.run(models.ids()).graph
    found = explorer_of(graph).answer("details", {"id": "node:blocks.1:add"})
    rows = {row[0]: row[1] for section in found["sections"] for row in section["rows"]}
    assert rows["code"] == "return x + self.mlp(self.norm(x))"
    assert rows["blocks.0:add"] == "(2, 5, 4) float32"
    for key in ("node:blocks.1:add", "node::softmax", "cluster:blocks.2.mlp", "cluster:head"):
        target = explorer_of(graph).answer("details", {"id": key})["target"]
        scope.clear_hooks()
        scope.hook(target["pattern"])
        trace = scope.run(models.ids())
        (kept,) = trace.tensors.values()
        assert torch.equal(kept, trace.value(target["step"]))


def test_locate_and_search():
    answer = explorer_of(models.healthy().graph).answer
    path = ["repeat:cluster:blocks.0", "cluster:blocks.1", "node:blocks.1:add"]
    for wanted in ({"step": 13, "node": None}, {"node": "blocks.1:add"}, {"id": path[-1]}):
        assert answer("locate", wanted) == {"path": path}
    assert answer("locate", {"step": 999}) == {"path": []}
    assert answer("search", {"text": " TANH "})["total"] == 6
    assert answer("search", {"text": "blocks.?"})["total"] == 6
    assert answer("search", {"text": "["})["total"] == 0
    with pytest.raises(ts.UsageError, match="cannot answer"):
        answer("levels", {})


def test_no_answer_grows_with_the_graph():
    ports = [Port(f"{'long' * 100}{n}", (n, 1000, 1000), "float32") for n in range(20_000)]
    nodes = [Node(x.name, f"op{n}", outputs=(x,)) for n, x in enumerate(ports)]
    nodes.append(Node("stack", "stack", inputs=tuple(x.name for x in ports)))
    graph = ts.Graph(Structure("wide", tuple(nodes)))
    last = children(graph)[-1]
    assert last["undrawn"] > 0
    questions = [("overview", {}), ("search", {"text": "long"}), ("details", {"id": last["id"]})]
    questions += [("levels", {"ids": [key]}) for key in ("", last["id"])]
    assert max(len(json.dumps(explorer_of(graph).answer(*x))) for x in questions) < 500_000


def test_clusters_nested_beyond_reason_still_draw():
    clusters = tuple(Cluster(f"c{n + 1}", "m", "M", f"c{n}" if n else "") for n in range(3000))
    graph = ts.Graph(
        Structure("deep", (Node("a", "A", "c3000"), Node("b", "B", "c3000")), clusters)
    )
    path = explorer_of(graph).answer("locate", {"node": "b"})["path"]
    assert titles(graph, path[-2]) == ["A", "B"]


def test_levels_come_together_until_a_message_is_full():
    blocks = (torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(30))) for _ in range(80))
    graph = ts.trace(torch.nn.Sequential(*blocks), torch.ones(2)).graph
    whole = explorer_of(graph).everything()["levels"]
    answer = explorer_of(graph).answer("levels", {"ids": [*whole]})["levels"]
    assert 1 < len(answer) < len(whole)
    assert answer.items() <= whole.items()
    assert len(json.dumps(answer)) < 500_000
