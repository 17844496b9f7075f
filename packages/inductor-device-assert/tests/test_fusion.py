"""Conditions become elementwise tests inside other kernels. PYTEST_DONT_REWRITE"""

import re

import pytest
import torch
import torch.nn.functional as F
from inductor_device_assert import DeviceAssertionError

NAN = float("nan")


def ones(*shape, last=1.0, dtype=torch.float32):
    x = torch.ones(*shape, dtype=dtype)
    x.view(-1)[-1] = last
    return (x,)


def positive(x):
    assert (x > 0).all(), "not positive"
    return x * 2


def gated(x, check):
    y = F.silu(x) * x
    if check:
        assert y.isfinite().all()
    return y


def normalized(x, check):
    y = x * torch.rsqrt((x * x).mean(-1, keepdim=True))
    if check:
        assert not y.isnan().any()
    return y


def reads_input(x, check):
    if check:
        assert (x > 0).all() & (x < 9).all()
    return x * 3


@pytest.mark.parametrize("program", [gated, normalized, reads_input])
def test_a_check_adds_no_loop_and_no_buffer(device, uses_triton, generated_code, program):
    x = torch.ones(64, 256, device=device)
    plain, checked = (generated_code(program, x, check) for check in (False, True))

    def count(pattern, code):
        return len(re.findall(pattern, code))

    assert "record_" in checked
    assert count(r"= empty_strided_\w+\(", checked) == count(r"= empty_strided_\w+\(", plain)
    if uses_triton:  # The one more is the report.
        assert count(r"\.run\(", checked) == count(r"\.run\(", plain) + 1
    else:
        assert "Vectorized" in checked
        assert count(r"for\(", checked) == count(r"for\(", plain)


def test_a_protected_update_needs_no_temporary(device, generated_code):
    def program(w, g):
        assert g.isfinite().all()
        w.sub_(0.1 * g)

    code = generated_code(program, *(torch.ones(64, device=device) for _ in range(2)))
    assert not re.search(r"= empty_strided_\w+\(", code)


def test_layers_share_their_kernels(device, generated_code):
    def program(x, layers):
        for _ in range(layers):
            x = (x @ x).relu()
            assert x.isfinite().all()
        return x

    x = torch.eye(8, device=device)
    kernels = [generated_code(program, x, n).count(" = async_compile.") for n in (3, 6)]
    assert kernels[0] == kernels[1]


def test_every_position_is_tested_and_no_lane_past_the_end(device):
    compiled = torch.compile(positive, dynamic=True, fullgraph=True)
    for size in (2, 15, 16, 17, 67, 1025):
        x = torch.ones(size, device=device)
        compiled(x)
        for position in {0, size // 2, size - 1}:
            with pytest.raises(DeviceAssertionError):
                compiled(x.index_fill(0, torch.tensor(position, device=device), 0))


def test_all_of_nothing_is_true(device):
    assert torch.compile(positive)(torch.empty(0, 3, device=device)).shape == (0, 3)


def test_transposed_tiles(as_eager):
    def program(x):
        y = x[0].T + x[1]
        assert (y > 0).all(), "not positive"
        return y

    as_eager(program, ones(2, 37, 37), ones(2, 37, 37, last=-5.0))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float64, torch.bool])
def test_dtypes(as_eager, dtype):
    def program(x):
        assert x.all(), "zero"
        assert (x != 0).all(), "zero"
        return x.clone()

    as_eager(program, ones(67, dtype=dtype), ones(67, last=0, dtype=dtype))


CONDITIONS = {
    "a float": lambda x: x.min(),
    "one element": lambda x: x[-1:, -1:] > 0,
    "any": lambda x: (x[-1, -2:] * x[-1, -1] > 0).any(),
    "all of any": lambda x: (x[:, -1:] > 0).any(1).all(),
    "all of all": lambda x: (x > 0).all(1).all(),
    "neither": lambda x: ~((x == 0).any() | x.isnan().any()),
    "either": lambda x: (x > 0).all() | (x < 0).all(),
    "a long row's reduction": lambda x: (x.amin(1) > 0).all(),
    "complex": lambda x: torch.complex(x, x).all(),
    "a complex scalar": lambda x: torch.complex(x, x)[-1, -1],
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_conditions(as_eager, name):
    condition = CONDITIONS[name]

    def program(x):
        assert condition(x), "zero"
        return x + 1

    as_eager(program, ones(3, 4099), ones(3, 4099, last=0.0))


def test_a_view_as_another_dtype_has_elements_of_its_own(as_eager):
    def program(x):
        assert x.view(torch.int32).all(), "zero"
        return x + 1

    as_eager(program, ones(35, last=-0.0), ones(35, last=0.0))


def test_a_condition_is_read_when_it_was_computed(as_eager):
    def program(flags, i):
        was_set = flags.all()
        flags[i] = flags[i].logical_not()
        assert was_set, "unset"

    i = torch.tensor([2])
    as_eager(program, (*ones(3, dtype=torch.bool), i), (*ones(3, last=0, dtype=torch.bool), i))


@pytest.mark.parametrize(
    ("dtype", "scale", "largest", "too_large"),
    [
        (torch.float16, 1.5, 43648, 43680),
        pytest.param(
            torch.bfloat16, 1.5, 1.328125 * 2.0**127, 1.3359375 * 2.0**127, marks=pytest.mark.native
        ),
    ],
)
def test_a_value_that_overflows_when_stored_is_not_finite(
    as_eager, dtype, scale, largest, too_large
):
    def program(x):
        y = x * scale
        assert y.isfinite().all(), "overflow"
        return y

    as_eager(program, ones(35, last=largest, dtype=dtype), ones(35, last=too_large, dtype=dtype))


@pytest.mark.parametrize("compares", [False, True])
def test_half_precision_values_are_tested_as_stored(as_eager, compares):
    def program(x, product):
        y = x * x
        assert (y > 0 if compares else y).all(), "underflow"
        assert (y == product).all(), "false alarm"
        return y

    good, bad = torch.rand(35).half() + 1, ones(35, last=1e-5, dtype=torch.half)[0]
    as_eager(program, (good, good * good), (bad, bad * bad))


def softmax(x):
    p = x.softmax(-1)
    assert p.isfinite().all(), "not finite"
    return p.log()


def between_loops(x):
    y = x + 1
    assert y[-1, -1] > 0, "not positive"
    return y, y.sum(1)


def of_a_total(x):
    rows = x.sum(1)
    assert rows.sum().isfinite(), "not finite"
    return x / rows.sum()


@pytest.mark.native
@pytest.mark.parametrize(
    ("program", "dynamic"),
    [
        (positive, True),
        (softmax, False),
        (softmax, True),
        (between_loops, False),
        (of_a_total, False),
    ],
)
def test_in_parallel_regions(as_eager, two_threads, program, dynamic):
    as_eager(program, ones(512, 512), ones(512, 512, last=NAN), dynamic=dynamic)
