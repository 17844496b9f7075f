"""Inductor's modes, flags and other wrappers. PYTEST_DONT_REWRITE"""

import io
import json
import re
import zipfile

import pytest
import torch
from inductor_device_assert import DeviceAssertionError, check, deferred
from inductor_device_assert._ir.encoding import decode
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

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
    {"triton.use_tensor_descriptor": True, "assume_aligned_inputs": True},
    {"triton.native_matmul": True},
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
        "shape_padding": False,  # Inductor decides on that by timing.
    }
    a, b = (torch.ones(*shape, device=gpu).half() for shape in [(130, 64), (64, 72)])
    code = generated_code(program, a, b, options=options)
    assert re.search(r"def triton_tem_\w+\(.*record_ptr", code), code[code.index("def call") :]
    a[-1] = -1
    with pytest.raises(DeviceAssertionError):
        torch.compile(program, options=options)(a, b)


@pytest.mark.parametrize("shows_values", [False, True])
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_checks_in_a_pipelined_loop_keep_their_messages_and_indices(
    gpu, generated_code, monkeypatch, stages, shows_values
):
    def program(x):
        rows = x.sum(1)
        shown = {"total": rows} if shows_values else {}
        check(rows < 1e4, "too large", **shown)
        check(rows > -1e4, "too small", **shown)
        return x.sum(0), rows

    def precompile(tuner, *args, original=CachingAutotuner.precompile, **kwargs):
        for launch in tuner.configs or ():
            if "NUM_STAGES" in launch.kwargs:
                launch.kwargs["NUM_STAGES"] = stages
        return original(tuner, *args, **kwargs)

    monkeypatch.setattr(CachingAutotuner, "precompile", precompile)
    x = torch.zeros(32768, 768, device=gpu)
    with config.patch(force_disable_caches=True, compile_threads=1):
        assert re.search(r"def \w+\(.*record_ptr.*NUM_STAGES", generated_code(program, x))
        compiled = torch.compile(program)
        for row in (0, 777, 778, 32767):
            for value, message in [(1e5, "too large"), (-1e5, "too small")]:
                x.zero_()[row, 5] = value
                with pytest.raises(DeviceAssertionError, match=message) as caught:
                    compiled(x)
                assert caught.value.index == (row,)
                assert caught.value.values == ({"total": value} if shows_values else None)


LAYOUTS = {
    "one element": (lambda x: x * 2, (1,)),
    "part of a block": (lambda x: x * 2, (77,)),
    "many for each thread": (lambda x: x * 2, (4099, 1031)),
    "tiled": (lambda x: x + x.T.contiguous().sin().T.clamp(0, 0), (515, 259)),
    "in a persistent reduction": (lambda x: x - x.amin(1, keepdim=True) + 1, (333, 1000)),
    "in a looped reduction": (lambda x: x - x.amin(1, keepdim=True) + 1, (33, 70001)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_first_bad_element_is_found_whichever_thread_holds_it(gpu, name):
    function, shape = LAYOUTS[name]

    @torch.compile(fullgraph=True)
    def program(x):
        assert (function(x) < 9).all()

    x = torch.ones(shape, device=gpu, dtype=torch.bfloat16)
    program(x)
    for first in {0, x.numel() - 1, *torch.randint(x.numel(), (40,)).tolist()}:
        for end in (first + 1, None):
            x.fill_(1).view(-1)[first:end] = 100
            if not len(bad := (function(x) >= 9).nonzero()):
                continue  # A row that is large throughout is its own minimum.
            with pytest.raises(DeviceAssertionError) as caught:
                program(x)
            assert caught.value.index == tuple(bad[0].tolist()) or x.numel() == 1


def test_the_values_are_the_first_element_s_when_many_threads_race_to_record_theirs(gpu):
    @torch.compile(fullgraph=True)
    def program(x, n):
        check(x < 0, "{x} {n}", x=x, n=n)

    n = torch.arange(1 << 22, device=gpu)
    for first in torch.randint(1 << 21, (100,)).tolist():
        with pytest.raises(DeviceAssertionError) as caught:
            program((n - first).float(), n)
        assert (caught.value.index, caught.value.values) == ((first,), {"x": 0, "n": first})


@pytest.mark.parametrize("blocks_for_each", [False, True])
def test_combo_kernels(gpu, generated_code, blocks_for_each):
    def program(i, j, a, b, count):
        assert (i < 10).all(), "bad i"
        assert (j < 10).all(), "bad j"
        count.add_(1)
        return a[i], b[j], a.sin(), b.cos()

    options = {"combo_kernels": True, "combo_kernel_per_subkernel_blocks": blocks_for_each}
    i, j = (torch.randint(10, (n,), device=gpu) for n in (100, 300))
    a, b = (torch.randn(10, n, device=gpu) for n in (64, 32))
    count = torch.zeros(3, device=gpu)
    assert "pid_offset" in generated_code(program, i, j, a, b, count, options=options)
    compiled = torch.compile(program, options=options)
    for ids, message in [((i + 10**9, j), "bad i"), ((i, j + 10**9), "bad j")]:
        with pytest.raises(DeviceAssertionError, match=message):
            compiled(*ids, a, b, count)
    torch.testing.assert_close(compiled(i, j, a, b, count), program(i, j, a, b, count.clone()))
    assert count.tolist() == [2] * 3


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
        def forward(self, w, i, count):
            assert (i < 8).all(), 'id "too" large \\ \u03c0'
            count.add_(1)
            y = w[i] * 2
            assert y.isfinite().all(), "not finite"
            return y

    args = torch.ones(8, 4), torch.tensor([0, 7]), torch.zeros(1)
    program = torch.export.export(Model(), tuple(x.to(sys.argv[1]) for x in args), strict=True)
    torch._inductor.aoti_compile_and_package(program, package_path="model.pt2")
"""
AOTI_LOAD = """
    import json, sys, torch, torch._inductor.codecache

    sys.modules["inductor_device_assert"] = None
    model = torch._inductor.aoti_load_package("model.pt2")
    args = torch.ones(8, 4), torch.tensor([0, 7]), torch.zeros(1)
    w, i, count = (x.to(sys.argv[1]) for x in args)
    for args in [(w, i), (w, i + 10**9), (w / 0, i)] * 20:
        try:
            print(json.dumps(model(*args, count).sum().item()))
        except RuntimeError as error:
            print(json.dumps(str(error)))
    print(count.item())
"""


def test_aot_inductor_throws_the_message_where_the_package_is_absent(device, python):
    python(AOTI, device)
    done = python(AOTI_LOAD, device, INDUCTOR_DEVICE_ASSERT="0")
    *outcomes, count = map(json.loads, done.stdout.splitlines())
    want = [16, 'id "too" large \\ \u03c0\n  script.py:6', "not finite\n  script.py:9"] * 20
    for got, expected in zip(outcomes, want, strict=True):
        assert got == expected or expected in got
    assert 20 <= count <= 40  # The write is before the second check, and may be kept.


class Statement(torch.nn.Module):
    def forward(self, x):
        assert (x >= 0).all(), "negative"
        for _ in range(10):
            x = x @ x
        return x


class AsyncOp(torch.nn.Module):
    def forward(self, x):
        torch._assert_async((x >= 0).all(), "negative")
        return x + 1


def saved_and_loaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


def aot_model(module, x, folder, **options):
    program = saved_and_loaded(torch.export.export(module, (x,)))
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
    return torch._inductor.aoti_load_package(path, **options)


def test_aot_inductor_waits_for_the_last_check_and_not_for_the_stream(gpu, tmp_path):
    x = torch.zeros(8192, 8192, device=gpu)
    model = aot_model(Statement(), x, tmp_path)
    for _ in range(2):
        torch.cuda.synchronize()
        model(x)
    assert not torch.cuda.current_stream().query()
    with pytest.raises(RuntimeError, match="negative"), torch.cuda.stream(torch.cuda.Stream()):
        model(torch.full_like(x, -1))


def test_aot_inductor_does_not_wait_for_an_async_assert(gpu, tmp_path):
    x = torch.zeros(8, device=gpu)
    model = aot_model(AsyncOp(), x, tmp_path, run_single_threaded=True)
    model(x)
    torch.cuda._sleep(2 * 10**9)
    model(x)
    assert not torch.cuda.current_stream().query()


def test_aot_inductor_can_be_captured(gpu, tmp_path):
    x, graph = torch.eye(8, device=gpu), torch.cuda.CUDAGraph()
    model = aot_model(Statement(), x, tmp_path, run_single_threaded=True)
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    graph.replay()
    assert torch.equal(y, x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_tells_an_async_assert_from_a_statement(generated_code, strict):
    class Checked(torch.nn.Module):
        def forward(self, x):
            check(x >= 0, "negative")
            return x + 1

    x = torch.ones(4, 4)
    for module, waits in [(Statement(), True), (Checked(), True), (AsyncOp(), False)]:
        program = saved_and_loaded(torch.export.export(module, (x,), strict=strict))
        code = generated_code(lambda module, x: module(x), program.module(), x)
        (site,) = re.findall(r'"(site:.*?)",', code)
        assert decode(site).waits == waits, module


AOTI_WITH_SECRETS = """
    import sys, torch
    from inductor_device_assert import check

    class Model(torch.nn.Module):
        def forward(self, w, i, z):
            assert (i < 8).all(), "id too large"  # A secret remark.
            assert (i >= 0).all()  # A secret remark.
            check(w > 0, "{w} is not positive", w=w)  # A secret remark.
            torch._assert_async(z, "zero")  # A secret remark.
            return w[i] * torch.nn.functional.one_hot(i, 8)  # A secret remark.

    args = torch.ones(8, 8), torch.tensor([0, 7]), torch.tensor(1j)
    program = torch.export.export(Model(), tuple(x.to(sys.argv[1]) for x in args), strict=True)
    if sys.argv[2] == "stripped":
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
    torch._inductor.aoti_compile_and_package(program, package_path="model.pt2")
"""


@pytest.mark.parametrize("traces", ["kept", pytest.param("stripped", marks=pytest.mark.thorough)])
def test_aot_inductor_ships_no_folder_and_no_comment(device, python, tmp_path, traces):
    python(AOTI_WITH_SECRETS, device, traces)
    with zipfile.ZipFile(tmp_path / "model.pt2") as package:
        files = {name: package.read(name) for name in package.namelist()}
    for secret in (tmp_path.name.encode(), b"secret remark"):
        assert [name for name, contents in files.items() if secret in contents] == []
    everything = b"".join(files.values())
    assert b"id too large" in everything
    assert (b"script.py:7" in everything) == (traces == "kept")
