"""Exporting with the hooks does nothing to the user's objects that stock torch would not do."""

import collections
import copy
import dataclasses
import math
import os
import pickle
import random
import weakref

import pytest
import torch
from fx_meta_propagate import origin, propagating
from torch import fx, nn
from torch.export import export, unflatten
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

X, N = torch.ones(4), torch.tensor(3)
FAILURES = 0


@dataclasses.dataclass
class Config:
    limit: int = 9

    @property
    def half(self):
        return self.limit // 2


class Counter:
    count = 0

    @property
    def next(self):
        self.count += 1
        return self.count

    def __repr__(self):
        return str(self.next)


def count_failure():
    global FAILURES
    FAILURES += 1
    return "counted"


def describe(n, unit="rows"):
    return f"{n} {unit}"


class Model(nn.Module):
    def __init__(self, message):
        super().__init__()
        self.message = message
        self.config, self.counter, self.layers = (
            Config(),
            Counter(),
            nn.ModuleList([nn.Linear(4, 2)]),
        )
        self.log, self.seen, self.rows = [], collections.defaultdict(int), iter(range(9))

    def forward(self, x, y):
        n = y.item()
        torch._check(n <= 9, lambda: self.message(self, x, n))
        return x * n


def headline(program):
    with pytest.raises(RuntimeError) as raised:
        program.module()(X, torch.tensor(10))
    return str(raised.value).splitlines()[0]


@pytest.mark.parametrize(
    "message",
    [
        lambda self, x, n: self.log.append(n),
        lambda self, x, n: next(self.rows),
        lambda self, x, n: list(self.rows),
        lambda self, x, n: self.seen["bad"],
        lambda self, x, n: self.counter.next,
        lambda self, x, n: f"{self.counter}",
        lambda self, x, n: setattr(self.counter, "count", 5),
        lambda self, x, n: self.eval(),
        lambda self, x, n: self.layers[0].weight.requires_grad_(False),
        lambda self, x, n: random.random(),
        lambda self, x, n: __import__("random").random(),
        lambda self, x, n: print("failed"),
        lambda self, x, n: count_failure(),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_message_of_a_check_that_holds_has_no_effect(message, strict, capsys):
    model, state = Model(message), random.getstate()
    program = export(model, (X, N), strict=strict)
    assert (model.log, model.seen, next(model.rows), model.counter.count) == ([], {}, 0, 0)
    assert model.training and model.layers[0].weight.requires_grad
    assert (FAILURES, random.getstate(), capsys.readouterr().out) == (0, state, "")
    assert headline(program)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (lambda self, x, n: f"{n} > {self.config.limit:02}, {self.config.half}", "10 > 09, 4"),
        (lambda self, x, n: f"{type(self).__name__}: {self.config}", "Model: Config(limit=9)"),
        (lambda self, x, n: f"{self.__class__.__name__} {len(self.layers)}", "Model 1"),
        (
            lambda self, x, n: f"{tuple(x.shape)} {x.size(0)} {len(x)} {x.dtype}",
            "(4,) 4 4 torch.float32",
        ),
        (lambda self, x, n: f"{x.device} {x.ndim} {math.prod(x.shape)}", "cpu 1 4"),
        (lambda self, x, n: ", ".join(str(d) for d in self.layers[0].weight.shape), "2, 4"),
        (lambda self, x, n: describe(n), "10 rows"),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_message_may_read_and_format(message, expected, strict):
    assert headline(export(Model(message), (X, N), strict=strict)) == expected


def test_local_variables_are_not_touched():
    class Local(nn.Module):
        def forward(self, y):
            dead = weakref.proxy(Counter())  # noqa: F841
            n = y.item()
            torch._check(n <= 9)
            return y * n

    assert export(Local(), (N,)).module()(N) == 9


def test_attribute_called_graph_is_not_evaluated():
    class Leaf(nn.Module):
        @property
        def graph(self):
            raise KeyError("not an FX graph")

    gm = fx.symbolic_trace(lambda x: x.sin())
    gm.leaf = Leaf()
    assert fx.replace_pattern(gm, lambda x: x.sin(), lambda x: x.cos())
    assert torch.equal(gm(X), X.cos())


def test_pass_may_pickle_its_module():
    gm = fx.symbolic_trace(nn.Sequential(nn.ReLU()))
    with propagating(gm):
        own = pickle.dumps(gm)
    for content in (own, GraphTransformObserver(gm, "dump").apply_gm_pass(pickle.dumps)):
        assert b"fx_meta_propagate" not in content
        assert torch.equal(pickle.loads(content)(X), X)


def test_copy_of_a_module_with_asserts_pickles_without_the_package():
    module = export(Model(lambda *_: "message"), (X, N)).module(check_guards=False)
    content = pickle.dumps(copy.deepcopy(module))  # A copy has none of torch's own hooks.
    assert b"fx_meta_propagate" not in content
    assert os.path.dirname(__file__).encode() not in content


@pytest.mark.parametrize("strict", [False, True])
def test_module_called_twice_is_unflattened_once(strict, operations):
    class Inner(nn.Linear):
        def forward(self, x, n):
            torch._check(n != 5)
            return super().forward(x) + n

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner(4, 4)

        def forward(self, x, y):
            n = y.item()
            return self.inner(self.inner(x, n), n)

    model = Outer()
    program = export(model, (X, N), strict=strict)
    assert origin(*operations(program, "_assert_scalar")).module == "inner"
    module = unflatten(program)
    assert module.state_dict().keys() == model.state_dict().keys()
    assert torch.equal(module(X, N), model(X, N))
