"""A backend that crashes, hangs or raises is narrowed to its ops, and the caller goes on."""

import os
import time

import pytest
import torch
from debug_handle_match import BackendError, _child, backends, compare


def failing(fail, *ops):
    def backend(program, inputs):
        if {f"aten.{op}.default" for op in ops} <= {str(n.target) for n in program.graph.nodes}:
            fail()
        return backends.Eager()(program, inputs)

    return backend


@pytest.mark.parametrize(
    ("fail", "detail"),
    [(os.abort, "SIGABRT"), (lambda: os._exit(0), "status 0"), (lambda: 1 / 0, "ZeroDivision")],
)
def test_the_op_is_named(chain, fail, detail):
    report = compare(chain, (torch.randn(4, 8),), backend=failing(fail, "tanh"))
    (row,) = report.culprits
    assert row.nodes == ("tanh",) and detail in row.detail and row.source


def test_two_ops_that_fail_only_together(chain):
    report = compare(chain, (torch.randn(4, 8),), backend=failing(os.abort, "sigmoid", "tanh"))
    assert [row.nodes for row in report.culprits] == [("sigmoid", "tanh")]


@pytest.mark.thorough
@pytest.mark.skipif(not _child.can_fork(), reason="a fresh process needs longer than the timeout")
def test_a_hang(net):
    backend = failing(lambda: time.sleep(600), "cos")
    report = compare(net(lambda m, x: x.sin().cos()), (torch.ones(2),), backend=backend, timeout=2)
    assert [(row.nodes, "hung" in row.detail) for row in report.culprits] == [(("cos",), True)]


def test_a_backend_that_crashes_on_anything_blames_no_op(chain):
    with pytest.raises(BackendError, match="SIGABRT"):
        compare(chain, (torch.randn(4, 8),), backend=failing(os.abort))


@pytest.mark.thorough
def test_where_there_is_no_fork(net, monkeypatch):
    monkeypatch.setattr(_child, "can_fork", lambda: False)

    def backend(program, inputs):
        outputs = backends.Eager()(program, inputs)
        has_cos = program.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default)
        return os.abort() if len(outputs) == 1 and has_cos else outputs

    report = compare(lambda x: x.sin().cos(), (torch.ones(2),), backend=backend)
    assert [row.nodes for row in report.culprits] == [("cos",)]
    assert not any("Crashes" in line for line in report.unchecked), report
