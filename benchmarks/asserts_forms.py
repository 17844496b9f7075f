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


DECODE = """
def decode(keys, values, position, x, weight):
    q, k, v = (x @ weight).chunk(3, -1)
    keys.index_copy_(0, position, k)
    values.index_copy_(0, position, v)
    y = (q @ keys.T).softmax(-1) @ values
    step = 0
    {}
    return y
"""


def decode(form, args):
    """The check follows writes to a KV cache, so its failure would need a second run."""
    scope = {"torch": torch}
    exec(DECODE.format(form), scope)
    step = partial(compile_alone(scope["decode"]), *args)
    for _ in range(3):
        step()
    return step


def main():
    torch.set_num_threads(2)
    x, forms = torch.randn(1024, 1024), [form for group in GROUPS for form in group]
    ours = {form: loop(form, x) for form in ["pass", *forms]}
    keys, values = torch.randn(2, 1024, 256).unbind()
    args = keys.clone(), values.clone(), torch.tensor([5]), x[:1, :256], torch.randn(256, 768) / 16
    decoding = {form: decode(form, args) for form in ["pass", *GROUPS[0][:4]]}
    inductor_device_assert.uninstall()
    stock = {form: loop(form, x) for form in ["pass", *forms] if not form.startswith("check")}
    # Apart, since a step that falls back to eager slows down the one that is timed after it.
    (base, ours), (_, stock) = (overheads(s, rounds=30, seconds=0.002) for s in (ours, stock))
    print(f"torch {torch.__version__}. Time over that of no check, {base * 1e6:.0f} us")
    print(f"{'':<76}{'stock':>8}{'ours':>8}")
    for form in forms:
        theirs = f"{1 + stock[form]:.1f}" if form in stock else ""
        print(f"{form:<76}{theirs:>8}{1 + ours[form]:>8.2f}")
    base, ours = overheads(decoding, rounds=200, seconds=0.002)
    print(f"\nA decode step. Time over that of no check, {base * 1e6:.0f} us")
    for form, overhead in ours.items():
        print(f"{form:<84}{1 + overhead:>8.3f}")


if __name__ == "__main__":
    main()
