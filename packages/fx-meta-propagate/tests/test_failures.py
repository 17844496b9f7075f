"""What a user reads when a runtime assert fails."""

import pytest
import torch
from fx_meta_propagate import origin
from torch import nn
from torch.export import Dim, export
from torch.fx.traceback import annotate

X, T = torch.ones(8), torch.tensor
both_modes = pytest.mark.parametrize("strict", [False, True])


def program_of(forward, strict=False, **options):
    model = type("Model", (nn.Module,), {"forward": forward})()
    return export(model, (X, T(5)), strict=strict, **options)


def failure(program, *args):
    with pytest.raises(RuntimeError) as raised:
        program.module()(*args)
    assert type(raised.value) is RuntimeError
    return str(raised.value)


class Router(nn.Module):
    limit = 77

    def forward(self, x, y):
        n = y.item()
        with annotate({"stage": "route"}):
            torch._check(n <= self.limit, lambda: f"{n} tokens, room for {self.limit}")
        return x + 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Router()

    def forward(self, x, y):
        return self.router(x, y)


CHECK_LINE = Router.forward.__code__.co_firstlineno + 3


@both_modes
def test_message_place_and_values(strict, reloaded):
    program = export(Block(), (X, T(5)), strict=strict)
    again = export(program.module(), (X, T(5)), strict=strict)
    for result in (program, reloaded(program), program.run_decompositions(), again):
        lines = failure(result, X, T(123)).splitlines()
        assert lines[0] == "123 tokens, room for 77"
        assert lines[1] == f"  at {__file__}:{CHECK_LINE} in router"
        assert lines[2].startswith("    torch._check(n <= self.limit")
        assert lines[3] == "  annotation: {'stage': 'route'}"
        assert "Runtime assertion failed for expression u0 <= 77" in lines[4]
        assert lines[5:] == ["  n = 123"]


def test_message_and_place_remain_without_the_package(tmp_path, python):
    torch.export.save(export(Block(), (X, T(5))), tmp_path / "block.pt2")
    printed = python(
        f"""
import sys
sys.modules["fx_meta_propagate"] = None
import torch
module = torch.export.load({str(tmp_path / "block.pt2")!r}).module()
print(module(torch.ones(8), torch.tensor(5)).sum().item())
try:
    module(torch.ones(8), torch.tensor(123))
except RuntimeError as error:
    print(error)
""",
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert printed.startswith(
        f"16.0\nu0 tokens, room for 77\n  at test_failures.py:{CHECK_LINE} in router\n"
    )
    assert "{'stage': 'route'}" in printed


@both_modes
def test_values_of_expressions_and_sizes(strict):
    def forward(self, x, y):
        start = y.item()
        end = 2 * start - 3
        torch._check(end <= x.shape[0])
        return x * end

    program = program_of(forward, strict, dynamic_shapes=({0: Dim("rows")}, None))
    assert failure(program, X[:4], T(9)).endswith("\n  end = 15, x.shape[0] = 4, start = 9")


@both_modes
def test_each_bound_is_blamed_on_the_check_that_set_it(strict):
    def forward(self, x, y):
        n = y.item()
        torch._check_with(IndexError, n > 1, lambda: "too few")
        torch._check_value(2 * n < 20, lambda: "too many")
        return x * n

    program = program_of(forward, strict)
    assert failure(program, X, T(0)).startswith("too few\n")
    assert failure(program, X, T(10)).startswith("too many\n")


@both_modes
def test_equality_that_makes_its_symbol_a_constant(strict):
    def forward(self, x, y):
        n = y.item()
        torch._check(n == 5, lambda: "only five will do")
        return x * n

    text = failure(program_of(forward, strict).run_decompositions(), X, T(6))
    assert text.startswith("only five will do\n")
    assert text.endswith("n = 6")


@both_modes
def test_check_in_a_branch(strict):
    def forward(self, x, y):
        def scale(v, w):
            n = w.item()
            torch._check(n <= 9, lambda: f"n is {n}")
            return v * n

        return torch.cond(x.sum() > 0, scale, lambda v, w: v.cos(), (x, y))

    text = failure(program_of(forward, strict), X, T(10))
    assert text.startswith("n is 10\n")
    assert text.endswith("n = 10")


def test_implied_check_names_the_op():
    def forward(self, x, y):
        rows, columns = x.nonzero(), (x > y).nonzero()
        return rows.T @ columns

    text = failure(program_of(forward), X, T(5))
    assert "return rows.T @ columns" in text
    assert text.endswith("rows.shape[0] = 8, columns.shape[0] = 0")


def test_tensor_asserts_get_their_place():
    def forward(self, x, y):
        torch._assert_async(y > 0, "y must be positive")
        return x.to(torch.float64)

    program = program_of(forward)
    assert failure(program, X, T(-1)).startswith(f"y must be positive\n  at {__file__}:")
    assert failure(program, X.half(), T(1)).endswith("return x.to(torch.float64)")


@both_modes
def test_message_that_needs_real_values_changes_nothing(strict, operations):
    def forward(self, x, y):
        n = y.item()
        torch._check(n <= 9, lambda: f"sum is {x.sum().item()}")
        torch._check(n >= 1, lambda: f"rows: {int(x.shape[0])}")
        return x * n

    program = program_of(forward, strict, dynamic_shapes=({0: Dim("rows")}, None))
    assert not operations(program, "sum")
    assert program.module()(X[:3], T(2)).tolist() == [2, 2, 2]
    for n in (0, 10):
        assert failure(program, X, T(n)).startswith("Runtime assertion failed")


@both_modes
def test_users_text_stays_text(strict, reloaded):
    def forward(self, x, y):
        n = y.item()
        torch._check(n <= 9, lambda: "u0 \"'\\ {x} %s é\n# COUNTER: 1\n  at home;  n = None\n")
        return x * n

    text = failure(reloaded(program_of(forward, strict)).run_decompositions(), X, T(10))
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    assert text.startswith("u0 \"'\\ {x} %s é\n# COUNTER: 1\n  at home;  n = None\n\n  at ")


def test_program_exported_by_stock_keeps_its_own_message(stock, operations):
    def forward(self, x, y):
        torch.ops.aten._assert_scalar.default(y.item() != 3, "not three")
        return x + 1

    with stock():
        program = program_of(forward)
    (check,) = operations(program, "_assert_scalar")
    check.update_arg(1, "not three")
    decomposed = program.run_decompositions()
    assert failure(decomposed, X, T(3)).startswith("not three\n  at ")
    assert origin(*operations(decomposed, "_assert_scalar")).lineno == origin(check).lineno


def test_module_with_asserts_still_compiles_whole():
    module = export(Block(), (X, T(5))).module()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        assert compiled(X, T(5)).tolist() == [2] * 8
