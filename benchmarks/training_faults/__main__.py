"""Watches real training, healthy and with one planted fault, and counts the faults it names.

A healthy run must get no finding, pass `assert_ok`, and end with the weights of an unwatched run.
A fault is named if one of the first two findings has its code. Only a healthy run can fail the
benchmark: a miss is a result.

    python -m benchmarks.training_faults --workloads gan ppo --faults healthy graph-kept
"""

import argparse
import logging
from collections import Counter
from collections.abc import Collection

import pandas as pd
import transformers

from benchmarks.markdown import print_header, print_row
from benchmarks.training_faults import fine_tuning, gan, hf_trainer, lightning_digits, ppo
from benchmarks.training_faults.trial import blames_line, names_module, unwatched_weights, watched
from benchmarks.training_faults.workload import Fault

WORKLOADS = {
    "trainer": hf_trainer.workload(hf_trainer.FULL_FAULTS),
    "trainer-checkpointing": hf_trainer.workload(reentrant=False),
    "trainer-reentrant": hf_trainer.workload(reentrant=True),
    "trainer-lora": hf_trainer.workload(lora=True),
    "trainer-lora-checkpointing": hf_trainer.workload(
        hf_trainer.LORA_FAULTS, lora=True, reentrant=False
    ),
    "trainer-lora-reentrant": hf_trainer.workload(lora=True, reentrant=True),
    "lightning": lightning_digits.WORKLOAD,
    "gan": gan.WORKLOAD,
    "ppo": ppo.WORKLOAD,
    "minilm": fine_tuning.in_full(fine_tuning.minilm),
    "minilm-top": fine_tuning.MINILM,
    "resnet50": fine_tuning.in_full(fine_tuning.resnet50),
    "resnet50-top": fine_tuning.RESNET50,
    "distilgpt2": fine_tuning.in_full(fine_tuning.distilgpt2),
    "distilgpt2-top": fine_tuning.DISTILGPT2,
}
HEALTHY = "healthy"
COUNTS = ["Planted", "Named", "Right line", "Only finding"]


def yes_or_no(held: bool) -> str:
    return "yes" if held else "no"


def run_healthy(name: str, with_report: bool) -> bool:
    trial = watched(WORKLOADS[name], None)
    is_same = trial.weights == unwatched_weights(WORKLOADS[name])
    codes = ", ".join(trial.findings.check) or "none"
    print_row([name, str(trial.iterations), codes, yes_or_no(trial.is_ok), yes_or_no(is_same)])
    if with_report:
        print(f"\n{trial.report}\n", flush=True)
    return trial.findings.empty and trial.is_ok and is_same


def run_planted(name: str, fault: Fault, with_report: bool) -> Counter[str]:
    trial = watched(WORKLOADS[name], fault.name)
    counts, others = Counter(Planted=1), trial.findings.check
    if (row := trial.row_naming(fault)) is None:
        cells = ["no", "", "", ""]
    else:
        others, is_right = others.drop(row.name), blames_line(row, fault)
        counts.update({"Named": 1, "Right line": int(is_right), "Only finding": int(others.empty)})
        iteration = "" if pd.isna(row.iteration) else str(row.iteration)
        module = "" if fault.module is None else yes_or_no(names_module(row, fault.module))
        cells = ["yes", iteration, yes_or_no(is_right), module]
    print_row([name, fault.name, fault.code, *cells, ", ".join(others)])
    if with_report:
        print(f"\n{trial.report}\n", flush=True)
    return counts


def study_faults(names: list[str], wanted: Collection[str], with_report: bool) -> None:
    faults = [(x, y) for x in names for y in WORKLOADS[x].faults]
    faults = [(x, y) for x, y in faults if y.name in wanted or y.code in wanted]
    if not faults:
        return
    scores = ["Named", "Iteration", "Right line", "Right module", "Other findings"]
    print_header(["Workload", "Fault", "Code", *scores])
    totals = {name: Counter() for name, _ in faults}
    for name, fault in faults:
        totals[name] += run_planted(name, fault, with_report)
    print()
    print_header(["Workload", *COUNTS])
    for name, counts in (totals | {"all": sum(totals.values(), Counter())}).items():
        print_row([name, *(str(counts[x]) for x in COUNTS)])


def main() -> None:
    faults = [x for workload in WORKLOADS.values() for x in workload.faults]
    choices = [HEALTHY, *sorted({x.name for x in faults} | {x.code for x in faults})]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--faults",
        nargs="+",
        choices=choices,
        default=choices,
        metavar="FAULT",
        help=f"a fault's name, a check's code, or {HEALTHY}",
    )
    parser.add_argument("--reports", action="store_true", help="print each watch's report too")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    held = []
    if HEALTHY in options.faults:
        print_header(["Healthy run", "Iterations", "Findings", "`assert_ok`", "Same weights"])
        held = [run_healthy(x, options.reports) for x in options.workloads]
        print()
    study_faults(options.workloads, options.faults, options.reports)
    raise SystemExit(not all(held))


if __name__ == "__main__":
    main()
