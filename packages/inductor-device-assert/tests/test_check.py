"""`check`, and the index of the first failure. PYTEST_DONT_REWRITE"""

import doctest
import random

import pytest
import torch
from inductor_device_assert import DeviceAssertionError, check, deferred


def failure(function, *args):
    with pytest.raises(DeviceAssertionError) as raised:
        function(*args)
    error = raised.value
    return str(error), error.index, error.values, error.lineno, error.module


class Positive(torch.nn.Module):
    def forward(self, x, ids):
        y = x * 2
        check(
            y > 0,
            "{what}: {y:.1f}, id {id}, {odd} {n}",
            y=y,
            id=ids,
            odd=ids % 2 == 1,
            n=7,
            what="{y}",
        )
        return y


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Positive()

    def forward(self, x, ids):
        return self.inner(x, ids) + 1


def inputs(device, dtype=torch.float32):
    x = torch.ones(5, 67, device=device, dtype=dtype)
    x[4, 1], x[2, 66], x[3, 0] = -1, -1.5, -3
    return x, torch.arange(67, device=device) + 2**40


@pytest.mark.parametrize(
    "options",
    [{}, {"dynamic": True}, {"backend": "aot_eager"}, {"backend": "inductor_checked"}],
    ids=str,
)
def test_is_the_same_in_eager_and_compiled(device, options):
    x, ids = inputs(device)
    compiled = torch.compile(Model(), fullgraph=True, **options)
    torch.testing.assert_close(compiled(x.abs(), ids), x.abs() * 2 + 1)
    expected = failure(Model(), x, ids)
    assert expected[:2] == (f"{{y}}: -3.0, id {2**40 + 66}, False 7", (2, 66))
    assert expected[2] == {"y": -3, "id": 2**40 + 66, "odd": False, "n": 7, "what": "{y}"}
    assert expected[4] == "inner"
    got = failure(compiled, x, ids)
    assert got[:3] == expected[:3]
    assert "backend" in options or got == expected


@pytest.mark.native
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8], ids=str)
def test_values_are_those_of_the_tensor(device, dtype):
    def program(x):
        y = x * 3 if dtype == torch.int8 else x * 0.3
        check(y > 0, "{y}", y=y)

    x, _ = inputs(device, dtype)
    assert failure(torch.compile(program), x) == failure(program, x)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: check(x.sum() > 999, "sum is {total}", total=x.sum()),
        lambda x: check(x.shape[0] > 9, "too {short}"),
    ],
)
def test_a_condition_with_no_dimensions(program):
    x, _ = inputs("cpu")
    assert failure(torch.compile(program, fullgraph=True), x) == failure(program, x)


def test_under_vmap_the_batch_leads_the_index(device):
    def rows(x, ids):
        return torch.vmap(Positive(), in_dims=(1, 0))(x, ids)

    x, ids = inputs(device)
    assert failure(rows, x, ids)[1] == (0, 3)
    assert failure(torch.compile(rows, fullgraph=True), x, ids)[:4] == failure(rows, x, ids)[:4]


def test_in_training_and_in_a_deferred_block(device):
    x, ids = inputs(device)
    compiled = torch.compile(Model(), fullgraph=True)
    later = x.clone().fill_(-9).requires_grad_()

    def steps():
        with deferred():
            for batch in (x.abs(), x, later):
                compiled(batch.detach().requires_grad_(), ids).sum().backward()

    assert failure(steps) == failure(Model(), x, ids)


@pytest.mark.parametrize("strict", [False, True])
def test_exports_as_plain_aten(strict):
    x, ids = inputs("cpu")
    program = torch.export.export(Model(), (x, ids), strict=strict)
    assert "device_assert" not in program.graph_module.code
    program.module()(x.abs(), ids)
    with pytest.raises(RuntimeError, match=r"\{y\}: \?, id \?"):
        program.module()(x, ids)


def test_a_handler_in_the_compiled_function_gets_the_error():
    def program(x):
        try:
            check(x > 0, "negative")
        except AssertionError:
            return x.abs()
        return x

    assert torch.compile(program)(torch.tensor([-1.0])) == 1


@pytest.mark.parametrize(
    ("args", "values", "error", "text"),
    [
        ((torch.ones(2), "m"), {}, TypeError, "dtype torch.bool, not torch.float32"),
        ((torch.ones(2) > 0, 3), {}, TypeError, "str as its message"),
        ((torch.ones(2) > 0, "{y}"), {"x": 1}, ValueError, "can't fill in '{y}' from x"),
        ((torch.ones(2) > 0, "{x:d}"), {"x": 1.5}, ValueError, "can't fill in"),
        ((torch.ones(2) > 0, "m"), {"x": torch.ones(3)}, ValueError, "can't broadcast x"),
        ((torch.ones(2) > 0, "m"), {"x": [1]}, TypeError, "but not x"),
    ],
)
def test_a_mistake_is_reported_while_the_check_passes(args, values, error, text):
    with pytest.raises(error, match=text):
        check(*args, **values)


def test_the_docstring_example_runs():
    globs = {"torch": torch, "check": check}
    (example,) = doctest.DocTestFinder().find(check, globs=globs)
    flags = doctest.IGNORE_EXCEPTION_DETAIL
    assert doctest.DocTestRunner(optionflags=flags).run(example) == (0, 1)


LAYOUTS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[:, 1::2, 3:],
    "tiled": lambda x: x.transpose(1, 2) * torch.ones_like(x.transpose(1, 2).contiguous()),
    "reduced": lambda x: x.amin(1),
    "in a reduction": lambda x: x * x.abs().amax(-1, keepdim=True),
    "joined": lambda x: torch.cat([x[1:], x[:1] * 2]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_index_is_the_first_in_row_major_order(name, device, two_threads):
    def program(x):
        y = LAYOUTS[name](x)
        assert (y > 0).all()
        return y

    rng = random.Random(0)
    compiled = torch.compile(program, fullgraph=True, dynamic=len(name) % 2 == 0)
    for _ in range(6):
        x = torch.ones(7, 35, 131, device=device)
        for _ in range(rng.choice([8, 300])):
            x[tuple(rng.randrange(size) for size in x.shape)] = -1
        expected = tuple((LAYOUTS[name](x) <= 0).nonzero()[0].tolist())
        assert failure(compiled, x)[1] == expected


@pytest.mark.native
def test_when_every_element_fails_the_values_are_the_first_one_s(device, two_threads):
    @torch.compile
    def program(x):
        check(x < 5, "{x} {square}", x=x, square=x * x)

    x = torch.arange(1 << 20, device=device)
    for _ in range(5):
        assert failure(program, x)[:2] == ("5 25", (5,))
