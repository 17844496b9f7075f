import io

import pytest
import torch
from debug_handle_match import InputError, propagate_handles
from torch.export import export

aten = torch.ops.aten


def number(program):
    """Give each op a handle, as a lowering does. Returns the name of each handle's operator."""
    names = {}
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if node.op == "call_function":
                node.meta["debug_handle"] = len(names) + 1
                names[len(names) + 1] = node.target.__name__.partition(".")[0]
    return names


def lowered_to(reference, lowered):
    names = number(lowered)
    found = propagate_handles(reference, lowered)
    return {name: [names[handle] for handle in handles] for name, handles in found.items()}


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("restore", [lambda program: program, reloaded])
def test_handles_come_back_through_many_generations(net, restore):
    args = (torch.randn(4, 8),)
    lowered = reference = export(net(lambda m, x: m[0](x).sin(), torch.nn.Linear(8, 8)), args)
    for _ in range(3):
        lowered = export(lowered.run_decompositions().module(check_guards=False), args)
    reference = restore(reference)
    assert lowered_to(reference, lowered) == {"linear": ["permute", "addmm"], "sin": ["sin"]}
    handles = [node.meta.get("debug_handle") for node in reference.graph.nodes]
    assert handles == [None, None, None, (1, 2), 3, None]


def test_the_nearest_ancestor_counts_when_the_reference_has_ancestors_too(net):
    model = net(lambda m, x: m[0](x), torch.nn.Linear(8, 8))
    reference = export(model, (torch.randn(4, 8),)).run_decompositions()
    found = lowered_to(reference, reference.run_decompositions())
    assert found == {"permute": ["permute"], "addmm": ["addmm"]}


def test_a_renumbered_name_does_not_mislead(net, rewritten):
    def drop_first(module, nodes):
        nodes["sin"].replace_all_uses_with(nodes["sin"].args[0])
        module.graph.erase_node(nodes["sin"])

    model, args = net(lambda m, x: x.sin().exp().sin()), (torch.randn(3),)
    lowered = rewritten(model, args, drop_first).run_decompositions()
    assert [node.name for node in lowered.graph.nodes][1:3] == ["exp", "sin"]
    assert lowered_to(export(model, args), lowered) == {"exp": ["exp"], "sin_1": ["sin"]}


@pytest.mark.parametrize("restore", [lambda program: program, reloaded])
def test_subgraphs_get_their_own_handles(net, restore):
    def f(m, x):
        return torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos().sin(), (x.sin(),))

    reference = export(net(f), (torch.randn(3),))
    lowered = reference.run_decompositions()
    number(lowered)
    found = propagate_handles(restore(reference), lowered)
    assert "false_graph_0.cos" in found
    for path, module in lowered.graph_module.named_modules():
        for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
            assert found[f"{path}.sin_1" if path else "sin"] == (node.meta["debug_handle"],)


def test_a_rewrite_with_no_metadata_is_bounded_by_its_neighbours(net, rewritten):
    def fuse(module, nodes):
        add, mul = nodes["add"], nodes["mul"]
        with module.graph.inserting_before(add):
            fused = module.graph.call_function(aten.addcmul.default, (add.args[1], *mul.args))
        add.replace_all_uses_with(fused)
        module.graph.eliminate_dead_code()

    model, args = net(lambda m, x: (x.sigmoid() * x + x).tanh()), (torch.randn(3),)
    assert lowered_to(export(model, args), rewritten(model, args, fuse)) == {
        "sigmoid": ["sigmoid"],
        "mul": ["addcmul"],
        "add": ["addcmul"],
        "tanh": ["tanh"],
    }


def test_only_graphs_are_taken(chain):
    with pytest.raises(InputError, match="reference must be an ExportedProgram or a GraphModule"):
        propagate_handles(chain, chain)


@pytest.mark.executorch
def test_the_handles_of_an_edge_program(chain):
    from executorch.exir import to_edge

    reference = export(chain, (torch.randn(2, 3, 8),))
    found = propagate_handles(reference, to_edge(reference).exported_program())
    names = ["linear", "sigmoid", "linear_1", "tanh", "linear_2"]
    assert found == {name: (handle,) for handle, name in enumerate(names, 1)}
