"""A second run follows a NaN back to where it began. PYTEST_DONT_REWRITE

The line that the error must name ends in `# HERE`.
"""

import linecache
import math
import random

import pytest
import torch
import torch.nn.functional as F
from inductor_device_assert import DeviceAssertionError, checked, deferred
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.native

T = torch.tensor


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward, self.unused = function, nn.Parameter(torch.zeros(1), requires_grad=False)


def by_the_backend(model, action):
    action(torch.compile(model, backend="inductor_checked"))


def compiled_in_a_block(model, action):
    with checked():
        action(torch.compile(model))


def eager_in_a_block(model, action):
    with checked():
        action(model if isinstance(model, nn.Module) else Function(model))


@pytest.fixture(params=[by_the_backend, compiled_in_a_block, eager_in_a_block])
def fails(request, device):
    """Call a model, and its backward if it has one. Returns the error, which names the line."""

    def run(model, *args, is_here=True):
        model = model.to(device) if isinstance(model, nn.Module) else model
        args = [x.detach().to(device).requires_grad_(x.requires_grad) for x in args]

        def action(model):
            if (result := model(*args)).requires_grad:
                result.sum().backward()

        with pytest.raises(DeviceAssertionError) as raised:
            request.param(model, action)
        error = raised.value
        line = linecache.getline(error.filename or "", error.lineno or 0)
        assert not is_here or "# HERE" in line, (error, error.__notes__)
        return error

    return run


def test_an_overflow_is_blamed_and_not_the_norm_that_read_it(fails):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
            nn.init.constant_(self.up.weight[3:5], 90)

        def forward(self, x):
            x = self.up(x)  # HERE
            return self.norm(x)

    x = torch.ones(2, 3, 8)
    x[1, 2] = 200
    error = fails(Net().half().requires_grad_(False), x.half())
    assert str(error) == "linear overflowed float16, and layer_norm made that a NaN"
    assert (error.module, error.index) == ("up", (1, 2, 3))
    assert "its inputs reach" in "".join(error.__notes__) and 200 in error.values.values()


def test_an_infinite_gradient(fails):
    def program(w):
        root = w.sqrt()  # HERE
        return root.sum()

    error = fails(program, T([1.0, 0, 4], requires_grad=True))
    assert (str(error), error.index) == ("the gradient of sqrt is an infinity", (1,))


def test_a_discarded_nan_is_not_blamed(fails):
    def program(x, y):
        a = x.log()
        b = y.sqrt()  # HERE
        return torch.where(x > 0, a, b)

    assert str(fails(program, T([-1.0, 2]), T([-1.0, 2]))) == "sqrt produced a NaN"


def test_a_masked_row_that_spoils_only_backward(fails):
    def program(w, x, banned):
        q = x @ w
        scores = (q @ x.T).masked_fill(banned, -torch.inf)
        p = scores.softmax(-1)  # HERE
        return (p @ q)[:2].sum()

    banned = torch.zeros(3, 3, dtype=torch.bool)
    banned[2] = True
    error = fails(program, torch.randn(4, 4, requires_grad=True), torch.randn(3, 4), banned)
    assert (str(error), error.index[0]) == (
        "softmax produced a NaN, which reached the gradients",
        2,
    )


def test_the_sample_and_the_operands(fails):
    def program(x, counts):
        mean = x.sum(1) / counts  # HERE
        return mean.square().sum()

    x, counts = torch.ones(6, 4), torch.ones(6)
    x[4] = counts[4] = 0
    error = fails(program, x, counts)
    assert (error.index, error.values) == ((4,), {"input": 0, "other": 0})


def test_a_pole_is_no_overflow(fails):
    def program(p):
        log = p.log()  # HERE
        return (p * log).sum()

    assert str(fails(program, T([0.5, 0]))) == "log produced an infinity, and mul made that a NaN"


def test_a_nan_that_goes_through_views_and_writes(fails):
    def program(x):
        y = x.clone()
        y[1:, 2].sqrt_()  # HERE
        y.T[2].mul_(3)
        return torch.cat([y.flip(0), x]).sum(0)[1:]

    x = torch.ones(3, 4)
    x[2, 2] = -1
    assert fails(program, x).index == (1,)


def test_an_input_is_named_as_an_argument(fails):
    def program(clean, dirty):
        return (clean @ dirty.T).relu()  # HERE

    dirty = torch.ones(3, 8)
    dirty[1, 5] = math.nan
    error = fails(program, torch.ones(2, 8), dirty)
    assert (str(error), error.index) == ("input `dirty` holds a NaN", (1, 5))


def test_complex_numbers(fails):
    def program(x):
        return x / x  # HERE

    assert fails(program, T([1, 0j])).index == (1,)


def test_float8(fails, device):
    def program(x):
        return (x * 2).to(torch.float8_e5m2fnuz if device == "cpu" else torch.float8_e5m2)

    assert "input `x`" in str(fails(program, T([1, math.nan]), is_here=False))


def test_a_fault_that_depends_on_dropout(fails):
    def program(x):
        kept = F.dropout(x, 0.1)
        return kept / kept.sum(1, keepdim=True)  # HERE

    error = fails(program, torch.ones(2000, 2))
    assert (str(error), error.values) == ("div produced a NaN", {"input": 0, "other": 0})


def test_the_second_run_draws_the_compiled_codes_numbers(device):
    def program(x):
        kept = F.dropout(x, 0.1) * (torch.rand_like(x) > 0.01) * (torch.randn_like(x) < 3)
        return kept / kept.sum(1, keepdim=True)

    x = torch.ones(2000, 2, device=device)
    for seed in range(3):
        torch.manual_seed(seed)
        want = tuple(torch.compile(program)(x).isnan().nonzero()[0].tolist())
        after = torch.rand(1, device=device)
        for way in (by_the_backend, compiled_in_a_block):
            torch.manual_seed(seed)
            with pytest.raises(DeviceAssertionError) as raised:
                way(Function(program), lambda model: model(x))
            assert raised.value.index == want
            assert torch.rand(1, device=device) == after


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.register_buffer("shift", torch.tensor(9.0))

    def forward(self, x):
        h = (self.up(x).tanh() + self.shift).log()  # HERE
        return x + self.down(h)


class Stack(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.layers, self.checkpoints = nn.ModuleList(Layer() for _ in range(3)), checkpoints

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return x


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_path_is_from_the_root(fails, checkpoints):
    model = Stack(checkpoints)
    model.layers[1].shift.fill_(-9)
    assert fails(model, torch.randn(2, 8)).module == "layers.1"


@pytest.mark.parametrize("block", [deferred, checked])
def test_a_layer_that_is_compiled_by_itself(device, block):
    model, x = Stack().to(device), torch.randn(2, 8, device=device)
    for layer in model.layers:
        layer.compile(backend="inductor_checked" if block is deferred else "inductor")
    model.layers[2].down.weight.data[3, 4] = math.nan
    with pytest.raises(DeviceAssertionError) as raised, block():
        model(x).sum().backward()
    assert str(raised.value) == "input `layers.2.down.weight` holds a NaN"
    assert (raised.value.module, raised.value.index) == ("layers.2.down", (3, 4))


def test_the_second_run_changes_nothing(device):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), Function(lambda x: (x * 0).sqrt()))
    model, x = model.to(device), torch.randn(8, 4, device=device)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(DeviceAssertionError, match="the gradient of sqrt"), checked():
        model(x).sum().backward()
        model[0].bias.grad.fill_(5)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].bias.grad.tolist() == [5] * 4


def test_a_nan_that_only_the_compiled_code_makes(device):
    calls = []

    @torch.library.custom_op(f"assert_tests::flaky_{device}", mutates_args=[])
    def flaky(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x * (math.nan if len(calls) == 1 else 1)

    flaky.register_fake(torch.empty_like)
    with pytest.raises(DeviceAssertionError, match="a result holds a NaN") as raised:
        torch.compile(lambda x: flaky(x) + 1, backend="inductor_checked")(T([1.0], device=device))
    assert "the compiler or the hardware" in "".join(raised.value.__notes__)


@pytest.mark.parametrize("way", [by_the_backend, compiled_in_a_block, eager_in_a_block])
def test_no_false_alarms(device, way):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 3)

        def forward(self, x, y):
            out, rare = self.linear(x), y == 2
            recall = ((out.argmax(1) == y) & rare).sum() / rare.sum()
            return (
                F.cross_entropy(out, y),
                recall,
                out.masked_fill(rare[:, None] | (out < 0), -math.inf),
            )

    x, y, seen = torch.randn(3, 4, device=device), T([0, 1, 1], device=device), []
    way(Classifier().to(device), lambda model: (seen.extend(model(x, y)), seen[0].backward()))
    assert seen[1].isnan() and seen[2].isinf().any()


OPS = [
    lambda x: x.tanh() * 2,
    lambda x: x.softmax(1),
    lambda x: x @ x.T @ x / 9,
    lambda x: x.flip(0),
    lambda x: x.T.contiguous().T,
    lambda x: F.layer_norm(x, x.shape[1:]),
    lambda x: x.cumsum(1),
    lambda x: x.clone().add_(1),
    lambda x: torch.where(x > 1e9, (-x.abs() - 1).log(), x),
    lambda x: torch.cat([x[:, 1:], x[:, :1]], 1),
]


@pytest.mark.parametrize("seed", range(20))
def test_a_planted_nan_is_found_among_random_ops(seed):
    draw = random.Random(seed)
    steps, index = draw.choices(OPS, k=8), (draw.randrange(5), draw.randrange(7))
    gate = torch.ones(5, 7)
    gate[index] = 0
    steps.insert(at := draw.randrange(9), lambda x: x * gate / gate)
    model = nn.Sequential(*map(Function, steps))
    with pytest.raises(DeviceAssertionError, match="div produced a NaN") as raised, checked():
        model(torch.randn(5, 7))
    assert (raised.value.module, raised.value.index) == (str(at), index)
