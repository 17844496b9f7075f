"""Failures under AOTInductor and `torch.compile`."""

import functools
import itertools
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from fx_meta_propagate._requirements import Inputs, is_false
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch.export import Dim, export
from torch.fx.traceback import annotate

DYNAMIC = {0: Dim.DYNAMIC}
TEXT = "\"\"\" ''' \\n \\ %s {x} ??/ é 😀 */ //\nsecond line"


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(10, 4), nn.Embedding(6, 4)

    def forward(self, x, batch, length, bias, unused):
        n = length.item()
        torch._check(n >= 0)
        end = 2 * n + 1
        with annotate({"text": TEXT}):
            torch._check(end < x.shape[0], lambda: f"{n} is too long {TEXT}")  # check
        words = self.words(batch["ids"])  # words
        places = self.places(batch["places"])  # places
        rows = x.reshape(10, -1).clone() * 2  # reshape
        return rows, words + places + bias, x.new_ones(n)  # sum


def inputs(device, x=40, ids=(1, 2), places=(1, 2), length=3, bias=(4,), unused=2):
    tensor = functools.partial(torch.tensor, device=device, dtype=torch.int64)
    ones = functools.partial(torch.ones, device=device)
    batch = {"ids": tensor(ids), "places": tensor(places)}
    return ones(x), batch, tensor(length), ones(bias), ones(unused)


def places_in(text):
    return re.findall(r"\n  at (.*)", text)


def package(program, folder, **options):
    path = str(folder / "model.pt2")
    return aoti_compile_and_package(program, package_path=path, inductor_configs=options)


def test_aot_inductor(device, tmp_path, raised, marked, python, reloaded):
    model, tokens = Model().to(device), {0: Dim("tokens", max=8)}
    shapes = (DYNAMIC, {"ids": tokens, "places": tokens}, None, None, None)
    program = export(model, inputs(device), dynamic_shapes=shapes)  # export
    path = package(reloaded(program), tmp_path)
    compiled = aoti_load_package(path)

    def failure(**changes):
        return raised(compiled, *inputs(device, **changes))

    assert failure(x=47).endswith(
        f"x.shape[0] = 47, but this line needs x.shape[0] % 10 == 0\n  at {marked('reshape')}"
    )
    text = failure(length=30)
    assert f"30 is too long {TEXT}\n  at {marked('check')}\n" in text
    assert f"annotation: {dict(text=TEXT)!r}" in text  # noqa: C408
    assert all(value in text for value in ("n = 30", "end = 61", "x.shape[0] = 40"))
    text = failure(places=(1, 2, 3))
    assert "batch['places'].shape[0] = 3" in text
    assert marked("sum") in text
    for bias, shown in (((5,), "bias.shape[0] = 5"), ((4, 1), "bias.dim() = 2")):
        text = failure(bias=bias)
        assert all(part in text for part in (shown, marked("export"), marked("sum")))
    if device == "cpu":  # A GPU traps, and is of no use afterwards.
        assert places_in(failure(ids=(1, 99))) == [f"{marked('words')} in words"]
        assert places_in(failure(places=(1, 7))) == [f"{marked('places')} in places"]

    # `module()` refuses most of these, but stock AOTInductor gets them right.
    lengths = (1, 20, *([0] if device == "cpu" else []))
    tokens = [{"ids": [1] * n, "places": [2] * n} for n in lengths]
    for changes in ({}, {"x": 10}, {"length": [3]}, {"unused": 7}, *tokens):
        args = inputs(device, **changes)
        torch.testing.assert_close(tuple(compiled(*args)), model(*args))

    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    for secret in (str(Path(__file__).parent), "reshape(10, -1)", "reshape\\05010"):
        assert secret.encode() not in content
    assert str(Path(__file__).parent).replace("/", "\\057").encode() not in content

    torch.save(inputs(device, x=47), tmp_path / "inputs.pt")
    printed = python(
        f"""
import sys
sys.modules["fx_meta_propagate"] = None
import torch, torch._inductor.codecache
try:
    torch._inductor.aoti_load_package({path!r})(*torch.load({str(tmp_path / "inputs.pt")!r}))
except RuntimeError as error:
    print(error)
""",
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert marked("reshape") in printed


@pytest.mark.thorough
@pytest.mark.parametrize("strict", [False, True])
def test_aot_inductor_refuses_just_what_it_would_get_wrong(
    strict, device, tmp_path, raised, marked
):
    def function(a, b, c, d, count):
        def pick(v, w):
            return v + v[w]  # in a branch

        torch._check(((b.shape[0] - 30) % 9 != 0) | (a.shape[0] ** 0.5 > 6))  # arithmetic
        a = a.sin() if a.shape[0] > 64 else a.cos()  # range
        b = b[2:5] * 2 if b.shape[0] / 2 < 10.5 else b  # slice
        c = torch.cond(c.sum() > 0, pick, lambda v, w: v - 1, (c, count))
        return a[1:] * 2, b, c[:60] * 2, d * 2  # clamp

    def arguments(a=8, b=8, c=4, d=9, count=0):
        sizes = (torch.ones(size, device=device) for size in (a, b, c, d))
        return *sizes, torch.tensor([count], device=device)

    n = Dim("n", max=50)
    shapes = (({0: Dim.DYNAMIC(max=64)}, DYNAMIC, {0: n}, {0: 2 * n + 1}, None),)
    program = export(Net(function), arguments(), dynamic_shapes=shapes, strict=strict)
    options = {"aot_inductor.use_runtime_constant_folding": strict}
    compiled = aoti_load_package(package(program, tmp_path, **options))
    longest = {"c": 60, "d": 121}
    for changes in (
        {},
        {"a": 2},
        {"a": 64, "b": 12},
        {"b": 5},
        {"b": 20},
        {"c": 1, "d": 3},
        longest,
    ):
        args = arguments(**changes)
        torch.testing.assert_close(tuple(compiled(*args)), function(*args))
    assert marked("range") in raised(compiled, *arguments(a=65))
    assert marked("arithmetic") in raised(compiled, *arguments(b=12))
    assert marked("clamp") in raised(compiled, *arguments(c=61, d=123))
    assert marked("slice") in raised(compiled, *arguments(b=4))
    assert marked("slice") in raised(compiled, *arguments(b=22))
    assert "args[2].shape[0] = 4, args[3].shape[0] = 11" in raised(compiled, *arguments(d=11))
    if device == "cpu":
        assert places_in(raised(compiled, *arguments(count=12))) == [marked("in a branch")]


@pytest.mark.thorough
def test_aot_inductor_tests_a_range_where_its_code_relies_on_it(device, tmp_path, raised, marked):
    def function(folded, summed, bits, image, clip, dead):
        dead.float()
        bits = bits + 1 if bits.shape[0] & 3 == 0 and abs(bits.shape[0] - 9) < 8 else bits  # bits
        frames = clip[::4]
        if frames.shape[0] > 1 and dead is None:
            frames = -frames
        pooled = nn.functional.max_pool2d(image, 2)
        return folded + folded.shape[0] // 32, summed.softmax(0), bits, pooled, frames * 2

    def arguments(folded=9, summed=9, bits=8, image=8, clip=12, dead=2):
        shapes = folded, summed, bits, (1, image, 4), clip, dead
        return tuple(torch.rand(shape, device=device) for shape in shapes)

    small, auto = ({0: Dim(name, max=16)} for name in "ab"), {0: Dim.AUTO}
    shapes = ((*small, auto, {1: Dim.AUTO}, auto, None),)
    program = export(Net(function), arguments(), dynamic_shapes=shapes)
    compiled = aoti_load_package(package(program, tmp_path))
    for changes in ({}, {"bits": 12}, {"image": 9}, {"clip": 3}, {"dead": (3, 3)}):
        args = arguments(**changes)
        torch.testing.assert_close(tuple(compiled(*args)), function(*args))
    assert all(marked("bits") in raised(compiled, *arguments(bits=n)) for n in (9, 20))
    assert "args[0].shape[0] = 40" in raised(compiled, *arguments(folded=40))
    args = arguments(summed=500)
    if device == "cpu":
        torch.testing.assert_close(tuple(compiled(*args)), function(*args))
    else:  # The kernel reads one block.
        assert "args[1].shape[0] = 500" in raised(compiled, *args)


def test_a_guard_that_is_taken_out_is_not_exported_again():
    shapes = (({0: Dim.AUTO},),)
    model = Net(lambda x: x + 1 if x.shape[0] % 4 == 0 else x)
    module = export(model, (torch.ones(8),), dynamic_shapes=shapes).module()
    module.graph.erase_node(*module.graph.find_nodes(op="call_module", target="_guards_fn"))
    module.recompile()
    again = export(module, (torch.ones(5),), dynamic_shapes=({0: Dim.AUTO},))
    assert not list(Inputs(again.graph.find_nodes(op="placeholder")).guards())


@torch.library.custom_op("test_compiled::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    if (x < 0).any():
        raise ValueError("negative")
    return x.clone()


positive.register_fake(torch.empty_like)


@pytest.mark.thorough
def test_aot_inductor_names_a_library_call_that_fails(device, tmp_path, raised, marked):
    constant = torch.ones(2, 2, device=device)

    def function(table, ids, x, flag):
        def branch(x):
            return positive(x)  # custom

        bags = nn.functional.embedding_bag(ids, table * constant.cummax(0).values)  # bag
        return bags, torch.cond(flag, branch, torch.clone, (x,))

    table, x = torch.eye(2, device=device), torch.ones(2, device=device)
    ids, flag = torch.tensor([[0, 1]], device=device), torch.tensor(True, device=device)
    program = export(Net(function), (table, ids, x, flag))
    folds = {"aot_inductor.use_runtime_constant_folding": True}
    compiled = aoti_load_package(package(program, tmp_path, **folds))
    if device == "cpu":
        assert places_in(raised(compiled, table, ids + 5, x, flag)) == [marked("bag")]
    if torch.__version__ >= (2, 13):  # Earlier models go on after a custom op has failed.
        text = raised(compiled, table, ids, -x, flag)
        assert text.endswith(f"raised by test_compiled.positive.default\n  at {marked('custom')}")
    assert "Guard failed" in raised(compiled, table, ids, x[:1], flag)
    torch.testing.assert_close(tuple(compiled(table, ids, x, flag)), function(table, ids, x, flag))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_trap_of_a_bad_index_on_a_gpu_names_its_line(tmp_path, marked):
    def function(table, ids):
        with annotate({"text": TEXT}):
            return table[ids].sin()  # lookup

    args = torch.ones(9, 4, device="cuda"), torch.tensor([1, 2], device="cuda")
    path = package(export(Net(function), args), tmp_path)
    script = f"""
import torch, torch._inductor.codecache
model = torch._inductor.aoti_load_package({path!r})
model(torch.ones(9, 4).cuda(), torch.tensor([1, 99]).cuda()).cpu()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and f"at {marked('lookup')}" in done.stderr + done.stdout


SOURCE = """
import torch
{blank}
def function(x, count):
    {name} = count.item()
    torch._check({name} >= 0)
    torch._check({name} <= 9, lambda: {message!r})
    return x.new_empty({name})
"""


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"cpp_wrapper": True}, marks=pytest.mark.thorough)]
)
def test_compile_has_the_message_and_caches_keep_programs_apart(options, device, tmp_path, raised):
    def failure(blank="", name="n", message=TEXT):
        torch._dynamo.reset()
        source = SOURCE.format(blank=blank, name=name, message=message)
        (file := tmp_path / "model.py").write_text(source, encoding="utf-8")
        exec(compile(source, str(file), "exec"), namespace := {"__name__": "model"})
        compiled = torch.compile(namespace["function"], fullgraph=True, options=options)
        assert len(compiled(torch.ones(2, device=device), torch.tensor([3]))) == 3
        return raised(compiled, torch.ones(2, device=device), torch.tensor([12]))

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        first = failure()
        assert first.startswith(f"{TEXT}\n  at model.py:7\n")
        assert "\n  n = 12" in first
        if not options:
            hits = counters["inductor"]["fxgraph_cache_hit"]
            assert failure() == first
            assert counters["inductor"]["fxgraph_cache_hit"] > hits
            assert failure(message="another").startswith("another\n")
            assert "at model.py:8\n" in failure(blank="\n")
            assert "\n  size = 12" in failure(name="size")


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compiled_module_of_a_program_keeps_its_message(backend, raised, marked):
    def function(count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n != 7, lambda: "not seven")  # seven
        return torch.empty(n)

    torch._dynamo.reset()
    module = export(Net(function), (torch.tensor([3]),)).module()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for target in (module, function):
            compiled = torch.compile(target, backend=backend, fullgraph=True)
            compiled(torch.tensor([3]))
            assert f"not seven\n  at {marked('seven')}" in raised(compiled, torch.tensor([7]))


STEPS = (
    lambda x: x[:, :, 1:],
    lambda x: x[:, :, ::2].reshape(x.shape[0], -1, 1),
    lambda x: x.transpose(1, 2).contiguous(),
    lambda x: x.flatten(1).unsqueeze(1),
    lambda x: torch.cat([x, x], 2),
    lambda x: x @ x.transpose(1, 2),
    lambda x: x.softmax(2) + x.sum(1, keepdim=True),
    lambda x: nn.functional.conv1d(x.flatten(1)[:, None], torch.ones(2, 1, 1)),
)


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 18, 21])
def test_guards_that_choose_a_layout_are_not_essential(seed):
    """These programs suit any size, so AOTInductor must get no test that an input could fail."""
    steps = random.Random(seed).choices(STEPS, k=3)
    model = Net(lambda x: functools.reduce(lambda value, step: step(value), steps, x))
    shapes = (({0: Dim.AUTO, 2: Dim.AUTO},),)
    program = export(model, (torch.ones(5, 3, 12),), dynamic_shapes=shapes, strict=seed % 2 == 1)
    placeholders = Inputs(program.run_decompositions().graph.find_nodes(op="placeholder")[-1:])
    guards = [guard.condition for guard in placeholders.guards() if guard.essential]
    for shape in itertools.product((1, 2, 17), (3,), (4, 5, 7, 12, 40)):
        assert model(torch.ones(shape)).shape[0] == shape[0]
        sizes = {symbol: shape[dim] for symbol, (_, dim) in placeholders.sizes.items()}
        assert not [guard for guard in guards if is_false(guard, sizes)]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x[::2] + x[1::2], 9),
        (lambda x: x.view(2, x.shape[0] // 2), 9),
        (lambda x: x[5], 5),
        (lambda x: x.narrow(0, 1, 6), 6),
        (lambda x: x.split(3)[-1], 11),
        (lambda x: nn.functional.pad(x[None, None], (4, 4), mode="circular"), 3),
        (lambda x: x[::4].squeeze(), 3),
        (lambda x: x if x.shape[0] // 4 > 1 else -x, 7),
    ],
)
def test_guards_that_decide_a_result_are_essential(function, size, strict):
    shapes = (({0: Dim.AUTO},),)
    program = export(Net(function), (torch.ones(8),), dynamic_shapes=shapes, strict=strict)
    guards = Inputs(program.graph.find_nodes(op="placeholder")).guards()
    essential = [guard.condition for guard in guards if guard.essential]
    assert any(is_false(each, dict.fromkeys(each.free_symbols, size)) for each in essential)
