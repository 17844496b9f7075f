import pytest
import torch
from fx_meta_propagate import audit_pass, propagating
from torch import fx, nn
from torch.export import export
from torch.fx.passes.infra.pass_base import PassResult


def function(x):
    return torch.exp(torch.relu(torch.sin(x))) + torch.relu(x)


@pytest.fixture
def gm():
    return fx.symbolic_trace(function)


def swap_relu(label):
    """A pass that edits in place, and gives each new node the metadata `label(old)`."""

    def run(gm):
        for old in gm.graph.find_nodes(op="call_function", target=torch.relu):
            with gm.graph.inserting_after(old):
                new = gm.graph.call_function(torch.clamp_min, (*old.args, 0))
            new.meta = dict(label(old))
            old.replace_all_uses_with(new)
            gm.graph.erase_node(old)

    return run


def rebuild(label, swap=False):
    """A pass that builds a new graph."""

    def run(gm):
        graph, copies = fx.Graph(), {}
        for old in gm.graph.nodes:
            copies[old] = new = graph.node_copy(old, copies.get)
            if old.target is torch.relu:
                new.target = torch.abs if swap else torch.relu
                new.meta = dict(label(old))
        return PassResult(fx.GraphModule(gm, graph), True)

    return run


PASSES = [swap_relu, rebuild, lambda label: rebuild(label, swap=True)]


@pytest.mark.parametrize("make_pass", PASSES)
def test_careful_pass_is_clean(gm, make_pass):
    report = audit_pass(make_pass(lambda old: old.meta), gm)
    assert not report
    assert str(report) == "of 5 nodes, 0 lost metadata and 0 are mislabelled"


@pytest.mark.parametrize("make_pass", PASSES)
def test_bare_nodes(gm, make_pass):
    report = audit_pass(make_pass(lambda old: {}), gm)
    assert (len(report.lost), report.mislabelled) == (2, [])


@pytest.mark.parametrize("make_pass", PASSES)
def test_metadata_of_the_wrong_node(gm, make_pass):
    report = audit_pass(make_pass(lambda old: next(iter(old.users)).meta), gm)
    assert (report.lost, len(report.mislabelled)) == ([], 2)
    assert report[0].detail == "labelled as exp, but stands for relu"


@pytest.mark.parametrize(
    ("change", "kind", "key"),
    [
        ({"custom": {"other": 1}}, "lost", "custom"),
        ({"nn_module_stack": None}, "lost", "nn_module_stack"),
        ({"nn_module_stack": {"a": ("elsewhere", "M")}}, "mislabelled", "nn_module_stack"),
        ({"stack_trace": 'File "pass.py", line 1, in run'}, "mislabelled", "stack_trace"),
    ],
)
def test_single_keys(gm, change, kind, key):
    report = audit_pass(swap_relu(lambda old: old.meta | change), gm)
    assert [(finding.kind, finding.keys) for finding in report] == [(kind, (key,))] * 2


def test_relabelling_an_untouched_node(gm):
    def run(gm):
        sin, relu = list(gm.graph.nodes)[1:3]
        relu.meta = sin.meta

    assert [node.name for node in audit_pass(run, gm).mislabelled] == ["relu"]


def test_table_and_untouched_original(gm):
    code = gm.code
    assert str(audit_pass(swap_relu(lambda old: {}), gm)).splitlines()[:2] == [
        "node         target     fault  keys                                  detail",
        "clamp_min    clamp_min  lost   stack_trace, nn_module_stack, custom",
    ]
    assert gm.code == code
    assert not any(node.stack_trace for node in gm.graph.nodes)


def test_no_false_alarm_on_fusion_or_insertion(gm):
    def fuse(gm):
        fx.replace_pattern(gm, lambda x: torch.relu(torch.sin(x)), lambda x: torch.tanh(x).abs())

    def insert(gm):
        with propagating(gm):
            for node in gm.graph.find_nodes(op="call_function", target=torch.relu):
                with gm.graph.inserting_before(node):
                    node.args = (gm.graph.call_function(torch.clone, node.args),)

    assert not audit_pass(fuse, gm)
    assert not audit_pass(insert, gm)


def test_no_false_alarm_on_decomposition():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(4, 2, 8)

        def forward(self, x, y):
            n = y.item()
            torch._check(n <= 9)
            return self.layer(x) * n

    program = export(Net(), (torch.ones(3, 4), torch.tensor(2)))
    assert not audit_pass(torch.export.ExportedProgram.run_decompositions, program)


def test_wrong_arguments(gm):
    with pytest.raises(TypeError, match="must be callable, not str"):
        audit_pass("fuse", gm)
    with pytest.raises(TypeError, match="has no FX graph"):
        audit_pass(print, nn.ReLU())
