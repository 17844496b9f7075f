"""A fusion applies only while the value inside it has one reader, so exposure undoes it."""

import pytest
import torch
from debug_handle_match import backends, compare

aten = torch.ops.aten


def fuse_wrongly(graph, ops=aten):
    for add in graph.find_nodes(op="call_function", target=ops.add.Tensor):
        mul = add.args[0]
        if mul.target == ops.mul.Tensor and len(mul.users) == 1:
            add.target = ops.sub.Tensor


def fusing(program, inputs):
    fuse_wrongly(program.graph)
    program.graph_module.recompile()
    return backends.Eager()(program, inputs)


def gate(x):
    return (x.sigmoid() * x + x).tanh()


def check(report):
    assert [row.nodes for row in report.culprits] == [("mul", "add")], report
    assert "exposing a value hides the fault" in str(report)
    assert {"sigmoid", "tanh"} <= {row.nodes[0] for row in report.rows if len(row.nodes) == 1}


@pytest.mark.parametrize("budget", [1 << 30, 2000])
def test_the_smallest_region_is_found(net, budget):
    model = net(lambda m, x: gate(gate(x.sin().cos()).exp()).abs())
    check(compare(model, (torch.randn(4, 8),), backend=fusing, memory_budget=budget))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_half_precision(net, dtype):
    model = net(lambda m, x: m[1](gate(m[0](x))), torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    check(compare(model.to(dtype), (torch.randn(4, 8, dtype=dtype),), backend=fusing))


def test_within_the_tolerance_of_a_deep_half_precision_model(net):
    def slightly(program, inputs):
        for node in program.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            if node.args[1] == 1.0 and len(node.args[0].users) == 1:
                node.update_arg(1, 1.1)
        program.graph_module.recompile()
        return backends.Eager()(program, inputs)

    def f(m, x):
        for layer in m:
            x = layer(x).tanh()
        return (x.sin() * 1.0).abs()

    model = net(f, *(torch.nn.Linear(1024, 1024, bias=False) for _ in range(4))).bfloat16()
    report = compare(model, (torch.randn(4, 1024).bfloat16(),), backend=slightly)
    assert [row.nodes for row in report.culprits] == [("sin", "mul")], report


def test_a_fault_that_any_exposure_hides_still_has_a_culprit(chain):
    def fragile(program, inputs):
        outputs = backends.Eager()(program, inputs)
        return outputs if len(outputs) > 1 else [outputs[0] + 0.01]

    (culprit,) = compare(chain, (torch.randn(4, 8),), backend=fragile).culprits
    assert culprit.nodes[-1] == "linear_2"


def test_a_hidden_fault_in_a_buffer_update(net):
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x):
            self.total.copy_(gate(x))
            return x.cos()

    check(compare(Running(), (torch.randn(8),), backend=fusing))


def test_under_inductor(net):
    options = {"post_grad_custom_post_pass": fuse_wrongly}
    model = net(lambda m, x: gate(x))
    check(compare(model, (torch.randn(4, 8),), backend=backends.Inductor(options=options)))


@pytest.mark.executorch
def test_under_xnnpack(net):
    from executorch.exir.dialects._ops import ops
    from torch.fx.passes.infra.pass_base import PassResult

    def edge_pass(module):
        fuse_wrongly(module.graph, ops.edge.aten)
        module.recompile()
        return PassResult(module, True)

    backend = backends.Xnnpack(transform_passes=[edge_pass])
    check(compare(net(lambda m, x: gate(x)), (torch.randn(4, 8),), backend=backend))
