"""Nodes, edges, clusters and subgraphs, as the tables of a Graph show them."""

import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tensorscope.api.graph import explorer_of
from tests.graph import models


def pairs(graph):
    return set(zip(graph.edges["source"], graph.edges["target"], strict=True))


def test_a_node_for_each_step_and_a_cluster_for_each_call():
    trace = models.healthy()
    nodes, clusters = trace.graph.nodes, trace.graph.clusters.set_index("name")
    for column in ("op", "module", "shape", "max"):
        assert list(nodes[column]) == list(trace.steps[column])
    assert nodes["name"].is_unique
    assert not nodes["dynamic"].any()
    assert list(clusters["module"]) == list(trace.modules["module"][1:])
    found = clusters.loc["blocks.2.mlp", ["type", "parent", "depth", "nodes"]]
    assert list(found) == ["Sequential", "blocks.2", 1, 3]


def test_edges_carry_shapes_and_reach_the_inputs_and_the_result():
    edges = models.healthy(depth=1).graph.edges.set_index(["source", "target"])
    assert list(edges.loc["", "embed:embedding"][["shape", "dtype"]]) == [(2, 5), "int64"]
    assert edges.loc["blocks.0.mlp.0:linear", "blocks.0.mlp.1:tanh"]["shape"] == (2, 5, 8)
    assert edges.loc[":add", "blocks.0:add"]["shape"] == (2, 5, 4)
    assert edges.loc[":softmax", ""]["shape"] == (2, 5, 3)


def test_neighbours_and_edges_agree(tmp_path):
    for graph in (models.healthy(depth=2).graph, models.control_flow(tmp_path).inlined()):
        derived = set()
        for row, name in enumerate(graph.nodes["name"]):
            for _, other in graph.neighbours(row).iterrows():
                pair = (other["name"], name)
                derived.add(pair if other["direction"] == "in" else pair[::-1])
        assert derived == {pair for pair in pairs(graph) if all(pair)}


def test_the_neighbours_of_a_cluster_lie_outside_it():
    found = models.healthy().graph.neighbours("blocks.1")
    assert list(zip(found["direction"], found["name"], strict=True)) == [
        ("in", "blocks.0:add"),
        ("out", "blocks.2.norm:layer_norm"),
        ("out", "blocks.2:add"),
    ]


def test_a_write_through_a_view_feeds_the_readers_of_the_base():
    def model(x):
        base = x.clone()
        base[0].zero_()
        return base.sum()

    assert {(":clone", ":sum"), (":zero_", ":sum")} <= pairs(ts.trace(model, torch.ones(2)).graph)


def test_each_output_of_an_op_is_its_own_value():
    graph = ts.trace(lambda x: torch.cat(x.split([1, 3])[::-1]), torch.ones(4)).graph
    assert list(graph.edges.query("target == ':cat'")["shape"]) == [(3,), (1,)]


def test_a_module_called_twice_has_two_clusters_and_one_set_of_parameters():
    layer = nn.Linear(2, 2)
    graph = ts.trace(nn.Sequential(layer, layer), torch.ones(2)).graph
    assert graph.clusters[["name", "module"]].values.tolist() == [["0", "0"], ["0#2", "0"]]
    assert list(graph.parameters["name"]) == ["0.weight", "0.bias"]


def test_stored_tensors_have_a_category_a_summary_and_a_location():
    model = nn.Sequential(nn.BatchNorm1d(3)).eval()
    model.unused = nn.Parameter(torch.full([7], 2.0))
    graph = ts.trace(model, torch.ones(2, 3)).graph
    stored = {x.name: x for x in graph.nodes["tensors"].iloc[-1]}
    assert stored["0.running_var"].category == "buffer"
    weight = stored["0.weight"]
    assert (weight.category, weight.shape, weight.bytes) == ("parameter", (3,), 12)
    assert (weight.location, weight.summary.mean) == ("cpu", 1)
    assert graph.parameters.set_index("name").loc["unused", "max"] == 2


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda x: x.transpose(0, 1), {"dim0": 0, "dim1": 1}),
        (lambda x: x.view(3, 2), {"size": (3, 2)}),
        (lambda x: x.view((3, 2)), {"size": (3, 2)}),
        (lambda x: x.permute(1, 0), {"dims": (1, 0)}),
        (lambda x: x.sum(1, keepdim=True), {"dim": 1, "keepdim": True}),
        (lambda x: x[..., 1:], {"index": ("...", "1:")}),
        (lambda x: x.to(torch.float16), {"dtype": "float16"}),
        (lambda x: x * 0.5, {"other": 0.5}),
        (lambda x: torch.cat([x, x], 1), {"dim": 1}),
        (lambda x: F.gelu(x, approximate="tanh"), {"approximate": "tanh"}),
        (lambda x: torch.tensor([[1, 2], [3, 4]]), {"data": ((1, 2), (3, 4))}),
    ],
)
def test_attributes_have_the_names_that_torch_gives_them(model, expected):
    assert ts.trace(model, torch.ones(2, 3)).graph.nodes["attributes"][0] == expected


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("head:linear", ["head:linear"]),
        ("softmax", [":softmax"]),
        ("*.mlp.1", ["blocks.0.mlp.1:tanh", "blocks.1.mlp.1:tanh"]),
        ("blocks.?:add", ["blocks.0:add", "blocks.1:add"]),
        ("Embedding", ["embed:embedding", "position:embedding"]),
        ("blocks.1.mlp", ["blocks.1.mlp.0:linear", "blocks.1.mlp.1:tanh", "blocks.1.mlp.2:linear"]),
        ("absent", []),
    ],
)
def test_find(pattern, expected):
    assert list(models.healthy(depth=2).graph.find(pattern)["name"]) == expected


def test_bad_look_ups_say_what_to_do():
    graph = models.healthy(depth=1).graph
    with pytest.raises(KeyError, match=r"Did you mean 'blocks\.0'"):
        graph.neighbours("block.0")
    with pytest.raises(ts.UsageError, match="no node 99: this graph has 11"):
        graph.neighbours(99)
    with pytest.raises(ts.UsageError, match="A pattern is a string"):
        graph.find(3)


def test_subgraphs_are_listed_found_and_wired_to_the_graphs_round_them(tmp_path):
    graph = models.control_flow(tmp_path)
    nodes = graph.nodes.set_index("name")
    assert nodes.loc["choose", "subgraph"] == "loop/body"
    assert nodes.loc["add", "subgraph"] == "choose/then_branch"
    assert nodes.loc["/first/Relu", "dynamic"]
    assert nodes.loc["end", "attributes"] == {"alpha": 0.5}
    assert [x.name for x in nodes.loc["add", "tensors"]] == list(graph.parameters["name"])
    assert list(graph.find("Mu?")["name"]) == ["mul"]
    assert {("/first/Relu", "mul"), ("loop", "add"), ("add", "choose")} <= pairs(graph)


def test_inlined_subgraphs_are_clusters(tmp_path):
    graph = models.control_flow(tmp_path)
    flat = graph.inlined()
    parents = dict(zip(flat.clusters["name"], flat.clusters["parent"], strict=True))
    assert parents["choose/else_branch"] == "choose"
    assert (parents["choose"], parents["loop/body"]) == ("loop/body", "loop")
    assert set(flat.nodes["subgraph"]) == {""}
    assert set(graph.nodes["name"]) < set(flat.nodes["name"])
    assert flat.inlined() == flat != graph


def test_a_graph_grows_with_a_debugger_and_keeps_its_names():
    with ts.load(models.Net()).debug(models.ids()) as dbg:
        early = list(dbg.goto(6).trace.graph.nodes["name"])
        assert len(early) == 7
        assert list(dbg.resume().trace.graph.nodes["name"][:7]) == early


def test_a_run_without_ops_has_empty_tables():
    graph = ts.trace(lambda x: x, torch.ones(2)).graph
    assert graph.nodes.empty
    assert graph.find("*").empty
    assert "0 nodes" in repr(graph)


def test_building_leaves_the_collector_as_it_was():
    for switch, expected in ((gc.disable, False), (gc.enable, True)):
        switch()
        repr(models.healthy(depth=1).graph)
        assert gc.isenabled() is expected


def test_changing_a_table_does_not_change_the_graph():
    graph = models.healthy(depth=1).graph
    nodes = graph.nodes
    nodes["op"] = "changed"
    assert graph.nodes["op"][0] == "embedding"


def test_module_calls_nested_deeper_than_the_recursion_limit():
    class Recursive(nn.Module):
        def forward(self, x, depth):
            return self(x + 1, depth - 1) if depth else x.log()

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(20 * limit)
    try:
        trace = ts.trace(Recursive(), torch.tensor([-1e6]), limit)
    finally:
        sys.setrecursionlimit(limit)
    graph = trace.graph
    assert graph.clusters["depth"].max() == limit
    assert list(graph.neighbours(graph.clusters["name"].iloc[-1])["op"]) == ["add"]
    assert ts.Graph.from_json(graph.to_json()) == graph
    assert f"{limit + 1:,} nodes" in repr(graph)
    assert explorer_of(graph).everything()["overview"]["findings"][0]["effect"]["id"]
