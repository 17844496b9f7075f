"""Checks that can't be the first to fail are removed, and no others. PYTEST_DONT_REWRITE"""

import random

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx


def test_provable_checks_leave_no_code(generated_code):
    def program(x, ids):
        positions = torch.arange(x.shape[0])
        assert (positions < x.shape[0]).all() and (positions >= 0).all()
        assert ((ids % 8 >= 0) & (ids % 8 < 8)).all()
        assert (ids.clamp(0, 5) * 2 <= 10).all()
        assert not (x.abs() < 0).any()
        return x + positions

    code = generated_code(program, torch.ones(9), torch.arange(9), dynamic=True, fullgraph=True)
    assert "device_asserts" not in code


def test_a_range_says_nothing_of_nan(as_eager):
    def program(x):
        assert (x.sigmoid() >= 0).all()

    as_eager(program, (torch.ones(3),), (torch.tensor([1, torch.nan, 1]),))


def test_repeats_are_merged_unless_the_value_has_changed(generated_code, as_eager):
    def program(x, i):
        assert (x > 0).all(), "first"
        assert (x > 0).all(), "repeat"
        x[i] = x[i] - 2
        assert (x > 0).all(), "changed"

    i = torch.tensor([1])
    code = generated_code(program, torch.full((4,), 9.0), i)
    assert "first" in code and "changed" in code and code.count('"site:') == 2
    as_eager(program, (torch.full((4,), 9.0), i), (torch.ones(4), i))


def random_integers(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "a.long()", "torch.arange(-3, 61)", "(a > 0).int()"])
    x, y, n = random_integers(rng, depth - 1), random_integers(rng, depth - 1), rng.randint(1, 100)
    forms = ["({x} + {y})", "({x} - {n})", "({x} * {n})", "({x} % {n})", "({x} & {n})", "(-{x})"]
    forms += [
        "{x}.abs()",
        "{x}.clamp(0, {n})",
        "{x}.to(torch.int8)",
        "torch.where(a > 9, {x}, {y})",
    ]
    return rng.choice(forms).format(x=x, y=y, n=n)


@pytest.mark.parametrize("seed", range(2))
def test_what_is_proved_holds(seed):
    import torch._inductor.compile_fx
    from inductor_device_assert._hooks.inductor.ranges import Ranges

    rng, proofs = random.Random(seed), 0
    a = torch.randint(-128, 128, (200, 64), dtype=torch.int8)
    b = torch.randint(0, 256, (200, 64), dtype=torch.uint8)
    for _ in range(60):
        bound = rng.choice([-200, -1, 0, 0, 50, 100, 127, 300])
        source = (
            f"{random_integers(rng, rng.randint(1, 3))} {rng.choice(['<', '>=', '!='])} {bound}"
        )
        function = eval(f"lambda a, b: {source}", {"torch": torch})
        gm = make_fx(function, select_decomp_table(), "fake")(a, b)
        if (proved := Ranges().truth(gm.graph.output_node().args[0])) is not None:
            proofs += 1
            assert (function(a, b) == proved).all(), source
    assert proofs >= 5
