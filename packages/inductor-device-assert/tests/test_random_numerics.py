"""Checks, wherever they fuse, change no result and miss no NaN. PYTEST_DONT_REWRITE"""

import os
import random

import pytest
import torch
from inductor_device_assert import check

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", 4))

# Operands are matrices that broadcast against each other. No op discards a NaN but the first two.
STEPS = [
    "{v}.nan_to_num(0.5)",
    "torch.where({u} > 0, {v}, 1.0)",
    "{v} + {u}",
    "({v} * {u}).tanh()",
    "{v}.square()",
    "({v}.abs() + 1).sqrt()",
    "{v} / 3",
    "{v}.sum(0, keepdim=True) / 9",
    "{v}.sum(1, keepdim=True) / 9",
    "{v}.sum((0, 1), keepdim=True).sin()",
    "{v}.mean(1, keepdim=True)",
    "{v}.detach().amax(0, keepdim=True)",
    "({v} + x).var(1, keepdim=True)",
    "{v}.softmax(1)",
    "({v} + x).log_softmax(0)",
    "F.layer_norm({v} + x, x.shape[1:])",
    "({v} + x) @ w",
    "{v}.cumsum(1).cos()",
    "{v}.T.contiguous().T",
    "{v}.roll(1, 1)",
    "torch.cat([{v}[:, 1:], {v}[:, :1] * 2], 1)",
    "F.pad({v} + x, (1, 0))[:, :-1]",
    "({v} + x)[i]",
    "({v} + x).sort(1).values",
    "({v} + x).flatten().flip(0).view(x.shape)",
    "({v} + x)[:, None].expand(-1, 3, -1).transpose(0, 2).sin().mean(1).T",
    "x.index_add(0, i, {v} + x)",
]
CHECKS = [
    "assert {v}.isfinite().all(), '{n}'",
    "assert not {v}.isnan().any(), '{n}'",
    "assert {v}.abs().max() < 1e9, '{n}'",
    "assert {v}.sum().isfinite(), '{n}'",
    "check({v} < 1e9, '{n}', v={v})",
    "check(({v} + x < 1e9).T, '{n}', row=i, column=torch.arange(len(w), device=i.device)[:, None])",
]
SHAPES = [(2, 3), (5, 19), (3, 2500), (1300, 7)]
if os.environ.get("TRITON_INTERPRET") == "1":  # It takes minutes over the larger ones.
    SHAPES = SHAPES[:2] * 2


def random_program(rng, with_checks):
    lines, names = [], ["x", "y"]
    for number in range(rng.randint(4, 12)):
        step = rng.choice(STEPS).format(v=rng.choice(names[-3:]), u=rng.choice(names))
        lines.append(f"t{number} = {step}")
        names.append(f"t{number}")
        if with_checks and rng.random() < 0.5:
            lines.append(rng.choice(CHECKS).format(v=rng.choice(names[-2:]), n=number))
        if rng.random() < 0.08:
            lines.append(f"state.add_({names[-1]})")
    results = {names[-1], rng.choice(names[2:])}
    lines.append(f"return {', '.join(sorted(results))},")
    return "\n    ".join(["def program(x, y, w, i, state):", *lines])


def outcome(function, x, y, w, i, trains):
    """The error as text, or else the results, the state and the gradient."""
    x, state = x.clone().requires_grad_(trains), torch.zeros_like(x)
    try:
        results = function(x, y, w, i, state)
        total = sum(result.mean() for result in results)
        if total.requires_grad:
            total.backward()
    except AssertionError as error:
        is_check = getattr(error, "values", None)  # In eager, only `check` has these.
        return f"{error} {error.index} {error.values}" if is_check else str(error)
    return *(t.detach() for t in (*results, state)), *([] if x.grad is None else [x.grad])


@pytest.mark.parametrize("backend", ["inductor", "inductor_checked"])
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_checks_change_no_result_and_miss_no_nan(device, backend, seed):
    rng = random.Random(f"{backend} {seed}")
    source = random_program(rng, with_checks=backend == "inductor")
    scope = {"torch": torch, "F": torch.nn.functional, "check": check}
    exec(source, scope)
    (rows, columns), trains = rng.choice(SHAPES), rng.random() < 0.3
    compiled = torch.compile(
        scope["program"], backend=backend, fullgraph=True, dynamic=rng.random() < 0.25
    )
    dtype, close = rng.choice([(torch.float32, 2e-2), (torch.float64, 1e-6)])
    explain = f"{source}\n{rows} by {columns}, {dtype}: {{}}".format
    x, y = (torch.randn(rows, columns, device=device, dtype=dtype) for _ in "xy")
    w = torch.randn(columns, columns, device=device, dtype=dtype) / columns
    if rng.random() < 0.3:
        y = y.T.contiguous().T
    i = torch.randperm(rows, device=device)
    spoiled = y.clone()
    spoiled[rng.randrange(rows), rng.randrange(columns)] = torch.nan
    for second in (y, spoiled, y):
        want, got = (outcome(f, x, second, w, i, trains) for f in (scope["program"], compiled))
        if backend == "inductor_checked" and any(t.isnan().any() for t in want):
            assert isinstance(got, str) and "NaN" in got, source
        elif isinstance(want, str) or isinstance(got, str):
            assert got == want, source
        else:
            torch.testing.assert_close(
                got, want, equal_nan=True, rtol=close, atol=close, msg=explain
            )


def test_a_checked_sum_does_not_overwrite_what_is_computed_from_it(device):
    def program(few, many):
        total = many.square().sum()
        assert total.isfinite(), "not finite"
        return few.sum() + total

    few, many = torch.ones(3, device=device), torch.ones(18, device=device)
    assert torch.compile(program)(few, many) == 21
    assert torch.compile(program, backend="inductor_checked")(few, many) == 21


@pytest.mark.native
def test_a_shown_scalar_can_be_used_again_in_its_kernel(device):
    def program(x):
        spread = x.var(1, keepdim=True)
        total = spread.sum((0, 1), keepdim=True).sin()
        check(total < 2, "got {total}, not {other}", total=total, other=total + 1)
        assert not (total * 2).isnan().any(), "NaN"
        return spread.mean(1, keepdim=True)

    compiled, x = torch.compile(program, dynamic=True), torch.randn(3, 2500, device=device)
    torch.testing.assert_close(compiled(x), program(x))
    with pytest.raises(AssertionError, match="got nan, not nan"):
        compiled(x * torch.nan)
