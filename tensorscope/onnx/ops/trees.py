"""Ensembles of decision trees. All samples go down all trees together, a level at a time."""

import numpy as np
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.ops.features import ML, TRANSFORMS
from tensorscope.onnx.reader.weights import to_numpy

# For each mode, whether it holds for a feature that is below, at and above the split.
_HOLDS = np.array(
    [[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 1, 0]], bool
)
_NOT_EQUAL, _MEMBER = 5, 6


@operator("TreeEnsemble", domain=ML, since=5)
def tree_ensemble(node: OpNode, x: Symbol) -> str:
    modes = to_numpy(node["nodes_modes"])
    if modes.max(initial=0) > _MEMBER:
        node.refuse("with an unknown mode")
    if_true, if_false = (
        np.where(
            node[f"nodes_{side}leafs"],
            ~np.array(node[f"nodes_{side}nodeids"]),
            node[f"nodes_{side}nodeids"],
        )
        for side in ("true", "false")
    )
    if_missing = np.array(node.get("nodes_missing_value_tracks_true", 0), bool) | (
        modes == _NOT_EQUAL
    )
    goes_true = np.column_stack([_HOLDS[modes], if_missing])
    tables = {
        "roots": np.array(node["tree_roots"], np.int64),
        "features": np.array(node["nodes_featureids"], np.int64),
        "splits": _splits(node, modes),
        "children": np.where(goes_true, if_true[:, None], if_false[:, None]),
    }
    weights = [node.weight(table, name) for name, table in tables.items()]
    leaves = node.let(node.call(find_leaves, x, *weights), "leaves")
    targets = node.weight(np.array(node["leaf_targetids"], np.int64), "targets")
    scores = node.weight(node["leaf_weights"], "scores")
    reduction = node.choose("aggregate_function", dict(enumerate(("sum", "sum", "amin", "amax"))))
    zeros = f"{x}.new_zeros(len({x}), {literal(node['n_targets'])})"
    picked = Code(f"{targets}[{leaves}]"), Code(f"{scores}[{leaves}]")
    total: str = node.call(f"{zeros}.scatter_reduce", 1, *picked, reduction, include_self=False)
    if node["aggregate_function"] == 0:
        total = f"({total} / {len(node['tree_roots'])})"
    return total + node.choose("post_transform", dict(enumerate(TRANSFORMS.values())))


def _splits(node: OpNode, modes: np.ndarray) -> np.ndarray:
    """A row for each node: its split, or the members of its set, filled up with NaN."""
    splits = to_numpy(node["nodes_splits"])
    if _MEMBER not in modes:
        return splits[:, None]
    members = to_numpy(node["membership_values"])
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    table = np.full((len(splits), max(map(len, sets))), np.nan, splits.dtype)
    table[:, 0] = splits
    for row, values in zip(np.flatnonzero(modes == _MEMBER), sets, strict=False):
        table[row, : len(values)] = values
    return table


def find_leaves(
    x: torch.Tensor,
    roots: torch.Tensor,
    features: torch.Tensor,
    splits: torch.Tensor,
    children: torch.Tensor,
) -> torch.Tensor:
    """The leaf that each sample reaches in each tree.

    A node's four children are for a feature that is below, at or above its split, or NaN. A child
    `~n` is leaf `n`.
    """
    places = roots.expand(len(x), -1)
    for _ in range(len(children) + 1):
        if (places < 0).all():
            return ~places
        nodes = places.clamp(min=0)
        value, split = x.gather(1, features[nodes]), splits[nodes]
        side = torch.where((value[..., None] == split).any(-1), 1, 2 * (value > split[..., 0]))
        following = children[nodes, torch.where(value.isnan(), 3, side)]
        places = torch.where(places < 0, places, following)
    raise ValueError("A tree has a cycle.")
