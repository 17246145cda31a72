"""Miscompiles one op at a time, and counts how often `ts.compare` names its module.

A test backend makes the result of one seeded node of dynamo's graph 5% too large. The fault counts
if it changes the model's output by ten times the default tolerance, which is measured without
Tensorscope. The healthy copy goes through AOTAutograd.

    python -m benchmarks.planted_miscompiles --faults 10
"""

import argparse
import operator
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

import tensorscope as ts
from benchmarks.markdown import print_header, print_row
from benchmarks.planted_faults import MODELS, VISIBLE, Trial, change, pretrained

OPS = ("linear", "addmm", "conv2d", "layer_norm", "batch_norm", "gelu", "relu", "tanh", "add")
OPS += ("iadd", "mul", "scaled_dot_product_attention")


class Miscompiler:
    """A backend that gets the same node wrong each time that it is given the model's graph."""

    def __init__(self, model: nn.Module, position: float) -> None:
        self.paths = {str(id(x)): name for name, x in model.named_modules()}
        self.position, self.module, self.op = position, "", ""

    def __call__(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        nodes = [x for x in graph.graph.nodes if self.is_arithmetic(x)]
        node = nodes[int(self.position * len(nodes))]
        innermost = list(node.meta["nn_module_stack"])[-1].partition("@")[0]
        self.module, self.op, right = self.paths[innermost], node.target.__name__, node.target

        def wrong(*args: Any, **kwargs: Any) -> Any:
            return operator.imul(right(*args, **kwargs), 1.05)

        node.target = wrong
        graph.recompile()
        return graph.forward

    @staticmethod
    def is_arithmetic(node: fx.Node) -> bool:
        value = node.meta.get("example_value")
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return is_float and getattr(node.target, "__name__", "") in OPS


def miscompiled(model: nn.Module, x: torch.Tensor, position: float) -> Trial:
    torch.compiler.reset()
    backend = Miscompiler(model, position)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    size = change(model(x).numpy(), compiled(x).numpy())
    first = ts.compare(model, compiled, x).first
    return Trial(backend.op, (backend.module,), size, first and first.module)


@torch.no_grad()
def study(name: str, count: int, seed: int) -> bool:
    (model, x), draw = pretrained(name), random.Random(seed)
    began = time.perf_counter()
    alarm = ts.compare(model, torch.compile(model, backend="aot_eager"), x).first
    seconds = time.perf_counter() - began
    trials = [miscompiled(model, x, draw.random()) for _ in range(count)]
    visible = [trial for trial in trials if trial.change >= VISIBLE]
    right = sum(trial.is_right for trial in visible)
    misled = [trial for trial in trials if trial.named is not None and not trial.is_right]
    counts = [count, len(visible), right, len(misled), alarm and alarm.module, f"{seconds:.1f} s"]
    print_row([name, "Compiled code", *map(str, counts)])
    for trial in trials:
        if trial in visible + misled and not trial.is_right:
            print(f"missed: {trial}")
    return alarm is None and right >= 0.95 * len(visible)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["minilm", "resnet50"])
    parser.add_argument("--faults", type=int, default=10, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    columns = ["Planted", "Visible", "Named", "Wrong module", "Unchanged pair", "Its time"]
    print_header(["Model", "Fault in", *columns])
    held = [study(x, options.faults, options.seed) for x in options.models]
    raise SystemExit(not all(held))


if __name__ == "__main__":
    main()
