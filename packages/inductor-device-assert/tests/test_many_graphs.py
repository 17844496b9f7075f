"""Inside `deferred()`, one graph's failure stops the harm of all later ones. PYTEST_DONT_REWRITE"""

import asyncio
import random
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from inductor_device_assert import DeviceAssertionError, deferred
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint


def guard(x):
    assert x.isfinite().all(), "bad batch"
    return x * 2


def batch(device, bad=False):
    return torch.full((4, 4), torch.nan if bad else 1.0, device=device)


@torch.library.custom_op("assert_tests::copy_into", mutates_args=["w"])
def copy_into(w: torch.Tensor, x: torch.Tensor) -> None:
    w.copy_(x)


def write_then_check(w, x):
    w[:, x[0, :1].isnan().long()] = x[:, :1]
    assert (w != 12345).all(), "never"


WRITES = {
    "pointwise": lambda w, x: w.add_(x),
    "view": lambda w, x: w[1:3].copy_(x[:2]),
    "cache": lambda w, x: w.index_copy_(0, x[0, :1].isnan().long(), x[:1]),
    "accumulate": lambda w, x: w.index_add_(0, x[0].isnan().long(), x),
    "foreach": lambda w, x: torch._foreach_add_([w], [x]),
    "statistics": lambda w, x: F.batch_norm(x, w[0], w[1], training=True),
    "handed to ATen": lambda w, x: w.scatter_reduce_(0, x.isnan().long(), x, "prod"),
    "custom op": copy_into,
    "before a check of its own": write_then_check,
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("first_called", ["inside", "outside"])
def test_a_later_graph_writes_to_no_input(device, late_block, name, first_called):
    write = WRITES[name]
    first, second = torch.compile(guard), torch.compile(lambda w, x: write(w, x))
    w, want = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device)

    def run(x):
        with late_block():
            second(w, first(x))

    if first_called == "outside":
        second(w.clone(), first(batch(device)))
    for _ in range(2):
        run(batch(device))
        write(want, batch(device) * 2)
        with pytest.raises(DeviceAssertionError, match="bad batch"):
            run(batch(device, bad=True))
        torch.testing.assert_close(w, want)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("first_called", ["inside", "outside"])
def test_an_index_after_a_graph_break(device, late_block, mode, first_called):
    if mode and device == "cpu":
        pytest.skip("CUDA graphs need a GPU")

    @torch.compile(mode=mode)
    def loss(w, ids):
        assert (ids < 8).all(), "bad id"
        ids = ids + 0
        torch._dynamo.graph_break()
        return F.cross_entropy(F.embedding(ids, w), ids)

    def gradient(ids):
        with late_block():
            return torch.autograd.grad(loss(w, ids), w)[0].clone()

    w, ids = torch.randn(8, 8, device=device, requires_grad=True), torch.arange(6, device=device)
    (want,) = torch.autograd.grad(F.cross_entropy(w[ids], ids), w)
    if first_called == "outside":
        torch.autograd.grad(loss(w, ids), w)
    for _ in range(4):
        torch.testing.assert_close(gradient(ids), want)
        with pytest.raises(DeviceAssertionError, match="bad id"):
            gradient(ids + 10**9)
    torch.testing.assert_close(torch.autograd.grad(loss(w, ids), w)[0], want)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_first_of_many_failures_is_raised_and_ends_all_writes(device, late_block, mode):
    """The calls are many, so that each graph's records come round again."""
    if mode and device == "cpu":
        pytest.skip("CUDA graphs need a GPU")

    def two_checks(count, x):
        assert (x < 9).all(), "too large"
        assert (x > 0).all(), "not positive"
        count.add_(1)

    def with_a_message(count, x):
        assert (x == 1).all(), f"got {x.sum().item():.0f}"
        count.add_(1)

    def no_check(count, x):
        count.add_(1)

    programs = [two_checks, with_a_message, no_check]
    compiled = {program: torch.compile(program, mode=mode) for program in programs}
    count, draw = torch.zeros(1, device=device), random.Random(0)
    torch._dynamo.mark_static_address(count)

    def run(calls):
        with late_block():
            for program, x in calls:
                compiled[program](count, x)

    run([(program, torch.ones(8, device=device)) for program in programs * 3])
    for _ in range(8):
        good = draw.randrange(60)
        calls = [(draw.choice(programs), torch.ones(8, device=device)) for _ in range(good + 70)]
        for _, x in calls[good:]:
            x[draw.randrange(8)] = draw.choice([-3, 20])
        passing = next(n for n in range(good, len(calls)) if calls[n][0] is not no_check)
        with pytest.raises(AssertionError) as want:
            calls[passing][0](count, calls[passing][1])
        count.zero_()
        with pytest.raises(DeviceAssertionError) as got:
            run(calls)
        assert (str(got.value), count.item()) == (str(want.value), passing)
        assert got.value.index == ((calls[passing][1] != 1).nonzero().item(),)


@pytest.mark.parametrize("has_the_check", [False, True])
def test_a_write_that_autograd_has_to_see(device, late_block, has_the_check):
    first = torch.compile(guard)
    write = torch.compile(lambda w, x: w.add_(guard(x) if has_the_check else x))
    w = torch.ones(4, 4, device=device)

    def run(bad):
        x = batch(device, bad).requires_grad_()
        with late_block():
            write(w.detach(), x if has_the_check else first(x))

    run(False)
    with pytest.raises(DeviceAssertionError):
        run(True)
    assert w.unique().tolist() == [3]


def test_overlapping_writes_are_all_undone(device, late_block):
    first, second = torch.compile(guard), torch.compile(lambda w, x: copy_into(w, x))
    w = torch.ones(4, 4, device=device)
    with pytest.raises(DeviceAssertionError), late_block():
        x = first(batch(device, bad=True))
        second(w[:1], x[:1])
        second(w, x)
    assert w.unique().tolist() == [1]


def test_a_frame_at_its_limit_on_recompiles_waits(device, late_block):
    first, second = (
        torch.compile(guard),
        torch.compile(lambda w, i: w.add_(w[i] * 1), dynamic=False),
    )
    w, i = torch.ones(3, device=device), torch.tensor([0], device=device)
    ids = [i, i.int(), i.repeat(3)]
    with torch._dynamo.config.patch(recompile_limit=2):
        for i in ids:
            second(w, i)
        with pytest.raises(DeviceAssertionError), late_block():
            first(batch(device, bad=True))
            second(w, ids[0])
    assert w.tolist() == [8] * 3


def test_a_checkpoint_from_before_the_block_is_recomputed_as_it_ran(device, late_block):
    w, ids = torch.ones(4, device=device, requires_grad=True), torch.arange(4, device=device)
    compiled = torch.compile(lambda w, ids: w[ids].square().sum())
    early = checkpoint(compiled, w, ids, use_reentrant=False)
    with late_block():
        (early + checkpoint(compiled, w, ids, use_reentrant=False)).backward()
    assert w.grad.tolist() == [4] * 4


def test_an_ordinary_error_does_not_move_the_blame_to_another_call(device, late_block):
    raises = [False, True, False, False]

    @torch.library.custom_op(f"assert_tests::may_raise_{device}", mutates_args=[])
    def may_raise(x: torch.Tensor) -> torch.Tensor:
        if raises.pop(0):
            raise torch.OutOfMemoryError
        return x.clone()

    may_raise.register_fake(torch.empty_like)

    @torch.compile
    def program(x, name):
        assert (x > 0).all(), f"bad {name}"
        return may_raise(x * 2)

    x = torch.ones(4, device=device)
    with pytest.raises(DeviceAssertionError, match="bad last"), late_block():
        for batch, name in [(x, "first"), (x, "second"), (x, "third"), (-x, "last")]:
            with suppress(torch.OutOfMemoryError):
                program(batch, name)


def test_a_task_that_outlives_its_block_raises_by_itself(device):
    compiled = torch.compile(guard)

    async def later():
        with pytest.raises(DeviceAssertionError):
            compiled(batch(device, bad=True))
        with deferred():
            return compiled(batch(device)).sum().item()

    async def main():
        with deferred():
            task = asyncio.create_task(later())
        with deferred():
            return await task

    assert asyncio.run(main()) == 32


def lookup_and_count(w, ids, count):
    count.add_(1)
    return w[ids]


def test_outside_a_block_a_graph_with_no_check_is_stocks(device, late_block, generated_code):
    args = torch.ones(4, device=device), torch.tensor([1], device=device), torch.zeros(1)
    with late_block():
        assert "device_asserts" in generated_code(lookup_and_count, *args)
    assert "device_asserts" not in generated_code(lookup_and_count, *args)


def test_a_block_compiles_a_graph_again_once_and_only_if_that_protects_it(device, late_block):
    harmless, exposed = torch.compile(lambda x: x.sin()), torch.compile(lambda x, i: x[i])
    x, i = torch.ones(4, device=device), torch.tensor([1], device=device)
    counters.clear()
    for block in [torch.no_grad, late_block] * 2:
        with block(), torch.no_grad():
            harmless(x), exposed(x, i)
    assert counters["stats"]["unique_graphs"] == 3


@pytest.mark.native
def test_with_no_group_the_cpu_compiles_nothing_again():
    compiled = torch.compile(lookup_and_count)
    args = torch.ones(4), torch.tensor([1]), torch.zeros(1)
    counters.clear()
    compiled(*args)
    with deferred():
        compiled(*args)
    assert counters["stats"]["unique_graphs"] == 1


def test_compiling_again_does_not_use_up_the_limit_on_recompiles(device, late_block):
    compiled = torch.compile(lambda x, i: x[i], fullgraph=True, dynamic=False)
    x, ids = torch.ones(4, device=device), torch.arange(4, device=device)
    with torch._dynamo.config.patch(recompile_limit=2):
        for length in (2, 3):
            compiled(x, ids[:length])
            with late_block():
                assert compiled(x, ids[:length]).tolist() == [1] * length


def test_a_graph_that_may_not_be_compiled_again_waits(device, late_block):
    first, second = torch.compile(guard), torch.compile(lambda w, x, i: w.add_(x[i]))
    w, i = torch.ones(4, 4, device=device), torch.arange(4, device=device)
    second(w, first(batch(device)), i)
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        pytest.raises(DeviceAssertionError, match="bad batch"),
        late_block(),
    ):
        second(w, first(batch(device, bad=True)), i)
    assert w.unique().tolist() == [3]


def test_a_cpu_graph_after_a_failure_on_the_gpu(gpu, late_block, device):
    if device == "cpu":
        pytest.skip("the failure is on the GPU")
    first, count = torch.compile(guard), torch.compile(lambda n: n.add_(1))
    n, inputs = torch.zeros(1), [batch(gpu), batch(gpu, bad=True)]
    with pytest.raises(DeviceAssertionError):
        for x in inputs:
            with late_block():
                first(x)
                count(n)
    assert n.item() == 1


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_graphs_with_no_checks_do_not_wait(gpu, mode):
    @torch.compile(mode=mode)
    def program(x, ids, count):
        x = guard(x)
        torch._dynamo.graph_break()
        return lookup_and_count(x, ids, count)

    x, ids, count = batch(gpu), torch.tensor([1], device=gpu), torch.zeros(1, device=gpu)
    torch._dynamo.mark_static_address(count)
    program(x, ids, count)
    for sleep in [0, 0, 0, 2 * 10**9]:
        with deferred():
            torch.cuda._sleep(sleep)
            program(x, ids, count)
            is_busy = not torch.cuda.current_stream().query()
    assert is_busy and count.item() == 5


def test_a_failure_reaches_another_stream_that_follows_it(gpu):
    first, second = torch.compile(guard), torch.compile(lambda w, x: w.add_(x))
    w, side, inputs = torch.zeros(4, 4, device=gpu), torch.cuda.Stream(), [batch(gpu)] * 2
    inputs.append(batch(gpu, bad=True))
    with pytest.raises(DeviceAssertionError):
        for x in inputs:
            with deferred():
                torch.cuda._sleep(10**8)
                y = first(x)
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    second(w, y)
    assert w.unique().tolist() == [4]


def test_a_failure_skips_no_write_of_another_thread(gpu, in_threads):
    first, second = torch.compile(guard), torch.compile(lambda w, x: w.add_(x))
    with deferred():
        second(batch(gpu), first(batch(gpu)))

    def caller(number):
        w, x, failures = torch.zeros(4, 4, device=gpu), batch(gpu, bad=number % 2), 0
        for _ in range(200):
            try:
                with deferred():
                    second(w, first(x))
            except DeviceAssertionError:
                failures += 1
        return failures, w.unique().tolist()

    assert in_threads(caller, 4) == [(0, [400]), (200, [0])] * 2
