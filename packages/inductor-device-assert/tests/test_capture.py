"""Which `assert` statements enter the graph. PYTEST_DONT_REWRITE"""

import contextlib

import pytest
import torch
from inductor_device_assert import DeviceAssertionError
from torch._dynamo.utils import counters

GOOD, BAD = torch.tensor([1.0, 2.0]), torch.tensor([1.0, -2.0])


def positive(x):
    assert (x > 0).all(), "not positive"
    return x * 2


def outcome(function, x):
    try:
        return function(x).tolist()
    except Exception as error:
        return isinstance(error, AssertionError), str(error)


def bare_except(x):
    try:
        return positive(x)
    except:  # noqa: E722
        return x.abs()


def second_clause(x):
    try:
        with torch.no_grad():
            assert (x > 0).all()
    except KeyError:
        return x
    except (ValueError, Exception):
        return x.abs()
    return x * 2


def suppressed(x):
    with contextlib.suppress(AssertionError):
        x = positive(x)
    return x


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except AssertionError:
        pass


def forgiven(x):
    with forgiving():
        x = positive(x)
    return x


def several_values(x):
    assert x > 0, "not positive"
    return x


def no_values(x):
    assert x[:0] > 0, "not positive"
    return x


def torch_assert_in_try(x):
    try:
        torch._assert((x > 0).all(), "not positive")
    except AssertionError:
        return x.abs()
    return x


@pytest.mark.parametrize(
    "program",
    [
        bare_except,
        second_clause,
        suppressed,
        forgiven,
        several_values,
        no_values,
        torch_assert_in_try,
    ],
)
def test_left_to_python_where_a_graph_would_change_the_meaning(program):
    compiled = torch.compile(program)
    for x in (GOOD, BAD):
        assert outcome(compiled, x) == outcome(program, x)


@contextlib.contextmanager
def tidy():
    try:
        yield
    finally:
        pass


class Scope:
    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False


def test_captured_under_handlers_that_cannot_catch_it(as_eager):
    def program(x):
        try:
            with torch.no_grad(), tidy(), Scope():
                x = positive(x)
        except (KeyError, ValueError):
            return x
        finally:
            x = x + 1
        return x

    as_eager(program, (GOOD,), (BAD,))


def test_not_and_a_loop_stay_in_the_graph(as_eager):
    def program(x):
        for _ in range(3):
            x = x - 1
            assert not (x < 0).any() and (x < 9).all(), "out of range"
        return x

    as_eager(program, (GOOD + 2,), (GOOD + 1,))


def test_other_backends_keep_eagers_error_for_forms_that_stock_leaves_to_python():
    def program(x):
        assert not (x < 0).any(), "negative"
        return x * 2

    assert outcome(torch.compile(program, backend="aot_eager"), BAD) == (True, "negative")


def test_asserts_on_shapes_are_untouched():
    def program(x):
        assert x.shape[0] > 2, "too short"
        return x * 2

    compiled = torch.compile(program, dynamic=True)
    assert outcome(compiled, torch.ones(4)) == [2.0] * 4
    assert outcome(compiled, GOOD) == (True, "too short")


def test_optimized_bytecode_has_no_assert():
    scope = {}
    exec(
        compile("def f(x):\n assert (x > 0).all()\n return x * 2", "<f>", "exec", optimize=1), scope
    )
    assert outcome(torch.compile(scope["f"]), BAD) == [2.0, -4.0]


def test_a_backend_that_runs_autograd_itself_still_raises(device):
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table

    backend = aot_autograd(fw_compiler=compile_fx_inner, decompositions=select_decomp_table())
    counters.clear()
    with pytest.raises(DeviceAssertionError, match="not positive"):
        torch.compile(positive, backend=backend)(BAD.to(device))
    assert not counters["graph_break"]


def test_a_condition_on_a_constant_fails_when_it_runs(device):
    def program(x, limit):
        assert torch.tensor(2, device=x.device) < limit, "too large " * 40
        return x * 2

    compiled = torch.compile(program, fullgraph=True, dynamic=False)
    assert outcome(lambda x: compiled(x, 3), GOOD.to(device)) == [2, 4]
    assert outcome(lambda x: compiled(x, 1), GOOD.to(device)) == (True, "too large " * 40)
