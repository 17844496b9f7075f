import gc
import weakref

import pytest
import torch
import torch.fx.traceback as fx_traceback
from fx_meta_propagate import audit, origin
from torch import nn
from torch.export import Dim, export, unflatten
from torch.fx.traceback import annotate

X = torch.ones(3)
both_modes = pytest.mark.parametrize("strict", [False, True])


class Nested(nn.Module):
    def forward(self, x):
        x = x.sin()
        with annotate({"stage": 1, "tag": "outer"}):
            x = x.cos()
            with annotate({"tag": "inner"}):
                x = x.clamp(max=1)
        return x.exp()


NESTED = [None, {"stage": 1, "tag": "outer"}, {"stage": 1, "tag": "inner"}, None]


@both_modes
def test_annotations_need_nothing_switched_on_and_get_no_foreign_keys(strict, operations):
    program = export(Nested(), (X,), strict=strict)
    for result in (program.run_decompositions(), program):
        assert [node.meta.get("custom") for node in operations(result)] == NESTED
    assert not any("custom" in node.meta for node in program.graph.find_nodes(op="placeholder"))


@both_modes
def test_annotation_around_export_reaches_every_node_and_is_left_as_it_was(strict, operations):
    with annotate({"run": 1}):
        program = export(Nested(), (X,), strict=strict)
        assert fx_traceback.get_current_meta()["custom"] == {"run": 1}
    assert [n.meta["custom"] for n in operations(program)] == [
        {"run": 1, **(a or {})} for a in NESTED
    ]
    with annotate({"run": 2, "again": True}):
        again = export(program.module(), (X,))
    assert all(node.meta["custom"]["again"] for node in operations(again))


def test_failed_export_leaves_no_state_behind():
    class Broken(nn.Module):
        def forward(self, x):
            with annotate({"a": 1}):
                raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        export(Broken(), (X,))
    assert not fx_traceback.has_preserved_node_meta()
    assert "custom" not in fx_traceback.get_current_meta()


@pytest.mark.parametrize("rebuild", [torch.export.ExportedProgram.module, unflatten])
def test_exported_child_keeps_its_lines_in_a_larger_model(rebuild, operations):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = rebuild(export(Nested(), (X,)))

        def forward(self, x):
            with annotate({"outer": True}):
                return self.child(x)

    (clamp,) = operations(export(Outer(), (X,)), "clamp")
    assert origin(clamp).source == "x = x.clamp(max=1)"
    assert origin(clamp).annotation == {"outer": True, "stage": 1, "tag": "inner"}
    assert "return self.child(x)" in clamp.stack_trace


@both_modes
def test_module_called_in_a_branch(strict, operations):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda v: self.layer(v), lambda v: v.sin(), (x,))

    program = export(nn.Sequential(Gate()), (X,), strict=strict)
    assert origin(*operations(program, "linear")).module == "0.layer"
    assert origin(*operations(program, "sin")).module == "0"


def test_forward_under_a_no_grad_decorator():
    class Frozen(nn.Module):
        @torch.no_grad()
        def forward(self, x):
            return x.sin()

    assert not audit(export(Frozen(), (X,)))


def test_bare_torch_layer_is_placed_in_torch(operations):
    place = origin(*operations(export(nn.Linear(3, 3), (X,))))
    assert place.filename.endswith("linear.py")
    assert not place.inferred


def test_op_of_a_tensor_mode_is_blamed_on_its_caller(operations):
    class Passthrough(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    class Net(nn.Module):
        def forward(self, x):
            with Passthrough():
                return x.sin()

    assert origin(*operations(export(Net(), (X,)))).source == "return x.sin()"


class Measure(nn.Module):
    def forward(self, x, y):
        return x.sin(), (y + 1)


class Bounded(nn.Module):
    def forward(self, x, y):
        torch._check(y.item() <= x.shape[0])
        return x.reshape(x.shape[0], 1)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.measure, self.bounded = Measure(), Bounded()

    def forward(self, x, y):
        return self.bounded(*self.measure(x, y))


def test_unflatten_with_preserved_signatures(stock):
    args = X, torch.tensor(1)
    kept = ("measure", "bounded")
    shapes = ({0: Dim("rows")}, None)
    program = export(Pair(), args, dynamic_shapes=shapes, preserve_module_call_signature=kept)
    with stock():
        without_package = unflatten(program)
    for tree in (unflatten(program), without_package):
        torch.testing.assert_close(tree(*args), Pair()(*args))
        torch.testing.assert_close(tree.measure(*args), Measure()(*args))
    assert not audit(unflatten(program))


@pytest.mark.skipif(
    not hasattr(torch.fx.config, "do_not_emit_stack_traces"), reason="this torch has no such switch"
)
def test_stack_traces_can_still_be_switched_off(monkeypatch, operations):
    monkeypatch.setattr(torch.fx.config, "do_not_emit_stack_traces", True)
    args = X, torch.tensor(1)
    program = export(Pair(), args, dynamic_shapes=({0: Dim("rows")}, None))
    assert origin(*operations(program, "sin")) is None
    torch.testing.assert_close(unflatten(program)(*args), Pair()(*args))


@both_modes
def test_nothing_is_kept_alive(strict):
    class Token:
        pass

    def export_and_watch():
        model = Pair()
        with annotate({"token": (token := Token())}):
            program = export(model, (X, torch.tensor(1)), strict=strict)
        decomposed = program.run_decompositions()
        made = [model, program.graph, decomposed.graph]
        # Dynamo itself holds on to annotations.
        return list(map(weakref.ref, made if strict else [*made, token]))

    references = export_and_watch()
    export(nn.ReLU(), (X,))  # some versions of torch keep the last graph that they traced
    torch._dynamo.reset()
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
