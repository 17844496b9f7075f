import copy
import gc
import math
import random
import weakref
from pathlib import Path

import pytest
import torch
from debug_handle_match import BackendError, InputError, backends, compare
from torch.export import Dim, export
from torch.fx.traceback import annotate

aten, X = torch.ops.aten, torch.randn(4, 8, generator=torch.Generator().manual_seed(3))


def spoiled(model, *layers, by=1.01):
    candidate = copy.deepcopy(model)
    for layer in layers:
        candidate.layers[layer].weight.data[0] *= by
    return candidate


def test_inherited_error_blames_nobody(chain):
    report = compare(chain, (X,), spoiled(chain, 1), "eager")
    assert [row.error > 0 for row in report.rows] == [False, False, True, True, True]
    assert [row.own_error > 0 for row in report.rows] == [False, False, True, False, False]


def test_two_faults_are_two_culprits_in_execution_order(chain):
    report = compare(chain, (X,), spoiled(chain, 2, 0), "eager")
    assert [row.nodes for row in report.culprits] == [("linear",), ("linear_2",)]


@pytest.mark.parametrize("strict", [False, True])
def test_a_row_has_its_line_module_and_annotation(strict):
    class Block(torch.nn.Module):
        def forward(self, x):
            with annotate({"stage": 2}):
                return x.sin()

    with torch.fx.traceback.preserve_node_meta():
        program = export(torch.nn.Sequential(Block()), (X,), strict=strict)
    (row,) = compare(program, backend="eager").rows
    assert row.source == f"{__file__}:{Block.forward.__code__.co_firstlineno + 2}"
    assert (row.place.code, row.module, row.annotation) == ("return x.sin()", "0", {"stage": 2})


def test_a_fault_in_a_branch_is_named(net, rewritten):
    def edit(module, nodes):
        body = module.false_graph_0
        body.graph.find_nodes(op="call_function", target=aten.cos.default)[
            0
        ].target = aten.sin.default
        body.recompile()

    model = net(lambda m, x: torch.cond(x.sum() > 99, lambda v: -v, lambda v: v.cos().exp(), (x,)))
    (row,) = compare(model, (X,), rewritten(model, (X,), edit), "eager").culprits
    assert row.op == "aten.cos.default" and row.source.startswith(str(Path(__file__).parent))
    assert "in the branch taken, cos is wrong" in row.detail


def test_a_candidate_written_apart_is_paired_by_its_structure(net):
    reference = net(lambda m, x: ((x + 1).sin() + 2).cos() + 3)
    candidate = net(lambda m, x: (x.sin() + 2).cos() + 3)
    report = compare(reference, (X,), candidate, "eager")
    assert [row.nodes for row in report.culprits] == [("add", "sin")]


@pytest.mark.parametrize("budget", [1 << 30, 4000])
def test_a_rewrite_may_change_the_layout_of_many_values(net, budget):
    def steps(x):
        return x.sin().exp().cos().sin().tanh().abs().sqrt().neg()

    reference, args = net(lambda m, x: steps(x).sum(0) * 2), (torch.randn(8, 8),)
    candidate = net(lambda m, x: steps(x.t()).sum(1) * 2)
    assert not compare(reference, args, candidate, "eager", memory_budget=budget).culprits


def test_fused_projections_keep_their_own_rows(net):
    def attend(q, k, v):
        return (q @ k.t()).softmax(-1) @ v

    reference = net(
        lambda m, x: attend(*(f(x) for f in m)), *(torch.nn.Linear(8, 8) for _ in "qkv")
    )
    fused = net(lambda m, x: attend(*m[0](x).chunk(3, -1)), torch.nn.Linear(8, 24))
    for name, parameter in fused.layers[0].named_parameters():
        parameter.data = torch.cat([getattr(layer, name).data for layer in reference.layers])
    fused.layers[0].weight.data[9] *= 1.01
    assert [row.module for row in compare(reference, (X,), fused, "eager").culprits] == ["layers.1"]


def test_one_hidden_op_behind_two_wrong_values_is_one_culprit():
    other = export(torch.nn.GRU(8, 8), (X,)).run_decompositions()
    (row,) = compare(torch.nn.GRU(8, 8), (X,), other, "eager").culprits
    assert row.op == "aten.gru.input"


def test_an_op_that_only_writes_is_named(net):
    @torch.library.custom_op("match_tests::accumulate", mutates_args=["total"])
    def accumulate(total: torch.Tensor, term: torch.Tensor) -> None:
        total.add_(term)

    def model(k):
        return net(lambda m, x: (total := x.sin(), accumulate(total, x * k), total.exp())[2])

    report = compare(model(1), (X,), model(2), "eager")
    assert [row.nodes for row in report.culprits] == [("mul",)]
    assert report.rows[-1].nodes == ("accumulate", "exp")


def test_fake_quantization_is_ranked(net):
    def fake(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.03, 0, -128, 127)

    layers = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    reference = net(lambda m, x: m[1](m[0](x)), *layers)
    report = compare(reference, (X,), net(lambda m, x: fake(m[1](fake(m[0](x)))), *layers), "eager")
    assert not report.culprits and [20 < row.sqnr < 50 for row in report.rows] == [True, True]


def test_a_half_candidate_gets_the_tolerance_of_its_dtype(chain):
    candidate = export(copy.deepcopy(chain).bfloat16(), (X.bfloat16(),))
    report = compare(chain, (X,), candidate, "eager")
    assert not report.culprits and all(row.own_error > 1e-4 for row in report.rows)
    assert not compare(chain, (X,), copy.deepcopy(chain).half(), "eager").culprits
    (row,) = compare(chain, (X,), spoiled(chain, 1, by=2).half(), "eager").culprits
    assert row.nodes == ("linear_1",)


def test_given_tolerances_replace_the_defaults(chain):
    assert not compare(chain, (X,), spoiled(chain, 1), "eager", atol=0.1).culprits
    assert compare(chain, (X,), spoiled(chain, 1, by=1 + 1e-6), "eager", rtol=0).culprits


def test_keywords_and_dicts_are_taken_in_any_order(net):
    model = net(lambda m, d, *, a, b: d["p"].sin() - d["q"] / a + b)
    program = export(model, ({"p": X, "q": X + 1},), {"a": X + 9, "b": X * 2})
    args, kwargs = ({"q": X * 0, "p": X},), {"b": X, "a": X * 0 + 1}
    seen = []

    def backend(program, inputs):
        seen.append(backends.Eager()(program, inputs))
        return seen[-1]

    assert not compare(program, args, backend=backend, kwargs=kwargs, isolate=False).culprits
    assert seen[0][0].equal(X.sin() + X)


def test_other_sizes_than_were_exported(chain):
    shapes = (({0: Dim("batch")},),)
    programs = [export(m, (X,), dynamic_shapes=shapes) for m in (chain, spoiled(chain, 1))]
    report = compare(programs[0], (torch.randn(9, 8),), programs[1], "eager")
    assert [row.nodes for row in report.culprits] == [("linear_1",)]


def test_a_model_in_training_keeps_its_statistics():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 2))
    before = copy.deepcopy(model.state_dict())
    assert not compare(model, (X.clone().requires_grad_() * 2,), backend="eager").culprits
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (lambda y: y[:1], "its shape is [1, 8] instead of [4, 8]"),
        (lambda y: y.long(), "its dtype is torch.int64"),
        (lambda y: y.where(y != 0, math.nan), "is nan instead of 0"),
        (lambda y: y.where(y != 0, math.inf), "is inf instead of 0"),
    ],
)
def test_nothing_is_broadcast_or_lost_to_a_nan(net, change, detail):
    def backend(program, inputs):
        return [change(y) for y in backends.Eager()(program, inputs)]

    (row,) = compare(net(lambda m, x: x.relu()), (X[:1].expand(4, 8),), backend=backend).culprits
    assert detail in row.detail and row.own_error == math.inf


def test_a_backend_gets_no_tolerance_for_a_precision_it_was_not_given(net):
    def backend(program, inputs):
        return [y.bfloat16() for y in backends.Eager()(program, inputs)]

    assert compare(net(lambda m, x: x.sin()), (X,), backend=backend).culprits


def test_nans_and_infinities_in_the_same_places_agree(net):
    report = compare(net(lambda m, x: x.log() + 1 / x.relu()), (X,), backend="eager")
    assert {row.own_error for row in report.rows} == {row.error for row in report.rows} == {0}


def test_an_op_that_nothing_reads_is_unmatched(net):
    report = compare(net(lambda m, x: (x.exp(), x.sin())[1]), (X,), backend="eager")
    assert [(u.nodes, u.reason) for u in report.unmatched] == [
        (("exp",), "no output depends on it")
    ]


def test_indices_that_the_reference_rejects_do_not_hide_their_maker(net, rewritten):
    model = net(lambda m, x: x.index_select(1, (x[0] > 0).long() + 1))

    def backend(program, inputs):
        outputs = backends.Eager()(program, inputs)
        return [y + 99 if y.dtype == torch.int64 and y.max() == 2 else y for y in outputs]

    report = compare(model, (X,), backend=backend)
    assert [row.nodes for row in report.culprits] == [("add",)]
    assert "can't run on the runtime's values" in report.unmatched[0].reason


def test_a_value_that_the_backend_cannot_return_joins_the_next_row(net):
    def backend(program, inputs):
        outputs = backends.Eager()(program, inputs)
        if any(y.dtype == torch.bool for y in outputs):
            raise TypeError("no bool outputs")
        return outputs

    report = compare(net(lambda m, x: x.sin().where(x > 0, x.cos()).exp()), (X,), backend=backend)
    assert [row.nodes for row in report.rows] == [("sin",), ("cos",), ("gt", "where"), ("exp",)]
    assert "gt shares a row" in report.notes[0] and "no bool outputs" in report.notes[0]


def test_the_budget_bounds_what_is_held(net):
    def f(m, x):
        for layer in m:
            x += layer(x).tanh()
        return x

    model, x = net(f, *(torch.nn.Linear(8, 8) for _ in range(10))), torch.randn(100, 8)
    alive, peaks = [], []

    def backend(program, inputs):
        outputs = backends.Eager()(program, inputs)
        alive.extend(map(weakref.ref, outputs))
        peaks.append(sum(ref().nbytes for ref in alive if ref() is not None))
        return outputs

    whole = compare(model, (x,), spoiled(model, 6), "eager")
    parts = compare(
        model, (x,), spoiled(model, 6), backend, memory_budget=25 * x.nbytes, isolate=False
    )
    assert parts.rows == whole.rows and len(whole.rows) == 30
    assert len(peaks) > 4 and max(peaks) <= 12 * x.nbytes


def test_nothing_outlives_a_call(chain):
    programs = []

    def backend(program, inputs):
        programs.append(weakref.ref(program.graph_module))
        return backends.Eager()(program, inputs)

    compare(chain, (X,), backend=backend, isolate=False)
    gc.collect()  # On torch 2.11, the last program is freed by a second collection.
    assert [ref() for ref in programs] == [None, None]
    assert gc.get_freeze_count() == 0


def test_progress_is_shown_when_asked_for(chain, capsys):
    compare(chain, (X,), backend="eager")
    assert capsys.readouterr().err == ""
    compare(chain, (X,), backend="eager", progress=True)
    assert "lowering with values exposed" in capsys.readouterr().err


def test_a_vendor_adds_a_backend_through_an_entry_point(chain, tmp_path, monkeypatch):
    (tmp_path / "acme.py").write_text(
        "def make():\n    return lambda program, inputs: program.module()(*inputs)\n"
    )
    info = tmp_path / "acme-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[debug_handle_match.backends]\nacme = acme:make\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert str(compare(chain, (X,), backend="acme")).startswith("No culprit in 5 rows on acme")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"backend": "tpu"}, "no backend 'tpu'; the installed ones are aot_inductor, eager"),
        ({"backend": 3}, "backend must be a name or a callable"),
        ({"reference": 3}, "reference must be a module, a function or an Exported"),
        ({"timeout": 0}, "timeout must be"),
        ({"backward": "yes"}, "backward must be"),
        ({"backward": True, "backend": print}, "gradients can be checked only on"),
        ({"calls": [(X,)], "args": None}, "calls needs backend"),
        ({"reference": abs, "calls": [(X,)], "backend": "inductor"}, "either calls, or args"),
        ({"reference": abs, "args": None, "calls": [], "backend": "inductor"}, "at least one"),
        ({"args": 3}, "args must be a tuple"),
        ({"args": (X, X)}, "takes 1 positional"),
        ({"args": (X[:2],)}, "inputs don't fit.*4"),
        ({"args": (X.double(),)}, "is torch.float64 on cpu, but was exported as torch.float32"),
        ({"args": (3,)}, "inputs don't fit"),
        ({"candidate": torch.nn.GRU(8, 8)}, "the candidate has 2 outputs"),
        ({"candidate": torch.nn.Linear(3, 3)}, "the candidate can't be exported"),
        ({"rtol": -1}, "rtol must be"),
        ({"atol": math.nan}, "atol must be"),
        ({"memory_budget": 0}, "memory_budget must be"),
    ],
)
def test_bad_arguments_are_named(chain, given, message):
    with pytest.raises(InputError, match=message):
        compare(**{"reference": export(chain, (X,)), "args": (X,), "backend": "eager"} | given)


def test_a_reference_that_fails_is_bad_input(net):
    program = export(net(lambda m, i: m[0](i), torch.nn.Embedding(3, 2)), (torch.tensor([1]),))
    with pytest.raises(InputError, match="reference fails on these inputs: embedding raised"):
        compare(program, (torch.tensor([7]),), backend="eager")


@pytest.mark.parametrize(
    ("backend", "message"),
    [(lambda p, i: 1 / 0, "failed: ZeroDivisionError"), (lambda p, i: [], "0 values, not 5")],
)
def test_a_backend_that_fails_is_named(chain, backend, message):
    with pytest.raises(BackendError, match=message):
        compare(chain, (X,), backend=backend)


UNARY = [aten.sin, aten.cos, aten.tanh, aten.sigmoid, aten.erf, aten.atan]
STEPS = [
    *(lambda a, b, op=op: op(a) for op in UNARY),
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: (a @ b) / 8,
    lambda a, b: a.softmax(-1),
    lambda a, b: a.t(),
    lambda a, b: a.clone().add_(b),
    lambda a, b: a.sort(0).values,
    lambda a, b: torch.nn.functional.layer_norm(a, (8,)),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_fault_in_a_random_graph_is_found(seed, net, rewritten):
    rng = random.Random(seed)
    steps = [(rng.choice(STEPS), rng.randrange(n + 1)) for n in range(12)]
    steps[rng.randrange(12)] = rng.choice(STEPS[: len(UNARY)]), 0

    def f(m, x):
        values = [x]
        for step, other in steps:
            values.append(step(values[-1], values[other]))
        return values[-1]

    def edit(module, nodes):
        node = rng.choice([n for n in nodes.values() if n.target in [op.default for op in UNARY]])
        planted.append(node.name)
        node.target = aten.exp.default
        for other in nodes.values():
            if other.op == "call_function" and rng.random() < 0.5:
                other.meta, other.name = {}, f"lost_{len(other.name)}_{other.name}"

    model, args, planted = net(f), (torch.randn(8, 8),), []
    candidate = rewritten(model, args, edit)
    candidate = candidate.run_decompositions() if seed % 3 == 0 else candidate
    report = compare(model, args, candidate, "eager")
    assert len(report.culprits) == 1 and planted[0] in report.culprits[0].nodes, report
    assert len(report.culprits[0].nodes) <= 3, report
