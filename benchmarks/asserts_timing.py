"""Compile a workload with no assert, with stock's and with ours, and time them in turn."""

import multiprocessing
import statistics
import sys
import time
import traceback
import types
from contextlib import nullcontext

import inductor_device_assert
import torch


def finite(y):
    assert y.isfinite().all(), "not finite"
    return y


def if_raise(y):
    if not y.isfinite().all():
        raise ValueError("not finite")
    return y


def unchecked(y):
    return y


def compile_alone(function, **options):
    """Dynamo caches by code object. With a copy, no variant pays for another's guards."""
    copy = types.FunctionType(
        function.__code__.replace(), function.__globals__, closure=function.__closure__
    )
    return torch.compile(copy, **options)


def variants(workload, form=finite):
    """`workload(check)` returns a step to call. Each is compiled by its first calls."""
    steps = {}
    for name, check in [("none", unchecked), ("stock", form), ("ours", form)]:
        if name != "ours":
            inductor_device_assert.uninstall()
        steps[name] = workload(check)
        for _ in range(4):
            steps[name]()
        inductor_device_assert.install()
    return steps


def overheads(steps, *, blocks=None, bases=None, rounds=24, seconds=0.03, finish=lambda name: None):
    """The first step's time, and each step's median overhead over it in the same round.

    For some steps, `blocks` has a context to run in, and `bases` another step to compare with.
    `finish` waits for a step's device.
    """

    def clock(name, calls):
        step = steps[name]
        with (blocks or {}).get(name, nullcontext)():
            step()  # The first call after another step's finds the caches cold.
            finish(name)
            start = time.perf_counter()
            for _ in range(calls):
                step()
            finish(name)
            return (time.perf_counter() - start) / calls

    names = list(steps)
    calls = max(3, round(seconds / clock(names[0], 5)))
    times = {name: [] for name in names}
    for turn in range(rounds):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            times[name].append(clock(name, calls))
    bases = dict.fromkeys(names[1:], names[0]) | (bases or {})
    return statistics.median(times[names[0]]), {
        name: statistics.median(t / b - 1 for t, b in zip(times[name], times[base], strict=True))
        for name, base in bases.items()
        if name in times
    }


def take_turns(jobs):
    """Each job compiles in a process of its own, and returns a function that measures.

    They take turns on the GPU, or tuning would be noisy. Returns what they measured, by name.
    """
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(jobs)), context.Lock(), context.Manager().dict()
    workers = [context.Process(target=_work, args=(*job, *shared)) for job in jobs.items()]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return dict(shared[-1])


def _work(name, job, everyone, turn, results):
    def while_compiling(action):
        def callback(event):
            if event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD"):
                torch.cuda.synchronize()
                action()

        return callback

    torch.cuda.synchronize()
    torch._dynamo.on_compile_start(while_compiling(turn.release))
    torch._dynamo.on_compile_end(while_compiling(turn.acquire))
    try:
        with turn:
            measure = job()
            torch.cuda.synchronize()
    except Exception:
        traceback.print_exc()
        measure = None
    everyone.wait()
    try:
        with turn:
            results.update({name: measure()} if measure else {})
        print(results.get(name), file=sys.stderr, flush=True)
    finally:
        everyone.wait()  # A process that exits would disturb the timing of the next.


def row(name, base, overhead, columns=("stock", "ours")):
    cells = (f"{overhead[column]:+.1%}" if column in overhead else "" for column in columns)
    return f"{name:<36}{base * 1e6:>10.1f}" + "".join(f"{cell:>12}" for cell in cells)


def header(*columns):
    return f"{'':<36}{'none, us':>10}" + "".join(f"{column:>12}" for column in columns)
