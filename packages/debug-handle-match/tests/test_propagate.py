import io
import itertools
import random

import pytest
import torch
from debug_handle_match import InputError, propagate_handles
from torch import nn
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
    reference = export(model, args)
    assert lowered_to(reference, lowered) == {"exp": ["exp"], "sin_1": ["sin"]}
    assert [node.meta.get("debug_handle") for node in reference.graph.nodes] == [
        None,
        0,
        1,
        2,
        None,
    ]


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


def mlp(*widths, activation=nn.ReLU):
    layers = ([nn.Linear(a, b), activation()] for a, b in itertools.pairwise(widths))
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def test_unrelated_models_are_refused_and_left_as_they_were(net):
    x = torch.randn(2, 4)
    programs = [
        export(model, args)
        for model, args in [
            (mlp(4, 16, 3), (x,)),
            (mlp(4, 8, 3), (x,)),
            (mlp(4, 16, 3, activation=nn.Tanh), (x,)),
            (mlp(4, 16, 3, 5), (x,)),
            (net(lambda m, x: m[1](m[0](x).relu()), nn.Linear(4, 16), nn.Linear(16, 3)), (x,)),
            (net(lambda m, x: x.sin().cos()), (x,)),
            (net(lambda m, x: x.sin().tanh()), (x,)),
            (net(lambda m, x, y: x.sin().cos() + y), (x, x + 1)),
        ]
    ]
    for theirs in programs:
        number(lowered := theirs.run_decompositions())
        for reference in (program for program in programs if program is not theirs):
            with pytest.raises(InputError, match="does not come from the reference"):
                propagate_handles(reference, lowered)
            assert not any("debug_handle" in node.meta for node in reference.graph.nodes)


@pytest.mark.parametrize("seed", range(4))
def test_a_model_stays_related_whatever_metadata_is_lost(seed):
    rng = random.Random(seed)
    model = mlp(4, *rng.choices(range(2, 9), k=3), activation=rng.choice([nn.ReLU, nn.Tanh]))
    lowered = export(model, (torch.randn(2, 4),)).run_decompositions()
    for node in lowered.graph.nodes:
        for key in rng.sample(["from_node", "stack_trace", "torch_fn"], rng.randrange(4)):
            node.meta.pop(key, None)
    reference = reloaded(export(model, (torch.randn(rng.choice([2, 5]), 4),), strict=seed == 0))
    assert "addmm" in lowered_to(reference, lowered)["linear_2"]


def test_a_pass_may_cut_the_model_short(chain):
    reference = export(chain, (torch.randn(2, 8),))
    module = reference.module(check_guards=False)
    nodes = {node.name: node for node in module.graph.nodes}
    with module.graph.inserting_before(nodes["linear_1"]):
        total = module.graph.call_function(aten.sum.default, (nodes["sigmoid"],))
    nodes["linear_2"].replace_all_uses_with(total)
    module.graph.eliminate_dead_code()
    module.recompile()
    assert lowered_to(reference, export(module, (torch.randn(2, 8),)))["sigmoid"] == ["sigmoid"]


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


@pytest.mark.executorch
def test_dropped_ops_are_marked_as_executorch_marks_them(net):
    from executorch.devtools.inspector._inspector_utils import propagate_back_debug_handle
    from executorch.exir import to_edge

    model = net(lambda m, x: m[1](m[0](x)).to(torch.float32).sin(), nn.Linear(4, 4), nn.Dropout())
    reference = export(model, (torch.randn(2, 4),))
    edge = to_edge(reference).exported_program()
    assert propagate_back_debug_handle(reference, id(reference.graph), edge)
    theirs = [node.meta.pop("debug_handle", None) for node in reference.graph.nodes]
    propagate_handles(reference, edge)
    assert [node.meta.get("debug_handle") for node in reference.graph.nodes] == theirs
    assert 0 in theirs
    with pytest.raises(InputError, match="does not come from the reference"):
        propagate_handles(export(mlp(4, 7, 9), (torch.randn(2, 4),)), edge)
