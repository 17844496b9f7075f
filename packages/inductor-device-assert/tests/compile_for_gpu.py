"""Compile checked programs for a GPU that is not there, and save their kernels as JSON.

    python compile_for_gpu.py sm_90|gfx942 output.json assert|check|inductor_checked ...

Inductor writes its real code for fake CUDA tensors, and Triton compiles it down to machine code.
Nothing is run. This is a script because it patches torch for good.
"""

import inspect
import json
import sys
import traceback
from contextlib import suppress
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._inductor.compile_fx
import torch.nn.functional as F
import triton
from inductor_device_assert import check
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

HALF, LONG = torch.bfloat16, torch.long
PROGRAMS = {}


def program(kind, *inputs, options=None, dynamic=False):
    """Register a function of `test` and of tensors, each given as a shape and perhaps a dtype.

    `test` checks a value and returns it. `kind` is a pattern that some kernel with a check has to
    match, which shows that Inductor still makes the kind of kernel that the program is here for.
    """

    def register(function):
        PROGRAMS[function.__name__] = function, kind, inputs, options or {}, dynamic
        return function

    return register


def finite(y):
    assert y.isfinite().all(), "not finite"
    return y


def shown(y):
    check(y < 9, "{y} is too large", y=y)
    return y


WAYS = {
    "assert": (finite, "inductor"),
    "check": (shown, "inductor"),
    "inductor_checked": (lambda y: y, "inductor_checked"),
}
MATRICES = (200, 128, HALF), (128, 72, HALF)
ONE_TEMPLATE = {
    "max_autotune": True,
    "max_autotune_gemm_backends": "TRITON",
    "test_configs.max_mm_configs": 1,  # With more, Inductor would time them.
    "benchmark_epilogue_fusion": False,
}
COMBO = {
    "combo_kernels": True,
    "combo_kernel_per_subkernel_blocks": True,
    "combo_kernel_compile_time_autotune": False,
}


@program("triton_poi", (4096, 4096, HALF), (4096, 4096, HALF))
def pointwise(test, a, b):
    return test(F.silu(a) * b)


@program("int64", (1 << 16, 1 << 16, HALF))
def large_indices(test, x):
    return test(x / x)


@program("r0_numel", (300, 5000), (300, LONG), dynamic=True)
def dynamic_loss(test, x, labels):
    return test(F.cross_entropy(x, labels))


@program("NUM_STAGES", (32768, 768))
def pipelined_loop(test, x):
    rows = test(x.sum(1))
    return x.sum(0), rows, test(rows.log())


@program("tl.split", (1024, 4096), (4096,))
def nested_reduction(test, x, weight):
    y = F.rms_norm(x, (4096,), weight).view(-1, 256, 16)
    scale = y.abs().amax(-1, keepdim=True)
    pairs = (y / scale).view(-1, 256, 8, 2)
    return test(test(pairs[..., 0]) + pairs[..., 1] * 16).to(torch.uint8), scale


@program("triton_spl", (1000003,))
def split_scan(test, x):
    return test(test(x.log()).cumsum(0))


@program("x_grid_barrier", (3, 100003), options={"triton.force_cooperative_reductions": True})
def cooperative_reduction(test, x):
    return test(test(x.log()).sum(1))


@program("triton_tem", *MATRICES, options=ONE_TEMPLATE)
def template(test, a, b):
    return test((a @ b).log())


@program(r"tl\.dot", *MATRICES, options={"triton.native_matmul": True})
def native_matmul(test, a, b):
    return test((a @ b).log())


@program(
    "tl.make_tensor_descriptor|type='hip'",
    (320, 512),
    (512, 320),
    options={"triton.use_tensor_descriptor": True, "assume_aligned_inputs": True},
)
def tensor_descriptors(test, w, x):
    w.add_(test(x.log()).T)


# `inductor_checked` keeps these writes out of the foreach kernel, until it has tested them all.
@program(r"triton_for|(?s:triton_poi_fused_copy_.*checks\.passed)", *[(300,), (5000,)] * 2)
def foreach(test, a, b, a_step, b_step):
    torch._foreach_add_([a, b], [finite(a_step), test(b_step)])


@program(r"checks\.passed", (100, LONG), (300, LONG), (10, 64), (10, 32), options=COMBO)
def combo(test, i, j, a, b):
    test(a), test(b)
    return a[i], b[j], a.log(), b.log()


def pretend(target):
    """Answer the questions that Inductor and Triton ask of a driver."""
    is_amd = target.startswith("gfx")
    major, minor = (9, 4) if is_amd else divmod(int(target.removeprefix("sm_")), 10)
    arch, warp_size = (target, 64) if is_amd else (10 * major + minor, 32)
    card = SimpleNamespace(
        name=target,
        gcnArchName=target,
        major=major,
        minor=minor,
        warp_size=warp_size,
        multi_processor_count=132,
        regs_per_multiprocessor=1 << 16,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=227 << 10,
        shared_memory_per_multiprocessor=228 << 10,
    )
    if is_amd:
        torch.version.hip = "7.0"
    answers = {
        (torch.cuda, "get_device_properties"): card,
        (torch.cuda, "get_device_capability"): (major, minor),
        (torch.cuda, "current_device"): 0,
        (CudaInterface, "is_bf16_supported"): True,
        (CudaInterface, "get_device_properties"): card,
        (CudaInterface.Worker, "get_device_properties"): card,
        (CudaInterface, "get_compute_capability"): arch,
        (CudaInterface, "current_device"): 0,
        (scheduler, "has_triton"): True,
        (torch.utils._triton, "triton_hash_with_backend"): target,
        (triton_helpers, "set_driver_to_gpu"): None,
    }
    for (owner, name), answer in answers.items():
        setattr(owner, name, lambda *args, answer=answer, **kwargs: answer)
    gpu = GPUTarget("hip" if is_amd else "cuda", arch, warp_size)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: gpu, get_current_device=lambda: 0)
    )
    with patch("torch.cuda.is_available", return_value=True):  # These answers are cached.
        for name in ("has_triton_tma_device", "has_triton_stable_tma_api"):
            getattr(torch.utils._triton, name).cache_clear()
            getattr(torch.utils._triton, name)()
    config.compile_threads = 1
    config.force_disable_caches = True
    config.use_static_cuda_launcher = False
    config.pattern_matcher = config.use_joint_graph_passes = False  # They trace on real tensors.


class Compiled(BaseException):
    """Ends a call before it runs. Dynamo would wrap an ordinary exception."""


def kernels(name, way):
    function, _, inputs, options, dynamic = PROGRAMS[name]
    test, backend = WAYS[way]
    tuners = []

    def compile_only(gm, example_inputs):
        torch._dynamo.lookup_backend(backend)(gm, example_inputs)
        raise Compiled

    with FakeTensorMode():
        specs = [(x[:-1], x[-1]) if isinstance(x[-1], torch.dtype) else (x, None) for x in inputs]
        args = [torch.empty(shape, dtype=dtype, device="cuda:0") for shape, dtype in specs]
    torch._dynamo.reset()
    with (
        config.patch(options),
        patch.object(CachingAutotuner, "precompile", lambda tuner, *_, **__: tuners.append(tuner)),
        suppress(Compiled),
    ):
        torch.compile(function, backend=compile_only, fullgraph=True, dynamic=dynamic)(test, *args)
    for tuner in tuners:
        # Of Inductor's configs, the first of those that overlap a loop's iterations the most.
        launch = max(tuner.configs, key=lambda launch: launch.kwargs.get("NUM_STAGES", 1))
        stages = tuner._precompile_config(launch).kernel.asm
        yield {
            "source": Path(inspect.getfile(tuner.fn.fn)).read_text(),
            "llvm": stages["llir"],
            "triton_ir": stages["ttgir"],
            "machine_code_bytes": len(stages.get("cubin") or stages["hsaco"]),
        }


def main(target, output, *ways):
    pretend(target)
    results = {}
    for name, way in product(PROGRAMS, ways):
        try:
            result = {"kind": PROGRAMS[name][1], "kernels": list(kernels(name, way))}
        except Exception:
            result = {"error": traceback.format_exc()}
        results[f"{name} {way}"] = result
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
