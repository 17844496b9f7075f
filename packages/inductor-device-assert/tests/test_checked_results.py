"""What `inductor_checked` takes for a result. PYTEST_DONT_REWRITE"""

import dataclasses
import math

import pytest
import torch
from inductor_device_assert import DeviceAssertionError, deferred
from torch import nn
from torch._dynamo import graph_break


def checked(function, **options):
    return torch.compile(function, backend="inductor_checked", options=options)


def failure(function, *args):
    with pytest.raises(DeviceAssertionError) as raised:
        function(*args)
    return raised.value


def blame(function, *args):
    """The message, and how far below the `def` its line is."""
    error = failure(checked(function), *args)
    return str(error), error.lineno - function.__code__.co_firstlineno


@pytest.fixture
def mixed(device):
    return torch.tensor([4.0, -1.0, 9.0], device=device)


def masks_later(x):
    y = x.sqrt()
    graph_break()
    y = y + 1
    graph_break()
    return torch.where(x > 0, y, 0.0)


def repairs(x):
    y = x.sqrt()
    if y.isnan().any():
        y = y.nan_to_num()
    return y


def gives_up(x):
    loss = x.sqrt().sum()
    return loss if math.isfinite(loss.item()) else None


def masks_a_helpers(x):
    def helper():
        y = x.abs()
        graph_break()
        return (y + x - 1).sqrt()

    return torch.where(x > 0, helper(), 0.0)


@pytest.mark.parametrize("program", [masks_later, repairs, gives_up, masks_a_helpers])
def test_a_nan_may_be_discarded_after_a_graph_break(program, mixed):
    compiled = checked(program)
    for x in (mixed, mixed.abs(), mixed):
        torch.testing.assert_close(compiled(x), program(x))


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_piece_that_holds_a_nan_still_does_all_its_work(mode, mixed):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 3)
            self.register_buffer("calls", torch.zeros(3))

        def forward(self, x, ids):
            y = x.sqrt()
            rows = (self.embed(ids) @ self.embed.weight.T).softmax(-1)[ids % 2]
            self.calls += 1
            graph_break()
            return y.nan_to_num().sum() + rows.square().sum()

    model, ids = Model().to(mixed.device), torch.tensor([7, 4], device=mixed.device)
    want = model(mixed, ids)
    (gradient,) = torch.autograd.grad(want, model.embed.weight)
    compiled = checked(model, mode=mode)
    for _ in range(4):
        got = compiled(mixed, ids)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(torch.autograd.grad(got, model.embed.weight)[0], gradient)
    assert model.calls.tolist() == [5, 5, 5]


@dataclasses.dataclass(slots=True)
class Box:
    items: dict


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y * 2,
        lambda y: y,
        lambda y: y.tolist(),
        lambda y: y.argmax(),
        lambda y: y.cpu(),
        torch.compiler.disable(lambda y: Box({"y": y + 1})),
        torch.compiler.disable(lambda y: y.cpu().numpy()),
    ],
)
def test_a_nan_that_outlives_a_graph_break_is_traced_across_it(finish, mixed):
    def program(x):
        y = x.sqrt()
        graph_break()
        return finish(y)

    assert blame(program, mixed) == ("sqrt produced a NaN", 1)


def test_a_discarded_nan_takes_no_blame_for_a_later_pieces(mixed):
    def program(x):
        y = x.sqrt()
        graph_break()
        return y.nan_to_num() + x.log()

    assert blame(program, mixed) == ("log produced a NaN", 3)


def test_a_piece_stores_no_nan(mixed):
    history, total = [], torch.zeros_like(mixed)

    def appends(x):
        history.append(x.sqrt())
        graph_break()

    def writes(x):
        y = x.sqrt()
        graph_break()
        total.add_(y)

    def writes_with_grad(x, target):
        target.add_(x.sqrt())
        graph_break()

    tracked = torch.zeros_like(mixed, requires_grad=True).clone()
    assert blame(appends, mixed) == blame(writes, mixed) == ("sqrt produced a NaN", 1)
    assert blame(writes_with_grad, mixed, tracked) == ("sqrt produced a NaN", 1)
    assert not history and not total.any() and not tracked.any()


def test_a_compiled_training_step_blames_forward_and_keeps_its_weights(mixed):
    weight = torch.ones_like(mixed, requires_grad=True)

    def step(x):
        loss = (x.sqrt() * weight).sum()
        loss.backward()
        weight.data -= weight.grad

    assert blame(step, mixed) == ("sqrt produced a NaN", 1)
    assert weight.eq(1).all()


def test_a_nan_across_a_graph_break_is_raised_inside_deferred(mixed):
    def program(x):
        y = x.sqrt()
        graph_break()
        return y * 2

    assert str(failure(deferred()(checked(program)), mixed)) == "sqrt produced a NaN"


@pytest.mark.parametrize(
    "choose",
    [
        lambda s: s.argmax(-1),
        lambda s: s.max(-1).indices[None].int() + 1,
        lambda s: s.topk(2).indices,
        lambda s: torch.multinomial(s.softmax(-1), 1),
    ],
)
def test_a_choice_is_not_made_by_a_nan(choose, mixed):
    def program(x):
        scores = x.log()
        return choose(scores.masked_fill(x == 9, -math.inf))

    compiled = checked(program, checks=["nan"])
    assert blame(program, mixed) == ("log produced a NaN", 1)
    assert compiled(mixed.abs()).max() < 2
    checked(program, checks=["nan", "inf"])(mixed.abs())


def test_a_choice_that_is_discarded_is_no_failure(mixed):
    def program(x):
        return torch.where(x > 0, x[:, None].log().expand(3, 2).argmax(-1), -1)

    assert checked(program)(mixed).tolist() == [0, -1, 0]


@pytest.mark.parametrize("leave", [lambda y: y.item(), lambda y: y.cpu()])
def test_a_nan_is_traced_from_a_result_that_has_left_the_device(leave, mixed):
    compiled = torch.compile(
        lambda x: leave(x.sqrt().sum()), backend="inductor_checked", fullgraph=True
    )
    assert str(failure(compiled, mixed)) == "sqrt produced a NaN"


@pytest.mark.native
def test_gradients_may_overflow_in_a_scalers_backward_and_no_other(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)).to(device)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 8, device=device)

    def loss(x):
        with torch.autocast(device, torch.float16):
            return checked(model)(x).float().square().mean()

    scaler = torch.amp.GradScaler(device, init_scale=2.0**24)
    scaler.scale(loss(x)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**23
    assert "holds a NaN" in str(failure(loss, x * math.nan))

    assert "a gradient holds" in str(failure((loss(x) * 2.0**24).backward))


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["inductor", "inductor_checked"])
def test_a_compiled_optimizer_steps_as_in_eager(device, backend):
    def train(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)

        @compile
        def step():
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            assert norm.isfinite(), "bad gradient"
            optimizer.step()

        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 8, device=device)).square().sum().backward()
            step()
        return list(model.parameters())

    got, want = train(torch.compile(backend=backend)), train(lambda step: step)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
