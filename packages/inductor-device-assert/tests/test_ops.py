"""Every assert op is lowered, and survives. PYTEST_DONT_REWRITE"""

import inspect
from types import FunctionType

import pytest
import torch
import torch.nn.functional as F
from inductor_device_assert import DeviceAssertionError, deferred
from torch._decomp import decompositions

aten = torch.ops.aten
GOOD, BAD = (torch.tensor([1.0, 2.0]),), (torch.tensor([1.0, -2.0]),)


def with_message(x):
    torch._assert_async((x > 0).all(), "not positive")
    return x * 2


def without_message(x):
    torch._assert_async((x > 0).all())
    return x * 2


def overload_without_outputs(x):
    aten._assert_async.default((x > 0).all())


def functional(x):
    token = aten._functional_assert_async.msg((x > 0).all(), "not positive", x.new_ones(2))
    return x * token


def functional_with_unused_token(x):
    aten._functional_assert_async.msg((x > 0).all(), "not positive", x.new_empty(0))
    return x * 2


@pytest.mark.parametrize(
    "program",
    [
        with_message,
        without_message,
        overload_without_outputs,
        functional,
        functional_with_unused_token,
    ],
)
def test_async_op(device, program):
    compiled = torch.compile(program, fullgraph=True)
    with pytest.raises(RuntimeError) as in_eager:
        program(*BAD)
    with pytest.raises(DeviceAssertionError) as caught, deferred():
        compiled(BAD[0].to(device))
    assert str(caught.value) == str(in_eager.value)
    assert caught.value.lineno == inspect.getsourcelines(program)[1] + 1
    torch.testing.assert_close(compiled(GOOD[0].to(device)), program(*GOOD), check_device=False)


def test_statement_without_outputs(as_eager):
    def program(x):
        assert (x > 0).all(), "not positive"

    as_eager(program, GOOD, BAD)


def test_torch_assert(as_eager):
    def program(x):
        torch._assert((x > 0).all(), "not positive")
        return x * 2

    as_eager(program, GOOD, BAD)


@pytest.mark.parametrize("size", [0, 3])
def test_async_op_on_several_values_or_none_is_ambiguous(device, size):
    def program(x):
        torch._assert_async(x > 0, "not positive")
        return x * 2

    with pytest.raises(RuntimeError, match="ambiguous"):
        torch.compile(program)(torch.ones(size, device=device))


def one_hot(x):
    return F.one_hot((x * 2).long(), 2)


def binary_cross_entropy(x):
    return F.binary_cross_entropy(x, torch.ones_like(x))


@pytest.mark.parametrize("program", [one_hot, binary_cross_entropy])
def test_assert_in_a_decomposition_names_the_callers_line(device, program):
    good = torch.tensor([0.2, 0.7], device=device)
    decomposition = getattr(decompositions, program.__name__, None)
    if not decomposition or "_assert_async" not in inspect.getsource(decomposition):
        pytest.skip("this torch compiles the op with no check")
    compiled = torch.compile(program)
    torch.testing.assert_close(compiled(good), program(good))
    with pytest.raises(DeviceAssertionError) as caught, deferred():
        compiled(good + 1)
    assert caught.value.lineno == inspect.getsourcelines(program)[1] + 1

    # The same code, further down its file, is not served the first one's line from a cache.
    code = program.__code__
    moved = FunctionType(code.replace(co_firstlineno=code.co_firstlineno + 1), globals())
    with pytest.raises(DeviceAssertionError) as again, deferred():
        torch.compile(moved)(good + 1)
    assert again.value.lineno == caught.value.lineno + 1
