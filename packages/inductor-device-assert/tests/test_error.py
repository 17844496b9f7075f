"""What the error says. PYTEST_DONT_REWRITE"""

import inspect
import pickle
import traceback

import pytest
import torch
from inductor_device_assert import DeviceAssertionError
from torch import nn
from torch.fx.traceback import annotate

GOOD, BAD = (torch.tensor([1.0, 2.0]),), (torch.tensor([1.0, -2.0]),)
MESSAGES = [
    'say "when"',
    r"C:\users\new \d+",
    "two\nlines",
    "FX drops lines that say # COUNTER: 3",
    '\'\'\' and """ and */ and )"',
    "100% %s {x} \u2264 \u03c0 \U0001f600",
    "nul\0 and lone \ud800",
    "",
    42,
    None,
    b"bytes",
    (1, "two"),
]


def one_assert_per_message():
    lines = [f"    assert x[{i}] > 0, {message!a}" for i, message in enumerate(MESSAGES)]
    scope = {}
    exec("\n".join(["def program(x):", *lines, "    return x + 1"]), scope)
    return scope["program"]


@pytest.mark.parametrize("cpp_wrapper", [False, pytest.param(True, marks=pytest.mark.native)])
def test_any_constant_is_a_message(device, cpp_wrapper):
    compiled = torch.compile(
        one_assert_per_message(), fullgraph=True, options={"cpp_wrapper": cpp_wrapper}
    )
    for i, message in enumerate(MESSAGES):
        x = torch.ones(len(MESSAGES), device=device)
        x[i:] = -1
        with pytest.raises(DeviceAssertionError) as caught:
            compiled(x)
        assert caught.value.args == (message,)
        assert caught.value.lineno == i + 2


def test_no_message(as_eager):
    def program(x):
        assert (x > 0).all()
        return x * 2

    assert str(as_eager(program, GOOD, BAD)) == ""


class Mlp(nn.Module):
    def forward(self, h):
        with annotate({"stage": 3}):
            assert (h > 0).all(), "bad activation"
        return h - 1


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = Mlp()

    def forward(self, h):
        return self.mlp(h)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(4))

    def forward(self, h):
        for layer in self.layers:
            h = layer(h)
        return h


def test_names_the_line_the_module_and_the_annotation(as_eager):
    error = as_eager(Model(), (torch.full((3,), 9.0),), (torch.full((3,), 2.0),))
    line = inspect.getsourcelines(Mlp.forward)[1] + 2

    assert isinstance(error, AssertionError) and isinstance(error, RuntimeError)
    assert (error.filename, error.lineno, error.module) == (__file__, line, "layers.2.mlp")
    assert (error.annotation, error.rank) == ({"stage": 3}, None)
    assert "".join(traceback.format_exception_only(error)) == (
        "inductor_device_assert.DeviceAssertionError: bad activation\n"
        f"  {__file__}:{line} in layers.2.mlp {{'stage': 3}}\n"
        '    assert (h > 0).all(), "bad activation"\n'
        "  first failure at index (0,)\n"
    )
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.args, vars(copy)) == (error.args, vars(error))


def test_names_the_rank(tmp_path):
    def program(x):
        assert (x > 0).all()
        return x * 2

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        with pytest.raises(DeviceAssertionError) as caught:
            torch.compile(program)(*BAD)
    finally:
        torch.distributed.destroy_process_group()
    assert caught.value.rank == 0
