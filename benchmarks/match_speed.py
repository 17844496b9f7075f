"""debug-handle-match against ExecuTorch's own tools, as ratios from one interleaved run.

python benchmarks/match_speed.py [match] [compare] [dump] [budget] [--rounds N]
Needs ExecuTorch, timm and transformers, and Linux for the memory figures.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import debug_handle_match as ours
import match_models as models
import torch


def interleaved(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def events(count: int) -> tuple[dict, dict]:
    """Runs of one, two and three ops, as kernels and small delegates log them."""
    aot = {(handle,): float(handle) for handle in range(count)}
    keys = (range(h + a, min(h + b, count)) for h in range(0, count, 6) for a, b in SPANS)
    return aot, {tuple(key): ([float(key[-1])], 1) for key in keys if key}


SPANS = ((0, 1), (1, 3), (3, 6))


def match(rounds: int) -> None:
    from executorch.devtools.inspector._inspector_utils import map_runtime_aot_intermediate_outputs

    sizes = {count: events(count) for count in (10_000, 100_000, 1_000_000)}
    jobs = {count: lambda given=given: ours.match(*given) for count, given in sizes.items()}
    stock = interleaved({"": lambda: map_runtime_aot_intermediate_outputs(*sizes[10_000])}, 1)[""]
    times = interleaved(jobs, rounds)
    print(f"match, 10,000 handles: stock {stock:.1f} s, {stock / times[10_000]:.0f} times ours")
    for count, seconds in times.items():
        print(f"  {count:9,} handles: {seconds:.3f} s, {seconds / count * 1e6:.2f} us a handle")


def compare(rounds: int) -> None:
    from executorch.devtools import intermediate_output_tap as tap

    model, args = models.load("resnet18")
    full = tap.select_all_call_function(), tap.FULL_TENSOR
    jobs = {
        "compare": lambda: ours.compare(model, args, backend="xnnpack"),
        "tap_compare": lambda: tap.tap_compare(model, args, models.partitioners()),
        "tap_compare, FULL_TENSOR": lambda: tap.tap_compare(
            model, args, models.partitioners(), rules=full
        ),
        "one plain lowering": lambda: models.lower(torch.export.export(model, args)),
    }
    interleaved(jobs, 1)  # imports and caches
    times = interleaved(jobs, rounds)
    print("compare, resnet18 on XNNPACK")
    for name, seconds in times.items():
        print(f"  {name:26}{seconds:6.1f} s   compare takes {times['compare'] / seconds:.2f} of it")


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def child(job: str, *arguments: str) -> None:
    """Do one job in a process of its own, and print its time and the memory that it added."""
    from executorch.devtools import Inspector

    def linear() -> torch.nn.Module:
        return torch.nn.Linear(32, 32)

    if job == "budget":
        if arguments[2] == "resnet18":
            model, args = models.load("resnet18", batch=32)
        else:
            layers = (make() for _ in range(32) for make in (linear, torch.nn.Sigmoid))
            model, args = torch.nn.Sequential(*layers), (torch.randn(1 << 17, 32),)
        ours.compare(model, (args[0][:2],), backend="eager")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    if job == "Inspector":
        record, etdump, buffer = arguments
        inspector = Inspector(etdump_path=etdump, etrecord=record, debug_buffer_path=buffer)
        rows = len(inspector.calculate_numeric_gap(models.lenient_error()))
    elif job == "compare_dump":
        rows = len(ours.compare_dump(*arguments).rows)
    elif arguments[0] == "plain step":
        model(*args).sum().backward()
        rows = 0
    else:
        backend, _, gradients = arguments[0].partition(" with ")
        with torch.set_grad_enabled(bool(gradients)):
            report = ours.compare(model, args, backend=backend, memory_budget=int(arguments[1]))
        report.assert_close()
        rows = len(report.rows)
    print(json.dumps([time.perf_counter() - start, resident("VmHWM") - before, before, rows]))


def spawn(*arguments: object) -> list[float]:
    command = [sys.executable, __file__, "--child", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def dump(rounds: int) -> None:
    model, args = models.load("distilgpt2")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("etrecord.bin", "run.etdp", "buffer.bin")]
        models.dump(models.lower(torch.export.export(model, args), files[0]), args, *files[1:])
        runs = [
            [spawn(job, *files) for job in ("compare_dump", "Inspector")] for _ in range(rounds)
        ]
    mine, theirs = (
        [*map(statistics.median, zip(*side, strict=True))] for side in zip(*runs, strict=True)
    )
    print("compare_dump, distilgpt2 on XNNPACK")
    for name, (seconds, added, before, rows) in (("compare_dump", mine), ("Inspector", theirs)):
        print(f"  {name:13}{seconds:6.1f} s {added:6.0f} MiB over {before:.0f}, {rows:.0f} rows")
    print(f"  ratios: time {mine[0] / theirs[0]:.2f}, memory {mine[1] / theirs[1]:.2f}")


def budget(rounds: int) -> None:
    print("memory_budget, on models whose intermediates are 1.0 GiB")
    backends = "eager", "xnnpack", "eager with gradients"
    for model, small in (("resnet18", 1024), ("64 small ops", 512)):
        print(f"  {model:14}plain step: +{spawn('budget', 'plain step', 0, model)[1]} MiB")
        for backend, mebibytes in itertools.product(backends, (8192, small)):
            seconds, added, *_ = spawn("budget", backend, mebibytes << 20, model)
            print(f"  {model:14}{backend:21}{mebibytes:5} MiB: +{added:4} MiB, {seconds:5.1f} s")


if __name__ == "__main__":
    models.quiet()
    parts = {part.__name__: part for part in (match, compare, dump, budget)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        child(*options.child)
    for name in () if options.child else options.parts:
        parts[name](options.rounds)
