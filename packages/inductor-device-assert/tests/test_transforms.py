"""Asserts under autograd and higher-order ops. PYTEST_DONT_REWRITE"""

import pytest
import torch
from torch._higher_order_ops.while_loop import while_loop
from torch.utils.checkpoint import checkpoint

T = torch.tensor
GOOD, BAD = (T([1.0, 2.0, 3.0]),), (T([1.0, -2.0, 3.0]),)


def positive(x):
    assert (x > 0).all(), "not positive"
    return x * x


def test_forward_assert_runs_in_forward_only(as_eager, device, generated_code):
    as_eager(positive, GOOD, BAD, backward=True)
    x = torch.ones(5, device=device, requires_grad=True)
    compiled = torch.compile(positive)
    code = generated_code(lambda: compiled(x).sum().backward(), disable=True)
    assert code.count("assert_runtime.Graph(") == 1


class ChecksGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        grad = grad * ctx.saved_tensors[0]
        assert (grad > 0).all(), "bad gradient"
        return grad


class ChecksSavedTensor(ChecksGradient):
    @staticmethod
    def backward(ctx, grad):
        assert (ctx.saved_tensors[0] > 0).all(), "bad saved tensor"
        return grad * 2


def hook(grad):
    assert (grad > 0).all(), "bad gradient"
    return grad


def with_hook(x):
    y = x + 0.5
    y.register_hook(hook)
    return y * y


@pytest.mark.parametrize("function", [ChecksGradient, ChecksSavedTensor])
def test_backward_assert_fires_in_backward(as_eager, function):
    as_eager(lambda x: function.apply(x), GOOD, BAD, backward=True)


def test_gradient_hook(as_eager):
    as_eager(with_hook, GOOD, BAD, backward=True)


def test_checks_do_not_change_what_is_saved_for_backward(device):
    def program(x, w, check):
        gate = x @ w
        assert not check or gate.isfinite().all()
        active = torch.nn.functional.silu(gate)
        value = x @ w.T
        assert not check or value.isfinite().all()
        return (active * value) @ w

    def saved_bytes(check):
        x, w = torch.ones(2, 32, 32, device=device, dtype=torch.float16, requires_grad=True)
        y = torch.compile(program, fullgraph=True)(x.clone(), w.clone(), check)
        return sum(tensor.nbytes for tensor in y.grad_fn.saved_tensors)

    assert saved_bytes(True) == saved_bytes(False) > 0


def test_checkpoint(as_eager):
    def program(x):
        return checkpoint(lambda t: positive(t + 1).sin(), x, use_reentrant=False)

    as_eager(program, GOOD, BAD, eager=lambda x: positive(x + 1).sin(), backward=True)


def test_vmap(as_eager):
    as_eager(lambda x: torch.vmap(positive)(x), GOOD, BAD, eager=positive)


def test_nested_vmap_of_grad(as_eager):
    def program(x):
        return torch.vmap(torch.vmap(torch.func.grad(positive)))(x[None])[0]

    as_eager(program, GOOD, BAD, eager=lambda x: positive(x) * 0 + 2 * x)


def branches(x):
    return torch.cond(x[0] > 0, positive, lambda t: t * 3, (x,))


def eager_branches(x):
    return positive(x) if x[0] > 0 else x * 3


@pytest.mark.parametrize("cpp_wrapper", [False, pytest.param(True, marks=pytest.mark.native)])
def test_cond_checks_only_the_branch_taken(as_eager, cpp_wrapper):
    options = {"cpp_wrapper": cpp_wrapper}
    as_eager(branches, (-GOOD[0],), BAD, eager=eager_branches, options=options)


def test_cond_with_gradients(as_eager):
    as_eager(branches, GOOD, BAD, eager=eager_branches, backward=True)


def test_cond_whose_result_is_unused(as_eager):
    def program(x):
        branches(x)
        return x + 1

    as_eager(program, GOOD, BAD, eager=lambda x: (eager_branches(x), x + 1)[1])


def test_order_and_protection_around_a_cond(as_eager):
    def program(x, w, cond=torch.cond):
        assert (x < 9).all(), "passes"
        y = cond(x[0] > 0, positive, lambda t: t * 3, (x,))
        assert (x != -2).all(), "later"
        w.add_(1)
        return y

    def eager(x, w):
        return program(x, w, lambda taken, a, b, args: (a if taken else b)(*args))

    as_eager(program, (*GOOD, torch.zeros(2)), (*BAD, torch.zeros(2)), eager=eager)


def test_an_assert_protects_an_index_inside_a_cond(as_eager):
    def program(w, i):
        assert (i < 3).all(), "id too large"
        return torch.cond(w.sum() > 0, lambda w, i: w[i], lambda w, i: -w[i], (w, i))

    def eager(w, i):
        assert (i < 3).all(), "id too large"
        return w[i]

    as_eager(program, (*GOOD, T([2])), (*GOOD, T([10**9])), eager=eager)


def test_a_failed_assert_ends_a_loop_that_would_not_end(as_eager):
    def unfinished(x):
        return x.sum() < 100

    def step(x):
        assert (x > 0).all(), "not positive"
        return (x * 2,)

    def eager(x):
        while unfinished(x):
            (x,) = step(x)
        return x

    as_eager(lambda x: while_loop(unfinished, step, (x,))[0], GOOD, (-GOOD[0],), eager=eager)


def test_map(as_eager):
    as_eager(lambda x: torch._higher_order_ops.map(positive, x), GOOD, BAD, eager=positive)


def test_a_region_that_is_called_many_times(as_eager):
    def layer(x):
        assert (x > -5).all(), "first in the layer"
        assert (x > 0).all(), "second in the layer"
        return x - 10

    region = torch.compiler.nested_compile_region(layer)

    def program(x, w, layer=region):
        y = layer(layer(layer(x)))
        w.add_(1)
        return y

    good, bad = (GOOD[0] + 30, torch.zeros(2)), (BAD[0] + 10, torch.zeros(2))
    error = as_eager(program, good, bad, eager=lambda x, w: program(x, w, layer))
    assert str(error) == "second in the layer"


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_assert_still_raises_when_compiled(device, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            assert (x > 0).all(), "not positive"
            return x * 2

    x = torch.ones(3, device=device)
    compiled = torch.compile(
        torch.export.export(Model(), (x,), strict=strict).module(), fullgraph=True
    )
    with pytest.raises(AssertionError, match="not positive"):
        compiled(-x)
    assert compiled(x).tolist() == [2, 2, 2]
