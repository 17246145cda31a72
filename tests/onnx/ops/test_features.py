"""The operators of ai.onnx.ml."""

import numpy as np
import pytest

from tests.onnx.conformance import as_torch
from tests.onnx.ops.forms import agree, gives, ints, tensor
from tests.onnx.oracle import check_node, floats

ROWS = floats(6, 3)
GAPS = np.where(ROWS > 0.8, np.nan, ROWS.round())
LINEAR = {"coefficients": floats(6).tolist(), "intercepts": [0.5, -1.0]}


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("ArrayFeatureExtractor", [ROWS[0], ints(2, 0)], {}),
        ("Binarizer", [ROWS], {"threshold": 0.3}),
        ("Scaler", [ints(1, 2, 3)[None]], {"offset": [1.0, 0.5, 0.0], "scale": [2.0, 3.0, 4.0]}),
        *(("Normalizer", [ROWS * (ROWS[:, :1] > 0)], {"norm": x}) for x in ("MAX", "L1", "L2")),
        ("Normalizer", [-np.abs(ROWS)], {"norm": "MAX"}),
        ("Imputer", [GAPS], {"imputed_value_floats": [7.0] * 3, "replaced_value_float": np.nan}),
        ("Imputer", [ints(0, 2)[None]], {"imputed_value_int64s": [7]}),
        ("OneHotEncoder", [ints(4, 9, 1)], {"cats_int64s": [1, 4]}),
        ("LabelEncoder", [GAPS], {"keys_floats": [np.nan, 0.0], "values_int64s": [5, 6]}),
        ("LinearRegressor", [ROWS], {**LINEAR, "targets": 2}),
        *(
            (
                "LinearClassifier",
                [ROWS],
                {**LINEAR, "classlabels_ints": [4, 2], "post_transform": x, "outputs": 2},
            )
            for x in ("NONE", "SOFTMAX", "LOGISTIC")
        ),
    ],
)
def test_features(op, inputs, options):
    agree(op, *inputs, domain="ai.onnx.ml", opset=4, **options)


@pytest.mark.parametrize("seed", range(8))
def test_trees(seed):
    rng = np.random.default_rng(seed)
    trees = {
        "tree_roots": [0, 3],
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 5],
        "nodes_falseleafs": [0, 1, 1, 1],
        "nodes_featureids": rng.integers(0, 3, 4).tolist(),
        "nodes_modes": tensor(*rng.integers(0, 6, 4), dtype=np.uint8),
        "nodes_splits": tensor(*rng.integers(-1, 1, 4), dtype=np.float32),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 4).tolist(),
        "leaf_targetids": rng.integers(0, 2, 6).tolist(),
        "leaf_weights": tensor(*rng.normal(size=6), dtype=np.float32),
    }
    trees |= {"aggregate_function": seed % 4, "n_targets": 2, "domain": "ai.onnx.ml", "opset": 5}
    (scores,) = check_node("TreeEnsemble", GAPS, **trees).module(as_torch(GAPS))
    # The standard's number for softmax is the one that onnxruntime takes for the logistic.
    gives([scores.softmax(-1).numpy()], "TreeEnsemble", GAPS, post_transform=1, **trees)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams(mode):
    tokens = np.random.default_rng(0).integers(0, 3, (2, 12))
    pool = {"pool_int64s": [0, 2, 0, 1, 1, 1], "ngram_counts": [0, 2], "weights": [0.5, 1, 2, 3.0]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2}
    agree("TfIdfVectorizer", tokens, mode=mode, ngram_indexes=[0, 1, 2, 3], **pool, **lengths)
