"""An assert protects what follows it, and the first to fail is raised. PYTEST_DONT_REWRITE"""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from inductor_device_assert import DeviceAssertionError, deferred
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

T, NAN = torch.tensor, float("nan")


def ones(*shape, last=1.0):
    x = torch.ones(*shape)
    x.view(-1)[-1] = last
    return x


def test_first_in_program_order_wins_though_it_runs_last(as_eager):
    def program(x):
        assert (x < 9).all(), "passes"
        assert ((x @ x)[:, -1] > 0).all(), "first"
        assert (x > 0).all(), "second"
        assert x[-1, -1] > 0, "third"
        return x * 2

    assert str(as_eager(program, (ones(4, 4),), (ones(4, 4, last=-9.0),))) == "first"


def test_first_wins_across_a_stop(as_eager):
    def program(x):
        assert (x < 9).all(), "passes"
        factor = torch.linalg.cholesky(x.abs() + 9 * torch.eye(4, device=x.device))
        assert (factor * x > -1).all(), "first"
        assert (x > 0).all(), "second"
        return factor

    assert str(as_eager(program, (ones(4, 4),), (ones(4, 4, last=-3.0),))) == "first"


def sgd(w, g):
    assert g.isfinite().all(), "bad gradient"
    w.sub_(0.1 * g)
    return w.sum()


def unrelated_write(w, g):
    assert (g @ g).mean().isfinite(), "bad loss"
    w.add_(1)


def moving_average(w, g):
    y = g * 2
    assert y.isfinite().all(), "bad activation"
    w.lerp_(y, 0.1)
    return y


def write_to_a_view(w, g):
    assert g.isfinite().all(), "bad gradient"
    w[2:5].T.mul_(g[:, :3] + 1)


def cache_update(w, g):
    assert g.isfinite().all(), "bad key"
    w[g[0, :2].long() + torch.arange(2, device=g.device)] = g[-2:] * 3
    return w @ g


def accumulate(w, g):
    assert g.isfinite().all(), "bad gradient"
    w.index_add_(0, g[0].long(), g)


def foreach(w, g):
    assert g.isfinite().all(), "bad gradient"
    torch._foreach_add_([w, g], [g, g], alpha=0.5)


def before_and_after(w, g):
    g.mul_(2)
    assert (g @ g).isfinite().all(), "bad gradient"
    w.add_(g)


@torch.library.custom_op("assert_tests::scale_", mutates_args=["w"])
def scale_(w: torch.Tensor, by: torch.Tensor) -> None:
    w.mul_(by + 1)


def custom_op(w, g):
    assert g.isfinite().all(), "bad gradient"
    scale_(w, g)


@pytest.mark.parametrize(
    "program",
    [
        sgd,
        unrelated_write,
        moving_average,
        write_to_a_view,
        cache_update,
        accumulate,
        foreach,
        before_and_after,
        custom_op,
    ],
)
def test_no_later_write_reaches_an_input(as_eager, program):
    as_eager(program, (ones(8, 8), ones(8, 8)), (ones(8, 8), ones(8, 8, last=NAN)))


def test_a_write_stays_protected_when_its_loop_is_reshaped_to_fuse(as_eager):
    def program(w, x, i):
        old = w + 1
        assert (i < 5).all(), "id too large"
        w[2] = x[0] * 3
        return old[i]

    w, x, i = ones(5, 19), ones(5, 19), torch.arange(5)
    as_eager(program, (w, x, i), (w, x, i + 1), dynamic=True)


def test_no_later_write_reaches_a_buffer(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(4)

        def forward(self, x):
            assert x.isfinite().all(), "bad batch"
            return self.norm(x)

    model = Model().to(device)
    compiled = torch.compile(model, fullgraph=True)
    compiled(torch.randn(8, 4, device=device))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert before["norm.num_batches_tracked"] == 1
    with pytest.raises(DeviceAssertionError):
        compiled(ones(8, 4, last=NAN).to(device))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@torch.library.custom_op("assert_tests::lookup", mutates_args=[])
def lookup(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return table[ids]


lookup.register_fake(lambda table, ids: table[ids])

USES_OF_IDS = {
    "embedding": lambda w, i: F.embedding(i, w),
    "fused gather": lambda w, i: w.sin() + w[i],
    "gather": lambda w, i: w.gather(1, i[:, None]),
    "scatter": lambda w, i: w.scatter_add(0, i[:, None].expand_as(w), w),
    "index_put": lambda w, i: w.index_put((i,), w * 2, accumulate=True),
    "cross entropy": lambda w, i: F.cross_entropy(w, i),
    "embedding bag": lambda w, i: F.embedding_bag(i.view(2, -1), w),
    "derived": lambda w, i: w.flatten()[i * 256 + 3],
    "custom op": lookup,
}


@pytest.mark.parametrize("name", USES_OF_IDS)
def test_a_later_index_does_not_crash(as_eager, two_threads, name):
    use = USES_OF_IDS[name]

    def program(w, i):
        assert (i < 256).all(), "id too large"
        return use(w, i)

    w, i = torch.randn(256, 256), torch.arange(256)
    as_eager(program, (w, i), (w, torch.where(i == 255, 10**9, i)), tolerance=1e-4)


SENT = []


def send(x: torch.Tensor) -> None:
    SENT.append(x.tolist())


def send_and_copy(x: torch.Tensor) -> torch.Tensor:
    send(x)
    return x.clone()


def effect_op(name, function, fake, **options):
    op = torch.library.custom_op(
        f"assert_tests::{name}", function, **{"mutates_args": [], **options}
    )
    op.register_fake(fake)
    return getattr(torch.ops.assert_tests, name).default


# The ways to keep a compiler from dropping an op that is there for its effect.
EFFECTS = {
    "claims to write": effect_op("writes", send, lambda x: None, mutates_args=["x"]),
    "has_side_effect": effect_op("marked", send, lambda x: None),
    "has_side_effect and a result": effect_op("marked_copy", send_and_copy, torch.empty_like),
    "ordered effect": effect_op("ordered", send_and_copy, torch.empty_like),
}
torch.fx.node.has_side_effect(EFFECTS["has_side_effect"])
torch.fx.node.has_side_effect(EFFECTS["has_side_effect and a result"])
_register_effectful_op(EFFECTS["ordered effect"], _EffectType.ORDERED)


@pytest.mark.parametrize("name", EFFECTS)
@pytest.mark.parametrize("defer", [False, True])
def test_a_later_op_with_an_effect_does_not_run(device, name, defer):
    effect = EFFECTS[name]

    @torch.compile(fullgraph=True)
    def program(x):
        assert (x > 0).all(), "not positive"
        y = x * 2
        result = effect(y)
        return y + 1 if result is None else result

    x = torch.ones(2, device=device)
    SENT.clear()
    program(x)
    with pytest.raises(DeviceAssertionError), deferred() if defer else nullcontext():
        program(-x)
    program(x * 2)
    assert SENT == [[2, 2], [4, 4]]


def test_a_later_print_does_not_run(device, capsys):
    @torch.compile(fullgraph=True)
    def program(x):
        assert (x > 0).all(), "not positive"
        torch._higher_order_ops.print("passed")
        return x + 1

    x = torch.ones(2, device=device)
    program(x)
    with pytest.raises(DeviceAssertionError):
        program(-x)
    assert capsys.readouterr().out == "passed\n"


def test_an_unrelated_assert_still_protects_an_index(as_eager):
    def program(w, i):
        assert w.isfinite().all(), "bad table"
        return w[i]

    as_eager(program, (ones(4), T([1])), (ones(4, last=NAN), T([10**9])))


def test_a_second_assert_protects_a_second_use(as_eager):
    def program(w, i):
        assert (i < 100).all(), "first"
        large = w[i]
        assert (i < 10).all(), "second"
        return large + w[:10].cumsum(0)[i]

    as_eager(program, (ones(100), T([1, 2])), (ones(100), T([1, 99])))


def test_an_index_that_no_assert_covers_still_fails_as_in_stock():
    def program(w, i):
        assert w.isfinite().all()
        return w[i]

    with pytest.raises(RuntimeError, match="index out of bounds"):
        torch.compile(program)(ones(4), T([7]))


def test_a_later_integer_division_does_not_crash(as_eager):
    def program(a, b):
        assert (b != 0).all(), "zero divisor"
        return a // b, a % b, torch.div(a, b, rounding_mode="trunc")

    as_eager(program, (T([6, 8, 9]), T([2, 4, 5])), (T([6, 8, 9]), T([2, 0, 5])))


def test_a_check_for_zero_after_the_division_is_not_optimized_away(gpu):
    @torch.compile
    def program(a, b):
        results = a % b, torch.div(a, b, rounding_mode="trunc")
        assert (b != 0).all(), "zero divisor"
        return results

    with pytest.raises(DeviceAssertionError):
        program(T([6, 8, 9], device=gpu), T([2, 0, 5], device=gpu))


def test_a_later_op_does_not_replace_the_error(as_eager):
    def program(a):
        assert (a.diagonal() > 0).all(), "bad diagonal"
        return torch.linalg.cholesky(a)

    as_eager(program, (torch.eye(3),), (-torch.eye(3),))


def test_later_sampling_does_not_crash(as_eager):
    def program(p):
        assert p.isfinite().all(), "bad probabilities"
        return torch.multinomial(p, 1)

    as_eager(program, (T([0.0, 1.0]),), (T([NAN, 1.0]),))


@pytest.mark.native
def test_later_pooling_by_given_samples_does_not_crash(as_eager):
    def program(x, samples):
        assert ((samples >= 0) & (samples < 1)).all(), "bad samples"
        return F.fractional_max_pool2d(x, 2, output_size=4, _random_samples=samples)

    x = torch.randn(1, 1, 16, 16)
    as_eager(program, (x, torch.full((1, 1, 2), 0.3)), (x, torch.full((1, 1, 2), NAN)))


def test_a_later_item_is_not_used(as_eager):
    def program(n):
        assert (n >= 0).all(), "negative size"
        return torch.ones(n.sum().item(), device=n.device)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        as_eager(program, (T([3, 1]),), (T([-1, 10**15]),))


@pytest.mark.parametrize("first", ["cpu", "cuda"])
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_checks_on_two_devices(gpu, first, mode):
    def program(a, b, a_count, b_count):
        assert (a > 0).all(), "a"
        assert (b > 0).all(), "b"
        a_count.add_(1)
        b_count.add_(1)
        return a * 2, b * 2

    devices = [first, "cpu" if first == gpu else gpu]
    compiled = torch.compile(program, mode=mode, fullgraph=True)
    counts = [torch.zeros(2, device=d) for d in devices]
    for _ in range(3):
        for signs, message in [((1, -1), "b"), ((-1, -1), "a"), ((-1, 1), "a"), ((1, 1), None)]:
            args = [s * torch.ones(4, device=d) for s, d in zip(signs, devices, strict=True)]
            try:
                compiled(*args, *counts)
                assert message is None
            except DeviceAssertionError as error:
                assert str(error) == message
    assert [count.tolist() for count in counts] == [[3, 3], [3, 3]]
