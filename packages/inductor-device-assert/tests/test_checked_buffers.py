"""Inside `checked()`, no buffer gets a NaN. PYTEST_DONT_REWRITE"""

import copy
import math

import pytest
import torch
from inductor_device_assert import DeviceAssertionError, checked
from torch import nn, optim

pytestmark = pytest.mark.native


class Average(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("scale", torch.ones(2).to(torch.float8_e4m3fn))

    def forward(self, x):
        self.calls = self.calls + 1
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return super().forward(x - self.mean)


def with_a_teacher(parts, x):
    with torch.no_grad():
        x = parts[2](x)
    y = parts[0](x)
    with torch.no_grad():
        target = parts[1](x)
    return y - target


USES_OF_BUFFERS = {
    "assigned anew": lambda parts, x: parts[0](x),
    "called twice": lambda parts, x: parts[1](x) + parts[1][0](x),
    "with no gradient": with_a_teacher,
}


@pytest.mark.parametrize("name", USES_OF_BUFFERS)
def test_buffers_are_put_back(device, name):
    norms = nn.Sequential(nn.BatchNorm1d(4)), nn.BatchNorm1d(4, affine=False)
    start, data = nn.ModuleList([Average(), *norms]).to(device), torch.randn(4, 3, 4, device=device)
    data[2, 0, 0] = math.nan

    def run(data):
        parts, errors = copy.deepcopy(start), []
        optimizer = optim.SGD(parts.parameters(), 0.1)
        with checked(on_failure=errors.append):
            for x in data:
                optimizer.zero_grad()
                USES_OF_BUFFERS[name](parts, x).square().sum().backward()
                optimizer.step()
        return len(errors), parts.state_dict()

    (failures, got), (_, want) = run(data), run(data[[0, 1, 3]])
    assert failures == 1
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_failure_does_not_undo_a_checkpoint_that_was_loaded():
    model = nn.BatchNorm1d(2)
    with checked():
        model(torch.randn(3, 2))
        model.load_state_dict(model.state_dict() | {"running_mean": torch.full((2,), 7.0)})
        with pytest.raises(DeviceAssertionError), torch.no_grad():
            model(torch.full((3, 2), math.nan))
    assert model.running_mean.tolist() == [7, 7]


class Codebook(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("codes", torch.zeros(4, 20000).T)
        self.register_buffer("uses", torch.zeros(70000, dtype=torch.long))
        self.register_buffer("ones", torch.ones(1).expand(4))

    def forward(self, x):
        self.codes.data.lerp_(x.mean(0), 0.1)
        self.uses += 1
        return super().forward(x * self.ones)


def test_large_buffers_are_put_back_too(device):
    model, errors = Codebook().to(device), []
    optimizer = optim.SGD(model.parameters(), 0.1)
    with checked(on_failure=errors.append):
        for value in [1.0, math.nan, 1.0]:
            model(torch.full((2, 4), value, device=device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(errors) == 1 and (model.uses == 2).all()
    torch.testing.assert_close(model.codes, torch.full_like(model.codes, 0.19))


class Task(nn.Module):
    """Its steps are methods, as in Lightning. Each is given one batch, which may hold a NaN."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("unset", torch.tensor(math.nan))

    def writes_after_the_call(self, x):
        y = self.net(x)
        self.centre.lerp_(y.detach()[0], 0.1)
        y[0].sum().backward()

    def assigns_after_the_call(self, x):
        y = self.net(x)
        self.centre = self.centre.lerp(y.detach()[0], 0.1)
        y[0].sum().backward()

    def writes_between_micro_batches(self, x):
        self.net(x)[0].sum().backward()
        self.centre.fill_(1)
        self.net(x.nan_to_num())[0].sum().backward()

    def spoils_only_the_buffer(self, x):
        self.net(x.nan_to_num())[0].sum().backward()
        self.centre.data.lerp_(x[0], 0.1)

    def resizes(self, x):
        self.net(x)[0].sum().backward()
        self.centre.data = torch.cat([self.centre, x[0]])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("step", [name for name in vars(Task) if name[0] != "_"])
def test_the_roots_buffers_are_as_if_the_step_had_been_left_out(device, step, fused):
    start, data = Task().to(device), torch.randn(4, 3, 4, device=device)
    data[2, 0, 0] = math.nan

    def run(data):
        task, errors, seen = copy.deepcopy(start), [], []
        optimizer = optim.SGD(task.parameters(), 0.1, fused=fused)
        with checked(task, on_failure=errors.append):
            for x in data:
                getattr(task, step)(x)
                optimizer.step()
                optimizer.zero_grad()
                seen.append(task.net[1].running_mean.clone())  # As a moving average would.
        assert torch.stack(seen).isfinite().all()
        return [error.step for error in errors], task.state_dict()

    (failed, got), (none, want) = run(data), run(data[[0, 1, 3]])
    assert (failed, none) == ([2], [])
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


class DeadCode(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("book", torch.zeros(2))

    def forward(self, x, assigns):
        mean = x / x.sum()
        if assigns:
            self.book = mean
        else:
            self.book.copy_(mean)
        return super().forward(x)


@pytest.mark.parametrize("assigns", [False, True])
def test_a_nan_that_reaches_only_a_buffer_is_traced(device, assigns):
    model, errors = DeadCode().to(device), []
    optimizer = optim.SGD(model.parameters(), 0.1)
    with checked(on_failure=errors.append):
        for value in [1.0, 0.0]:
            model(torch.full((2,), value, device=device), assigns).sum().backward()
            optimizer.step()
    assert [(e.step, str(e)) for e in errors] == [(1, "div produced a NaN")]
    assert model.book.tolist() == [0.5, 0.5]


class Bank(nn.Linear):
    """Its buffer is constant until `writes` is set."""

    def __init__(self, values, persistent):
        super().__init__(4, 4)
        self.register_buffer("bank", values, persistent)

    def forward(self, x, writes=None):
        if writes is not None:
            writes(self.bank)[:3].add_(x[0, 0])
        return super().forward(x.nan_to_num())


BANKS = {
    "small": lambda: torch.zeros(5),
    "complex": lambda: torch.zeros(5, dtype=torch.cfloat),
    "over 64 MiB": lambda: torch.zeros(2**11 + 1, 2**14, dtype=torch.bfloat16).T,
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("first", [1.0, math.nan])
@pytest.mark.parametrize("name", BANKS)
def test_the_first_write_to_any_buffer_is_tested_and_undone(device, name, first, fused):
    model, errors = Bank(BANKS[name]().to(device), persistent=False).to(device), []
    optimizer = optim.SGD(model.parameters(), 0.1, fused=fused)
    writes = (lambda x: x.data) if fused else (lambda x: x)
    with checked(on_failure=errors.append):
        for step, value in enumerate([0.0, first, math.nan, 1.0]):
            x = torch.full((2, 4), value, device=device)
            model(x, writes if step else None).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [error.step for error in errors] == ([2] if first == 1 else [1, 2])
    assert (model.bank[:3] == (2 if first == 1 else 1)).all() and not model.bank[3:].any()


def test_a_large_constant_is_not_copied_on_the_gpu(gpu):
    model = Bank(torch.zeros(2**25), persistent=True).to(gpu)
    optimizer, x = optim.SGD(model.parameters(), 0.1, fused=True), torch.ones(2, 4, device=gpu)
    model(x).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with checked(model):
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < model.bank.nbytes / 50


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("bad", [[0], [1, 2]])
def test_a_nan_that_is_written_before_the_first_call_is_taken_out(device, bad, fused):
    task, errors = Task().to(device), []
    optimizer = optim.SGD(task.parameters(), 0.1, fused=fused)
    with checked(task, on_failure=errors.append):
        for step in range(4):
            x = torch.full((3, 4), math.nan if step in bad else 1.0, device=device)
            task.centre.data.add_(x[0])  # As a running normalizer's `update` does.
            task.net(x - task.centre)[0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [error.step for error in errors] == bad
    assert task.centre.tolist() == [4 - len(bad)] * 4


def test_a_buffer_may_be_reset_to_nan_between_steps(device):
    task = Task().to(device)
    optimizer = optim.SGD(task.parameters(), 0.1, fused=True)
    with checked(task):
        for value in [1.0, math.nan]:
            task.centre.fill_(value)
            task.net(torch.randn(3, 4, device=device))[0].sum().backward()
            optimizer.step()
    assert task.centre.isnan().all()


def train(model, batches, before=lambda step, x: None, fused=False):
    """Returns the steps that failed."""
    optimizer, errors = optim.SGD(model.parameters(), 0.1, fused=fused), []
    with checked(model, on_failure=errors.append):
        for step, x in enumerate(batches):
            before(step, x)
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return [error.step for error in errors]


class Rope(nn.Linear):
    def __init__(self, grows):
        super().__init__(1, 1)
        self.grows, self.length = grows, torch.tensor(2)
        self.register_buffer("table", torch.full((2,), 2.0), persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.length = torch.tensor(len(x))
            self.table = x.new_full([len(x) if self.grows else 2], len(x))
        return super().forward(x)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("grows", [False, True])
def test_a_cache_stays_in_step_with_its_length(device, grows, fused):
    model, ones = Rope(grows).to(device), torch.ones(3, 1, device=device)
    assert train(model, [ones[:2], ones * math.nan, ones], fused=fused) == [1]
    assert model.table.tolist() == [3] * (2 + grows)


class Queue(nn.Linear):
    """No gradient depends on what it holds."""

    def __init__(self, first):
        super().__init__(1, 1)
        self.register_buffer("seen", first)

    def forward(self, x):
        self.seen = x[0] if self.seen is None else torch.cat([self.seen, x[0]])
        return super().forward(x[1:])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("first", [None, torch.ones(0), torch.ones(1).expand(2)])
def test_a_buffer_that_grows_gets_no_nan(device, first, fused):
    batches = torch.ones(4, 2, 1, device=device)
    batches[0], batches[2, 0] = math.nan, math.nan
    model = Queue(first).to(device)
    assert train(model, batches, fused=fused) == [0, 2]
    assert model.seen.tolist() == [1] * (2 if first is None else 2 + len(first))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(("name", "step"), [("small", 1), ("over 64 MiB", 0), ("over 64 MiB", 1)])
@pytest.mark.thorough
def test_a_bank_that_is_filled_before_the_call_recovers(device, name, step, bad):
    model = Bank(BANKS[name]().to(device), persistent=True).to(device)
    model.register_forward_hook(lambda module, _, y: y * module.bank[0].sum())
    batches = torch.ones(3, 2, 4, device=device)
    batches[step] = bad
    assert train(model, batches, lambda _, x: model.bank[:1].add_(x[0, 0] / 2**14)) == [step]
    assert (model.bank[0] == 2 / 2**14).all()


def test_a_module_that_is_inserted_later_is_covered():
    model, batches = nn.Sequential(nn.Linear(2, 2)), torch.randn(3, 4, 2)
    batches[2] = math.nan
    assert train(
        model, batches, lambda step, _: step == 1 and model.insert(0, nn.BatchNorm1d(2))
    ) == [2]
    assert model[0].running_mean.isfinite().all()
