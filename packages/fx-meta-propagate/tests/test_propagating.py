import copy
import operator
import pickle
import random

import pytest
import torch
from fx_meta_propagate import audit, origin, propagating
from torch import fx, nn
from torch.export import export
from torch.fx.traceback import annotate

aten = torch.ops.aten
X = torch.ones(2, 2)


class Chain(nn.Module):
    def forward(self, x):
        with annotate({"block": 1, "step": "a"}):
            a = x.sin()
        with annotate({"block": 1, "step": "b"}):
            b = a.cos()
        with annotate({"block": 2}):
            return b.exp()


@pytest.fixture
def gm():
    return export(Chain(), (X,)).graph_module


@pytest.fixture
def chain(gm, operations):
    return operations(gm)


def replace(old, target, *args):
    with old.graph.inserting_after(old):
        new = old.graph.call_function(target, args or old.args)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    return new


def test_replacement_inherits_and_is_marked(gm, chain):
    before = origin(chain[1])
    with propagating(gm):
        new = replace(chain[1], aten.neg.default)
    after = origin(new)
    assert (after.lineno, after.annotation) == (before.lineno, before.annotation)
    assert after.inferred and not before.inferred
    assert [source.name for source in new.meta["from_node"]] == ["cos"]


@pytest.mark.parametrize("erase", [False, True])
def test_merge_keeps_all_origins_and_the_agreed_keys(gm, chain, erase):
    sin, cos, _ = chain
    with propagating(gm), gm.graph.inserting_after(cos):
        fused = gm.graph.call_function(aten.neg.default, sin.args)
        cos.replace_all_uses_with(fused)
        if erase:
            gm.graph.eliminate_dead_code()
    place = origin(fused)
    assert place.annotation == {"block": 1}
    assert [each.source for each in (place, *place.merged)] == ["b = a.cos()", "a = x.sin()"]
    assert [source.name for source in fused.meta["from_node"]] == ["cos", "sin"]


def test_merged_origins_are_saved(reloaded, operations):
    program = export(Chain(), (X,))
    fx.replace_pattern(
        program.graph_module,
        lambda x: aten.cos.default(aten.sin.default(x)),
        lambda x: aten.neg.default(x),
    )
    (fused,) = operations(program, "neg")
    fused.meta["val"] = fused.args[0].meta["val"]
    assert origin(fused).merged
    assert origin(*operations(reloaded(program), "neg")) == origin(fused)


def test_exported_replacement_takes_the_lines_of_the_match(gm, operations):
    class Negate(nn.Module):
        def forward(self, x):
            return (x.neg(),)

    fx.replace_pattern(gm, lambda x: aten.cos.default(x), export(Negate(), (X,)).graph_module)
    assert origin(*operations(gm, "neg")).source == "b = a.cos()"


def test_what_the_pass_set_stays(gm, chain):
    with propagating(gm):
        new = replace(chain[1], aten.neg.default)
        new.meta["custom"] = {"mine": True}
        other = replace(chain[2], aten.abs.default)
        other.stack_trace = 'File "my_pass.py", line 3, in run'
    assert (origin(new).annotation, origin(new).source) == ({"mine": True}, "b = a.cos()")
    assert (origin(other).filename, origin(other).inferred) == ("my_pass.py", False)


def test_rewiring_by_assignment(gm, chain):
    sin, cos, exp = chain
    with propagating(gm), gm.graph.inserting_before(exp):
        exp.args = (gm.graph.call_function(aten.neg.default, (sin,)),)
        gm.graph.erase_node(cos)
    assert origin(exp.args[0]).source == "b = a.cos()"


def test_inserted_nodes_go_with_a_neighbour(gm, chain):
    sin, cos, _ = chain
    with propagating(gm):
        for user in (sin, cos):
            with gm.graph.inserting_before(user):
                user.replace_input_with(
                    *user.args, gm.graph.call_function(aten.clone.default, user.args)
                )
    assert origin(sin.args[0]).source == origin(cos.args[0]).source == "a = x.sin()"
    assert "from_node" not in cos.args[0].meta


def test_no_trace_is_invented(gm, chain):
    chain[1].meta.clear()
    with propagating(gm):
        new = replace(chain[1], aten.neg.default)
        with gm.graph.inserting_before(new):
            unrelated = gm.graph.call_function(aten.ones.default, ([1],))
    assert audit(gm) == [unrelated, new]


def test_common_subexpressions(operations):
    class Twice(nn.Module):
        def forward(self, x):
            with annotate({"block": 1, "step": "a"}):
                a = x.sin()
            with annotate({"block": 1, "step": "b"}):
                return a + x.sin()

    gm = export(Twice(), (X,)).graph_module
    first, second = operations(gm, "sin")
    with propagating(gm):
        second.replace_all_uses_with(first)
    assert origin(first).annotation == {"block": 1}
    assert [each.source for each in origin(first).merged] == ["return a + x.sin()"]


def test_two_layers_become_one(operations):
    class Heads(nn.Module):
        def forward(self, x):
            with annotate({"block": 1, "head": "query"}):
                query = x.sin()
            with annotate({"block": 1, "head": "key"}):
                return query, x.cos()

    gm = export(Heads(), (X,)).graph_module
    heads = operations(gm)
    with propagating(gm), gm.graph.inserting_before(heads[0]):
        both = gm.graph.call_function(aten.frexp.Tensor, heads[0].args)
        parts = [gm.graph.call_function(operator.getitem, (both, i)) for i in (0, 1)]
        for head, part in zip(heads, parts, strict=True):
            head.replace_all_uses_with(part)
    assert origin(both).annotation == {"block": 1}
    assert len(origin(both).merged) == 1
    assert [origin(part).annotation["head"] for part in parts] == ["query", "key"]


def test_removing_a_node_leaves_its_input_alone(gm, chain):
    before = origin(chain[0])
    with propagating(gm):
        chain[1].replace_all_uses_with(chain[0])
    assert origin(chain[0]) == before


def test_replacing_a_node_by_a_constant(gm, chain):
    with propagating(gm):
        chain[0].replace_all_uses_with(1.0)
    assert chain[1].args == (1.0,)


def test_subgraphs(operations):
    class Branch(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x,))

    program = export(Branch(), (X,))
    with propagating(program):
        new = replace(*operations(program, "sin"), aten.neg.default)
    assert "v.sin()" in origin(new).source


def test_no_hook_outlives_the_block():
    gm = fx.symbolic_trace(nn.Sequential(nn.ReLU()))
    with pytest.raises(KeyError), propagating(gm):
        clone = copy.deepcopy(gm)
        raise KeyError
    for module in (gm, clone):
        assert b"fx_meta_propagate" not in pickle.dumps(module)


def test_plain_module_is_refused():
    with pytest.raises(TypeError, match="Chain has no FX graph"), propagating(Chain()):
        pass


@pytest.mark.parametrize("seed", range(100))
def test_any_sequence_of_rewrites_tracks_exactly_the_lines_it_covers(seed):
    rng, graph = random.Random(seed), fx.Graph()
    node, covers = graph.placeholder("x"), {}
    for line in range(1, 13):
        node = graph.call_function(torch.sin, (node,))
        node.stack_trace = f'File "model.py", line {line}, in forward'
        covers[node] = {line}
    graph.output(node)
    with propagating(fx.GraphModule(nn.Module(), graph)):
        for _ in range(10):
            old = rng.choice(list(covers))
            (source,), lines = old.args, covers.pop(old)
            if source in covers and rng.random() < 0.5:
                new = replace(old, torch.cos, *source.args)
                graph.erase_node(source)
                lines |= covers.pop(source)
            else:
                new = replace(old, torch.cos)
            covers[new] = lines
    for node, lines in covers.items():
        assert {each.lineno for each in (origin(node), *origin(node).merged)} == lines
