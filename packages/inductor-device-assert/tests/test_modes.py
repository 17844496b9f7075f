"""Inductor's modes, flags and other wrappers. PYTEST_DONT_REWRITE"""

import re

import pytest
import torch
from inductor_device_assert import DeviceAssertionError, deferred
from torch._inductor import config

pytestmark = pytest.mark.native


def step(w, x, i):
    assert (i < 64).all(), "id too large"
    h = (x @ w).relu() + 1
    assert (h < 100).all(), "too large"
    y = h.softmax(-1) + w[i]
    assert (y > 0).all(), "not positive"
    w.mul_(0.5)
    return y


def batch(largest=1.0, last_id=63):
    """Passes only on data like this: Inductor's random tuning inputs would fail."""
    x = torch.full((64, 64), 0.5)
    x[-1, -1] = largest
    return torch.ones(64, 64), x, torch.tensor([0] * 63 + [last_id])


OPTIONS = [
    {"cpp_wrapper": True},
    {"cpp_wrapper": True, "triton.autotune_at_compile_time": False},
    {"max_autotune": True, "max_autotune_gemm_backends": "CPP,TRITON,ATEN"},
    {"assert_indirect_indexing": False, "scalar_asserts": False, "size_asserts": False},
    {"pattern_matcher": False, "use_post_grad_passes": False, "use_joint_graph_passes": False},
    {"fallback_by_default": True},
    {"aggressive_fusion": True, "memory_planning": True},
    {"cpp.simdlen": 1},
]
GPU_OPTIONS = [
    {"benchmark_fusion": True},
    {"benchmark_kernel": True},
    {"combo_kernels": True, "benchmark_combo_kernel": True},
    {"coordinate_descent_tuning": True, "max_autotune_pointwise": True},
    {"triton.autotune_at_compile_time": True},
    {"triton.multi_kernel": 1},
    {"triton.persistent_reductions": False},
    {"triton.cooperative_reductions": True, "triton.force_cooperative_reductions": True},
    {"triton.use_block_ptr": True},
    {"triton.enable_pdl": True},
    {"triton.cudagraphs": True, "graph_partition": False},
    {"triton.cudagraphs": True, "cpp_wrapper": True},
]


def names(options):
    return ",".join(f"{key}={value}" for key, value in options.items())


@pytest.mark.parametrize("options", OPTIONS + GPU_OPTIONS, ids=names)
def test_options(as_eager, device, options):
    if device == "cpu" and (options in GPU_OPTIONS or any("triton" in key for key in options)):
        pytest.skip("an option for Triton")
    for bad in (batch(largest=1000.0), batch(last_id=10**9)):
        as_eager(step, batch(), bad, options=options, tolerance=1e-3)


def test_template_epilogue(gpu, generated_code):
    def program(a, b):
        y = (a @ b).relu()
        assert (y > 0).all(), "not positive"
        return y

    options = {
        "max_autotune": True,
        "max_autotune_gemm_backends": "TRITON",
        "benchmark_epilogue_fusion": False,
    }
    a, b = (torch.ones(*shape, device=gpu).half() for shape in [(130, 64), (64, 72)])
    code = generated_code(program, a, b, options=options)
    assert re.search(r"def triton_tem_\w+\(.*record_ptr", code), code[code.index("def call") :]
    a[-1] = -1
    with pytest.raises(DeviceAssertionError):
        torch.compile(program, options=options)(a, b)


def test_tuning_that_reruns_a_kernel_in_place_trips_nothing(gpu):
    def program(x):
        y = (x @ x).add(1)
        assert (y < 1.5).all(), "ran twice"
        return y

    options = {"max_autotune_pointwise": True, "coordinate_descent_tuning": True}
    with config.patch(force_disable_caches=True):
        y = torch.compile(program, options=options)(torch.zeros(1024, 1024, device=gpu))
    assert y.unique().tolist() == [1]


def test_freezing(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 8)

        def forward(self, x):
            assert self.linear.weight.isfinite().all(), "bad weight"
            y = self.linear(x)
            assert y.isfinite().all(), "bad output"
            return y

    model, x = Model().to(device).eval(), torch.ones(4, 8, device=device)
    with torch.no_grad(), config.patch(freezing=True):
        compiled = torch.compile(model)
        torch.testing.assert_close(compiled(x), model(x))
        with pytest.raises(DeviceAssertionError, match="bad output"):
            compiled(x / 0)


def test_halide_gets_unfused_checks():
    pytest.importorskip("halide")  # Not every platform has it.

    def program(w, x):
        assert (x > 0).all(), 'not "positive"'
        w.add_(x)

    w, x = torch.zeros(32), torch.ones(32)
    compiled = torch.compile(program, options={"cpu_backend": "halide"})
    compiled(w, x)
    with pytest.raises(DeviceAssertionError, match=r'^not "positive"'):
        compiled(w, -x)
    assert w.tolist() == [1] * 32


def test_a_check_on_a_side_stream(gpu):
    side = torch.cuda.Stream()

    def program(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert (x > 0).all(), "not positive"
        return x * 2

    compiled, x = torch.compile(program), torch.ones(1 << 20, device=gpu)
    compiled(x)
    with pytest.raises(AssertionError, match="not positive"), deferred():
        compiled(-x)


AOTI = r"""
    import sys, torch

    class Model(torch.nn.Module):
        def forward(self, w, i):
            assert (i < 8).all(), 'id "too" large \\ \u03c0'
            return w[i] * 2

    w, i = torch.ones(8, 4, device=sys.argv[1]), torch.tensor([0, 7], device=sys.argv[1])
    program = torch.export.export(Model(), (w, i), strict=True)
    torch._inductor.aoti_compile_and_package(program, package_path="model.pt2")
"""
AOTI_LOAD = """
    import sys, torch, torch._inductor.codecache

    sys.modules["inductor_device_assert"] = None
    model = torch._inductor.aoti_load_package("model.pt2")
    w, i = torch.ones(8, 4, device=sys.argv[1]), torch.tensor([0, 7], device=sys.argv[1])
    print(model(w, i).sum().item(), flush=True)
    model(w, i + 10**9).sum().item()
"""


def test_aot_inductor_fails_with_the_message_where_the_package_is_absent(device, python):
    python(AOTI, device)
    done = python(AOTI_LOAD, device, ok=False, INDUCTOR_DEVICE_ASSERT="0")
    output = done.stdout + done.stderr
    assert done.stdout.startswith("16.0")
    assert "script.py:6" in output and "out of bounds" not in output
    assert ('id "too" large \\ \u03c0' if device == "cpu" else "id `too` large") in output
