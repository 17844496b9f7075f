"""Ancestry, debug handles and registered keys."""

import pytest
import torch
from fx_meta_propagate import propagating, register_key
from torch import fx, nn
from torch.export import export, unflatten
from torch.fx.traceback import annotate

X = torch.ones(2, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x).max(dim=1).values


@pytest.fixture
def program(operations):
    register_key("shard")
    program = export(Net(), (X,))
    for handle, node in enumerate(operations(program), 1):
        node.meta.update(debug_handle=handle, shard=(node.name, {0: 1}), unregistered=1)
    return program


def ancestors(node):
    sources = list(node.meta["from_node"])
    for source in sources:
        sources += source.from_node
    return {source.name for source in sources}


def test_keys_and_ancestry_survive(program, reloaded, operations):
    decomposed = program.run_decompositions()
    again = export(decomposed.module(), (X,))
    transformed = fx.Transformer(decomposed.graph_module).transform()
    for result in (decomposed, reloaded(decomposed), again, unflatten(decomposed), transformed):
        (node,) = operations(result, "addmm")
        assert node.meta["debug_handle"] == 1
        assert node.meta["shard"] == ("linear", {0: 1})
        assert "linear" in ancestors(node)
        assert "unregistered" not in node.meta


def test_weights_do_not_take_the_keys_of_their_user(program):
    for node in program.run_decompositions().graph.find_nodes(op="placeholder"):
        assert not {"debug_handle", "shard"} & node.meta.keys()


def test_inputs_and_getitems_keep_their_own_keys_in_a_file(program, reloaded):
    next(iter(program.graph.nodes)).meta["shard"] = [float("inf")]

    def keys(p):
        return [(n.name, n.meta.get("debug_handle"), n.meta.get("shard")) for n in p.graph.nodes]

    assert keys(reloaded(program)) == keys(program)


def test_replacement_inherits_them(program, operations):
    (old,) = operations(program, "linear")
    with propagating(program), program.graph.inserting_after(old):
        new = program.graph.call_function(torch.ops.aten.clone.default, old.args[:1])
        old.replace_all_uses_with(new)
    assert (new.meta["debug_handle"], new.meta["shard"]) == (1, old.meta["shard"])
    assert ancestors(new) == {"linear"}


def test_annotation_comes_back_as_it_was(reloaded, operations):
    annotation = {"axes": (0, 1), 7: "seven"}
    with annotate(annotation):
        program = export(Net(), (X,))
    assert all(node.meta["custom"] == annotation for node in operations(reloaded(program)))


def test_unsaveable_key_is_named(program, reloaded, operations):
    operations(program, "linear")[0].meta["shard"] = object()
    with pytest.raises(RuntimeError, match=r"can't save meta\['shard'\] of node 'linear'"):
        reloaded(program)


def test_bad_keys_are_refused():
    with pytest.raises(TypeError, match="must be a str, not int"):
        register_key(1)
    with pytest.raises(ValueError, match="'val' can't be carried"):
        register_key("val")
