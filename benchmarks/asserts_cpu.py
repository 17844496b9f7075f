"""What a passing assert costs on the CPU, with two threads.

python benchmarks/asserts_cpu.py [part of a workload's name ...]
"""

import statistics
import subprocess
import sys
from functools import partial

import torch
import torch.nn.functional as F
from asserts_timing import compile_alone, finite, header, overheads, row, variants


def swiglu(check, shape, prepare=lambda x: x, **options):
    a, b = map(prepare, torch.randn(2, *shape))
    return partial(compile_alone(lambda a, b: check(F.silu(a) * b), **options), a, b)


def integers(check, shape):
    def scale(ids):
        ids = ids * 3 + 1
        if check is finite:
            assert (ids >= 0).all(), "negative id"
        return ids

    return partial(compile_alone(scale), torch.randint(1000, shape))


def layer_norm(check, shape):
    return partial(compile_alone(lambda x: check(F.layer_norm(x, shape[1:]))), torch.randn(shape))


def softmax(check, shape):
    return partial(compile_alone(lambda x: check(x.softmax(-1))), torch.randn(shape))


def chain(check, shape):
    def eight_ops(x):
        for _ in range(8):
            x = check(x * 1.01 + 0.1)
        return x

    return partial(compile_alone(eight_ops), torch.randn(shape))


def mlp(check, shape):
    def forward(x, weights):
        for weight in weights:
            x = check(F.gelu(x @ weight))
        return x

    weights = list(torch.randn(4, shape[1], shape[1]) / shape[1] ** 0.5)
    return partial(compile_alone(forward), torch.randn(shape), weights)


def embedding(check, shape):
    def lookup(table, ids):
        if check is finite:
            assert (ids < len(table)).all(), "bad id"
        return F.embedding(ids, table) * 2

    return partial(
        compile_alone(lookup), torch.randn(1000, shape[1]), torch.randint(1000, shape[:1])
    )


def update(check, shape):
    def step(weight, gradient):
        weight.sub_(1e-6 * check(gradient))

    return partial(compile_alone(step), *(torch.randn(shape) for _ in range(2)))


WORKLOADS = {
    f"{name}, {rows} x {columns}": partial(workload, shape=(rows, columns))
    for name, workload in {
        "SwiGLU": swiglu,
        "in bfloat16": partial(swiglu, prepare=torch.Tensor.bfloat16),
        "odd, dynamic, strided": partial(swiglu, prepare=lambda x: x[1:, 3:].T, dynamic=True),
        "int64 arithmetic": integers,
        "LayerNorm": layer_norm,
        "softmax": softmax,
        "eight checked ops": chain,
        "four-layer MLP": mlp,
        "embedding": embedding,
        "update in place": update,
    }.items()
    for rows, columns in [(8, 67), (1024, 1024)]
}


def import_cost():
    """Milliseconds that the entry point adds to `import torch`."""
    script = (
        "import time, torch; start = time.perf_counter();"
        "from inductor_device_assert._install import autoload; autoload();"
        "print(time.perf_counter() - start)"
    )
    script = f"import os; os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'; {script}"
    runs = [subprocess.check_output([sys.executable, "-c", script]) for _ in range(7)]
    return statistics.median(map(float, runs)) * 1e3


def main(patterns):
    torch.set_num_threads(2)
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}")
    print(header("stock", "ours"))
    for name, workload in WORKLOADS.items():
        if not patterns or any(pattern in name for pattern in patterns):
            print(row(name, *overheads(variants(workload), rounds=150, seconds=0.01)), flush=True)
    print(f"Loading the package adds {import_cost():.1f} ms to `import torch`")


if __name__ == "__main__":
    main(sys.argv[1:])
