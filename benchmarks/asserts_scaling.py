"""Compile time and memory as the checks in one graph grow, on the CPU, with cold caches.

python benchmarks/asserts_scaling.py [count ...]
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time

import torch


def measure(count, checked):
    def program(x):
        for step in range(count):
            x = (x * 1.001 + step).sin()
            if checked:
                assert x.isfinite().all(), f"step {step}"
        return x

    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
        torch.compile(lambda x: x + 1)(torch.ones(99))
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        torch.compile(program, fullgraph=True)(torch.ones(4096))
        megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        return time.perf_counter() - start, megabytes


if __name__ == "__main__":
    print(f"torch {torch.__version__}\n{'ops':>6}{'no checks':>22}{'a check on each':>22}")
    for count in map(int, sys.argv[1:] or [1, 100, 1000]):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            cells = pool.starmap(measure, [(count, False), (count, True)], chunksize=1)
        print(f"{count:>6}" + "".join(f"{s:>12.1f} s{mb:>5.0f} MB" for s, mb in cells), flush=True)
