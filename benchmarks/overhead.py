"""How many times longer a traced forward pass takes than a plain one under no_grad."""

import argparse
import platform

import torch

import tensorscope as ts
from benchmarks import peers
from benchmarks.markdown import print_header, print_row
from benchmarks.timing import compare
from benchmarks.workloads import WORKLOADS

WITHOUT_STATS, DEFAULT = "`stats=False`", "default"
BARE_MODE, DEBUG_MODE, TORCHLENS = "a bare mode", "DebugMode", "TorchLens"


def main() -> None:
    options = parse_options()
    installed = {
        BARE_MODE: True,
        DEBUG_MODE: peers.has_debug_mode(),
        TORCHLENS: peers.has_torchlens(),
    }
    peer_names = [name for name, found in installed.items() if found and not options.no_peers]
    note = f" ({options.torchlens_rounds} for TorchLens)" if TORCHLENS in peer_names else ""
    print(f"{describe(options.device)}. Medians of {options.rounds} rounds{note}.\n")
    print_header(["workload", "steps", "plain", WITHOUT_STATS, DEFAULT, *peer_names])
    for name in options.workloads:
        print_row(measure(name, peer_names, options))


def measure(name: str, peer_names: list[str], options: argparse.Namespace) -> list[str]:
    """One row of the table."""
    workload = WORKLOADS[name]
    model, x = workload.build(options.device)
    without_stats, default = ts.load(model, stats=False), ts.load(model)
    contenders = {
        WITHOUT_STATS: lambda: run_and_check(without_stats, x),
        DEFAULT: lambda: run_and_check(default, x),
    }
    if BARE_MODE in peer_names:
        contenders[BARE_MODE] = lambda: peers.run_bare_mode(model, x)
    if DEBUG_MODE in peer_names:
        contenders[DEBUG_MODE] = lambda: peers.run_debug_mode(model, x)
    comparison = compare(lambda: model(x), contenders, options.rounds, options.device)
    ratios = dict(comparison.ratios)
    if TORCHLENS in peer_names:
        ratios[TORCHLENS] = peers.torchlens_ratio(name, options.torchlens_rounds, options.device)
    with torch.no_grad():
        steps = len(without_stats.run(x).steps)
    return [
        workload.title,
        f"{steps:,}",
        f"{comparison.plain_seconds * 1e3:.1f} ms",
        against(ratios[WITHOUT_STATS], workload.target_without_stats),
        against(ratios[DEFAULT], workload.target_with_stats),
        *(f"{ratios[peer]:.2f}x" for peer in peer_names),
    ]


def run_and_check(scope: ts.Scope, x: torch.Tensor) -> object:
    """Whoever displays a trace pays for its findings. `output` raises if the run ended early."""
    trace = scope.run(x)
    return trace, trace.findings, trace.output


def against(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x" + (f" (**misses** {target:g}x)" if round(ratio, 2) > target else "")


def describe(device: str) -> str:
    if torch.device(device).type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)} (the targets are the CPU's)"
    else:
        hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return f"Python {platform.python_version()}, torch {torch.__version__}, {hardware}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument(
        "--torchlens-rounds", type=int, default=3, help="default: %(default)s, as each is slow"
    )
    parser.add_argument("--no-peers", action="store_true", help="time Tensorscope alone")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if min(options.rounds, options.torchlens_rounds) < 1:
        parser.error("a median needs at least one round")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device; use --device cpu")
    return options


if __name__ == "__main__":
    main()
