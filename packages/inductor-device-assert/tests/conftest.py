"""Fixtures that compare a compiled program with the same program in eager.

Test modules that hold programs say PYTEST_DONT_REWRITE: Dynamo must see their asserts as written.
"""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from inductor_device_assert import DeviceAssertionError, deferred
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_map_only

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def interpret_triton_on_the_cpu():
    """Have Inductor write Triton for CPU tensors, and Triton's own interpreter run it."""
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.language.extra import libdevice

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

    triton.runtime.driver.set_active(Driver())
    config.cpu_backend = "triton"
    for name in ("exp", "log", "rsqrt", "sqrt", "erf", "floor", "sin", "cos"):
        setattr(libdevice, name, lambda x, name=name: getattr(tl.math, name)(x))
    libdevice.log1p = lambda x: tl.log(1 + x)
    libdevice.pow = lambda x, y: tl.exp(tl.log(x) * y)
    libdevice.tanh = lambda x: 1 - 2 / (tl.exp(2 * x) + 1)
    libdevice.isnan = lambda x: x != x
    libdevice.isinf = lambda x: tl.abs(x) == float("inf")


if INTERPRETED:
    interpret_triton_on_the_cpu()


def pytest_collection_modifyitems(items):
    for item in items:
        ours = item.path.parent == Path(__file__).parent
        if (
            ours
            and INTERPRETED
            and ("device" not in item.fixturenames or "native" in item.keywords)
        ):
            item.add_marker(pytest.mark.skip(reason="not for Triton's interpreter"))


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.enable_grad():  # An exported `no_grad` block that raises does not switch it back on.
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def gpu(request):
    return request.param


@pytest.fixture
def uses_triton(device):
    return INTERPRETED or device == "cuda"


@pytest.fixture
def one_rank():
    """Makes a process group with the given backend."""

    def make(backend):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return dist.group.WORLD

    yield make
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def late_block(device, one_rank, monkeypatch):
    """A block in which code runs on after a failure.

    On a GPU, that is because the host is ahead. On the CPU, it takes a process group.
    """
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    group = one_rank("gloo") if device == "cpu" else None

    @contextmanager
    def block(cycles=10**8):
        with deferred(group=group):
            if device == "cuda":
                torch.cuda._sleep(cycles)
            yield

    return block


@pytest.fixture
def in_threads():
    def run(function, count):
        start = threading.Barrier(count)
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda n: (start.wait(), function(n))[1], range(count)))

    return run


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def as_eager(device):
    """Run good, bad and good arguments through eager and compiled code. Return the error."""

    def run(function, args, backward):
        args = tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), args)
        result, error, phase = None, None, "forward"
        try:
            if backward:
                args[0].requires_grad_()
            result = function(*args)
            if backward:
                phase = "backward"
                result.sum().backward()
                result = result, args[0].grad
        except (AssertionError, RuntimeError) as raised:
            result, error = None, raised
        return result, args, error, phase

    def compare(program, good, bad, *, eager=None, backward=False, tolerance=None, **options):
        compiled = torch.compile(program, **{"fullgraph": True, **options})
        close = {"equal_nan": True, "rtol": tolerance, "atol": tolerance}
        failure = None
        for args in (good, bad, good):
            want, want_state, want_error, want_phase = run(eager or program, args, backward)
            got, state, error, phase = run(compiled, args, backward)
            if error is not None and not isinstance(error, DeviceAssertionError):
                raise error
            assert (want_error is None) == (args is good), want_error
            assert (error is None) == (want_error is None), error
            assert phase == want_phase
            torch.testing.assert_close(got, want, **close)
            if error is None:
                torch.testing.assert_close(state, want_state, **close)
                continue
            failure = error
            assert error.args == want_error.args
            for tensor, in_eager, before in zip(state, want_state, args, strict=True):
                if not torch.allclose(tensor.cpu(), before, rtol=0, atol=0, equal_nan=True):
                    torch.testing.assert_close(tensor, in_eager, **close)
        return failure

    return compare


@pytest.fixture
def generated_code():
    def generate(program, *args, **options):
        torch._dynamo.reset()
        return "\n".join(run_and_get_code(torch.compile(program, **options), *args)[1])

    return generate


@pytest.fixture
def python(tmp_path):
    """Run a script in a new process."""

    def run(source, *args, ok=True, **env):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source), encoding="utf-8")
        done = subprocess.run(
            [sys.executable, script, *args],
            capture_output=True,
            text=True,
            env={**os.environ, **env},
            cwd=tmp_path,
            timeout=600,
        )
        assert (done.returncode == 0) == ok, done.stdout + done.stderr
        return done

    return run
