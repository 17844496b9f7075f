"""What `checked()` adds to the first training step, in which everything is compiled.

python benchmarks/checked_compile_time.py [rounds]        needs transformers and timm

Each step runs in a new process with empty caches, side by side with the one that it is compared to.
The models are those of `checked_cost.py`, at their size for the CPU. The kernels that a block
runs in eager code are the same for every model, so they are compiled first, and timed apart.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from itertools import product

import torch
from checked_cost import DEVICE, MODELS, finish, variants
from inductor_device_assert import checked


def seconds(block, step):
    start = time.perf_counter()
    with block():
        step()
    finish()
    return time.perf_counter() - start


def eager_step():
    model = torch.nn.Embedding(16, 16, device=DEVICE)
    model(torch.zeros(16, dtype=torch.long, device=DEVICE)).sum().backward()
    torch.optim.SGD(model.parameters()).step()


def first_step(name, variant):
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        steps, blocks = variants(name, with_peers=False, size="cpu")
        eager_step()
        once = seconds(checked, eager_step)
        return once, seconds(blocks.get(variant, nullcontext), steps[variant])


def main(rounds=1):
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    jobs = list(product(range(int(rounds)), MODELS, ["none", "checked"]))
    workers, context = min(os.cpu_count(), 2 * len(MODELS)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        times = {job: pool.submit(first_step, *job[1:]) for job in jobs}
    for name in MODELS:
        plain, ours = (
            statistics.median(times[n, name, variant].result()[1] for n in range(int(rounds)))
            for variant in ("none", "checked")
        )
        print(f"{name:<18}{plain:>7.1f} s{ours / plain - 1:>+9.1%}")
    print(f"once for all models: {statistics.median(t.result()[0] for t in times.values()):.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
