"""Compile a workload with no assert, with stock's and with ours, and time them in turn."""

import statistics
import time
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
        if name == "stock":
            inductor_device_assert.uninstall()
        steps[name] = workload(check)
        for _ in range(4):
            steps[name]()
        inductor_device_assert.install()
    return steps


def overheads(steps, *, blocks=None, rounds=24, seconds=0.03, finish=lambda: None):
    """The first step's time, and each step's median overhead over it in the same round."""

    def clock(name, calls):
        step = steps[name]
        finish()
        start = time.perf_counter()
        with (blocks or {}).get(name, nullcontext)():
            for _ in range(calls):
                step()
        finish()
        return (time.perf_counter() - start) / calls

    names = list(steps)
    calls = max(3, round(seconds / clock(names[0], 5)))
    times = {name: [] for name in names}
    for turn in range(rounds):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            times[name].append(clock(name, calls))
    base = times[names[0]]
    return statistics.median(base), {
        name: statistics.median(t / b - 1 for t, b in zip(times[name], base, strict=True))
        for name in names[1:]
    }


def row(name, base, overhead):
    cells = "".join(f"{value:>+11.1%}" for value in overhead.values())
    cells = cells if "stock" in overhead else f"{'':>11}{cells}"
    return f"{name:<34}{base * 1e6:>10.1f}{cells}"


def header(*columns):
    return f"{'':<34}{'none, us':>10}" + "".join(f"{column:>11}" for column in columns)
