"""How close `scope.profile` comes to a formula, to autograd, to a plain call and to the allocator.

None of the oracles uses Tensorscope. It exits with 1 if a figure is outside its tolerance.
"""

import argparse
import gc
import itertools
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import tensorscope as ts
from benchmarks.markdown import print_header, print_row
from benchmarks.overhead import describe
from benchmarks.workloads import Example, chain, gpt2, resnet50

TOLERANCES = {"FLOPs": 0.01, "saved bytes": 0.05, "forward time": 0.15, "peak, forward": 0.1}
TOLERANCES |= {"backward FLOPs": 0.01, "backward time": 0.15, "peak, with backward": 0.1}


def minilm() -> Example:
    """sentence-transformers/all-MiniLM-L6-v2."""
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    config = BertConfig(num_hidden_layers=6, **sizes)
    return BertModel(config), torch.randint(config.vocab_size, (8, 128))


def transformer_flops(tokens: int, length: int, width: int, layers: int) -> int:
    """Four projections and a feed-forward of four times the width, then scores and their sum."""
    return layers * tokens * (24 * width**2 + 4 * length * width)


def resnet_flops(batch: int) -> tuple[int, int]:
    """In all, and of the stem. A bottleneck's stride is in its 3x3 convolution."""
    count = stem = 112**2 * 3 * 64 * 49
    side, channels = 56, 64
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(depth):
            before, side = side, side // 2 if block == 0 and width > 64 else side
            count += before**2 * channels * width + side**2 * (9 + 4) * width**2
            count += side**2 * channels * 4 * width * (block == 0)
            channels = 4 * width
    return 2 * batch * (count + 2048 * 1000), 2 * batch * stem


# How to build each, its FLOPs, and those of a first layer whose input needs no gradient.
MODELS: dict[str, tuple[Callable[[], Example], int, int]] = {
    "gpt2": (gpt2, transformer_flops(128, 128, 768, 12) + 2 * 128 * 768 * 50257, 0),
    "resnet50": (resnet50, *resnet_flops(4)),
    "minilm": (minilm, transformer_flops(8 * 128, 128, 384, 6) + 2 * 8 * 384**2, 0),
    "chain": (chain, 1000 * 2 * 4 * 16**2, 2 * 4 * 16**2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    print(f"{describe(options.device)}. Each cell has the profile's figure over the oracle's.\n")
    print_header(["model", *TOLERANCES, "the profile takes"])
    missed = False
    for name in options.models:
        ratios, seconds = measure(name, options.device, options.rounds)
        misses = [abs(x - 1) > y for x, y in zip(ratios, TOLERANCES.values(), strict=True)]
        cells = (f"{x:.3f}" + " (missed)" * miss for x, miss in zip(ratios, misses, strict=True))
        print_row([name, *cells, f"{seconds:.1f} s"])
        missed |= any(misses)
    raise SystemExit(missed)


def measure(name: str, device: str, rounds: int) -> tuple[list[float], float]:
    build, flops, first_layer = MODELS[name]
    torch.manual_seed(0)
    model, x = build()
    model, x = model.eval().to(device), x.to(device)
    scope, ratios = ts.load(model), []
    plain_times(model, x)
    for _ in range(rounds):  # in turn, since a shared machine has slow spells
        times = [plain_times(model, x) for _ in range(2)]
        began = time.perf_counter()
        both = scope.profile(x, backward=True)
        seconds = time.perf_counter() - began
        times += [plain_times(model, x) for _ in range(2)]
        forward, backward = map(statistics.median, zip(*times, strict=True))
        ratios.append((both.seconds / forward, both.backward_seconds / backward))
    with torch.no_grad():
        inference = scope.profile(x, repeats=1).peak_bytes / allocators_peak(lambda: model(x), x)
    forward, backward = map(statistics.median, zip(*ratios, strict=True))
    return [
        both.flops / flops,
        both.saved_bytes / saved_by_autograd(model, x),
        forward,
        inference,
        both.backward_flops / (2 * flops - first_layer),
        backward,
        both.peak_bytes / allocators_peak(lambda: plain_times(model, x), x),
    ], seconds


def plain_times(model: nn.Module, x: torch.Tensor) -> tuple[float, float]:
    def now() -> float:
        torch.get_device_module(x.device).synchronize()
        return time.perf_counter()

    began = now()
    output = model(x)
    forward = now() - began
    outputs = [output] if torch.is_tensor(output) else filter(torch.is_tensor, output.values())
    loss = sum(y.sum() for y in outputs)
    began = now()
    loss.backward()
    backward = now() - began
    model.zero_grad()
    return forward, backward


def saved_by_autograd(model: nn.Module, x: torch.Tensor) -> int:
    storages = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def allocators_peak(call: Callable[[], object], x: torch.Tensor) -> int:
    gc.collect()
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats(x.device)
        before = torch.cuda.memory_allocated(x.device)
        call()
        return torch.cuda.max_memory_allocated(x.device) - before
    with torch.profiler.profile(profile_memory=True) as profiler:
        call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


if __name__ == "__main__":
    main()
