"""Every scenario, for one launch of two ranks. Each rank writes what it saw to a JSON file."""

import itertools
import json
import math
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import tensorscope as ts
from tests.distributed import replicas, stops
from tests.distributed.models import BAD_ITERATION, batch, spread, train

OUT, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def state_of(model):
    parts = (getattr(x, "to_local", lambda x=x: x)() for x in model.state_dict().values())
    return [x.flatten().tolist() for x in parts]


def healthy(way):
    """The weights and the number of collectives, unwatched and then watched."""
    results = []
    for watched in (False, True):
        model = spread(way)
        before = collectives()
        if watched:
            scope = ts.load(model)
            scope.hook("*up")
            with scope.watch(OUT / "healthy") as watch:
                train(model, seed=RANK)
        else:
            train(model, seed=RANK)
        results.append([collectives() - before, state_of(model)])
    rows, found = len(watch.history.dropna()), list(watch.findings.check)
    return {"runs": results, "rows": rows, "trace": repr(watch.trace), "found": found}


def lag_until_the_other_has_stepped(model):
    store, passes = dist.group.WORLD.get_group_store(), itertools.count()
    if RANK == 0:
        model.register_forward_pre_hook(lambda *_: store.set(f"began {next(passes)}", "yes"))
    else:
        waits = {BAD_ITERATION: [f"began {BAD_ITERATION + 1}"]}
        model.embed.bias.register_hook(lambda _: store.wait(waits.get(next(passes), ["began 0"])))


def faulty(way, fault, name, culprits=(1,), stop=True, iterations=4):
    model = spread(way)
    if fault == "parameter" and RANK in culprits:
        model.down.weight.data.to_local()[0, 0] = math.nan
    if name == "lagging":
        lag_until_the_other_has_stepped(model)
    try:
        with ts.load(model).watch(OUT / name, stop), warnings.catch_warnings(action="ignore"):
            train(model, fault if RANK in culprits else None, RANK, iterations)
    except FloatingPointError as error:
        dist.barrier()  # which hangs unless both ranks stop at the same step
        weights = (getattr(x, "to_local", x.detach)() for x in model.parameters())
        return {"message": str(error), "finite": all(x.isfinite().all() for x in weights)}


def overflow_in_one_shard():
    model, scaler, losses = spread("fsdp"), ShardedGradScaler("cpu"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with ts.load(model).watch() as watch:
        for iteration in range(4):
            optimizer.zero_grad()
            loss = model(*batch(iteration, seed=RANK)[0]).square().mean()
            scaler.scale(loss).backward()
            if (iteration, RANK) == (1, 1):
                model.up.weight.grad.to_local()[0, 0] = math.inf
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
    history = watch.history
    return [list(history.loss), losses, history.skipped.tolist(), list(watch.findings.check)]


def outcome(action):
    try:
        action()
    except ts.ReplayError as error:
        return str(error)
    return "done"


def traced(way):
    """Both ranks run the model. Then rank 1 alone does all that runs it again, and both train."""
    model, seen = spread(way), {}
    scope, inputs = ts.load(model), batch(2, "forward" if RANK else None, RANK)[0]
    scope.hook("*up")
    trace = scope.run(*inputs)
    before = collectives()
    if RANK == 1:
        last = trace.steps.query("op == 'linear'").index[-1]
        seen["value"] = outcome(lambda: trace.value(last))
        seen["backward"] = outcome(trace.backward)
        seen["probe"] = outcome(lambda: scope.probe(*batch(0)[0]))
        seen["untouched"] = all(x.grad is None for x in model.parameters())
        seen["shown"] = bool(trace._repr_html_() and repr(trace.graph))
    with warnings.catch_warnings(action="ignore"):
        trace.save(OUT / f"traced-{way}" / f"{RANK}.tscope")
    seen["collectives"] = collectives() - before
    trace.output.sum().backward()
    model.zero_grad()
    train(model, seed=RANK)
    plain = spread(way)
    plain(*inputs).sum().backward()
    plain.zero_grad()
    train(plain, seed=RANK)
    return seen | {"same": repr(state_of(model)) == repr(state_of(plain))}


def without_gradients(way):
    with torch.no_grad():
        trace = ts.trace(spread(way), *batch(0)[0])
    return {"findings": len(trace.findings), "backward": RANK and outcome(trace.backward)}


def stepped():
    debugger = ts.load(spread("talking")).debug(*batch(0)[0])
    debugger.resume()
    return outcome(debugger.back)


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    seen = {}
    for way in ("ddp", "talking", "fsdp", "dtensor"):
        seen[f"healthy-{way}"] = healthy(way)
        for fault in ("input", "forward", "loss", "backward"):
            seen[f"{way}-{fault}"] = faulty(way, fault, f"{way}-{fault}")
    for way in ("fsdp", "dtensor"):
        faulty(way, "parameter", f"{way}-parameter")
    for way in ("unused", "static"):
        faulty(way, "backward", f"{way}-backward")
    with stops.patience(0.5, 0.5):
        seen["lagging"] = faulty("dtensor", "backward", "lagging")
    seen["sharded-scaler"] = overflow_in_one_shard()
    seen["stops"] = stops.run_all(OUT)
    with stops.patience(2, 2):  # in some, a rank never steps
        seen["replicas"] = replicas.run_all(OUT)
    seen["last"] = faulty("ddp", "offset", "last", iterations=BAD_ITERATION + 1)
    faulty("ddp", "forward", "both", culprits=(0, 1))
    faulty("ddp", "forward", "going-on", stop=False)
    faulty("ddp", "forward", "twice", culprits=(0,))
    faulty("ddp", "loss", "twice")
    for way in ("ddp", "unused", "static", "talking", "fsdp", "dtensor"):
        seen[f"traced-{way}"] = traced(way)
        seen[f"no-grad-{way}"] = without_gradients(way)
    seen["stepped"] = stepped()
    (OUT / f"{RANK}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
