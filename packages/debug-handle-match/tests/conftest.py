import copy
from importlib.util import find_spec

import pytest
import torch
from torch.export import export


class Net(torch.nn.Module):
    """A model whose forward is `f(layers, *inputs)`."""

    def __init__(self, f, *layers):
        super().__init__()
        self.f, self.layers = f, torch.nn.ModuleList(layers)

    def forward(self, *args, **kwargs):
        return self.f(self.layers, *args, **kwargs)


@pytest.fixture(autouse=True)
def _setup(request):
    if request.node.get_closest_marker("executorch") and not find_spec("executorch"):
        pytest.skip("needs ExecuTorch")
    torch.manual_seed(0)


@pytest.fixture
def net():
    return lambda f, *layers: Net(f, *layers).eval()


@pytest.fixture
def chain(net):
    """linear, sigmoid, linear_1, tanh, linear_2"""
    return net(
        lambda m, x: m[2](m[1](m[0](x).sigmoid()).tanh()),
        *(torch.nn.Linear(8, 8) for _ in range(3)),
    )


@pytest.fixture
def rewritten():
    """Export a copy of a model, call `edit(module, nodes by name)`, and export the result."""

    def rewrite(model, args, edit, **options):
        module = export(copy.deepcopy(model), copy.deepcopy(args), **options)
        module = module.module(check_guards=False)
        edit(module, {node.name: node for node in module.graph.nodes})
        module.recompile()
        return export(module, copy.deepcopy(args), **options)

    return rewrite


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param
