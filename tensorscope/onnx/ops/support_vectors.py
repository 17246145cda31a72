"""The support vector machines of ai.onnx.ml."""

import itertools

import numpy as np
import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.ops.features import AS_FLOAT, ML, floats_of, integer_labels


@operator("SVMRegressor", domain=ML)
def svm_regressor(node: OpNode, x: Symbol) -> str:
    node.choose("post_transform", {"NONE": ""})
    coefficients = np.array(node["coefficients"], np.float32)[:, None]
    scores = _decisions(node, x, node["n_supports"], coefficients)
    return f"torch.where({scores} > 0, 1.0, -1.0)" if node["one_class"] else f"{scores}"


@operator("SVMClassifier", domain=ML)
def svm_classifier(node: OpNode, x: Symbol) -> tuple[str, str]:
    classes, counts = integer_labels(node, "classlabels_ints"), node.get("vectors_per_class", [])
    node.choose("post_transform", {"NONE": ""})
    if node.get("prob_a"):
        node.refuse("with probabilities")
    # Each pair of classes has a machine, made from the vectors of those two.
    pairs = list(itertools.combinations(range(len(counts)), 2))
    owners = np.repeat(range(len(counts)), counts)
    rows = np.array(node["coefficients"], np.float32).reshape(-1, len(owners) or 1)
    columns = [rows[j - 1] * (owners == i) + rows[i] * (owners == j) for i, j in pairs]
    scores = _decisions(node, x, len(owners), np.array(columns).T.copy())
    winner = node.call(most_voted, scores, node.weight(np.array(pairs, np.int64), "pairs"))
    both = f"torch.cat([-{scores}, {scores}], 1)" if len(counts) == 2 else f"{scores}"
    return f"{classes}[{winner}]", both


def most_voted(scores: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
    """The class that wins most pairs. A positive score is a vote for the first of its pair."""
    votes = torch.where(scores > 0, pairs[:, 0], pairs[:, 1])
    classes = torch.arange(len(pairs) + 1, device=scores.device)
    return (votes[..., None] == classes).sum(1).argmax(-1)


def _decisions(node: OpNode, x: Symbol, count: int, coefficients: np.ndarray) -> Symbol:
    """`coefficients` has a row for each of the `count` support vectors."""
    if not count:
        node.refuse("without support vectors")
    rows = node.let(f"torch.atleast_2d({x}){AS_FLOAT}", "rows")
    table = np.array(node["support_vectors"], np.float32).reshape(count, -1)
    vectors = node.weight(table, "vectors")
    gamma, offset, degree = map(literal, node.get("kernel_params") or (0, 0, 0))
    products = f"{rows} @ {vectors}.T"
    kernels = {
        "LINEAR": f"({products})",
        "POLY": f"({products} * {gamma} + {offset}).pow({degree})",
        "SIGMOID": f"({products} * {gamma} + {offset}).tanh()",
        "RBF": f"(({rows}[:, None] - {vectors}).square().sum(-1) * -{gamma}).exp()",
    }
    weighted = f"{node.choose('kernel_type', kernels)} @ {node.weight(coefficients, 'weights')}"
    return node.let(f"{weighted} + {floats_of(node, 'rho')}", "scores")
