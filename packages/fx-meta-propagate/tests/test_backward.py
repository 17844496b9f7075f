import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from fx_meta_propagate import audit, origin
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.traceback import annotate


def backward_graph(model):
    graphs = []

    def keep(gm, inputs):
        graphs.append(gm)
        return make_boxed_func(gm.forward)

    backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
    torch.compile(model, backend=backend)(torch.ones(2, 2, requires_grad=True)).sum().backward()
    assert not audit(graphs[1])
    return graphs[1]


def test_sum_of_gradients_has_the_annotation_that_they_agree_on(operations):
    class Fork(nn.Module):
        def forward(self, x):
            with annotate({"block": 1, "branch": "left"}):
                left = x.exp()
            with annotate({"block": 1, "branch": "right"}):
                return left * x.sin()

    (total,) = operations(backward_graph(nn.Sequential(Fork())), "add")
    assert origin(total).annotation == {"block": 1}
    assert origin(total).module == "0"
    assert origin(total).inferred


def test_recomputed_nodes_keep_their_place(operations):
    def function(x):
        with annotate({"block": 2}):
            return torch.utils.checkpoint.checkpoint(
                lambda v: v.cos().exp(), x, use_reentrant=False
            )

    for node in operations(backward_graph(function)):
        assert origin(node).annotation == {"block": 2}
        assert "v.cos().exp()" in origin(node).source
