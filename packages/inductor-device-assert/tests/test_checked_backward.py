"""Outside a block, what a failure in backward leaves behind. PYTEST_DONT_REWRITE"""

import pytest
import torch
from inductor_device_assert import DeviceAssertionError
from torch import nn
from torch.utils.checkpoint import checkpoint


class Root(nn.Module):
    """With a floor of 0, forward is healthy and the gradient is not."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("floor", torch.tensor(1.0))

    def forward(self, x):
        return (x * self.weight * self.floor).sqrt()


@pytest.fixture
def layers(device):
    model = nn.Sequential(nn.LayerNorm(4), nn.Sigmoid(), Root(), Root(), Root()).to(device)
    for layer in model[2:]:
        layer.compile(backend="inductor_checked")
    return model


def fails_in_the_middle(model, call=lambda model, x: model(x)):
    x = torch.arange(4.0, device=model[0].weight.device)
    model[3].floor.fill_(0)
    loss = call(model[:4], x)
    loss = model[4](loss + 1).sum()
    with pytest.raises(DeviceAssertionError, match="the gradient of sqrt") as raised:
        loss.backward()
    model[3].floor.fill_(1)
    assert all(w.grad is None or w.grad.isfinite().all() for w in model.parameters())
    return raised.value


def passes(model):
    model(torch.arange(4.0, device=model[0].weight.device)).sum().backward()
    return [weight.grad.clone() for weight in model.parameters()]


def test_no_bad_gradient_stays_and_the_next_pass_works(layers):
    want = passes(layers)
    for _ in range(2):
        layers.zero_grad()
        assert fails_in_the_middle(layers).values is not None
        assert layers[2].weight.grad is layers[3].weight.grad is layers[0].weight.grad is None
        layers.zero_grad()
        torch.testing.assert_close(passes(layers), want)


def test_accumulated_gradients_are_kept(layers):
    want = passes(layers)
    fails_in_the_middle(layers)
    torch.testing.assert_close([w.grad for w in layers[:4].parameters()], want[:4])


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(layers, reentrant):
    def call(model, x):
        x = checkpoint(model[:3], x.requires_grad_(), use_reentrant=reentrant)
        return checkpoint(model[3], x, use_reentrant=False)

    fails_in_the_middle(layers, call)


@pytest.mark.parametrize("on_the_node", [False, True])
def test_an_optimizer_in_backward_makes_no_bad_step(layers, on_the_node):
    weight = layers[0].bias
    node = torch.autograd.graph.get_gradient_edge(weight).node

    def step(*_):
        weight.data -= weight.grad

    if on_the_node:
        node.register_hook(step)
    else:
        weight.register_post_accumulate_grad_hook(step)
    fails_in_the_middle(layers)
    assert not weight.any()


def test_a_bad_gradient_reaches_no_hook(layers):
    want = passes(layers)
    layers.zero_grad()
    hidden = layers[:2](torch.arange(4.0, device=layers[0].weight.device))
    hidden.register_hook(lambda _: 1 / 0)
    layers[4].floor.fill_(0)
    with pytest.raises(DeviceAssertionError):
        layers[2:](hidden).sum().backward()
    layers[4].floor.fill_(1)
    layers.zero_grad()
    torch.testing.assert_close(passes(layers), want)
