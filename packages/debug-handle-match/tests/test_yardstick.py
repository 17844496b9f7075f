"""The verdict on whole runs, with the function itself changed in place of a compiler."""

import contextlib
import math
import random

import pytest
import torch
import torch.nn.functional as F
from debug_handle_match._judge.tolerance import Limits
from debug_handle_match._whole.program import Program
from debug_handle_match._whole.yardstick import Yardstick
from torch import nn

COUNTER = 0


def misses(function, other, *args):
    program = Program(function, [(args, {})], None)
    got = program.run(lambda _: contextlib.nullcontext(other))
    return [name for _, name in Yardstick(program, Limits()).judge(got).misses]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("seed", range(4))
def test_other_rounding_is_right_and_a_fifth_more_is_wrong(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    weights = [torch.randn(32, 32, dtype=dtype) / 5 for _ in range(3)]
    steps = [rng.choice([F.relu, F.gelu, torch.tanh, lambda x: x - x.mean()]) for _ in weights]

    def f(x, wide=dtype, scale=1.0):
        for weight, step in zip(weights, steps, strict=True):
            x = step(x.to(wide) @ weight.to(wide))
        return x.to(dtype) * scale

    x = torch.randn(64, 32, dtype=dtype, requires_grad=True)
    assert not misses(f, lambda x: f(x, torch.float64), x)
    assert "output" in misses(f, lambda x: f(x, scale=1.2), x)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y.index_fill(0, torch.tensor([7]), math.nan),
        lambda y: y.index_fill(0, torch.tensor([7]), 9),
        lambda y: y.float(),
        lambda y: y[None],
    ],
)
def test_one_element_the_dtype_and_the_shape_count(spoil):
    x = torch.randn(100_000).bfloat16()
    assert misses(torch.sin, lambda x: spoil(x.sin()), x) == ["output"]


def test_a_mask_hides_no_error():
    def f(x, by=1.0):
        return (x * by).masked_fill(x > 0, -1e30) * 1.1

    assert misses(f, lambda x: f(x, 1.001), torch.randn(64))


def test_ties_may_be_sorted_either_way_but_keep_their_gradient():
    x = torch.tensor([1.0, 3.0, 3.0, 2.0])
    assert not misses(lambda x: x.topk(2).indices, lambda x: x.topk(2).indices.flip(0), x)
    assert misses(lambda x: x.topk(3).indices, lambda x: x.topk(3).indices % 3, x)
    assert misses(
        lambda x: x.amax(), lambda x: x.detach().amax() + 0 * x[0], x.requires_grad_()
    ) == ["x"]


def test_written_state_is_a_result_and_is_put_back():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(4))
            self.seen, self.calls = [], 0

        def forward(self, x):
            global COUNTER
            COUNTER, self.calls = COUNTER + 1, self.calls + 1
            self.seen.append(x + random.random())
            self.rows += x
            x.resize_(8).zero_()
            return torch.ones(1)

    cache, x = Cache(), torch.ones(4)
    assert set(misses(cache, lambda x: torch.ones(1), x)) >= {"rows", "calls", "seen[0]", "x"}
    assert not misses(cache, cache, x)
    assert (cache.seen, cache.calls, COUNTER) == ([], 0, 0)
    assert x.equal(torch.ones(4)) and not cache.rows.any()
