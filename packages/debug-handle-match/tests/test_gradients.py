"""Gradients of a candidate, and of a joint program. No compiler is needed for these."""

import copy
import runpy
import subprocess
import sys

import pytest
import torch
from debug_handle_match import backends, compare
from torch import nn
from torch.export import export
from torch.export.experimental import _export_forward_backward


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_right):
        ctx.save_for_backward(x)
        ctx.is_right = is_right
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return gradient * gate * (1 + x * (1 - gate) if ctx.is_right else 1 + x * gate), None


@pytest.fixture
def models(net, device):
    layers = nn.Linear(8, 8).to(device), nn.Linear(8, 2).to(device)

    def model(activation):
        return net(lambda m, x: m[1](activation(m[0](x))), *copy.deepcopy(layers)).train()

    return model, (torch.randn(4, 8, device=device),)


@pytest.mark.parametrize("is_right", [True, False])
def test_a_candidate_with_its_own_backward(models, is_right):
    model, args = models
    reference, candidate = (
        model(lambda x: x * x.sigmoid()),
        model(lambda x: Swish.apply(x, is_right)),
    )
    report = compare(reference, args, candidate, "eager")
    assert [row.phase for row in report.culprits] == ["backward"] * (not is_right), report
    assert {row.module for row in report.rows if row.phase == "backward"} >= {
        "layers.0",
        "layers.1",
    }
    assert all(weight.grad is None for weight in (*reference.parameters(), *candidate.parameters()))


@pytest.mark.parametrize(
    ("training", "requires_grad", "grad_mode", "backward", "checked"),
    [
        (True, False, True, None, True),
        (False, True, True, None, True),
        (False, False, True, None, False),
        (True, True, False, None, False),
        (True, True, True, False, False),
        (False, False, True, True, True),
    ],
)
def test_when_gradients_are_checked(chain, training, requires_grad, grad_mode, backward, checked):
    x = torch.randn(4, 8, requires_grad=requires_grad)
    with torch.set_grad_enabled(grad_mode):
        report = compare(chain.train(training), (x,), backend="eager", backward=backward)
    assert any(row.phase == "backward" for row in report.rows) == checked
    assert ("Not checked: Gradients" in str(report)) != checked and not report.culprits


def test_a_joint_program(net):
    def backend(program, inputs):
        for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
            node.target = torch.ops.aten.tanh.default
        program.graph_module.recompile()
        return backends.Eager()(program, inputs)

    model = net(lambda m, x: m[0](x).sin().sum(), nn.Linear(8, 8))
    joint = _export_forward_backward(export(model, (torch.randn(4, 8),)))
    assert not compare(joint, backend="eager").culprits
    (row,) = compare(joint, backend=backend).culprits
    assert (row.op, row.phase) == ("aten.cos.default", "backward") and "sin()" in row.place.code


def test_a_row_has_its_operands_and_a_script(chain, tmp_path):

    candidate = copy.deepcopy(chain)
    candidate.layers[1].weight.data[0] *= 2
    report = compare(chain, (torch.randn(4, 8),), candidate, "eager")
    operands = report.culprits[0].operands
    x = operands.inputs["sigmoid"]
    torch.testing.assert_close(
        (operands.expected, operands.actual), (chain.layers[1](x), candidate.layers[1](x))
    )
    report.reproduce(tmp_path / "bug.py")
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(str(tmp_path / "bug.py"))


GROWTH = """
import pathlib, re, torch
from debug_handle_match import compare

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

def f(x):
    for _ in range(80):
        x = -x
    return x

compare(f, (torch.ones(2, requires_grad=True),), backend="eager", isolate=False)
x, before = torch.ones(1 << 21, requires_grad=True), peak()
report = compare(f, (x,), backend="eager", isolate=False, memory_budget=512 << 20)
print(report.rows[-1].phase, (peak() - before) >> 10)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_heap_does_not_grow_by_every_value_of_a_backward_pass():
    """The values are 1280 MiB in all. A fresh process has no freed memory to hide them in."""
    phase, added = subprocess.check_output([sys.executable, "-c", GROWTH], text=True).split()
    assert phase == "backward" and int(added) < 512
