"""The preprocessing and linear models of ai.onnx.ml, on numbers."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.reader.weights import to_numpy

ML = "ai.onnx.ml"
TRANSFORMS = {"NONE": "", "SOFTMAX": ".softmax(-1)", "LOGISTIC": ".sigmoid()"}
"""What follows an expression for scores, for each `post_transform`."""
AS_FLOAT = ".to(torch.float32)"  # unlike `.float()`, this follows a scope's `dtype`


def floats_of(node: OpNode, attribute: str) -> Symbol:
    return node.weight(np.array(node[attribute], np.float32), attribute)


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(node: OpNode, x: Symbol, indices: Symbol) -> str:
    return f"torch.atleast_2d({x})[..., {indices}.flatten()]"


@operator("Binarizer", domain=ML)
def binarizer(node: OpNode, x: Symbol) -> str:
    return f"({x} > {literal(node['threshold'])}).to({x}.dtype)"


@operator("Scaler", domain=ML)
def scaler(node: OpNode, x: Symbol) -> str:
    return f"(({x} - {floats_of(node, 'offset')}) * {floats_of(node, 'scale')}){AS_FLOAT}"


@operator("Normalizer", domain=ML)
def normalizer(node: OpNode, x: Symbol) -> str:
    rows = node.let(f"{x}{AS_FLOAT}", "rows")
    norms = {"MAX": "amax(-1, True)", "L1": "norm(1, -1, True)", "L2": "norm(2, -1, True)"}
    norm = node.let(f"{rows}.{node.choose('norm', norms)}", "norm")
    return f"{rows} / torch.where({norm} == 0, 1, {norm})"


@operator("Imputer", domain=ML)
def imputer(node: OpNode, x: Symbol) -> str:
    kind, dtype = ("float", np.float32) if node.get("imputed_value_floats") else ("int64", np.int64)
    missing = node[f"replaced_value_{kind}"]
    values = node.weight(np.array(node[f"imputed_value_{kind}s"], dtype), "imputed")
    is_missing = f"{x}.isnan()" if math.isnan(missing) else f"{x} == {literal(missing)}"
    return f"torch.where({is_missing}, {values}.to({x}.dtype), {x})"


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(node: OpNode, x: Symbol) -> str:
    categories = integer_labels(node, "cats_int64s", "categories")
    encoded = Code(f"({x}.long()[..., None] == {categories}){AS_FLOAT}")
    return encoded if node["zeros"] else node.call(with_known_categories, encoded)


def with_known_categories(one_hot: torch.Tensor) -> torch.Tensor:
    if not one_hot.any(-1).all():
        raise ValueError("A value is in none of the encoder's categories.")
    return one_hot


@operator("LabelEncoder", domain=ML, since=2)
def label_encoder(node: OpNode, x: Symbol) -> str:
    keys, values = _column(node, "keys"), _column(node, "values")
    if (tensor := node.get("default_tensor")) is not None:
        default = to_numpy(tensor).ravel()
    else:
        default = np.array([node["default_float" if values.dtype.kind == "f" else "default_int64"]])
    table = node.weight(np.concatenate([default.astype(values.dtype), values]), "labels")
    return f"{table}[{node.call(position_in_keys, x, node.weight(keys, 'keys'))}]"


def _column(node: OpNode, name: str) -> np.ndarray:
    tensor = node.get(f"{name}_tensor")
    if tensor is not None and tensor.dtype != ir.DataType.STRING:
        return to_numpy(tensor).ravel()
    for kind, dtype in ("floats", np.float32), ("int64s", np.int64):
        if numbers := node.get(f"{name}_{kind}"):
            return np.array(numbers, dtype)
    return node.refuse("with strings")


def position_in_keys(x: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """For each element, the number from 1 of the last key that equals it, or else 0."""
    equal = (x[..., None] == keys) | (x[..., None].isnan() & keys.isnan())
    return (equal * torch.arange(1, len(keys) + 1, device=x.device)).amax(-1)


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(node: OpNode, *inputs: Symbol) -> str:
    pairs = zip((Code(f"{x}{AS_FLOAT}") for x in inputs), node["inputdimensions"], strict=True)
    return node.call("torch.cat", [node.call(features_of_width, *pair) for pair in pairs], dim=1)


def features_of_width(x: torch.Tensor, width: int) -> torch.Tensor:
    """Each sample as `width` features, cut short or filled up with zeros."""
    rows = torch.atleast_2d(x).flatten(1)
    return F.pad(rows, (0, width - rows.shape[1]))


@operator("ZipMap", domain=ML)
def zip_map(node: OpNode, x: Symbol) -> str:
    labels = node.get("classlabels_strings") or node["classlabels_int64s"]
    return node.call(scores_by_label, x, labels)


def scores_by_label(scores: torch.Tensor, labels: list[Any]) -> list[dict[Any, torch.Tensor]]:
    """A dict for each sample."""
    *_, width = scores.shape
    if width != len(labels):
        raise ValueError(f"There are {width} scores for {len(labels)} labels.")
    items = scores.flatten().unbind()
    rows = (items[start : start + width] for start in range(0, len(items), width))
    return [dict(zip(labels, row, strict=True)) for row in rows]


def integer_labels(node: OpNode, attribute: str, name: str = "classes") -> Symbol:
    if not node.get(attribute):
        node.refuse("with strings")
    return node.weight(np.array(node[attribute], np.int64), name)


@operator("LinearRegressor", domain=ML)
def linear_regressor(node: OpNode, x: Symbol) -> str:
    return _scores(node, x, node["targets"]) + node.choose("post_transform", {"NONE": ""})


@operator("LinearClassifier", domain=ML)
def linear_classifier(node: OpNode, x: Symbol) -> tuple[str, str]:
    classes, labels = integer_labels(node, "classlabels_ints"), node["classlabels_ints"]
    if len(labels) < 2 or len(node["intercepts"]) != len(labels):
        node.refuse("without a score for each class")
    scores = node.let(_scores(node, x, len(labels)), "scores")
    return f"{classes}[{scores}.argmax(-1)]", f"{scores}{node.choose('post_transform', TRANSFORMS)}"


def _scores(node: OpNode, x: Symbol, count: int) -> str:
    coefficients = np.array(node["coefficients"], np.float32)
    if count < 1 or coefficients.size % count:
        node.refuse("with coefficients that do not fill its rows")
    weight = node.weight(coefficients.reshape(count, -1), "coefficients")
    bias = [floats_of(node, "intercepts")] if node.get("intercepts") else []
    return node.call("F.linear", Code(f"torch.atleast_2d({x}){AS_FLOAT}"), weight, *bias)


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(node: OpNode, x: Symbol) -> str:
    if node.get("pool_strings"):
        node.refuse("with strings")
    pool, places = (
        np.array(node["pool_int64s"], np.int64),
        np.array(node["ngram_indexes"], np.int64),
    )
    width, done, terms = int(places.max(initial=-1)) + 1, 0, []
    for length, run in enumerate(np.split(pool, node["ngram_counts"][1:]), 1):
        grams = run[: len(run) // length * length].reshape(-1, length)
        columns, done = places[done : done + len(grams)], done + len(grams)
        if len(grams) and node["min_gram_length"] <= length <= node["max_gram_length"]:
            tables = node.weight(grams, "grams"), node.weight(columns, "columns")
            terms.append(node.call(count_grams, x, *tables, width, node["max_skip_count"]))
    counts = " + ".join(terms) or node.refuse("with no n-gram of the lengths that it counts")
    limit = node.choose("mode", {"TF": "", "IDF": ".clamp(max=1)", "TFIDF": ""})
    if node["mode"] == "TF" or not node.get("weights"):
        return f"({counts}){limit}" if limit else counts
    if len(node["weights"]) != width or (places != np.arange(len(places))).any():
        node.refuse("with weights for n-grams that are out of order")  # runtimes disagree on these
    return f"({counts}){limit} * {floats_of(node, 'weights')}"


def count_grams(
    tokens: torch.Tensor, grams: torch.Tensor, columns: torch.Tensor, width: int, skips: int
) -> torch.Tensor:
    """How often each row of `grams` occurs in each row of `tokens`, put into its column."""
    counts = torch.zeros(*tokens.shape[:-1], width, device=tokens.device)
    length = grams.shape[1]
    for stride in range(1, skips + 2 if length > 1 else 2):
        reach = (length - 1) * stride + 1
        if reach > tokens.shape[-1]:
            break
        windows = tokens.unfold(-1, reach, 1)[..., None, ::stride]
        counts = counts.index_add(-1, columns, (windows == grams).all(-1).sum(-2).to(counts.dtype))
    return counts
