"""What the debugger costs beside a traced forward pass: a step, a resume and a step back."""

import argparse
import gc
import time
from collections.abc import Callable
from statistics import median

import torch

import tensorscope as ts
from benchmarks.markdown import print_header, print_row
from benchmarks.overhead import against, describe
from benchmarks.workloads import WORKLOADS

STEP_TARGET_MS, RESUME_TARGET, BACK_TARGET = 0.5, 1.1, 1

Clock = Callable[[], float]


def main() -> None:
    options = parse_options()
    workload = WORKLOADS[options.workload]
    model, x = workload.build("cpu")
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(f"{describe('cpu')}. {workload.title}. Medians of {options.rounds} rounds.\n")
    print_header(["statistics", "`run`", "a step, over its op", "`resume`", "`back` from the end"])
    for stats in (True, False):
        scope = ts.load(model, stats=stats)
        with torch.no_grad():
            _warm_up, *rounds = [one_round(scope, x, clock) for _ in range(1 + options.rounds)]
        run, step, resume, back = map(median, zip(*rounds, strict=True))
        miss = f" (**misses** {STEP_TARGET_MS} ms)" if step * 1e3 > STEP_TARGET_MS else ""
        cells = ["on" if stats else "off", f"{run * 1e3:.0f} ms", f"{step * 1e3:.2f} ms{miss}"]
        print_row([*cells, against(resume, RESUME_TARGET), against(back, BACK_TARGET)])


def one_round(scope: ts.Scope, x: torch.Tensor, clock: Clock) -> tuple[float, float, float, float]:
    """Seconds for `run` and for a step over its op; `resume` and `back` as ratios to `run`.

    A step is charged with all that stepping to the end takes beyond a plain call, tracing
    included, and `resume` with starting the debugger.
    """

    def seconds(action: Callable[[], object]) -> tuple[float, object]:
        gc.collect()
        start = clock()
        result = action()
        return clock() - start, result

    plain = seconds(lambda: scope.model(x))[0]
    run = seconds(lambda: scope.run(x))[0]
    resume = seconds(lambda: scope.debug(x).resume())[0]
    with scope.debug(x) as dbg:
        stepping = seconds(lambda: step_to_the_end(dbg))[0]
        steps = dbg.position + 1
        back = seconds(dbg.goto(dbg.position).back)[0]
    return run, (stepping - plain) / steps, resume / run, back / run


def step_to_the_end(dbg: ts.Debugger) -> None:
    while not dbg.done:
        dbg.step()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("a median needs at least one round")
    return options


if __name__ == "__main__":
    main()
