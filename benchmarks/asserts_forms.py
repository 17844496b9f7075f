"""What each way to write a check costs: a loop of eight checked ops on the CPU, with two threads.

python benchmarks/asserts_forms.py
"""

from functools import partial

import inductor_device_assert
import torch
from asserts_timing import compile_alone, overheads
from inductor_device_assert import check

# In each group, the first is the plain form of the same condition.
GROUPS = [
    [
        "assert (y == y).all(), 'NaN'",
        "assert not y.isnan().any(), f'NaN in step {step}'",
        "assert not y.isnan().any(), f'{y.isnan().sum()} NaNs in {tuple(y.shape)}'",
        "if y.isnan().any(): raise ValueError('NaN')",
        "torch._assert(not y.isnan().any(), 'NaN')",
        "assert torch.equal(y, y), 'NaN'",
    ],
    [
        "assert (y > -9).all(), 'low'",
        "assert y.min().item() > -9, 'low'",
        "torch._check(y.min().item() > -9, lambda: 'low')",
        "torch._check_tensor_all(y > -9)",
        "check(y > -9, 'got {y}', y=y)",
    ],
    [
        "assert ((y > -9) & (y < 9)).all(), 'range'",
        "assert (y > -9).all() and (y < 9).all(), 'range'",
        "assert -9 < y.min() and y.max() < 9, 'range'",
    ],
    [
        "assert torch.isclose(y, x, atol=9).all(), 'far'",
        "assert torch.allclose(y, x, atol=9), 'far'",
    ],
    [
        "assert (y > -9).all() | (y < -9).all(), 'mixed'",
        "assert (y > -9).all() or (y < -9).all(), 'mixed'",
    ],
]


def loop(form, x):
    scope = {"torch": torch, "check": check}
    body = f"for step in range(8):\n        y = x * 1.01 + 0.1\n        {form}\n        x = y"
    exec(f"def loop(x):\n    {body}\n    return x", scope)
    step = partial(compile_alone(scope["loop"]), x)
    for _ in range(3):
        step()
    return step


def main():
    torch.set_num_threads(2)
    x = torch.randn(1024, 1024)
    print(f"torch {torch.__version__}\n{'':<76}{'over plain':>11}{'stock / ours':>14}")
    for forms in GROUPS:
        steps = {form: loop(form, x) for form in forms}
        inductor_device_assert.uninstall()
        stock = {f"stock {form}": loop(form, x) for form in forms if not form.startswith("check")}
        inductor_device_assert.install()
        _, ratios = overheads(steps | stock, rounds=40, seconds=0.004)
        for form in forms:
            ours, theirs = ratios.get(form, 0), ratios.get(f"stock {form}")
            speedup = "" if theirs is None else f"{(1 + theirs) / (1 + ours):.1f}"
            print(f"{form:<76}{ours:>+11.1%}{speedup:>14}", flush=True)


if __name__ == "__main__":
    main()
