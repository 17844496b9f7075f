"""A step with a failed check changes no weight and no optimizer state. PYTEST_DONT_REWRITE"""

import copy
from contextlib import suppress
from functools import partial

import pytest
import torch
from inductor_device_assert import DeviceAssertionError, deferred
from torch import nn, optim


class Net(nn.Module):
    """Three graphs, of which only the first has a check, and it needs no gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)

    @torch.compile
    def forward(self, x):
        assert x.isfinite().all(), "bad batch"
        x = x * 2
        torch._dynamo.graph_break()
        x = self.norm(self.first(x))
        torch._dynamo.graph_break()
        return self.last(x).square().mean()


def plainly(model, optimizer):
    return lambda x: (model(x).backward(), optimizer.step())


def with_a_closure(model, optimizer):
    def closure(x):
        optimizer.zero_grad()
        (loss := model(x)).backward()
        return loss

    return lambda x: optimizer.step(closure=partial(closure, x))


def compiled(model, optimizer):
    step = torch.compile(lambda: optimizer.step())
    return lambda x: (model(x).backward(), step())


def compiled_with_a_closure(model, optimizer):
    step = torch.compile(optimizer.step)
    return lambda x: step(lambda: model(x).backward())


def with_a_scaler(model, optimizer):
    scaler = torch.amp.GradScaler(model.last.weight.device.type, init_scale=2**24)
    return lambda x: (scaler.scale(model(x)).backward(), scaler.step(optimizer), scaler.update())


MOMENTUM = partial(optim.SGD, lr=0.01, momentum=0.9)
KINDS = {
    "eager": (partial(optim.AdamW, foreach=False), plainly),
    "foreach": (partial(optim.AdamW, foreach=True), plainly),
    "fused": (partial(optim.AdamW, fused=True), plainly),
    "fused SGD": (partial(MOMENTUM, fused=True), plainly),
    "fused, with a scaler": (partial(optim.Adam, fused=True), with_a_scaler),
    "closure": (optim.RMSprop, with_a_closure),
    "fused, with a closure": (partial(optim.AdamW, fused=True), with_a_closure),
    "L-BFGS": (partial(optim.LBFGS, lr=0.01, max_iter=2, history_size=3), with_a_closure),
    "compiled": (partial(optim.AdamW, foreach=True), compiled),
    "compiled SGD": (MOMENTUM, compiled),
    "compiled and fused": (partial(optim.AdamW, fused=True), compiled),
    "compiled, with a closure": (optim.AdamW, compiled_with_a_closure),
}


def state(model, optimizer):
    states = optimizer.state_dict()["state"]
    # L-BFGS sets its counters to 0 before it first calls the closure.
    states = {key: value for key, value in states.items() if value.get("func_evals") != 0}
    return copy.deepcopy((model.state_dict(), states))


@pytest.mark.parametrize("name", KINDS)
def test_skipping_bad_batches_equals_leaving_them_out(device, late_block, uses_triton, name):
    make_optimizer, make_step = KINDS[name]
    steps = 10 if device == "cpu" and uses_triton else 200
    batches = torch.randn(steps, 4, 8, device=device)
    batches[::10, 1, 2] = torch.nan  # The very first step is bad, before there is any state.
    start = Net().to(device)

    def train(batches):
        model, failures = copy.deepcopy(start), 0
        optimizer = make_optimizer(model.parameters())
        step = make_step(model, optimizer)
        for x in batches:
            optimizer.zero_grad()
            before = None if x.isfinite().all() else state(model, optimizer)
            try:
                with late_block(cycles=10**7 if before else 0):
                    step(x)
            except DeviceAssertionError as error:
                assert (str(error), error.index) == ("bad batch", (1, 2))
                torch.testing.assert_close(state(model, optimizer), before, rtol=0, atol=0)
                failures += 1
        assert not hasattr(optimizer, "found_inf")
        return state(model, optimizer), failures

    want, none = train([x for number, x in enumerate(batches) if number % 10])
    got, failures = train(batches)
    assert (none, failures) == (0, steps // 10)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("make", [optim.AdamW, MOMENTUM, optim.RAdam, optim.Adadelta])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("defer", [False, True])
def test_a_checked_step_happens_whole_or_not_at_all(device, make, foreach, defer):
    if not (foreach and defer) and make is not optim.AdamW:
        pytest.skip("the same paths as with AdamW")
    model = nn.ParameterList(torch.ones(4, device=device) for _ in range(3))
    optimizer = make(model.parameters(), foreach=foreach)
    step = torch.compile(optimizer.step, backend="inductor_checked")
    step = deferred()(step) if defer else step
    for bad in range(3):
        for weight in model:
            weight.grad = torch.ones_like(weight)
        step()
        before = state(model, optimizer)
        model[bad].grad[1] = torch.nan
        with pytest.raises(DeviceAssertionError, match="NaN"):
            step()
        torch.testing.assert_close(state(model, optimizer), before, rtol=0, atol=0)


def test_a_checked_first_step_that_fails_leaves_no_state(device):
    weight = nn.Parameter(torch.ones(4, device=device))
    weight.grad, optimizer = torch.full_like(weight, torch.nan), MOMENTUM([weight])
    with pytest.raises(DeviceAssertionError), deferred():
        torch.compile(optimizer.step, backend="inductor_checked")()
    assert weight.tolist() == [1] * 4 and not any(optimizer.state.values())


class Whole(optim.Optimizer):
    """Unlike torch's own, it compiles with no graph break."""

    def step(self):
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_optimizer_of_the_users_own(device, fullgraph):
    @torch.compile
    def loss(w, x):
        assert x.isfinite().all(), "bad batch"
        return (w * x).sum()

    w, x = nn.Parameter(torch.zeros(4, device=device)), torch.ones(4, device=device)
    optimizer = Whole([w], {})
    step = torch.compile(lambda: optimizer.step(), fullgraph=fullgraph)
    with pytest.raises(DeviceAssertionError):
        for batch in [x, x, x / 0]:
            with deferred():
                if device == "cuda":
                    torch.cuda._sleep(10**8)
                w.grad = None
                loss(w, batch).backward()
                step()
    assert w.tolist() == [-2] * 4


@pytest.mark.native
def test_a_whole_graph_cannot_step_for_a_group(one_rank, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    w = nn.Parameter(torch.zeros(4))
    w.grad, optimizer = torch.ones(4), Whole([w], {})
    step = torch.compile(lambda: optimizer.step(), fullgraph=True)
    with deferred():
        step()
    with pytest.raises(torch._dynamo.exc.Unsupported), deferred(group=one_rank("gloo")):
        step()


def test_only_a_closure_is_taken_for_one():
    class Counts(optim.Optimizer):
        __eq__ = object.__eq__  # This leaves it with no hash.

        def step(self, model):
            return model.in_features

    model = nn.Linear(3, 1)
    with deferred():
        assert Counts(model.parameters(), {}).step(model) == 3


def test_a_skipped_first_step_leaves_no_momentum_though_the_state_was_read(device, late_block):
    model, x = Net().to(device), torch.randn(4, 8, device=device)
    optimizer = MOMENTUM(model.parameters(), fused=True)
    assert not any([optimizer.state[weight] for weight in model.parameters()])  # noqa: C419
    model(x)
    with pytest.raises(DeviceAssertionError), late_block(10**9):
        plainly(model, optimizer)(x / 0)
    assert not any(optimizer.state.values())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_scaler_goes_on_after_a_failure_with_finite_gradients(
    device, late_block, fused, unscales_first
):
    @torch.compile
    def loss(w, x):
        assert (x > 0).all(), "bad batch"
        return (w * x).sum()

    w, x = nn.Parameter(torch.zeros(4, device=device)), torch.ones(4, device=device)
    optimizer, scaler = optim.SGD([w], lr=1, fused=fused), torch.amp.GradScaler(device)
    for batch in [x, -x, x]:
        optimizer.zero_grad()
        with suppress(DeviceAssertionError), late_block():
            scaler.scale(loss(w, batch)).backward()
            if unscales_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert w.tolist() == [-2] * 4


WAITS = ("cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaEventSynchronize", "cudaMemcpy")


@pytest.mark.parametrize("make_step", [plainly, with_a_closure])
@pytest.mark.parametrize("with_group", [False, True])
def test_a_fused_step_makes_no_host_wait(gpu, one_rank, make_step, with_group):
    model, x = Net().to(gpu), torch.randn(4, 8, device=gpu)
    step = make_step(model, optim.AdamW(model.parameters(), fused=True))
    with deferred(group=one_rank("nccl") if with_group else None):
        for _ in range(20):
            step(x)
        with torch.profiler.profile() as profile, torch.profiler.record_function("steps"):
            torch.cuda._sleep(2 * 10**9)
            for _ in range(3):
                step(x)
            is_busy = not torch.cuda.current_stream().query()
    events = profile.events()
    span = next(e.time_range for e in events if e.name == "steps" and e.device_type.name == "CPU")
    names = {e.name for e in events if span.start <= e.time_range.start <= span.end}
    assert is_busy and "cudaLaunchKernel" in names and names.isdisjoint(WAITS), names


@pytest.mark.parametrize("with_group", [False, True])
def test_fused_steps_after_a_failure_are_skipped_until_it_is_raised(gpu, one_rank, with_group):
    model, batches = Net().to(gpu), torch.randn(40, 4, 8, device=gpu)
    optimizer = optim.AdamW(model.parameters(), fused=True)
    step, group, launched = plainly(model, optimizer), one_rank("nccl") if with_group else None, 0
    with deferred(group=group):
        step(batches[0])
    batches[3] = torch.nan
    with pytest.raises(DeviceAssertionError, match="bad batch"), deferred(group=group):
        torch.cuda._sleep(2 * 10**8)
        for x in batches:
            step(x)
            launched += 1
    assert 3 < launched < 40
    assert {state["step"].item() for state in optimizer.state.values()} == {4}
    assert model.norm.num_batches_tracked == 4
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
