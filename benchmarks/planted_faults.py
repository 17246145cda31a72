"""Plants one fault at a time, and counts how often `ts.compare` names its module.

A fault is another epsilon, a transposed square weight or another activation, at a seeded place.
It counts if it changes its module's output by ten times the default tolerance, which is measured
here with torch's hooks or with onnxruntime, and without Tensorscope. `planted_roundings` adds
ruined int8 layers and healthy copies.

    python -m benchmarks.planted_faults --faults 30 --layers 4
"""

import argparse
import ast
import copy
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn
from transformers import AutoTokenizer

import tensorscope as ts
from benchmarks import planted_roundings
from benchmarks.markdown import print_header, print_row

VISIBLE = 10 * 1e-4  # ten times the default tolerance for float32
KINDS = ("epsilon", "transposed", "activation")
EPSILONS = (1e-4, 1e-3, 1e-2, 1e-1)
ACTIVATIONS = (nn.SiLU, nn.ELU, nn.Mish, nn.LeakyReLU, lambda: nn.GELU("tanh"))
OTHER_NODE = {"Relu": "LeakyRelu", "Gelu": "HardSwish", "Erf": "Tanh", "Tanh": "Softsign"}
SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "A model that was quantised runs faster.",
]


@dataclass(frozen=True)
class Trial:
    kind: str
    modules: tuple[str, ...]  # several for a fused node
    change: float
    named: str | None

    @property
    def is_right(self) -> bool:
        return self.named in self.modules


class FirstOutput(nn.Module):
    """A Hugging Face model as people export it."""

    def __init__(self, model: nn.Module, **options: object) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = {} if x.is_floating_point() else {"attention_mask": (x > 0).long()}
        return self.model(x, **mask, **self.options)[0]


def pretrained(name: str) -> tuple[nn.Module, torch.Tensor]:
    model = ts.load(f"hf:{MODELS[name]}").model
    torch.manual_seed(0)
    if name == "resnet50":
        return FirstOutput(model).eval(), torch.randn(1, 3, 96, 96)
    ids = torch.randint(1000, 20_000, (2, 12))
    ids[1, 9:] = 0  # padding
    return FirstOutput(model, use_cache=False).eval(), ids


MODELS = {
    "gpt2": "openai-community/gpt2",
    "resnet50": "microsoft/resnet-50",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}


def change(before: np.ndarray, after: np.ndarray) -> float:
    """In the units of the default tolerance: relative to the element plus the tensor's scale."""
    before, after = before.astype(np.float64), after.astype(np.float64)
    return float((abs(after - before) / (abs(before) + np.sqrt(np.mean(before**2)))).max())


def outputs_of(model: nn.Module, x: torch.Tensor) -> dict[str, np.ndarray]:
    """Each leaf module's output, in the order of the calls."""
    found: dict[str, np.ndarray] = {}

    def keeper(name: str) -> Callable[..., None]:
        return lambda module, args, output: found.update({name: output.numpy().copy()})

    leaves = ((name, x) for name, x in model.named_modules() if not list(x.children()))
    handles = [module.register_forward_hook(keeper(name)) for name, module in leaves]
    with torch.no_grad():
        model(x)
    for handle in handles:
        handle.remove()
    return found


def fused_with(model: nn.Module, order: list[str], name: str) -> tuple[str, ...]:
    """The module, and the convolution or batch norm that an exporter makes one node of it with."""
    at = order.index(name)
    for pair in (order[max(at - 1, 0) : at + 1], order[at : at + 2]):
        if [type(model.get_submodule(x)) for x in pair] == [nn.Conv2d, nn.BatchNorm2d]:
            return tuple(pair)
    return (name,)


def can_hold(module: nn.Module, kind: str) -> bool:
    if kind == "epsilon":
        return hasattr(module, "eps")
    if kind == "transposed":
        shape = getattr(getattr(module, "weight", None), "shape", ())
        return len(shape) > 1 and shape[0] == shape[1]
    return any(word in type(module).__name__ for word in ("ReLU", "GELU"))


@contextmanager
def planted(model: nn.Module, name: str, kind: str, draw: random.Random) -> Iterator[None]:
    sound = model.get_submodule(name)
    faulty = draw.choice(ACTIVATIONS)().eval() if kind == "activation" else copy.deepcopy(sound)
    if kind == "epsilon":
        faulty.eps = draw.choice(EPSILONS)
    if kind == "transposed":
        faulty.weight.data = faulty.weight.data.transpose(0, 1).contiguous()
    model.set_submodule(name, faulty)
    yield
    model.set_submodule(name, sound)


def export(model: nn.Module, x: torch.Tensor, path: Path, dynamo: bool) -> Path:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), path, dynamo=dynamo, verbose=False)
    return path


def first_module(reference: nn.Module, candidate: nn.Module | Path, x: torch.Tensor) -> str | None:
    first = ts.compare(reference, candidate, x).first
    return first and first.module


def in_the_copy(
    model: nn.Module, x: torch.Tensor, count: int, seed: int, exported_to: Path | None = None
) -> Iterator[Trial]:
    """With `exported_to`, the faulty copy goes through the older exporter first."""
    draw, twin, sound = random.Random(seed), copy.deepcopy(model), outputs_of(model, x)
    for number in range(count):
        kind = KINDS[number % len(KINDS)]
        name = draw.choice([x for x in sound if can_hold(model.get_submodule(x), kind)])
        with planted(twin, name, kind, draw):
            size = change(sound[name], outputs_of(twin, x)[name])
            candidate = export(twin, x, exported_to, dynamo=False) if exported_to else twin
            modules = fused_with(model, list(sound), name) if exported_to else (name,)
            yield Trial(kind, modules, size, first_module(model, candidate, x))


def in_the_file(
    model: nn.Module, x: torch.Tensor, path: Path, count: int, seed: int
) -> Iterator[Trial]:
    """Edits one node of a file from the default exporter."""
    draw, order = random.Random(seed), list(outputs_of(model, x))
    sound, edited = onnx.load(path, load_external_data=False), path.with_name("edited.onnx")
    scopes = [{p.key: p.value for p in node.metadata_props} for node in sound.graph.node]
    names = [ast.literal_eval(x.get("pkg.torch.onnx.name_scopes", "['', '']"))[-2] for x in scopes]
    shapes = {x.name: x.dims for x in sound.graph.initializer}

    def holds(node: onnx.NodeProto, name: str, kind: str) -> bool:
        if kind == "transposed":
            return any(len(y := shapes.get(x, ())) > 1 and y[0] == y[1] for x in node.input)
        wanted = OTHER_NODE if kind == "activation" else ("LayerNormalization", "Conv")
        return node.op_type in wanted and can_hold(model.get_submodule(name), kind)

    for number in range(count):
        kind, faulty = KINDS[number % len(KINDS)], copy.deepcopy(sound)
        nodes = list(zip(faulty.graph.node, names, strict=True))
        node, name = draw.choice([(n, x) for n, x in nodes if x in order and holds(n, x, kind)])
        edit(faulty, node, kind, model.get_submodule(name), draw, path.parent)
        result = [n.output[0] for n, x in nodes if x == name][-1]
        size = change(*(value_of(proto, result, edited, x) for proto in (sound, faulty)))
        onnx.save(faulty, edited)
        yield Trial(kind, fused_with(model, order, name), size, first_module(model, edited, x))


def edit(
    proto: onnx.ModelProto,
    node: onnx.NodeProto,
    kind: str,
    module: nn.Module,
    draw: random.Random,
    folder: Path,
) -> None:
    stored = {x.name: x for x in proto.graph.initializer}

    def rewrite(name: str, how: Callable[[np.ndarray], np.ndarray]) -> None:
        array = onnx.numpy_helper.to_array(copy.deepcopy(stored[name]), str(folder))
        changed = np.ascontiguousarray(how(array), array.dtype)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(changed, f"{name}_edited"))
        node.input[list(node.input).index(name)] = f"{name}_edited"

    if kind == "activation":
        node.op_type = OTHER_NODE[node.op_type]
        node.ClearField("attribute")
    elif kind == "transposed":
        square = next(x for x in node.input if x in stored and len(stored[x].dims) > 1)
        rewrite(square, lambda weight: weight.swapaxes(0, 1))
    elif node.op_type == "LayerNormalization":
        next(x for x in node.attribute if x.name == "epsilon").f = draw.choice(EPSILONS)
    else:  # the norm is folded into the convolution, and so is its epsilon
        variance, shift = module.running_var.numpy(), module.bias.detach().numpy()
        ratio = np.sqrt((variance + module.eps) / (variance + draw.choice(EPSILONS)))
        rewrite(node.input[1], lambda weight: weight * ratio[:, None, None, None])
        for bias in node.input[2:]:
            rewrite(bias, lambda bias: (bias - shift) * ratio + shift)


def value_of(proto: onnx.ModelProto, name: str, path: Path, x: torch.Tensor) -> np.ndarray:
    exposed = copy.deepcopy(proto)
    exposed.graph.output.add(name=name)
    onnx.save(exposed, path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    return session.run([name], {exposed.graph.input[0].name: x.numpy()})[0]


def study(name: str, count: int, seed: int, folder: Path) -> bool:
    model, x = pretrained(name)
    new, old = (export(model, x, folder / f"{y}.onnx", y == "new") for y in ("new", "old"))
    places = {
        "PyTorch copy": (copy.deepcopy(model), in_the_copy(model, x, count, seed)),
        "ONNX file, edited": (new, in_the_file(model, x, new, count, seed)),
        "ONNX file, older exporter": (old, in_the_copy(model, x, count, seed + 1, old)),
    }
    holds = True
    for place, (unchanged, planting) in places.items():
        began = time.perf_counter()
        alarm = first_module(model, unchanged, x)
        seconds = time.perf_counter() - began
        trials = list(planting)
        visible = [trial for trial in trials if trial.change >= VISIBLE]
        right = sum(trial.is_right for trial in visible)
        misled = [trial for trial in trials if trial.named is not None and not trial.is_right]
        counts = [len(trials), len(visible), right, len(misled), alarm, f"{seconds:.1f} s"]
        print_row([name, place, *map(str, counts)])
        for trial in (
            trial for trial in trials if trial in visible + misled and not trial.is_right
        ):
            print(f"missed: {trial}")
        holds &= alarm is None and right >= 0.95 * len(visible)
    return holds


def int8_study(name: str, count: int, seed: int, folder: Path) -> bool:
    model, x = pretrained(name)
    if name == "minilm":  # on random tokens, sound int8 files are too far off for a ruin to show
        tokenizer = AutoTokenizer.from_pretrained(MODELS[name])
        x = tokenizer(SENTENCES, padding=True, return_tensors="pt").input_ids
    if not (path := folder / f"{name}.onnx").exists():
        export(model, x, path, dynamo=False)
    ruined, agree = [], True
    for place, trials in planted_roundings.study(model, x, path, count, seed):
        right, seconds = (
            sum(x.is_right for x in trials),
            max((x.seconds for x in trials), default=0),
        )
        misled = sum(x.named is not None and not x.is_right for x in trials)
        if is_healthy := place.startswith("healthy"):
            counts = ["", "", "", "", f"{right} of {len(trials)} agree"]
        else:
            counts = ["", len(trials), right, misled, ""]
        print_row([name, place, *map(str, counts), f"{seconds:.1f} s"])
        for trial in (x for x in trials if not x.is_right):
            print(f"missed: {trial}")
        agree &= not is_healthy or right == len(trials)
        ruined += [] if is_healthy else trials
    return agree and sum(x.is_right for x in ruined) >= 0.95 * len(ruined) > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--faults", type=int, default=30, help="for each model and place")
    parser.add_argument("--seed", type=int, default=0)
    parts = ["float", "int8"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--layers", type=int, default=4, help="ruined in each int8 file")
    parser.add_argument("--files", type=Path, help="a folder that keeps the int8 files")
    options = parser.parse_args()
    columns = ["Planted", "Visible", "Named", "Wrong module", "Unchanged pair", "Its time"]
    print_header(["Model", "Fault in", *columns])
    with tempfile.TemporaryDirectory() as folder:
        held, files = [], options.files or Path(folder)
        for name in options.models:
            if "float" in options.parts:
                held.append(study(name, options.faults, options.seed, Path(folder)))
            if "int8" in options.parts and name != "gpt2":
                held.append(int8_study(name, options.layers, options.seed, files))
    raise SystemExit(not all(held))


if __name__ == "__main__":
    main()
