"""Waiting, `deferred()`, CUDA graphs, threads and streams. PYTEST_DONT_REWRITE"""

import gc
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from inductor_device_assert import DeviceAssertionError, deferred
from inductor_device_assert._runtime.ring import Ring
from torch._dynamo.utils import counters

SLEEP = 2 * 10**9  # GPU clock cycles: about a second.


def positive(x):
    assert (x > 0).all(), "not positive"
    return x * 2


def fails(function, *args):
    try:
        function(*args)
    except DeviceAssertionError:
        return True
    return False


def test_deferred_raises_at_the_latest_on_leaving(device):
    compiled, x = torch.compile(positive), torch.ones(8, device=device)
    with pytest.raises(DeviceAssertionError, match="not positive"), deferred():
        compiled(x)
        compiled(-x)
    with deferred(), deferred():
        assert compiled(x).tolist() == [2] * 8
    assert not fails(compiled, x)


def test_deferred_keeps_the_state_of_the_failing_call_and_its_error(device):
    @torch.compile
    def step(w, x):
        assert (x < 9).all(), "too large"
        assert (x > 0).all(), "not positive"
        w.add_(x)

    w, x = torch.zeros(4, device=device), torch.ones(4, device=device)
    batches = [x, x, -x, x * 10, x, x]
    step(torch.zeros_like(w), x)
    with pytest.raises(DeviceAssertionError, match="not positive"), deferred():
        if device == "cuda":
            torch.cuda._sleep(SLEEP // 10)
        for batch in batches:
            step(w, batch)
    assert w.tolist() == [2] * 4


def test_deferred_orders_the_failures_of_different_graphs(device):
    @torch.compile
    def small(x):
        assert (x < 9).all(), "too large"

    compiled, x = torch.compile(positive), torch.ones(8, device=device)
    with pytest.raises(DeviceAssertionError, match="too large"), deferred():
        compiled(x)
        small(x * 10)
        compiled(-x)
    assert not fails(compiled, x) and not fails(small, x)


def test_deferred_failure_outranks_an_error_that_followed_it(device):
    compiled, x = torch.compile(positive), torch.ones(8, device=device)
    with pytest.raises(DeviceAssertionError), deferred():
        compiled(-x)
        raise KeyError
    with pytest.raises(KeyError), deferred():
        compiled(x)
        raise KeyError


def test_an_interrupted_block_leaves_no_failure_behind(device):
    compiled, x = torch.compile(positive), torch.ones(8, device=device)
    with pytest.raises((KeyboardInterrupt, DeviceAssertionError)), deferred():
        compiled(-x)
        raise KeyboardInterrupt
    assert not fails(compiled, x)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_deferred_backward_does_not_index_with_the_bad_ids(device, mode):
    @torch.compile(mode=mode, dynamic=mode is None)
    def loss(w, ids):
        assert (ids < 8).all(), "id too large"
        return F.cross_entropy(F.embedding(ids, w), ids)

    w, ids = torch.randn(8, 8, device=device, requires_grad=True), torch.arange(6, device=device)
    (want,) = torch.autograd.grad(F.cross_entropy(w[ids], ids), w)
    for _ in range(4):
        with pytest.raises(DeviceAssertionError, match="id too large"), deferred():
            torch.autograd.grad(loss(w, ids + 10**9), w)
        torch.testing.assert_close(torch.autograd.grad(loss(w, ids), w)[0], want)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_deferred_keeps_a_bad_gradient_from_the_optimizer(device, mode):
    @torch.compile(mode=mode)
    def loss(w, x):
        assert x.isfinite().all(), "bad batch"
        return (w * x).sum()

    w, x = torch.zeros(4, device=device, requires_grad=True), torch.ones(4, device=device)
    optimizer = torch.optim.SGD([w], lr=1)
    with pytest.raises(DeviceAssertionError, match="bad batch"), deferred():
        for batch in [x, x, x, x, x / 0, x]:
            if device == "cuda":
                torch.cuda._sleep(SLEEP // 20)
            optimizer.zero_grad()
            loss(w, batch).backward()
            optimizer.step()
    assert w.tolist() == [-4] * 4


def test_a_compiled_optimizer_steps_inside_deferred():
    w = torch.zeros(4, requires_grad=True)
    w.grad = torch.ones(4)
    step = torch.compile(torch.optim.SGD([w], lr=1).step, backend="eager")
    with deferred():
        step()
        step()
    assert w.tolist() == [-2] * 4


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("defer", [False, True])
def test_an_arm_with_an_effect_runs_in_the_call_that_failed(device, mode, defer):
    if mode and device == "cpu":
        pytest.skip("CUDA graphs need a GPU")

    @torch.compile(fullgraph=True, mode=mode)
    def step(cache, position, x, log):
        cache.index_copy_(0, position, x[None])
        position.add_(1)
        if (cache.sum(0) < 0).any():
            log.append(position.item())
            raise KeyError(cache.sum(0))
        return cache.sum(0)

    cache, position = torch.zeros(9, 2, device=device), torch.tensor([0], device=device)
    for tensor in (cache, position):
        torch._dynamo.mark_static_address(tensor)
    x, log = torch.ones(2, device=device), []
    with pytest.raises(KeyError) as raised, deferred() if defer else nullcontext():
        for batch in [x, x, x, x, x * -5, x]:
            step(cache, position, batch, log)
    assert (log, position.item(), raised.value.args[0].tolist()) == ([5], 5, [-1, -1])
    assert cache[:, 0].tolist() == [1, 1, 1, 1, -5, 0, 0, 0, 0]


def test_a_late_failure_starts_no_second_run_of_a_later_call(gpu):
    @torch.compile(fullgraph=True)
    def step(x, log):
        log[0] += 1
        if (x < 0).any():
            raise KeyError(f"{x.min().item()}")

    x, log, calls = torch.ones(2, device=gpu), [0], 0
    for _ in range(3):
        step(x, [calls := calls + 1])
    calls = 0
    with pytest.raises(KeyError, match=r"-1\.0"), deferred():
        for batch in [x, -x, x, x]:
            step(batch, log)
            calls += 1
            torch.cuda.synchronize()
    assert log == [calls]


def test_deferred_inside_a_compiled_function(device):
    @torch.compile
    def outer(x):
        with deferred():
            return positive(x + 1)

    x = torch.ones(8, device=device)
    assert outer(x).tolist() == [4] * 8
    with pytest.raises(AssertionError, match="not positive"):
        outer(-x)


def test_first_called_in_inference_mode(device):
    compiled, x = torch.compile(positive), torch.ones(8, device=device)
    with torch.inference_mode():
        assert [fails(compiled, x), fails(compiled, -x), fails(compiled, x)] == [False, True, False]


@pytest.mark.native
@pytest.mark.parametrize("own_streams", [False, True])
@pytest.mark.parametrize("defer", [False, True])
def test_the_error_reaches_the_thread_that_caused_it(device, own_streams, defer):
    compiled, x = torch.compile(positive), torch.ones(1 << 16, device=device)
    compiled(x)
    accelerator, inputs, start = torch.get_device_module(device), [x, -x], threading.Barrier(4)
    accelerator.synchronize()
    call = deferred()(lambda x: compiled(x)) if defer else compiled

    def caller(number):
        start.wait()
        with accelerator.stream(accelerator.Stream() if own_streams else None):
            return {fails(call, inputs[number % 2]) for _ in range(200)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(caller, range(4))) == [{False}, {True}] * 2


@pytest.mark.native
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("train", [False, True])
def test_a_thousand_alternating_calls_with_flat_memory(device, mode, train):
    if device == "cpu" and (mode or train):
        pytest.skip("the same code as without")
    counters.clear()
    compiled = torch.compile(positive, mode=mode)
    x = torch.ones(64, 64, device=device, requires_grad=train)
    bad = (-x).detach().requires_grad_(train)

    def alternate(times):
        for _ in range(times):
            assert fails(compiled, bad)
            y = compiled(x)
            assert y[-1, -1] == 2
            if train:
                torch.autograd.grad(y.sum(), x)
            del y
        gc.collect()
        sys._clear_type_cache()  # It fills up, to a fixed size, with names that C code looks up.
        on_host = tracemalloc.get_traced_memory()[0]
        return on_host, torch.cuda.memory_reserved() + torch.cuda.memory_allocated()

    alternate(10)
    tracemalloc.start()
    try:
        (host_before, gpu_before), (host_after, gpu_after) = alternate(10), alternate(500)
    finally:
        tracemalloc.stop()
    assert gpu_after == gpu_before
    assert host_after - host_before < 20_000, host_after - host_before
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_host_waits_for_the_last_check_and_not_for_the_stream(gpu, mode):
    @torch.compile(mode=mode)
    def program(x):
        assert (x >= 0).all(), "negative"
        for _ in range(20):
            x = x @ x
        return x

    x = torch.zeros(8192, 8192, device=gpu)
    for _ in range(4):
        torch.cuda.synchronize()
        program(x)
    assert not torch.cuda.current_stream().query()
    assert fails(program, x - 1)


@pytest.mark.parametrize("options", [{}, {"triton.cudagraphs": True}, {"cpp_wrapper": True}])
def test_deferred_calls_do_not_wait_in_forward_or_backward(gpu, options):
    def hook(grad):
        assert grad.isfinite().all()
        return grad

    @torch.compile
    def program(x):
        y = positive(x)
        y.register_hook(hook)
        return (y * y).sum()

    x = torch.ones(8, device=gpu, requires_grad=True)
    with torch._inductor.config.patch(options):
        for _ in range(4):
            torch.autograd.grad(program(x), x)
    with deferred():
        torch.cuda._sleep(SLEEP)
        torch.autograd.grad(program(x), x)
        assert not torch.cuda.current_stream().query()


def test_a_stop_splits_a_cuda_graph(gpu):
    @torch.library.custom_op("assert_tests::take", mutates_args=[])
    def take(w: torch.Tensor, i: torch.Tensor) -> torch.Tensor:
        return w[i]

    take.register_fake(lambda w, i: w[i])

    @torch.compile(mode="reduce-overhead")
    def program(w, i):
        assert (i < 4).all(), "id too large"
        y = take(w.sin(), i)
        assert y.isfinite().all(), "not finite"
        return y + w[i]

    w, i = torch.ones(4, device=gpu), torch.tensor([3], device=gpu)
    for _ in range(4):
        assert fails(program, w, i + 10**9) and fails(program, w / 0, i)
        torch.testing.assert_close(program(w, i), w[i].sin() + 1)


def checked_op(name):
    """A custom op that calls a compiled function with a check, in forward and in backward."""
    compiled = torch.compile(positive, dynamic=False)
    op = torch.library.custom_op(
        f"assert_tests::{name}",
        lambda x: compiled(x),
        mutates_args=[],
        schema="(Tensor x) -> Tensor",
    )
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda context, grad: op(grad))
    return op


@pytest.mark.parametrize(
    "situation", ["compiled_before", "compiled_inside", "deferred", "training"]
)
def test_called_by_a_custom_op_under_cuda_graphs(gpu, situation):
    op = checked_op(situation)
    x = torch.ones(64, device=gpu, requires_grad=situation == "training")
    if situation != "compiled_inside":
        op(x)

    @torch.compile(mode="reduce-overhead")
    def outer(x):
        assert (x < 9).all(), "too large"
        return op(x * 2) * 3

    counters.clear()
    for _ in range(4):
        with deferred() if situation == "deferred" else nullcontext():
            y = outer(x)
        assert y.tolist() == [12] * 64
        if x.requires_grad:
            assert torch.autograd.grad(y.sum(), x)[0].tolist() == [12] * 64
        del y
    assert fails(outer, x * 10) and fails(op, -x)
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_call_leaves_nothing_in_the_callers_memory_pool(gpu):
    compiled, x = torch.compile(positive), torch.ones(8, device=gpu)
    compiled(x)
    torch.cuda.synchronize()
    pool = torch.cuda.MemPool()
    with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.use_mem_pool(pool):
        assert compiled(x).tolist() == [2] * 8
    assert [segment["allocated_size"] for segment in pool.snapshot()] == [0]


def test_first_called_while_python_exits(gpu, python):
    script = """
        import atexit, torch

        @torch.compile
        def positive(x):
            assert (x > 0).all()
            return x * 2

        @atexit.register
        def on_a_new_stream():
            with torch.cuda.stream(torch.cuda.Stream()):
                print(positive(x).item())

        x = torch.ones(1, device="cuda")
        positive(x)
    """
    done = python(script)
    assert done.stdout == "2.0\n", done.stderr


def with_a_side_stream(side, waits):
    def program(x):
        if waits:
            assert (x > 0).all(), "not positive"
        else:
            torch._assert_async((x > 0).all(), "not positive")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x * 2
        torch.cuda.current_stream().wait_stream(side)
        return y + 1

    return program


@pytest.mark.parametrize("waits", [False, True])
def test_a_side_stream_in_the_users_cuda_graph(gpu, waits):
    compiled = torch.compile(with_a_side_stream(torch.cuda.Stream(), waits), fullgraph=True)
    own, graph, x = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.ones(64, device=gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(own):
        assert not fails(compiled, x) and fails(compiled, -x)
    with torch.cuda.graph(graph, stream=own):
        y = compiled(x)
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [5] * 64


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cpp_wrapper": True},
        {"triton.cudagraphs": True},
        {"triton.cudagraphs": True, "graph_partition": False},
    ],
    ids=str,
)
@pytest.mark.native
def test_a_check_that_the_host_tests(device, options):
    if device == "cpu" and "triton.cudagraphs" in options:
        pytest.skip("the same code as without")

    @torch.compile(fullgraph=True, options=options)
    def program(x, z):
        y = x + 1
        torch._assert_async(z, "zero")  # No kernel of Inductor's can test a complex number.
        return y * x

    x, z = torch.ones(8, device=device), torch.tensor(1j, device=device)
    for _ in range(4):
        assert program(x, z).tolist() == [2] * 8
        with pytest.raises(DeviceAssertionError, match="zero") as caught:
            program(x, z * 0)
        assert caught.value.filename == __file__


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_waits_with_no_external_event_as_on_rocm(gpu, monkeypatch, mode):
    """Only the runtime is told that it is on ROCm. The kernels are NVIDIA's."""
    make_ring, make_event, events = Ring.__init__, torch.cuda.Event, []

    def event(external):
        events.append(external)
        return make_event(external=external)

    def on_rocm(*args):
        with patch("torch.version.hip", "6.4"), patch("torch.cuda.Event", event):
            make_ring(*args)

    monkeypatch.setattr(Ring, "__init__", on_rocm)

    @torch.compile(mode=mode)
    def loss(w, x):
        assert (x > 0).all(), "not positive"
        return (w @ x).sum()

    w, x = torch.zeros(4, 4, device=gpu, requires_grad=True), torch.ones(4, 4, device=gpu)
    bad, optimizer = -x, torch.optim.SGD([w], lr=1)

    def step(batch):
        optimizer.zero_grad()
        torch.cuda._sleep(SLEEP // 50)  # A host that did not wait would see no failure.
        loss(w, batch).backward()
        optimizer.step()

    for _ in range(4):
        assert not fails(step, x) and fails(step, bad) and fails(deferred()(step), bad)
    assert w.unique().tolist() == [-16]
    assert events and not any(events)


TRAPS = """
    import sys, torch
    from inductor_device_assert import DeviceAssertionError, deferred

    def statement(x):
        assert (x > 0).all(), "not positive"
        return x * 2

    def async_op(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x * 2

    def unfused(x):
        torch._assert_async((x > 0).all() * 1j, "not positive")
        return x * 2

    situation, x = sys.argv[1], torch.ones(8, device="cuda")
    if situation.startswith("captured"):
        program = statement if situation == "captured" else unfused
        compiled = torch.compile(program, options={"assert_indirect_indexing": False})
        compiled(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = compiled(x)
        run = lambda: (graph.replay(), y)[1]
        with deferred():
            run()
    elif situation == "fx_wrapper":
        compiled = torch.compile(statement, options={"fx_wrapper": True})
        run = lambda: compiled(x)
    else:
        compiled = torch.compile(async_op, mode=situation)
        run = lambda: compiled(x)
        for _ in range(4):
            try:
                with deferred():
                    compiled(-x)
                sys.exit("silent")
            except DeviceAssertionError:
                pass
    print(run().sum().item(), flush=True)
    x.neg_()
    torch.cuda._sleep(10**9)
    y = run()
    print("did not wait", not torch.cuda.current_stream().query(), flush=True)
    print("reached the host", y.sum().item())
"""


@pytest.mark.parametrize(
    "situation", ["captured", "captured unfused", "fx_wrapper", "default", "reduce-overhead"]
)
def test_traps_where_nothing_waits(gpu, python, situation):
    done = python(TRAPS, situation, ok=False)
    assert done.stdout.startswith("16.0\ndid not wait True\n"), done.stdout + done.stderr
    assert "reached the host" not in done.stdout
    assert "not positive at " in done.stdout + done.stderr
