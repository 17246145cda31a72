"""Counts the nodes that `ts.bisect` leaves in float to halve the error of dynamic-int8 MiniLM.

Every error in the table is that of a file which `quantize_dynamic` made with those nodes excluded,
run by onnxruntime and measured without Tensorscope. The other rows exclude as many nodes: those
with the lowest signal-to-noise ratio by onnxruntime's `qdq_loss_debug`, or random ones.

    python -m benchmarks.bisection
"""

import argparse
import logging
import random
import statistics
import tempfile
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantType,
    qdq_loss_debug,
    quantize_dynamic,
)

import tensorscope as ts
from benchmarks.markdown import print_header, print_row
from benchmarks.planted_faults import MODELS, export, pretrained

MAX_SECONDS = 120
WEIGHTS = {"int8": QuantType.QInt8, "uint8": QuantType.QUInt8}
BISECTED = ["The cat sat on the mat.", "Quantisation makes a model smaller, and a little wrong."]
HELD_OUT = ["Rain is expected in the north tomorrow.", "She repaired the bicycle before breakfast."]


class OneBatch(CalibrationDataReader):
    def __init__(self, feeds: Mapping[str, np.ndarray]) -> None:
        self.batches = iter([feeds])

    def get_next(self) -> Mapping[str, np.ndarray] | None:
        return next(self.batches, None)


def feeds(path: Path, ids: torch.Tensor) -> dict[str, np.ndarray]:
    return {onnx.load(path, load_external_data=False).graph.input[0].name: ids.numpy()}


def outputs(path: Path, batches: list[torch.Tensor]) -> list[np.ndarray]:
    session = onnxruntime.InferenceSession(path)
    return [session.run(None, {session.get_inputs()[0].name: x.numpy()})[0] for x in batches]


def noisiest(source: Path, quantised: Path, ids: torch.Tensor, among: Collection[str]) -> list[str]:
    """By the signal-to-noise ratio of each node's output in the quantised file, the lowest first.

    `create_activation_matching` pairs only QDQ tensors, so these are paired here, by name.
    """
    saved, augmented = [], source.with_name("augmented.onnx")
    for path in (source, quantised):
        qdq_loss_debug.modify_model_output_intermediate_tensors(path, augmented)
        saved.append(qdq_loss_debug.collect_activations(augmented, OneBatch(feeds(source, ids))))
    made = {x.name: x.output[0] for x in onnx.load(source).graph.node if x.name in among}
    ratio = qdq_loss_debug.compute_signal_to_quantization_noice_ratio
    found = {x: ratio(saved[0][y], saved[1][y]) for x, y in made.items() if y in saved[1]}
    return sorted(found, key=found.__getitem__)


def noisiest_weights(source: Path, quantised: Path, among: Collection[str]) -> list[str]:
    """By the signal-to-noise ratio of each node's weight, the lowest first."""
    graph = onnx.load(source).graph
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    low = onnx.load(quantised).graph.initializer
    parts = {x.name: onnx.numpy_helper.to_array(x).astype(np.float32) for x in low}
    ratio, found = qdq_loss_debug.compute_signal_to_quantization_noice_ratio, {}
    for node in (x for x in graph.node if x.name in among):
        for name in (x for x in node.input if x in stored and f"{x}_quantized" in parts):
            integers = parts[f"{name}_quantized"] - parts[f"{name}_zero_point"]
            found[node.name] = ratio(stored[name], integers * parts[f"{name}_scale"])
    return sorted(found, key=found.__getitem__)


def study(folder: Path, weights: str, draws: int, seed: int) -> bool:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["minilm"])
    padding = {"padding": "max_length", "max_length": 16, "return_tensors": "pt"}
    batches = [tokenizer(x, **padding).input_ids for x in (BISECTED, HELD_OUT)]
    source = export(pretrained("minilm")[0], batches[0], folder / "float.onnx", dynamo=False)
    expected = outputs(source, batches)

    def errors(nodes: Collection[str], name: str = "again.onnx") -> list[float]:
        quantize_dynamic(
            source, folder / name, weight_type=WEIGHTS[weights], nodes_to_exclude=list(nodes)
        )
        pairs = zip(expected, outputs(folder / name, batches), strict=True)
        return [float(np.linalg.norm(y - x) / np.linalg.norm(x)) for x, y in pairs]

    original, quantised = errors((), "int8.onnx"), folder / "int8.onnx"
    began = time.process_time()
    plan = ts.bisect(source, quantised, batches[0], target=original[0] / 2)
    seconds = time.process_time() - began
    print(plan, end="\n\n")
    count, among, draw = len(plan.nodes), list(plan.table.name), random.Random(seed)
    drawn = [errors(draw.sample(among, count)) for _ in range(draws)]
    rows = {
        "Nothing": original,
        "`ts.bisect`": errors(plan.nodes),
        "`qdq_loss_debug`, activations": errors(
            noisiest(source, quantised, batches[0], among)[:count]
        ),
        "`qdq_loss_debug`, weights": errors(noisiest_weights(source, quantised, among)[:count]),
        f"Random, median of {draws}": [statistics.median(x) for x in zip(*drawn, strict=True)],
    }
    print_header(
        [f"{count} of {len(among)} {weights} nodes, picked by", "Error", "On other sentences"]
    )
    for name, found in rows.items():
        print_row([name, *(f"{x:.4f}" for x in found)])
    print(f"\n`ts.bisect` took {seconds:.0f} s of CPU time, and reported {plan.error:.4f}.")
    return rows["`ts.bisect`"][0] <= plan.target and seconds < MAX_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument("--draws", type=int, default=5, help="of random nodes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the quantiser's advice, at each call
    with tempfile.TemporaryDirectory() as folder:
        held = [study(Path(folder), x, options.draws, options.seed) for x in options.weights]
    raise SystemExit(not all(held))


if __name__ == "__main__":
    main()
