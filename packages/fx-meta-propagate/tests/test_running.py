"""An error in an exported program names its line, in whichever way Python runs the program."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop
from torch.export import export, unflatten
from torch.export.unflatten import _disable_interpreter
from torch.fx.traceback import annotate

GOOD, BAD, T = torch.tensor([1, 2]), torch.tensor([1, 99]), torch.tensor


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(10, 4))

    def forward(self, ids):
        with annotate({"stage": "embed"}):
            return nn.functional.embedding(ids, self.table)  # lookup


class Model(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.lookup, self.way = Lookup(), way

    def forward(self, ids):
        return self.way(self.lookup, ids).sin()


def plainly(lookup, ids):
    return lookup(ids)


def without_grad(lookup, ids):
    with torch.no_grad(), torch.autocast("cpu"):
        return lookup(ids)


def in_cond(lookup, ids):
    return torch.cond(ids.sum() > 0, lambda i: lookup(i), lambda i: torch.ones(2, 4), (ids,))


def in_loop(lookup, ids):
    start = (T(0), torch.ones(2, 4))
    return while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x + lookup(ids)), start)[1]


def in_map(lookup, ids):
    return map_rows(lambda i: lookup(i), ids[:, None])


def ways_to_run(program):
    module, tree = program.module(), unflatten(program)
    edited = program.module()
    edited.recompile()
    with _disable_interpreter():
        generated = unflatten(program)
    copied = copy.deepcopy(module)
    return module, module.forward, copied, edited, tree, generated, fx.Interpreter(module).run


def error_of(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


@pytest.mark.parametrize("way", [plainly, without_grad, in_cond, in_loop, in_map])
def test_op_that_raises_gets_one_note(way, reloaded, marked):
    program = export(Model(way), (GOOD,))
    others = (reloaded(program).module(), program.run_decompositions().module())
    for run in (*ways_to_run(program), *others):
        error = error_of(run, BAD)
        assert type(error) is IndexError
        (note,) = error.__notes__
        assert note.splitlines() == [
            "  raised by aten.embedding.default",
            f"  at {__file__}:{marked('lookup').split(':')[1]} in lookup",
            "    return nn.functional.embedding(ids, self.table)  # lookup",
            "  annotation: {'stage': 'embed'}",
        ]
        assert torch.equal(run(GOOD), Model(way)(GOOD))


def test_text_and_code_stay_stocks(stock):
    program = export(Model(plainly), (GOOD,), strict=True)
    with stock():
        module, tree = program.module(), unflatten(program)
        texts = [str(error_of(run, BAD)) for run in (module, tree)]
    assert [str(error_of(run, BAD)) for run in (program.module(), unflatten(program))] == texts
    assert program.module().code == module.code


def test_error_with_a_note_can_be_pickled_for_a_process_without_the_package():
    error = error_of(export(Model(plainly), (GOOD,)).module(), BAD)
    assert b"fx_meta_propagate" not in (content := pickle.dumps(error))
    assert pickle.loads(content).__notes__ == error.__notes__


def test_error_outside_the_ops_gets_no_note():
    module = export(Model(plainly), (GOOD,)).module()
    assert not hasattr(error_of(module, GOOD, GOOD), "__notes__")
    traced = fx.symbolic_trace(lambda x: x.reshape(3))
    assert not hasattr(error_of(traced, GOOD), "__notes__")


class Limit(nn.Module):
    def forward(self, count):
        n = count.item()
        torch._check(n <= 77, lambda: f"{n} tokens")  # limit
        return count + 1


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.limit = Limit()

    def forward(self, count):
        return self.limit(self.limit(count))


@pytest.mark.parametrize("preserved", [(), ("limit",)])
def test_values_appear_wherever_the_program_runs(preserved, marked):
    program = export(Twice(), (T(5),), preserve_module_call_signature=preserved)
    for run in ways_to_run(program):
        for given, n in ((123, 123), (77, 78)):
            error = error_of(run, T(given))
            lines = str(error).split("\n\nWhile executing")[0].splitlines()
            assert lines[0] == f"{n} tokens"
            assert lines[1].endswith(f"/{marked('limit')} in limit")
            assert lines[-1] == f"  n = {n}"
            assert not hasattr(error, "__notes__")


@pytest.mark.parametrize("make", [torch.export.ExportedProgram.module, unflatten])
def test_dynamo_makes_the_graphs_that_it_makes_of_stocks_module(make, stock):
    class Broken(nn.Module):
        def forward(self, x):
            return x.sin().nonzero().cos()

    def graphs():
        torch._dynamo.reset()
        found = []
        module = make(export(Broken(), (GOOD,)))
        torch.compile(module, backend=lambda gm, _: found.append(len(gm.graph.nodes)) or gm)(GOOD)
        return found

    with stock():
        expected = graphs()
    assert graphs() == expected != []
