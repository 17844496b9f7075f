"""`checked()` around whole programs. PYTEST_DONT_REWRITE"""

import copy
import dataclasses
import gc
import math
import pickle
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from inductor_device_assert import DeviceAssertionError, checked, deferred
from torch import nn, optim
from torch._dynamo.utils import counters
from torch.utils.checkpoint import CheckpointFunction, checkpoint

pytestmark = pytest.mark.native

T = torch.tensor


def failure(action, *block_args, **options):
    with pytest.raises(DeviceAssertionError) as raised, checked(*block_args, **options):
        action()
    return raised.value


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(9, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, ids, scale):
        return self.head(self.norm(self.embed(ids) * scale))


def batches(device, count=8):
    ids, labels = torch.randint(9, (count, 4), device=device), torch.randint(3, (count, 4))
    return list(zip(ids, torch.ones(count, 4, 1, device=device), labels.to(device), strict=True))


def train(model, optimizer, batches, accumulate=1):
    for number, (ids, scale, labels) in enumerate(batches, 1):
        F.cross_entropy(model(ids, scale), labels).backward()
        if number % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("way", ["eager", "compiled", "reduce-overhead"])
def test_skipping_bad_steps_equals_leaving_them_out(device, way, fused, accumulate):
    if way == "reduce-overhead" and (device == "cpu" or accumulate > 1):
        pytest.skip("CUDA graphs need a GPU, and overwrite the gradients")
    start, data = Net().to(device), batches(device, 8 * accumulate)
    bad = {0: (1, math.nan), 3: (0, 99), 4: (2, 7), 7: (1, math.inf)}
    for step, (part, value) in bad.items():
        data[step * accumulate][part][2] = value

    def run(data):
        model, errors = copy.deepcopy(start), []
        optimizer = optim.AdamW(model.parameters(), 0.01, fused=fused)
        mode = way if way == "reduce-overhead" else None
        with checked(model, on_failure=errors.append):
            if device == "cuda":
                torch.cuda._sleep(10**8)
            compiled = model if way == "eager" else torch.compile(model, mode=mode)
            train(compiled, optimizer, data, accumulate)
        return errors, (model.state_dict(), optimizer.state_dict()["state"])

    errors, got = run(data)
    none, want = run([batch for n, batch in enumerate(data) if n // accumulate not in bad])
    assert not none
    assert [(e.step, e.index[0], e.module, str(e)[:23]) for e in errors] == [
        (0, 2, None, "input `scale` holds a N"),
        (3, 2, "embed", "index 99 is out of rang"),
        (4, 2, None, "index 7 is out of range"),
        (7, 2, None, "input `scale` holds an "),
    ]
    close = 0 if device == "cpu" else 1e-4  # A GPU adds up an embedding's gradient in any order.
    torch.testing.assert_close(got, want, rtol=close, atol=close)


@pytest.mark.parametrize("fused", [False, True])
def test_with_no_handler_it_raises_and_the_model_is_as_before_that_step(device, fused):
    model, data = Net().to(device), batches(device)
    twin = copy.deepcopy(model)
    data[3][1][0] = math.nan
    optimizer = optim.SGD(model.parameters(), 0.1, fused=fused)

    def run():
        train(model, optimizer, data[:2])
        if device == "cuda":
            torch.cuda._sleep(10**9)
        train(model, optimizer, data[2:])

    error = failure(run)
    train(twin, optim.SGD(twin.parameters(), 0.1), data[:3])
    assert error.step == 3 and "in step 3" in "".join(error.__notes__)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_hundred_failed_steps_in_a_row_raise(device):
    model, errors = Net().to(device), []
    data = [(ids, scale * math.nan, labels) for ids, scale, labels in batches(device, 120)]
    optimizer = optim.SGD(model.parameters(), 0.1)
    error = failure(partial(train, model, optimizer, data), on_failure=errors.append)
    assert (len(errors), error.step) == (99, 99) and "in a row" in error.__notes__[-1]


def test_one_backward_pass_for_two_optimizers(device):
    model, errors = Net().to(device), []
    optimizers = [optim.SGD(part.parameters(), 0.1) for part in (model.embed, model.head)]
    before = copy.deepcopy(model.state_dict())
    ((ids, scale, labels),) = batches(device, 1)
    with checked(on_failure=errors.append):
        F.cross_entropy(model(ids, scale), labels + 3).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert len(errors) == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_second_optimizers_bad_gradient_stops_the_first_too(device):
    model, errors = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]).to(device), []
    optimizers = [optim.SGD(part.parameters(), 0.1) for part in model]
    x = torch.ones(2, device=device)
    with checked(model, on_failure=errors.append):
        for second in [x, x * math.nan]:
            before = copy.deepcopy(model.state_dict())
            (model[0](x) + model[1](second)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
    assert [(e.step, e.module, str(e)) for e in errors] == [(1, "1", "input `input` holds a NaN")]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_loop_with_no_optimizer_is_checked_too(device):
    model = nn.Linear(2, 2).to(device)
    with pytest.raises(DeviceAssertionError, match="input `input`"), checked():
        for value in [1, math.nan, 1]:
            model(torch.full((2,), value + 0.0, device=device)).sum().backward()
            model.zero_grad()


def with_a_sparse_buffer(model, x):
    model.register_buffer("edges", torch.eye(3).to_sparse())
    return model(x)


def with_an_argument_that_contains_itself(model, x):
    options = {}
    options["all"] = options
    model.forward = lambda x, options: model[0](x)
    return model(x, options)


HEALTHY = {
    "TorchScript": lambda model, x: torch.jit.script(model)(x),
    "jit.trace": lambda model, x: torch.jit.trace(model, x)(x),
    "vmap": lambda model, x: torch.no_grad()(torch.vmap(model[0]))(x),
    "batched gradients": partial(torch.autograd.functional.jacobian, vectorize=True),
    "Module.compile": lambda model, x: (model.compile(), torch.no_grad()(model)(x))[1],
    "a sparse buffer": with_a_sparse_buffer,
    "a cycle": with_an_argument_that_contains_itself,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_is_unchanged(name):
    if name in ("TorchScript", "jit.trace") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(3, 2)
    want = HEALTHY[name](copy.deepcopy(model), x)
    with checked():
        torch.testing.assert_close(HEALTHY[name](model, x), want)


def test_a_module_that_compiles_itself_and_returns_a_dataclass():
    @dataclasses.dataclass
    class Output:
        y: torch.Tensor

    model = nn.Sequential(nn.Linear(2, 2))
    model.register_forward_hook(lambda module, args, y: Output(y))
    model.compile(backend="eager")
    error = failure(torch.no_grad()(lambda: model(T([1, math.nan]))))
    assert (str(error), error.module) == ("input `input` holds a NaN", "0")


def test_an_eager_index_error_can_still_be_caught_as_one():
    with checked(), pytest.raises(IndexError) as raised:
        torch.ones(3)[T([5])]
    assert pickle.loads(pickle.dumps(raised.value)).values == {"index": 5, "size": 3}


def test_blocks_come_and_go_while_another_thread_indexes():
    w, done = torch.ones(3, 2, requires_grad=True), threading.Event()

    def index():
        while not done.is_set():
            F.embedding(T([1]), w).sum().backward()

    with checked():
        worker = ThreadPoolExecutor(1).submit(index)
    for _ in range(100):
        with checked():
            pass
    done.set()
    worker.result()


def test_a_loss_module_is_traced_with_the_model(device):
    class Loss(nn.Module):
        def forward(self, logits):
            return (logits - logits.detach()).square().sum().sqrt()

    model, ((ids, scale, _),) = Net().to(device), batches(device, 1)
    error = failure(lambda: Loss()(model(ids, scale).view(-1)).backward())
    assert str(error).startswith("the gradient of sqrt is an infinity")


def test_a_nan_from_a_loss_in_plain_code_says_what_is_known(device):
    model, ((ids, scale, _),) = Net().to(device), batches(device, 1)
    error = failure(lambda: (model(ids, scale) - 99).sqrt().sum().backward())
    assert str(error) == "the gradient of `embed.weight` is not finite"
    assert "after the model had returned" in "".join(error.__notes__)


LOOKUPS = {
    "embedding": (lambda x, i: F.embedding(i, x), 6),
    "embedding with max_norm": (
        lambda x, i: F.embedding(i, x.detach().clone(), max_norm=9) * x[0],
        6,
    ),
    "embedding_bag": (lambda x, i: F.embedding_bag(i.view(2, 2), x), 6),
    "indexing": (lambda x, i: x[:, i], 9),
    "assignment": (lambda x, i: (y := x * 1, y.__setitem__(i, 0))[0], 6),
    "index_select": (lambda x, i: x.index_select(0, i.int()), 6),
    "gather": (lambda x, i: x.gather(1, i.expand(6, -1)), 9),
    "scatter": (lambda x, i: x.scatter(0, i[:, None], 1.0), 6),
    "scatter_add_": (lambda x, i: x.clone().scatter_add_(1, i[None], x[:1, :4]), 9),
    "index_add": (lambda x, i: x.index_add(0, i, x[:4]), 6),
    "with out": (lambda x, i: torch.index_select(x.detach(), 0, i, out=x.new_empty(4, 9)), 6),
    "multilabel": (lambda x, i: F.multilabel_margin_loss(x[0], F.pad(i, (0, 5), value=-1)), 9),
    "take": (lambda x, i: x.take(i), 54),
    "cross_entropy": (lambda x, i: F.cross_entropy(x[:4], i, label_smoothing=0.1), 9),
    "a loss for images": (lambda x, i: F.nll_loss(x[:4, :, None, None], i[:, None, None]), 9),
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_eager_index(device, name, mode):
    lookup, size = LOOKUPS[name]
    x, good = torch.rand(6, 9, device=device, requires_grad=True), T([0, 5, 2, 1], device=device)

    def run(ids):
        with mode():
            result = lookup(x, ids)
        return result, result.requires_grad and torch.autograd.grad(result.sum(), x)

    want = run(good)
    for value in (size, -size - 1, 10**9):
        error = failure(partial(run, torch.where(good == 2, value, good)))
        assert (error.values, error.filename) == ({"index": value, "size": size}, __file__)
    with checked():
        torch.testing.assert_close(run(good), want)


SAMPLES = {
    "bernoulli": lambda p: torch.bernoulli(p * 2),
    "multinomial": lambda p: torch.multinomial(0.6 - p, 1),
    "poisson": lambda p: torch.poisson(0.6 - p),
    "binary_cross_entropy": lambda p: F.binary_cross_entropy(p * 2, p),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("compile", [lambda f: f, torch.compile])
def test_a_probability_out_of_range(device, name, compile):
    sample = compile(SAMPLES[name])
    error = failure(lambda: sample(T([0.1, 0.9], device=device)))
    assert str(error).startswith(f"{name} was given") and error.index == (1,)
    with checked():
        assert sample(T([0.1, 0.4], device=device)).isfinite().all()


def test_other_errors_stay_as_they_are():
    with checked(), pytest.raises(IndexError, match="Dimension out of range"):
        torch.ones(3).gather(5, T([0]))
    with pytest.raises(IndexError, match="index out of range in self"):
        F.embedding(T([9]), torch.ones(3, 3))
    assert nn.Module._compiled_call_impl is None


def test_code_that_is_compiled_after_a_block_gets_its_gradients():
    w, ids = torch.ones(3, 2, requires_grad=True), T([1])
    torch.ops.aten.embedding.default._dispatch_cache.clear()  # As in a new process.
    for block in (checked, nullcontext):
        torch._dynamo.reset()
        with block(), torch.compiler.config.patch(force_disable_caches=True):
            result = torch.compile(lambda: F.embedding(ids, w) + w[ids])()
            assert torch.autograd.grad(result.sum(), w)[0].tolist() == [[0, 0], [2, 2], [0, 0]]


def test_a_call_with_no_gradient_raises_by_itself(device):
    model, ((ids, scale, _),) = Net().to(device).eval(), batches(device, 1)
    for function in (model, torch.compile(model)):
        with checked(on_failure=pytest.fail), torch.no_grad():
            for args in [(ids + 9, scale), (ids, scale * math.nan)]:
                with pytest.raises(DeviceAssertionError):
                    function(*args)
                assert function(ids, scale).isfinite().all()


def test_code_is_checked_only_inside_the_block():
    compiled, x = torch.compile(lambda x: x.log(), fullgraph=True), -torch.ones(3)
    counters.clear()
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):
            assert compiled(x).isnan().all()
            assert "log" in str(failure(partial(compiled, x)))
    assert counters["stats"]["unique_graphs"] == 2


def test_a_nan_that_is_discarded_after_a_graph_break(device):
    @torch.compile
    def program(w):
        y = (w.detach() - 5).log()
        z = w * 2
        torch._dynamo.graph_break()
        return y.nan_to_num() + z

    for requires_grad in (False, True):
        w = torch.ones(3, device=device, requires_grad=requires_grad)
        with checked():
            result = program(w)
        assert result.tolist() == [2] * 3


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("where", ["block", "backend"])
def test_a_scaler_may_overflow_but_not_hide_a_nan(device, fused, where):
    backend = "inductor" if where == "block" else "inductor_checked"
    norm = torch.compile(lambda w: w.half().square().sum().float().sqrt(), backend=backend)

    def run(value):
        w = nn.Parameter(torch.full((3,), value, device=device))
        optimizer, scaler = optim.SGD([w], 1e-3, fused=fused), torch.amp.GradScaler(device, 2.0**20)
        with checked() if where == "block" else deferred():
            for _ in range(60):
                optimizer.zero_grad()
                scaler.scale(norm(w)).backward()
                scaler.step(optimizer)
                scaler.update()
                w.sum().item()
        return scaler.get_scale(), w[0].item()

    scale, weight = run(1.0)
    assert 1 < scale <= 2**20 and weight < 1
    with pytest.raises(DeviceAssertionError, match="the gradient of sqrt"):
        run(0.0)


@pytest.mark.parametrize("fused", [False, True])
def test_one_scaler_for_two_optimizers_may_overflow(device, fused):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(device)
    optimizers = [optim.Adam(part.parameters(), fused=fused) for part in model]
    scaler = torch.amp.GradScaler(device, 2.0**24)
    with checked():
        for _ in range(12):
            model.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = model(torch.ones(4, device=device)).float().sum()
            scaler.scale(loss).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2**16 and optimizers[0].state


def test_a_saved_failure_fails_again_in_a_new_process(device, tmp_path):
    model, data, errors = Net().to(device), batches(device, 3), []
    data[0][1][1], data[2][0][3] = math.inf, 77
    with checked(on_failure=errors.append, save_to=tmp_path / "it's here"):
        train(model, optim.SGD(model.parameters(), 0.1), data)
    folders = sorted((tmp_path / "it's here").iterdir())
    assert [folder.name for folder in folders] == ["step-0", "step-2"]
    for folder, error, said in zip(folders, errors, ["holds an infinity", "77"], strict=True):
        assert str(folder / "repro.py") in error.__notes__[-1]
        done = subprocess.run([sys.executable, folder / "repro.py"], capture_output=True, text=True)
        assert done.returncode and said in done.stderr + done.stdout, done.stderr
    assert torch.equal(torch.load(folders[1] / "batch.pt")["ids"], data[2][0])
    assert "cpu" in torch.load(folders[0] / "random_state.pt")


def test_a_passing_step_keeps_no_batch(device):
    model, kept = Net().to(device), []
    optimizer = optim.SGD(model.parameters(), 0.1, fused=True)
    gc.disable()
    try:
        with checked():
            for ids, scale, labels in batches(device, 5):
                scale = scale.clone()
                kept.append(weakref.ref(scale))
                loss = F.cross_entropy(torch.compile(model)(ids, scale), labels)
                loss.backward()
                optimizer.step()
                loss.item()
                if len(kept) > 1:  # Dynamo keeps the first for a while.
                    assert sum(ref() is not None for ref in kept[1:]) <= 2
    finally:
        gc.enable()


def test_training_with_a_fused_optimizer_does_not_wait(gpu):
    model, data = Net().to(gpu), batches(gpu, 3)
    optimizer = optim.AdamW(model.parameters(), fused=True)
    for function in (model, torch.compile(model)):
        with checked():
            train(function, optimizer, data)
            torch.cuda._sleep(2 * 10**9)
            train(function, optimizer, data)
            assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"model": "net"}, "takes an nn.Module"),
        ({"checks": ["nans"]}, "unknown check 'nans'"),
        ({"model": Net(), "modules": ["embeds"]}, "no module matches 'embeds'"),
        ({"on_failure": "skip"}, "must be a function"),
        ({"group": True}, "takes a ProcessGroup"),
    ],
)
def test_a_mistake_in_the_arguments_is_an_error(options, text):
    with pytest.raises((TypeError, ValueError), match=text), checked(**options):
        pass


def test_the_whole_process_loses_no_failure_at_its_end(device, python):
    script = """
        import sys, torch

        class Norm(torch.nn.Linear):
            def forward(self, x):
                return (self.weight * x).square().sum().sqrt()

        model = torch.nn.Sequential(Norm(2, 2)).to(sys.argv[1])
        model(torch.zeros(2, device=sys.argv[1])).backward()
        print("at the end")
    """
    done = python(script, device, ok=False, INDUCTOR_DEVICE_ASSERT="checked")
    assert done.stdout == "at the end\n"
    assert "the gradient of sqrt" in done.stderr and "script.py:6 in 0" in done.stderr


def test_flex_attentions_mods(device):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, bias = torch.randn(1, 2, 128, 16, device=device), torch.randn(2, 8, device=device)
    causal = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device)

    def attend(q, bucket):
        def score_mod(score, b, h, i, j):
            return score + bias[h, bucket[i, j]]

        return flex_attention(q, q + 1, q * 2, score_mod, causal)

    compiled = torch.compile(attend, backend="inductor_checked")
    bucket = torch.zeros(128, 128, dtype=torch.long, device=device)
    want = compiled(q, bucket)
    bucket[7, 5] = 10**9
    with pytest.raises(DeviceAssertionError) as raised:
        compiled(q, bucket)
    assert (raised.value.values, raised.value.index[2:]) == ({"index": 10**9, "size": 8}, (7, 5))
    torch.testing.assert_close(compiled(q, bucket * 0), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_one_bad_element_is_found_in_a_gradient_of_any_size_and_layout(device, dtype):
    draw = random.Random(0)

    def gradient():
        rows, columns = draw.choice([(0, 3), (1, 1), (7, 5), (256, 128), (257, 131), (600, 300)])
        memory = torch.full((2 * rows * columns + 3,), math.nan, dtype=dtype, device=device)
        start, step = draw.choice([0, 0, 1, 2]), draw.choice([1, 1, 2])
        x = memory[start : start + step * rows * columns : step].view(rows, columns)
        return draw.choice([x, x.T]).fill_(torch.finfo(dtype).max)

    for _ in range(12):
        gradients = [gradient() for _ in range(draw.randint(1, 9))]
        model = nn.ParameterList(torch.zeros_like(x) for x in gradients)
        for weight, x in zip(model, gradients, strict=True):
            weight.grad = x
        optimizer = optim.SGD(model.parameters(), 0.0)
        with checked(model):
            optimizer.step()
        if (x := gradients[number := draw.randrange(len(gradients))]).numel():
            at = tuple(draw.choice([0, size - 1, draw.randrange(size)]) for size in x.shape)
            x[at] = draw.choice([math.nan, math.inf, -math.inf])
            assert f"`{number}` is not finite" in str(failure(optimizer.step, model))


@pytest.mark.parametrize("compile", [lambda f: f, torch.compile])
def test_a_row_with_nothing_to_draw(device, compile):
    sample, weights = compile(lambda p: torch.multinomial(p * 2, 1)), torch.eye(3, device=device)
    with checked():
        assert sample(weights).tolist() == [[0], [1], [2]]
    weights[1, 1] = 0
    for block in (nullcontext, deferred):
        with pytest.raises(DeviceAssertionError, match="all 0") as raised, block(), checked():
            sample(weights)
        assert raised.value.index == (1,)


class Policy(nn.Linear):
    def forward(self, x, wrap):
        mean = super().forward(x).mul(0).sub(1).log()
        return wrap(mean)


@pytest.mark.parametrize("inside", [False, True])
def test_a_distribution_that_refuses_a_nan_is_told_its_cause(device, inside):
    model, x = Policy(2, 2).to(device), torch.ones(2, device=device)
    normal = partial(torch.distributions.Normal, scale=1.0, validate_args=True)
    with pytest.raises(ValueError, match="Expected parameter loc") as raised, checked():
        optim.SGD(model.parameters()).step()
        model(x, normal) if inside else normal(model(x, torch.clone))
    (note,) = raised.value.__notes__
    assert "log produced a NaN" in note and ".sub(1).log()" in note


class Root(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * 0).sqrt()


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_cause_is_found_in_a_checkpoints_backward(device, reentrant):
    model = nn.Sequential(nn.Linear(2, 2), Root(2, 2)).to(device)
    model.forward = lambda x: checkpoint(model[1], model[0](x), use_reentrant=reentrant)
    error = failure(lambda: model(torch.ones(2, device=device)).sum().backward())
    assert str(error).startswith("the gradient of sqrt") and error.module == "1"
    assert "apply" not in vars(CheckpointFunction)


class Masked(nn.Sequential):
    def forward(self, x, keep):
        return self[1](self[0](x)).where(keep, 0)


class Log(nn.Module):
    def forward(self, x):
        return x + x.detach().log()


def test_a_layers_nan_counts_only_if_it_reaches_the_gradients(device):
    model = Masked(nn.Linear(2, 2), Log()).to(device)
    nn.init.eye_(model[0].weight), nn.init.zeros_(model[0].bias)
    model[1].compile()
    x, optimizer = T([1.0, -1], device=device), optim.SGD(model.parameters(), 0.0)

    def step(keep):
        model(x, T([True, keep], device=device)).square().sum().backward()
        optimizer.step()

    with checked():
        step(keep=False)
        step(keep=False)
    error = failure(partial(step, keep=True))
    assert (str(error), error.module) == ("log produced a NaN", "1")


@pytest.mark.parametrize("second", [False, True])
def test_a_fused_optimizers_failed_step_is_skipped_by_the_next_one_too(device, second):
    model, data, errors = Net().to(device), batches(device, 2), []
    first = optim.SGD(model.embed.parameters(), 0.1, fused=True)
    optimizers = [first, optim.SGD(model.head.parameters(), 0.1, fused=second)]
    data[1][0][0] = 99
    with checked(on_failure=errors.append):
        for ids, scale, labels in data:
            before = copy.deepcopy(model.state_dict())
            F.cross_entropy(model(ids, scale), labels).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert len(errors) == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_whole_step_in_a_cuda_graph(gpu):
    start, data = Net().to(gpu), batches(gpu, 6)
    data[2][1][0], data[4][0][1] = math.nan, 99

    def run(data):
        model, errors, graph = copy.deepcopy(start), [], torch.cuda.CUDAGraph()
        optimizer = optim.AdamW(model.parameters(), fused=True, capturable=True)
        static = [x.clone() for x in data[0]]
        with checked(model, on_failure=errors.append):
            with torch.cuda.stream(side := torch.cuda.Stream()):
                side.wait_stream(torch.cuda.default_stream())
                train(model, optimizer, [static] * 2)
            side.synchronize()
            with torch.cuda.graph(graph):
                F.cross_entropy(model(*static[:2]), static[2]).backward()
                optimizer.step()
            for batch in data:
                for x, new in zip(static, batch, strict=True):
                    x.copy_(new)
                graph.replay()
        return [(e.step, str(e)[:25]) for e in errors], model.state_dict()

    (errors, got), (none, want) = run(data), run([data[n] for n in (0, 1, 3, 5)])
    assert errors == [(4, "input `scale` holds a NaN"), (6, "index 99 is out of range ")], errors
    assert not none
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_a_compressed_sparse_gradient(device):
    weight = nn.Parameter(torch.eye(3, device=device).to_sparse_csr())
    weight.grad, optimizer = weight.detach().clone(), optim.SGD([weight], 0.1)
    with checked():
        optimizer.step()
    weight.grad.values()[1] = math.nan
    assert "is not finite" in str(failure(optimizer.step))


def test_the_second_run_is_in_the_mode_of_the_first(device):
    model = nn.Sequential(nn.Linear(2, 99), nn.Dropout(0.5), Log()).to(device)
    nn.init.zeros_(model[0].weight), nn.init.ones_(model[0].bias)

    def run():
        model(torch.ones(2, device=device)).square().sum().backward()
        model.eval()

    assert str(failure(run)).startswith("log produced an infinity") and not model[1].training


def test_a_nan_in_a_scaled_loss_is_not_put_down_to_the_hardware(device):
    model, scaler = nn.Linear(2, 2).to(device), torch.amp.GradScaler(device)
    x = torch.ones(2, device=device)
    error = failure(lambda: scaler.scale((model(x) - 9).sqrt().sum()).backward())
    assert "such as the loss" in "".join(error.__notes__)


@pytest.mark.parametrize("rows", [2, 300_000])
def test_logits_that_overflow_are_blamed_and_not_a_loss_in_plain_code(device, rows):
    model = nn.Sequential(nn.Linear(1, 4)).to(device)
    nn.init.constant_(model[0].weight, 1e30)
    x, labels = torch.ones(rows, 1, device=device), torch.zeros(rows, device=device).long()
    x[1] = 1e30
    error = failure(lambda: F.cross_entropy(model(x), labels).backward())
    assert (str(error), error.module, error.index) == ("linear overflowed float32", "0", (1, 0))
    error = failure(lambda: (-model(x.sign())).sqrt().sum().backward())
    assert "such as the loss" in "".join(error.__notes__)
