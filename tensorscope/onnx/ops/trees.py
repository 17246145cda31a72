"""Ensembles of decision trees. All samples go down all trees together, a level at a time."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.ops.features import ML, TRANSFORMS, integer_labels
from tensorscope.onnx.reader.weights import to_numpy

# For each mode, whether it holds for a feature that is below, at and above the split.
_HOLDS = np.array(
    [[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 1, 0]], bool
)
_NOT_EQUAL, _MEMBER = 5, 6
_MODES = [f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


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
    leaves = _leaves(node, x, node["tree_roots"], modes, _splits(node, modes), if_true, if_false)
    targets = node.weight(np.array(node["leaf_targetids"], np.int64), "targets")
    scores = node.weight(node["leaf_weights"], "scores")
    reduction = node.choose("aggregate_function", dict(enumerate(("sum", "sum", "amin", "amax"))))
    zeros = f"{x}.new_zeros(len({x}), {literal(node['n_targets'])})"
    picked = Code(f"{targets}[{leaves}]"), Code(f"{scores}[{leaves}]")
    total: str = node.call(f"{zeros}.scatter_reduce", 1, *picked, reduction, include_self=False)
    if node["aggregate_function"] == 0:
        total = f"({total} / {len(node['tree_roots'])})"
    return total + node.choose("post_transform", dict(enumerate(TRANSFORMS.values())))


@operator("TreeEnsembleRegressor", domain=ML, until=4)
def tree_regressor(node: OpNode, x: Symbol) -> str:
    reductions = {"SUM": "sum", "AVERAGE": "mean"}
    scores = _leaf_scores(node, x, "target", node["n_targets"])
    total = f"{scores}.{node.choose('aggregate_function', reductions)}(1)"
    return _with_base(node, total) + node.choose("post_transform", {"NONE": ""})


@operator("TreeEnsembleClassifier", domain=ML, until=4)
def tree_classifier(node: OpNode, x: Symbol) -> tuple[str, str]:
    classes, count = integer_labels(node, "classlabels_int64s"), len(node["classlabels_int64s"])
    if count > 2:
        scores = node.let(_class_scores(node, x, count))
        transform = node.choose("post_transform", TRANSFORMS)
        return f"{classes}[{scores}.argmax(-1)]", f"{scores}{transform}"
    # Two classes share one score, that of the second. Runtimes disagree on the other spellings.
    if count < 2 or set(node["class_ids"]) != {0} or len(_numbers(node, "base_values")) > 1:
        node.refuse("with two classes that do not share one score")
    score = node.let(_class_scores(node, x, 1), "score")
    if is_probability := _numbers(node, "class_weights").min() >= 0:
        both = f"torch.cat([1 - {score}, {score}], 1){node.choose('post_transform', {'NONE': ''})}"
    else:
        transform = node.choose("post_transform", {"NONE": "", "LOGISTIC": ".sigmoid()"})
        both = f"torch.cat([-{score}, {score}], 1){transform}"
    return f"{classes}[({score}[:, 0] > {0.5 if is_probability else 0}).long()]", both


def _class_scores(node: OpNode, x: Symbol, width: int) -> str:
    return _with_base(node, node.call(sum_in_order, Code(_leaf_scores(node, x, "class", width))))


def sum_in_order(scores: torch.Tensor) -> torch.Tensor:
    """Add tree after tree. A forest's votes often tie, and then the rounding picks the label."""
    samples, trees, width = scores.shape
    first = torch.zeros(trees, dtype=torch.int64, device=scores.device)
    return scores.new_zeros(samples, 1, width).index_add(1, first, scores)[:, 0]


def _leaf_scores(node: OpNode, x: Symbol, kind: str, width: int) -> str:
    """An expression of the shape (samples, trees, width), for the operators before opset 5.

    These list their leaves among the nodes, and name each by its tree and its number in that.
    """
    trees, names = node["nodes_treeids"], node["nodes_modes"]
    if unknown := set(names) - {"LEAF", *_MODES}:
        node.refuse(f"with the mode {min(unknown)!r}")
    rows = {key: row for row, key in enumerate(zip(trees, node["nodes_nodeids"], strict=True))}
    is_leaf = np.array(names) == "LEAF"

    def children(side: str) -> np.ndarray:
        keys = enumerate(zip(trees, node[f"nodes_{side}nodeids"], strict=True))
        found = np.array([row if is_leaf[row] else rows[key] for row, key in keys])
        return np.where(is_leaf[found], ~found, found)

    modes = np.array([_MODES.index(name) if name != "LEAF" else 0 for name in names])
    roots, splits = np.unique(trees, return_index=True)[1], _numbers(node, "nodes_values")
    samples = Code(f"torch.atleast_2d({x})")
    leaves = _leaves(
        node, samples, roots, modes, splits[:, None], *map(children, ("true", "false"))
    )
    scores = np.zeros((len(names), width), np.float32)
    scored = [rows[x] for x in zip(node[f"{kind}_treeids"], node[f"{kind}_nodeids"], strict=True)]
    weights = _numbers(node, f"{kind}_weights")
    if kind == "target" and width == 1:  # like onnxruntime, heed only a leaf's first weight
        distinct, first = np.unique(scored, return_index=True)
        scores[distinct, 0] = weights[first]
    else:
        np.add.at(scores, (scored, node[f"{kind}_ids"]), weights)
    return f"{node.weight(scores, 'scores')}[{leaves}]"


def _numbers(node: OpNode, attribute: str) -> np.ndarray:
    """A list of floats, which a file may give as a tensor to keep doubles."""
    tensor = node.get(f"{attribute}_as_tensor")
    return np.array(node.get(attribute, []), np.float32) if tensor is None else to_numpy(tensor)


def _with_base(node: OpNode, total: str) -> str:
    base = _numbers(node, "base_values").astype(np.float32)
    return f"({total} + {node.weight(base, 'base')})" if base.size else total


def _leaves(
    node: OpNode,
    x: Symbol | Code,
    roots: ArrayLike,
    modes: np.ndarray,
    splits: np.ndarray,
    if_true: np.ndarray,
    if_false: np.ndarray,
) -> Symbol:
    tracks_true = np.array(node.get("nodes_missing_value_tracks_true") or 0, bool)
    goes_true = np.column_stack([_HOLDS[modes], tracks_true | (modes == _NOT_EQUAL)])
    tables = {
        "roots": np.array(roots, np.int64),
        "features": np.array(node["nodes_featureids"], np.int64),
        "splits": splits,
        "children": np.where(goes_true, if_true[:, None], if_false[:, None]),
    }
    weights = [node.weight(table, name) for name, table in tables.items()]
    return node.let(node.call(find_leaves, x, *weights), "leaves")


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
