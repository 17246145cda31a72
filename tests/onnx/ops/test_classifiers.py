"""The models that skl2onnx writes, against onnxruntime."""

import numpy as np
import pytest
import torch

import tensorscope as ts
from tests.onnx.convert.converting import converted, parse
from tests.onnx.oracle import check_node, floats, one_node, runtime_session

ML = {"domain": "ai.onnx.ml", "opset": 3}
X = floats(40, 2)
HOLED = np.where(X > 1.2, np.float32("nan"), X)
# A tree of two levels, and one that is only a leaf.
TREES = {
    "nodes_treeids": [0, 0, 0, 0, 0, 1],
    "nodes_nodeids": [0, 1, 2, 3, 4, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 1, 0, 0, 0],
    "nodes_values": [0.1, 0, -0.2, 0, 0, 0],
    "nodes_truenodeids": [1, 0, 3, 0, 0, 0],
    "nodes_falsenodeids": [2, 0, 4, 0, 0, 0],
    "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0],
}


def leaves(kind, width, weights):
    columns = {
        "treeids": np.repeat([0, 0, 0, 1], width),
        "nodeids": np.repeat([1, 3, 4, 0], width),
        "ids": np.tile(range(width), 4),
        "weights": np.ravel(weights),
    }
    return TREES | {f"{kind}_{name}": column.tolist() for name, column in columns.items()}


@pytest.mark.parametrize(
    ("labels", "weights", "options"),
    [
        ([4, 5, 9], floats(4, 3), {"post_transform": "SOFTMAX", "base_values": [0.1, 0.2, 0.3]}),
        ([3, 7], [0.1, 0.7, 0.3, 0.1], {}),
        ([3, 7], [-1.0, 2.0, 0.1, 0.1], {"post_transform": "LOGISTIC", "base_values": [-0.4]}),
        ([3, 7], [-1.0, 2.0, 0.1, 0.1], {}),
    ],
)
def test_tree_classifiers(labels, weights, options):
    trees = leaves("class", np.size(weights) // 4, weights) | options | ML
    check_node("TreeEnsembleClassifier", HOLED, outputs=2, classlabels_int64s=labels, **trees)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE"])
def test_tree_regressors(aggregate):
    options = {"n_targets": 2, "aggregate_function": aggregate, "base_values": [1.0, 2.0], **ML}
    check_node("TreeEnsembleRegressor", HOLED, **leaves("target", 2, floats(4, 2)), **options)


def test_a_tie_among_a_forests_votes():
    count = 40
    stumps = {
        "nodes_treeids": np.repeat(range(count), 3),
        "nodes_nodeids": [0, 1, 2] * count,
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"] * count,
        "nodes_featureids": np.repeat(range(count), 3),
        "nodes_values": [0.0] * 3 * count,
        "nodes_truenodeids": [1, 0, 0] * count,
        "nodes_falsenodeids": [2, 0, 0] * count,
        "class_treeids": np.repeat(range(count), 2),
        "class_nodeids": [1, 2] * count,
        "class_ids": [0, 0] * count,
        "class_weights": [0.0, 1 / count] * count,
    }
    options = {name: np.array(column).tolist() for name, column in stumps.items()} | ML
    check_node(
        "TreeEnsembleClassifier", floats(99, count), outputs=2, classlabels_int64s=[0, 1], **options
    )


def test_a_leaf_that_is_listed_twice():
    """As skl2onnx writes `decision_leaf`."""
    twice = leaves("target", 2, [1.0, 1.0, 3.0, 3.0, 4.0, 4.0, 0.0, 0.0]) | {"target_ids": [0] * 8}
    check_node("TreeEnsembleRegressor", X, n_targets=1, **twice, **ML)


def test_an_encoder_that_refuses_unknown_categories():
    options = {"cats_int64s": [2, 5], "zeros": 0, **ML}
    check_node("OneHotEncoder", known := np.array([5, 2, 5]), **options)
    trace = ts.trace(one_node("OneHotEncoder", known, **options)[0], known + 1)
    assert "none of the encoder's categories" in str(trace.error)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vectors(kernel):
    vectors = floats(5, 2).ravel().tolist()
    shared = {"kernel_type": kernel, "kernel_params": [0.5, 0.3, 3.0], "support_vectors": vectors}
    coefficients = floats(5).tolist()
    check_node(
        "SVMRegressor", X, n_supports=5, coefficients=coefficients, rho=[0.1], **shared, **ML
    )
    for counts, pairs in ([2, 3], 1), ([2, 1, 2], 3):
        machines = {
            "vectors_per_class": counts,
            "classlabels_ints": [3, 7, 8][: len(counts)],
            "coefficients": floats(len(counts) - 1, 5).ravel().tolist(),
            "rho": floats(pairs).tolist(),
        }
        check_node("SVMClassifier", X, outputs=2, **machines, **shared, **ML)


def test_features_are_joined():
    check_node("FeatureVectorizer", X, floats(40, 3), inputdimensions=[3, 2], **ML)


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [3, 7]}, {"classlabels_strings": "ab"}])
def test_probabilities_by_label(labels):
    model, feeds = one_node("ZipMap", X[:3], **{k: list(v) for k, v in labels.items()}, **ML)
    (expected,) = runtime_session(model.SerializeToString()).run(None, feeds)
    x = torch.from_numpy(X[:3])
    assert ts.trace(model, x).output == converted(model)[0](x) == (expected,)
    assert list(ts.trace(model, x / 0 * 0).findings.check) == ["nonfinite-source"]


def test_maps_and_strings_are_refused_by_name():
    scores = {"coefficients": [1.0] * 4, "intercepts": [0.0] * 2, "classlabels_strings": ["a", "b"]}
    for op_type, options in ("LinearClassifier", scores), ("CastMap", {}), ("DictVectorizer", {}):
        with pytest.raises(ts.UnsupportedError, match=op_type):
            ts.trace(one_node(op_type, X, **options, **ML)[0], X)


def classifier(coefficients, labels=(7, 3)):
    text = f"""g (float[N, 2] x) => (int64[N] label, float[N, 2] y) {{
        scaled = ai.onnx.ml.Scaler<offset = [0.5], scale = [2.0]>(x)
        label, scores = ai.onnx.ml.LinearClassifier<coefficients = {coefficients},
            intercepts = [0.0, 0.0], classlabels_ints = {[*labels]}>(scaled)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = {[*labels]}>(scores)
    }}"""
    model = parse(text)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    model.graph.output[1].ClearField("type")
    return model


def test_probabilities_by_label_are_compared():
    """Scores twice as large give the same labels."""
    one, twice = classifier([1.0, 0.0, 0.0, 1.0]), classifier([2.0, 0.0, 0.0, 2.0])
    x, module = torch.from_numpy(X), converted(one)[0]
    for reference in (one, module):
        assert "they agree" in repr(ts.compare(reference, one, x))
        assert ts.compare(reference, twice, x).first is not None


def test_a_classifier_in_another_dtype():
    trace = ts.load(classifier([1.0, 0.0, 0.0, 1.0]), dtype="float64").run(X)
    assert trace.output[1][0][7].dtype == torch.float64
