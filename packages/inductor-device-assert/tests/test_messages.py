"""Text that depends on the call is eager's, and is built only on failure. PYTEST_DONT_REWRITE"""

import gc
import weakref

import pytest
import torch
from inductor_device_assert import DeviceAssertionError, deferred
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

GOOD, BAD = torch.tensor([1.0, 2.0]), torch.tensor([1.0, -2.0])
MESSAGE = "bad gradient"
STEP = 0


def text(function, *args):
    with pytest.raises((AssertionError, ValueError)) as raised:
        function(*args)
    return str(raised.value)


class Named(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.calls = name, 0

    def forward(self, x, step):
        assert (x > 0).all(), f"{self.name} at {step}, {STEP}"
        return x * 2


def test_what_only_the_message_reads_causes_no_recompilation(device):
    compiled = torch.compile(lambda module, x, step: module(x, step), fullgraph=True)
    counters.clear()
    for step, name in enumerate("abc"):
        assert text(compiled, Named(name), BAD.to(device), step) == f"{name} at {step}, 0"
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_in_a_deferred_block_the_text_is_that_of_the_call_that_failed(device, mode):
    if mode and device == "cpu":
        pytest.skip("CUDA graphs need a GPU")

    @torch.compile(fullgraph=True, mode=mode)
    def program(x, name):
        y = x * 2
        if (y < 0).any():
            raise ValueError(f"{name}, step {STEP}: {y.min().item()}")
        return y

    def steps(first_bad):
        global STEP
        batches = [(GOOD if n < first_bad else BAD * n).to(device) for n in range(40)]
        if device == "cuda":
            torch.cuda._sleep(50_000_000)
        try:
            with deferred():
                for STEP, batch in enumerate(batches):
                    program(batch, f"batch {STEP}")
        finally:
            STEP = 0

    for first_bad in (9, 1, 39):
        assert text(steps, first_bad) == f"batch {first_bad}, step {first_bad}: {-4.0 * first_bad}"


def test_the_message_sees_attributes_that_the_call_has_set():
    def program(module, x):
        module.calls += 1
        assert (x > 0).all(), f"call {module.calls}"

    compiled, module = torch.compile(program, fullgraph=True), Named("a")
    compiled(module, GOOD)
    assert (text(compiled, module, BAD), module.calls) == ("call 2", 2)


def test_a_buffer_that_the_call_has_changed_is_shown_as_changed():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.seen += 1
            assert (x > 0).all(), f"{self.seen}"

    assert text(torch.compile(Counter()), BAD) == "1.0"


@pytest.mark.parametrize("defer", [False, True])
def test_computing_the_text_writes_nothing_twice(device, uses_triton, defer):
    def program(norm, x):
        with torch.no_grad():
            y = norm(x)
            assert (y > 9).all(), f"{y.tolist()}"

    x, compiled = torch.randn(8, 2, device=device), torch.compile(program, fullgraph=True)
    norm, in_eager = (nn.BatchNorm1d(2).to(device) for _ in range(2))
    assert text(deferred()(lambda *args: compiled(*args)) if defer else compiled, norm, x) == text(
        program, in_eager, x
    )
    assert torch.is_grad_enabled()
    is_skipped = defer and uses_triton
    assert torch.equal(norm.running_mean, in_eager.running_mean * (not is_skipped))


def test_a_check_that_passes_in_eager_still_fails_and_says_so():
    def program(x):
        y = (x + 256 - 256).float()  # Eager rounds to bfloat16 in between, and a kernel does not.
        if (y > 0).any():
            raise ValueError(f"{y.shape}: {y.max():.2f}")

    x = torch.full((2,), 0.25, dtype=torch.bfloat16)
    program(x)
    with pytest.raises(ValueError, match="passed in the eager run") as raised:
        torch.compile(program, fullgraph=True)(x)
    assert str(raised.value) == "torch.Size([2]): 0.00"


def test_inside_a_checkpoint_and_under_autocast(device):
    def block(x):
        y = x @ x
        assert (y > 0).all(), f"{y.dtype} {y.min().item()}"
        return y

    def program(x):
        return checkpoint(block, x + 1, use_reentrant=False)

    x = torch.tensor([[1.0, -7.3], [2.0, 1.0]], device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        assert text(torch.compile(program, fullgraph=True), x) == text(program, x)


def test_inside_a_cond(device):
    def branch(x):
        y = x + 1
        assert (y > 0).all(), f"{y.min()}"
        return y

    compiled = torch.compile(
        lambda x: torch.cond(x[0] > 0, branch, torch.neg, (x,)), fullgraph=True
    )
    assert text(compiled, BAD.to(device)) == "-1.0"


def test_a_write_that_can_be_repeated_stays_in_place(device, generated_code):
    def decode(cache, position, x):
        cache.index_copy_(0, position, x)
        y = cache.sum(0)
        assert (y > 0).all(), f"{y.tolist()}"
        return y

    cache, position = torch.zeros(999, 2, device=device), torch.tensor([3], device=device)
    assert "(999, 2), (2, 1), torch" not in generated_code(
        decode, cache, position, GOOD[None].to(device)
    )
    assert text(torch.compile(decode), cache, position, BAD[None].to(device)) == "[1.0, -2.0]"


@pytest.mark.parametrize("check", ["assert (y > 0).all()", "if (y < 0).any(): raise KeyError"])
def test_a_decode_step_copies_no_cache(device, generated_code, check):
    scope = {}
    writes = "cache[position] = x; cache[position + 1] = x; position += 2; state[0] += 1"
    exec(f"def step(cache, position, x, state):\n {writes}\n y = cache.sum(0)\n {check}", scope)
    args = torch.zeros(999, 2), torch.tensor([3]), GOOD[None]
    code = generated_code(scope["step"], *(x.to(device) for x in args), [0], fullgraph=True)
    assert "(999, 2), (2, 1), torch" not in code


def test_a_single_write_that_adds_stays_in_place(device, generated_code):
    def count(counts, ids, x):
        counts.index_put_((ids,), x, accumulate=True)
        if (x < 0).any():
            raise ValueError("negative")

    counts, ids = torch.zeros(999, 2, device=device), torch.tensor([3], device=device)
    assert "(999, 2), (2, 1), torch" not in generated_code(
        count, counts, ids, GOOD[None].to(device)
    )
    assert text(torch.compile(count), counts, ids, BAD[None].to(device)) == "negative"
    assert counts[3].tolist() == [2, 0]


def test_the_kernels_are_those_of_the_plain_form(generated_code, device):
    def plain(x):
        y = x.sin()
        assert not y.isnan().any()
        return y.cos()

    def with_values(x):
        y = x.sin()
        if y.isnan().any():
            raise ValueError(f"{y.isnan().sum()} of {y}")
        return y.cos()

    def allocations(program):
        return generated_code(program, torch.ones(99, device=device)).count("= empty_strided_")

    assert allocations(with_values) == allocations(plain)


def test_in_backward(device):
    class Checked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            if (gradient < 0).any():
                raise ValueError(f"{MESSAGE} of shape {tuple(gradient.shape)}")
            return gradient * 2

    y = torch.compile(lambda x: Checked.apply(x), fullgraph=True)(
        GOOD.to(device).clone().requires_grad_()
    )
    assert text(y.backward, BAD.to(device)) == "bad gradient of shape (2,)"


def test_a_call_keeps_none_of_its_objects_alive():
    compiled = torch.compile(lambda module, x: module(x + 1, 0))
    module, x = Named("a"), GOOD.clone()
    compiled(module, x)
    references = weakref.ref(module), weakref.ref(x)
    del module, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_other_errors_carry_the_place_too():
    def program(x):
        if (x < 0).any():
            raise KeyError("negative")

    with pytest.raises(KeyError) as raised:
        torch.compile(program, fullgraph=True)(BAD)
    assert not isinstance(raised.value, DeviceAssertionError)
    assert (raised.value.filename, raised.value.index) == (__file__, (1,))
