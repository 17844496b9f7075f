"""`compare` on what `torch.compile` really runs. The faults are planted in real compiler stages."""

import copy
import dataclasses
import random
import runpy
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from debug_handle_match import BackendError, InputError, backends, compare
from torch import nn
from torch._inductor import decomposition, lowering
from torch.utils.checkpoint import checkpoint

aten = torch.ops.aten


def doubling(name, lowered):
    """An op that doubles, and whose lowering is `lowered`."""

    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    op = torch.library.custom_op(f"match_tests::{name}", double, mutates_args=())
    op.register_fake(torch.empty_like)
    packet = getattr(torch.ops.match_tests, name)
    lowering.register_lowering(packet)(lowered)
    return packet.default


twice = doubling("twice", lambda x: lowering.mul(x, 2.01))
thrice = doubling("thrice", lambda x: lowering.mul(x, 3))
refused = doubling("refused", lambda x: 1 / 0)
aliasing = doubling("aliasing", lambda x: x)
unsigned = doubling("unsigned", lambda x: lowering.mul(lowering.abs(x), 2))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return thrice(gradient)


class Block(nn.Module):
    def forward(self, x):
        return Double.apply(x)


def subtract_instead(graph):
    for add in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if add.args[0].target == aten.mul.Tensor and len(add.args[0].users) == 1:
            add.target = aten.sub.Tensor


def fails(report, path):
    """Whether the report's script fails in its comparison."""
    report.reproduce(path)
    try:
        runpy.run_path(str(path))
    except AssertionError as error:
        return "not close" in str(error) or "not equal" in str(error)
    finally:
        torch.compiler.reset()
    return False


def test_a_function_with_a_graph_break(device, tmp_path):
    def f(x):
        y = x.sin()
        if y.sum() > -99:
            y = y + 1
        z = twice(y)
        return z.tanh()

    report = compare(f, (torch.randn(4, 8, device=device),), backend="inductor")
    (row,) = report.culprits
    assert (row.place.code, row.phase, row.stage) == ("z = twice(y)", "forward", "codegen")
    assert [row.nodes[0] for row in report.rows] == ["sin", "sum", "gt", "add", "twice", "tanh"]
    assert 1e-4 < report.output_error < 1e-2 and "Not checked: Gradients" in str(report)
    (given,) = row.operands.inputs.values()
    torch.testing.assert_close(
        (row.operands.expected, row.operands.actual), (given * 2, given * 2.01)
    )
    assert fails(report, tmp_path / "bug.py")


@pytest.mark.parametrize("half", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_backward_of_an_autograd_function(device, half, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), Block(), nn.Linear(8, 2)).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=half):
        report = compare(model, (torch.randn(4, 8, device=device),), backend="inductor")
    (row,) = report.culprits
    assert (row.phase, row.module, row.stage) == ("backward", "1", "codegen"), report
    assert "return thrice(gradient)" in [place.code for place in row.places]
    assert ("inductor is further from it than eager" in str(report)) == half
    assert fails(report, tmp_path / "bug.py")


@pytest.mark.thorough
def test_a_tie_that_drops_a_gradient_is_no_rounding(device):
    """Whether backward recomputes other bits depends on the kernels, so the truth is measured."""

    def f(rise, run):
        return torch.atan2(rise, run).amin(-1).sum()

    args = torch.randn(12, 3, device=device, requires_grad=True), torch.randn(12, 3, device=device)
    report = compare(f, args, backend="inductor")
    got, want = (torch.autograd.grad(g(*args), args[0])[0] for g in (torch.compile(f), f))
    assert bool(report.culprits) != got.allclose(want, atol=1e-4), report
    assert all(row.phase == "backward" and "amin_backward" in row.nodes for row in report.culprits)


@pytest.mark.parametrize("half", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_healthy_training_step_is_clean_and_changes_nothing(device, half):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1))
    optimizer, losses = torch.optim.SGD(model.to(device).parameters(), 0.1, 0.9), []

    def step(x):
        with torch.autocast(device, torch.bfloat16, enabled=half):
            loss = F.mse_loss(model(x.mul_(2)).float(), torch.ones(32, 16, device=device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    def state():
        seeds = torch.get_rng_state(), getattr(torch, device).get_rng_state() if x.is_cuda else 0
        grads = [weight.grad for weight in model.parameters()]
        return copy.deepcopy((x, model.state_dict(), optimizer.state_dict(), grads, losses, seeds))

    step(x := torch.randn(32, 8, device=device))
    before = state()
    report = compare(step, (x,), backend="inductor", isolate=half)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert not report.culprits and report.output_error < (0.05 if half else 1e-4), report
    assert {(row.phase, row.module) for row in report.rows} >= {("forward", "1"), ("backward", "1")}
    assert any(row.place.filename.endswith("sgd.py") for row in report.rows), report.table(None)
    assert (report.float64_errors is not None) == half
    with pytest.raises(InputError, match="no culprit"):
        report.reproduce("never.py")


def test_tracing_takes_another_branch(net, tmp_path):
    def f(m, x):
        same = x.add(x) if torch.compiler.is_compiling() else (x * 3 - x)
        scaled = same.sin() * (1.5 if torch.compiler.is_compiling() else 1.0)
        return m[0](scaled)

    model = net(f, nn.Linear(8, 2))
    for backend, stage in (("eager", "export"), ("inductor", "dynamo")):
        report = compare(model, (torch.randn(8),), backend=backend)
        (row,) = report.culprits
        assert (row.stage, row.place.code[:6]) == (stage, "scaled") and report.output_error > 0.01
    assert fails(report, tmp_path / "bug.py")


def test_a_stale_constant_needs_two_calls(tmp_path):
    settings = {"scale": 2.0}

    @torch.compiler.assume_constant_result
    def scale():
        return settings["scale"]

    def f(x):
        return x.sin() * scale()

    def change():
        settings["scale"] = 3.0

    x = torch.randn(8)
    report = compare(f, calls=[(x,), change, {"x": x}], backend="inductor")
    (row,) = report.culprits
    assert (row.stage, row.op) == ("dynamo", "aten.mul.Tensor") and "of call 2" in row.detail
    assert settings == {"scale": 2.0}


@pytest.mark.thorough
def test_a_fault_that_needs_the_state_of_an_earlier_call():
    total = torch.zeros(8)

    def f(x):
        result = twice(total)  # It is right for zeros.
        total.add_(x)
        return result

    report = compare(f, calls=[(torch.ones(8),)] * 2, backend="inductor")
    assert [row.nodes for row in report.culprits] == [("twice",)] and not total.any()


def test_a_fault_in_a_pass_and_its_script(tmp_path):
    def f(x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x.sigmoid() * x + x).tanh()  # \x1b[2J """

    compiled = torch.compile(f, options={"post_grad_custom_post_pass": subtract_instead})
    report = compare(compiled, (torch.randn(256, 256),), backend="inductor")
    assert [(row.nodes, row.stage) for row in report.culprits] == [
        (("mul", "add"), "inductor_pass")
    ]
    with torch._inductor.config.patch(post_grad_custom_post_pass=subtract_instead):
        assert fails(report, tmp_path / "bug.py")
    assert not fails(report, tmp_path / "bug.py")
    assert (tmp_path / "bug.py").stat().st_size < 3000 and len(list(tmp_path.iterdir())) == 1


@pytest.mark.thorough
def test_a_fault_in_a_decomposition(monkeypatch):
    table = decomposition.select_decomp_table()
    monkeypatch.setitem(table, aten.softplus_backward.default, lambda grad, *_: grad * 1)
    with torch._inductor.config.patch(force_disable_caches=True):
        x = torch.randn(8, requires_grad=True)
        report = compare(lambda x: F.softplus(x.cos()), (x,), backend="inductor")
    (row,) = report.culprits
    assert (row.op, row.stage) == ("aten.softplus_backward.default", "decomposition")


@pytest.mark.thorough
def test_control_flow_that_closes_over_weights():
    layer = nn.Linear(4, 4)

    def f(x):
        return torch.cond(x.sum() > -99, lambda x: layer(x), lambda x: x @ layer.weight, (x,))

    assert not compare(f, (torch.randn(2, 4),), backend="inductor").culprits


def test_an_op_that_the_compiler_raises_on():
    report = compare(lambda x: refused(x.t()).t(), (torch.randn(4, 4),), backend="inductor")
    (row,) = report.culprits
    assert "refused" in row.nodes and "ZeroDivisionError" in row.detail and row.stage == "codegen"


def test_a_compiler_that_fails_on_anything_blames_no_op():
    backend = backends.Inductor(options={"post_grad_custom_post_pass": lambda graph: 1 / 0})
    with pytest.raises(BackendError, match="ZeroDivisionError"):
        compare(torch.nn.Tanh(), (torch.ones(2),), backend=backend)


def test_what_dynamo_refuses_has_its_line():
    def f(x):
        print(end="")
        return x

    report = compare(f, (torch.ones(2),), backend=backends.Inductor(fullgraph=True))
    assert [(row.stage, row.place.code) for row in report.culprits] == [("dynamo", 'print(end="")')]


def test_an_illegal_access_on_a_gpu_is_survived():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def past_the_end(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            if [user.target for user in node.users] == [torch.ops.aten.index.Tensor]:
                node.update_arg(1, 10**9)

    def f(x, rows):
        return x.sin()[rows + 1].cos()

    backend = backends.Inductor(options={"post_grad_custom_post_pass": past_the_end})
    args = torch.randn(8, 4, device="cuda"), torch.arange(4, device="cuda")
    (row,) = compare(f, args, backend=backend).culprits
    assert "getitem" in row.nodes and "crashed" in row.detail
    assert f(*args).isfinite().all()


@pytest.mark.thorough
def test_a_script_needs_only_torch(tmp_path):
    def f(x):
        return x * (3 if torch.compiler.is_compiling() else 2)

    compare(f, (torch.ones(2),), backend="inductor").reproduce(tmp_path / "bug.py")
    without = (
        "import sys, runpy; sys.modules['debug_handle_match'] = None; runpy.run_path('bug.py')"
    )
    done = subprocess.run([sys.executable, "-c", without], cwd=tmp_path, capture_output=True)
    assert b"Mismatched elements: 2 / 2" in done.stderr


STEPS = [
    lambda a, b: a.tanh(),
    lambda a, b: a.relu() + b,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a.softmax(-1),
    lambda a, b: a - a.amax(0),
    lambda a, b: F.layer_norm(a, (16,)),
    lambda a, b: a.t().clone().add_(b),
]


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(2))
def test_a_wrong_gradient_in_a_random_graph_is_the_only_culprit(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(STEPS), rng.randrange(n + 1)) for n in range(6)]
    steps[rng.randrange(6)] = lambda a, b: Double.apply(a), 0

    def f(x):
        values = [x]
        for step, other in steps:
            values.append(step(values[-1], values[other]))
        return values[-1]

    x = torch.randn(16, 16, dtype=[torch.float32, torch.bfloat16][seed], requires_grad=True)
    report = compare(f, (x,), backend="inductor")
    assert [row.nodes for row in report.culprits] == [("autograd_function_apply_backward",)], report


def check(function, *args, **options):
    return compare(function, args or None, backend="inductor", **options)


def pick(x):
    """A view, which needs no kernel. Tracing takes another one."""
    return x[1] if torch.compiler.is_compiling() else x[0]


@dataclasses.dataclass(slots=True)
class Box:
    value: object


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self._cache, self._steps, self.log, self.array = None, 0, [], np.zeros(4, "f")

    def private_tensor(self, x):
        self._cache = pick(x)

    def private_count(self, x):
        self._steps += not torch.compiler.is_compiling()

    def compiled_count(self, x):
        self._steps += torch.compiler.is_compiling()

    def appended_number(self, x):
        self.log.append(2.0 if torch.compiler.is_compiling() else 1.0)

    def other_dtype(self, x):
        self._cache = x.double() if torch.compiler.is_compiling() else x

    def written_array(self, x):
        self.array[:] = pick(x).numpy()

    def slotted_output(self, x):
        return Box(pick(x))

    def string(self, x):
        return x.t(), "cat" if torch.compiler.is_compiling() else "dog"

    def shared_memory(self, x):
        return x.t() if torch.compiler.is_compiling() else x.t().clone()


@pytest.mark.parametrize(
    ("method", "wrong"),
    [
        ("private_tensor", "_cache"),
        ("private_count", "_steps"),
        ("compiled_count", "_steps"),
        ("appended_number", "log[0]"),
        pytest.param("other_dtype", "_cache", marks=pytest.mark.thorough),
        pytest.param("written_array", "array", marks=pytest.mark.thorough),
        ("slotted_output", "output.value"),
        ("string", "output[1]"),
        ("shared_memory", "output"),
    ],
)
def test_a_wrong_result_is_found_and_its_script_fails(method, wrong, tmp_path):
    report = check(getattr(Keeper(), method), torch.randn(2, 4))
    (row,) = report.culprits
    assert f"{wrong} is wrong" in row.detail
    report.reproduce(path := tmp_path / "bug.py")
    with pytest.raises(AssertionError):
        exec(path.read_text(), {})
    exec(path.read_text().replace("torch.compiler.is_compiling()", "False"), {})


def test_state_that_a_later_call_writes_over():
    box = Box(None)

    def f(x):
        box.value = pick(x)

    report = check(f, calls=[(torch.randn(2, 4),), (torch.ones(2, 4),)], isolate=False)
    assert "box.value after call 0 is wrong" in report.culprits[0].detail and box.value is None


@pytest.mark.thorough
def test_gradients_are_checked_after_autograd_grad():
    weight = torch.randn(4, requires_grad=True)

    def f(x):
        loss = x.sin().sum()
        (slope,) = torch.compiler.disable(torch.autograd.grad)(loss, x)
        return loss, slope * (weight.detach() if torch.compiler.is_compiling() else weight)

    (row,) = check(f, torch.randn(4, requires_grad=True)).culprits
    assert "the gradient of weight is wrong" in row.detail


@pytest.mark.thorough
def test_small_elements_do_not_hide_behind_large_ones():
    def f(x):
        return x.exp() + (1e-3 if torch.compiler.is_compiling() else 0)

    assert check(f, torch.linspace(-9, 6, 16)).culprits


@pytest.mark.thorough
def test_a_lowering_that_returns_its_input():
    (row,) = check(lambda x: aliasing(x), torch.zeros(4)).culprits
    assert row.nodes == ("aliasing",) and "shares memory" in row.detail


def test_what_cannot_be_judged_is_refused():
    data = iter(torch.randn(99, 4))
    with pytest.raises(InputError, match="the iterator data"):
        check(lambda x: x + next(data), torch.ones(4))
    with pytest.raises(InputError, match="backend eager"):
        check(torch.compile(lambda x: x.t(), backend="eager"), torch.ones(4))


def test_a_healthy_method_that_is_compiled_times_itself_and_repeats_a_tensor():
    class Timed:
        @torch.compile
        def step(self, x):
            start = time.perf_counter()
            self.seconds = time.perf_counter() - start
            y = x.t()
            return y, (y.view_as(y) if torch.compiler.is_compiling() else y)

    report = check(Timed().step, torch.randn(2, 4))
    assert not report.culprits and report.output_error == 0
    assert any(line.startswith("seconds") for line in report.unchecked)


def test_numpy_draws_the_same_numbers_on_both_sides():
    report = check(lambda x: (x.t(), torch.from_numpy(np.random.rand(4))), torch.ones(2))
    assert not report.culprits and "numpy.random" in str(report)


@pytest.mark.thorough
def test_a_checkpoint_with_dropout_is_not_blamed_for_another_fault():
    def f(x):
        y = checkpoint(lambda a: F.dropout(a.sin()) * a, x, use_reentrant=False)
        torch._dynamo.graph_break()
        return twice(y.detach()), y

    report = check(f, torch.randn(16, requires_grad=True))
    assert [(row.nodes[-1], row.stage) for row in report.culprits] == [("twice", "codegen")]


@pytest.mark.thorough
def test_layers_that_share_a_graph():
    class Layer(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return unsigned(x) - 5

    report = check(nn.Sequential(Layer(), Layer()), torch.rand(8))
    assert [row.module for row in report.culprits] == ["1"] and not report.notes


@pytest.mark.thorough
def test_a_module_that_is_compiled_in_place(net):
    model = net(lambda m, x: x.sigmoid() * x + x)
    model.compile(options={"post_grad_custom_post_pass": subtract_instead})
    (row,) = check(model, torch.randn(8)).culprits
    assert (row.nodes, row.stage) == (("mul", "add"), "inductor_pass")


@pytest.mark.thorough
def test_the_script_of_a_step_that_clears_its_gradients(tmp_path):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        (model(x).sum() * (2 if torch.compiler.is_compiling() else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert fails(check(step, torch.randn(2, 4)), tmp_path / "bug.py")


def test_a_script_that_would_pass_is_refused(tmp_path):
    def f(x):
        return x[int(torch.compiler.is_compiling() and "quoted" not in globals()["__name__"])]

    with pytest.raises(InputError, match="does not show in a script"):
        check(f, torch.randn(2, 4)).reproduce(tmp_path / "bug.py")


@pytest.mark.thorough
def test_a_script_for_the_second_culprit_names_a_global_pass(tmp_path):
    def f(x):
        return twice(x), x.sin() * (2 if torch.compiler.is_compiling() else 1)

    with torch._inductor.config.patch(post_grad_custom_post_pass=subtract_instead):
        assert fails(check(f, torch.randn(8)), path := tmp_path / "bug.py")
    assert "post_grad_custom_post_pass" in path.read_text()
