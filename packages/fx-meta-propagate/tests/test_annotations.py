"""An annotation may hold anything, and never stops a program that stock torch accepts."""

import collections
import copy
import enum
import io
import math
import os
import threading

import pytest
import torch
from fx_meta_propagate import audit, origin
from torch import nn
from torch.export import export, unflatten
from torch.fx.traceback import annotate, preserve_node_meta

X, N = torch.ones(4), torch.tensor(3)


class Hostile:
    def __repr__(self):
        raise KeyError("repr")

    def __eq__(self, other):
        raise KeyError("eq")

    __hash__ = object.__hash__


Stage = enum.Enum("Stage", ["FIRST"])
Point = collections.namedtuple("Point", ["x", "y"])
CYCLE = [1]
CYCLE.append(CYCLE)
LITERALS = {"set": {1, 2}, "bytes": b"\xff", "complex": 1j, (0, 1): None, None: (), 2.5: "\ud800"}

# Each annotation, and what comes back from a file.
ANNOTATIONS = {
    "literals": (LITERALS, LITERALS),
    "dtype": ({"k": torch.float16, torch.int8: 1}, {"k": "torch.float16", "torch.int8": 1}),
    "tensor": ({"k": X, "fine": 1}, {"k": "<Tensor>", "fine": 1}),
    "objects": ({"k": [threading.Lock(), os]}, {"k": ["<lock>", "<module>"]}),
    "hostile": ({"k": (Hostile(),), Hostile(): 1}, {"k": ("<Hostile>",), "<Hostile>": 1}),
    "cycle": ({"k": CYCLE}, {"k": [1, "..."]}),
    "subclasses": ({"k": Stage.FIRST, "p": Point(1, 2)}, {"k": "Stage.FIRST", "p": (1, 2)}),
    "huge": ({"k": 10**5000}, {"k": "<int>"}),
    "infinite": ({"k": math.inf, "b": b"1"}, {"k": math.inf, "b": "b'1'"}),
    "frozen key": ({frozenset([1]): 1}, {"{1}": 1}),
}


class Annotated(nn.Module):
    def __init__(self, annotation):
        super().__init__()
        self.annotation = lambda: annotation  # Export would print and flatten an attribute.

    def forward(self, x, y):
        n = y.item()
        with annotate(self.annotation()):
            torch._check(n <= 9)
            return x.sin().max(dim=0).values * n


@pytest.mark.parametrize("name", ANNOTATIONS)
def test_any_annotation_is_exported_printed_saved_and_loaded(name, reloaded, operations):
    annotation, expected = ANNOTATIONS[name]
    program = export(Annotated(annotation), (X, N))
    assert "sin" in str(program)
    for result in (program, program.run_decompositions()):
        loaded = reloaded(result)
        assert origin(*operations(loaded, "sin")).annotation == expected
        assert loaded.module()(X, N) == X.sin().max() * 3
    with pytest.raises(RuntimeError, match="n = 10"):
        loaded.module()(X, torch.tensor(10))


def test_strict_export(reloaded, operations):
    class Model(nn.Module):
        def forward(self, x):
            with annotate({"dtype": torch.float16, "axes": (0, 1), 3: b"x"}):
                return x.sin()

    loaded = reloaded(export(Model(), (X,), strict=True))
    expected = {"dtype": "torch.float16", "axes": (0, 1), 3: b"x"}
    assert origin(*operations(loaded, "sin")).annotation == expected


def test_saving_leaves_the_annotation_in_memory_and_stock_loads_it(stock, operations):
    annotation = {"tensor": X, "nan": math.nan, (0, 1): {2}}
    program = export(Annotated(annotation), (X, N))
    torch.export.save(program, file := io.BytesIO())
    assert origin(*operations(program, "sin")).annotation["tensor"] is X
    file.seek(0)
    with stock():
        (node,) = operations(torch.export.load(file), "sin")
    assert repr(node.meta["custom"]) == "{'tensor': '<Tensor>', 'nan': nan, '(0, 1)': [2]}"


@pytest.mark.parametrize("custom", ["text", [1, 2], 7])
def test_custom_that_is_no_dict(custom, operations):
    program = export(Annotated({}), (X, N))
    for node in operations(program):
        node.meta["custom"] = custom
    assert not audit(program)
    assert origin(*operations(program, "sin")).annotation == {}
    with pytest.raises(RuntimeError, match="n = 10"):
        program.module()(X, torch.tensor(10))


def test_metadata_that_stock_does_not_save_is_no_obstacle(reloaded, operations):
    program = export(Annotated({}), (X, N))
    for node in program.graph.nodes:
        node.meta["debug_handle"] = Hostile()
    operations(program, "getitem")[0].meta["torch_fn"] = (1, 2)
    assert reloaded(program).module()(X, N) == X.sin().max() * 3


def test_unflatten_with_traced_values_in_annotations(reloaded):
    class Inner(nn.Module):
        def forward(self, x):
            for _ in range(2):
                with annotate({"input": x}):
                    x = x.sin()
            return x

    model = nn.Sequential(nn.ReLU(), Inner())
    program = export(model, (X,))
    for result in (program, copy.deepcopy(program), reloaded(program)):
        assert torch.equal(unflatten(result)(X), model(X))


def test_keys_that_steer_inductor_are_recorded_only_where_stock_records_them(operations):
    model = Annotated({"stream": 1, "mempool": "a", "stage": 2})
    program = export(model, (X, N))
    assert all("stream" not in origin(node).annotation for node in operations(program))
    assert origin(*operations(program, "sin")).annotation == {"stage": 2}
    with preserve_node_meta():
        program = export(model, (X, N))
    for result in (program, program.run_decompositions()):
        assert origin(*operations(result, "sin")).annotation == model.annotation()
