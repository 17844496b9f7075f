"""The `inductor_checked` backend. PYTEST_DONT_REWRITE"""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from inductor_device_assert import DeviceAssertionError, deferred
from torch import nn
from torch._dynamo.utils import counters


def checked(function, **options):
    return torch.compile(function, backend="inductor_checked", fullgraph=True, options=options)


def failure(function, *args):
    with pytest.raises(DeviceAssertionError) as raised:
        function(*args)
    return raised.value


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.register_buffer("shift", torch.tensor(9.0))
        self.register_buffer("floor", torch.tensor(1.0))

    def forward(self, x):
        h = torch.tanh(self.linear(x))
        masked = torch.where(h > 0, torch.log(h.detach()), 0.0)
        h = torch.log(h + self.shift) + masked * 0.1
        h = h + torch.sqrt(h * h * self.floor)
        return F.layer_norm(h, (16,))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(16, 10)

    def forward(self, ids, labels):
        return F.cross_entropy(self.head(self.blocks(self.embed(ids))), labels)


@pytest.mark.native
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_training_step_names_each_fault_and_goes_on(device, mode, two_threads):
    if mode and device == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    net = Net().to(device)
    compiled = checked(net, mode=mode)
    ids, labels = torch.arange(33, device=device), torch.arange(33, device=device) % 10
    labels[5] = -100

    def step(ids=ids, labels=labels):
        with deferred():
            for _ in range(3):
                net.zero_grad()
                compiled(ids, labels).backward()

    def planted(tensor, value):
        before = tensor.detach().clone()
        tensor.data.view(-1)[0] = value
        error = failure(step)
        tensor.data.copy_(before)
        step()
        return str(error), error.module, error.lineno

    step()
    gradient = net.embed.weight.grad.clone()
    net.zero_grad()
    net(ids, labels).backward()
    torch.testing.assert_close(gradient, net.embed.weight.grad, atol=1e-2, rtol=1e-2)

    log, sqrt = (line_of(Block.forward, text) for text in ("self.shift", "self.floor"))
    assert planted(net.blocks[1].shift, -9) == ("log produced a NaN", "blocks.1", log)
    assert planted(net.blocks[2].floor, -1) == ("sqrt produced a NaN", "blocks.2", sqrt)
    text, module, lineno = planted(net.blocks[1].floor, 0)
    assert ("the gradient of sqrt" in text, module, lineno) == (True, "blocks.1", sqrt)
    text, module, _ = planted(net.blocks[2].linear.weight, math.nan)
    assert (text, module) == ("input `blocks.2.linear.weight` holds a NaN", "blocks.2.linear")

    error = failure(step, torch.where(ids == 7, 10**6, ids))
    assert (error.module, error.index, error.values) == (
        "embed",
        (7,),
        {"index": 10**6, "size": 50},
    )
    assert str(error) == "index 1000000 is out of range for embedding, whose size is 50"
    error = failure(step, ids, torch.where(ids == 3, 10, labels))
    assert (error.index, error.values) == ((3,), {"index": 10, "size": 10})
    assert error.lineno == line_of(Net.forward, "cross_entropy")
    step()


def test_names_an_input_that_already_held_one(device):
    def program(clean, dirty):
        return (clean @ dirty).relu()

    clean, dirty = torch.ones(2, 8, 8, device=device).unbind()
    dirty = dirty.clone().fill_diagonal_(math.nan)
    error = failure(checked(program), clean, dirty)
    assert (str(error), error.lineno) == ("input `dirty` holds a NaN", line_of(program, "@"))


def test_a_nan_that_is_discarded_is_no_failure_and_takes_no_blame(device):
    def program(x, scale):
        scores = x.masked_fill(x < 0, -math.inf).softmax(-1)
        kept = torch.where((x >= 0).any(-1, keepdim=True), scores, 0.0)
        return (kept @ kept.T) * scale.rsqrt()

    x = torch.randn(4, 20, device=device)
    x[1] = -1
    compiled, one = checked(program), torch.ones((), device=device)
    torch.testing.assert_close(compiled(x, one), program(x, one))
    assert str(failure(compiled, x, -one)) == "rsqrt produced a NaN"


def test_infinity_is_opt_in(device):
    def program(x):
        return (x * 2).exp() + 1

    x = torch.tensor([1.0, 99.0], device=device)
    assert checked(program)(x)[1] == math.inf
    assert str(failure(checked(program, checks=["nan", "inf"]), x)) == "exp overflowed float32"


def test_a_nan_does_not_reach_an_input(device):
    def update(weight, gradient):
        weight.sub_(gradient / gradient.norm())

    weight = torch.ones(40, device=device)
    assert str(failure(checked(update), weight, torch.zeros_like(weight))) == "div produced a NaN"
    assert weight.eq(1).all()


LOOKUPS = {
    "indexing": (lambda x, i: x[:, i], 9, True),
    "index_select": (lambda x, i: x.index_select(0, i), 6, False),
    "gather": (lambda x, i: x.gather(1, i.expand(6, -1)), 9, False),
    "scatter": (lambda x, i: x.scatter(0, i[:, None], 1.0), 6, False),
    "scatter_add": (lambda x, i: x.scatter_add(1, i[None], x), 9, False),
    "index_put": (lambda x, i: x.index_put((i,), x[0], accumulate=True), 6, True),
    "index_add": (lambda x, i: x.index_add(0, i, x[:4]), 6, False),
    "take": (lambda x, i: x.take(i), 54, True),
    "embedding_bag": (lambda x, i: F.embedding_bag(i.int().view(2, 2), x), 6, False),
    "nll_loss": (lambda x, i: F.nll_loss(x[:4], i), 9, False),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bad_index_raises_with_its_value(name, device, two_threads):
    lookup, size, wraps = LOOKUPS[name]
    compiled = torch.compile(lookup, backend="inductor_checked", dynamic=len(name) % 2 == 0)
    x, good = torch.rand(6, 9, device=device), torch.tensor([0, 5, 2, 1], device=device)
    for value in (size, -size - 1 if wraps else -1, 10**9):
        bad = torch.where(good == 2, value, good)
        assert failure(compiled, x, bad).values == {"index": value, "size": size}
    good[2] = -size if wraps else size - 1
    torch.testing.assert_close(compiled(x, good), lookup(x, good))


def test_integer_division_by_zero(device):
    compiled = checked(lambda a, b: a // 2 + a % b)
    a, b = torch.tensor([[6, 7], [2, 0]], device=device)
    error = failure(compiled, a, b)
    assert (str(error), error.index) == ("integer division by zero in remainder", (1,))
    assert compiled(a, a).tolist() == [3, 3]


def test_checks_can_be_limited_to_modules():
    net, ids = Net(), torch.arange(4)
    compiled = checked(net, modules=["blocks.1"])
    with torch.no_grad():
        net.blocks[2].shift.fill_(-9)
        assert compiled(ids, ids).isnan()
        net.blocks[1].shift.fill_(-9)
        assert failure(compiled, ids, ids).module == "blocks.1"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"checks": ["nans"]}, "unknown check 'nans'. The checks are 'nan', 'inf', 'index', 'div'"),
        ({"checks": 3}, "must be a list of names"),
        ({"modules": ["block"]}, "no module matches 'block'"),
        ({"no_such_option": 1}, "Unexpected optimization option"),
    ],
)
def test_a_mistake_in_the_options_is_an_error(options, text):
    with pytest.raises(Exception, match=text):
        checked(Net(), **options)(torch.arange(4), torch.arange(4))


@pytest.mark.native
def test_attention_is_still_fused(device):
    def attention(q, k, v):
        return (q @ k.transpose(-2, -1)).div(math.sqrt(q.shape[-1])).softmax(-1) @ v

    dtype = torch.float16 if device == "cuda" else torch.float32
    counters.clear()
    with torch._inductor.config.patch(force_disable_caches=True):
        checked(attention)(
            *(torch.randn(2, 4, 16, 32, device=device, dtype=dtype) for _ in range(3))
        )
    assert counters["inductor"]["fuse_attention"] == 1


def test_checked_and_plain_code_never_share_a_cache_entry():
    x = -torch.ones(3)
    for _ in range(2):
        torch._dynamo.reset()
        assert torch.compile(lambda x: x.log())(x).isnan().all()
        assert checked(lambda x: x.log(), checks=["div"])(x).isnan().all()
        first = failure(checked(lambda x: x.log()), x)
        assert failure(checked(lambda x: x.log()), x).lineno == first.lineno + 1
