"""A check that repeats an earlier one is removed, and no other. PYTEST_DONT_REWRITE"""

import pytest
import torch
from inductor_device_assert import DeviceAssertionError


def test_repeats_are_merged_unless_the_value_has_changed(generated_code, as_eager):
    def program(x, i):
        assert (x > 0).all(), "first"
        assert (x > 0).all(), "repeat"
        x[i] = x[i] - 2
        assert (x > 0).all(), "changed"

    i = torch.tensor([1])
    code = generated_code(program, torch.full((4,), 9.0), i)
    assert "first" in code and "changed" in code and code.count('"site:') == 2
    as_eager(program, (torch.full((4,), 9.0), i), (torch.ones(4), i))


def test_a_write_through_a_view_can_fail_a_check_that_could_not_fail_before(as_eager):
    def program(i, n):
        m = i % 8
        m.diagonal().copy_(n)
        assert (m < 8).all(), "too large"
        return m

    def constant(i):
        m = i % 8
        m.diagonal().fill_(100)
        assert (m < 8).all(), "too large"
        return m

    i = torch.ones(3, 3, dtype=torch.long)
    as_eager(program, (i, torch.tensor(7)), (i, torch.tensor(8)))
    with pytest.raises(DeviceAssertionError, match="too large"):
        torch.compile(constant, fullgraph=True)(i)


@torch.library.custom_op("assert_tests::overwrite", mutates_args=["x"])
def overwrite(x: torch.Tensor, value: torch.Tensor) -> None:
    x.copy_(value)


# Inductor does each of these in place where it can, and each in its own way.
WRITES = {
    "view": lambda x, value: x.diagonal().copy_(value),
    "index": lambda x, value: x.index_put_((torch.arange(2, device=x.device),), value.to(x.dtype)),
    "custom op": overwrite,
    "custom op on a view": lambda x, value: overwrite(x[1:].T, value),
}


def same_test_on_both_sides(write, x, value):
    y = x * 2
    flat = y.view(-1)
    assert (flat > 0).all(), "before"
    write(y, value)
    assert (flat > 0).all(), "after"
    return y


def one_of_two_equal_values(write, x, value):
    a, b = x * 2, x * 2
    write(b, value)
    assert (a > 0).all(), "untouched"
    assert (b > 0).all(), "written"
    return a, b


def one_of_two_equal_conditions(write, x, value):
    a, b = x > 0, x > 0
    write(b, value > 0)
    assert a.all(), "untouched"
    assert b.all(), "written"
    return a, b


def condition_from_before(write, x, value):
    y = x * value
    ok, least = (y > 0).all(), y.min()
    write(y, 1 - value)
    assert ok and least > 0, "as it was"
    return y


def finite_from_before(write, x, value):
    y = x / value
    is_number, is_bounded = y == y, y.abs() != torch.inf
    write(y, value.log() + 1 / (1 - value))
    assert (is_number & is_bounded).all(), "as it was"
    return y, is_number, is_bounded


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "program",
    [
        same_test_on_both_sides,
        one_of_two_equal_values,
        one_of_two_equal_conditions,
        condition_from_before,
        finite_from_before,
    ],
)
def test_a_check_sees_memory_as_the_program_did(as_eager, program, write):
    write, x = WRITES[write], torch.ones(4, 4)
    good, bad = (x, torch.tensor(1.0)), (x, torch.tensor(0.0))
    in_order = {"reorder_for_locality": False}  # As in training.
    as_eager(lambda x, value: program(write, x, value), good, bad, options=in_order)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("alias", ["itself", "view"])
def test_a_write_to_one_input_is_seen_through_another(device, write, alias):
    write = WRITES[write]

    @torch.compile(fullgraph=True)
    def program(a, b, value):
        assert (b > 0).all(), "before"
        write(a, value)
        assert (b > 0).all(), "after"

    def call(value):
        x = torch.ones(4, 4, device=device)
        program(x, x if alias == "itself" else x[1], torch.tensor(value, device=device))
        return x

    assert call(2.0)[1, 1] == 2
    with pytest.raises(DeviceAssertionError, match="after"):
        call(0.0)
