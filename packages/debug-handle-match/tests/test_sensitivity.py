"""`sensitivity`, checked against quantizing the model anew."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from debug_handle_match import InputError, Report, compare, sensitivity
from torch import nn
from torch.export import Dim, export

needs_torchao = pytest.mark.executorch


def pt2e(program, batches, keep=lambda node: True, **config):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = xnnpack.XNNPACKQuantizer().set_filter_function(keep)
    quantizer.set_global(xnnpack.get_symmetric_quantization_config(**config))
    observed = prepare_pt2e(program.module(), quantizer)
    for batch in batches:
        observed(batch)
    return convert_pt2e(observed)


@torch.no_grad()
def sqnr(model, candidate, batches):
    noises = [((candidate(x) - model(x)).norm() / model(x).norm()).item() ** 2 for x in batches]
    return -10 * math.log10(sum(noises) / len(noises) or 1e-30)


def mlp(depth=6, width=32):
    pairs = [(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*(layer for pair in pairs for layer in pair)).eval()


def rounded(model, bits):
    """A copy whose weights have so many bits, by the number of the layer."""
    model = copy.deepcopy(model)
    for at, count in bits.items():
        weight = model[at].weight.data
        step = weight.abs().max() / 2 ** (count - 1)
        weight.copy_((weight / step).round() * step)
    return model


@pytest.mark.parametrize("seed", range(4))
def test_each_layers_cost_is_that_of_quantizing_it_alone(seed):
    draw, model = random.Random(seed), mlp()
    bits = {at: draw.randint(3, 9) for at in range(0, 12, 2)}
    batches = [torch.randn(draw.choice([3, 8]), 32) for _ in range(6)]
    plan = sensitivity(model, rounded(model, bits), iter(batches))
    assert plan.sqnr == pytest.approx(sqnr(model, rounded(model, bits), batches), abs=0.01)
    assert len(plan.ranked) == 6
    for layer in plan.ranked:
        (at,) = map(int, layer.modules)
        alone = sqnr(model, rounded(model, {at: bits[at]}), batches)
        assert layer.sqnr == pytest.approx(alone, abs=0.01 if layer.is_measured else 3)
        assert (layer.cause, layer.weights) == ("weights", 1)

    target = plan.sqnr + 9
    found = plan.reach(target)
    rest = {at: count for at, count in bits.items() if str(at) not in found.modules}
    assert found.score == pytest.approx(sqnr(model, rounded(model, rest), batches), abs=0.01)
    assert found.score >= target
    for at in map(int, found.modules):
        assert sqnr(model, rounded(model, rest | {at: bits[at]}), batches) < target
    assert plan.reach(plan.sqnr - 1).layers == ()


def test_a_metric_decides_what_matters(net):
    model = net(lambda m, x: {"wanted": m[0](x), "other": m[1](x)}, *mlp(2)[::2])
    coarse, batches = copy.deepcopy(model), torch.randn(4, 64, 32).unbind()
    coarse.layers = rounded(model.layers, {0: 4, 1: 2})
    labels = [model(x)["wanted"].argmax(1) for x in batches]

    def loss(output, expected):
        return F.mse_loss(output["wanted"], expected["wanted"])

    def accuracy(output, label):
        return (output["wanted"].argmax(1) == label).float().mean()

    assert sensitivity(model, coarse, batches).ranked[0].modules == ("layers.1",)
    by_loss = sensitivity(model, coarse, batches, loss)
    by_accuracy = sensitivity(model, coarse, batches, accuracy, targets=labels)
    assert by_loss.ranked[0].modules == by_accuracy.ranked[0].modules == ("layers.0",)
    assert by_loss.reach(1e-9).modules == by_accuracy.reach(1).modules == ("layers.0",)
    assert by_accuracy.metric < by_accuracy.float_metric == 1 and "metric" in str(by_accuracy)
    with pytest.raises(InputError, match="the float model has 1"):
        by_accuracy.reach(1.5)


def test_a_model_with_no_gradient_and_with_state_is_measured_and_left_as_it_was(net):
    def f(m, x):
        x.mul_(2)
        return m[1](m[0](x).detach()).nextafter(x)

    model, batches = net(f, *mlp(2)[::2]), [torch.randn(4, 32)]
    coarse, before = copy.deepcopy(model), batches[0].clone()
    coarse.layers = rounded(model.layers, {0: 3, 1: 8})
    with torch.inference_mode():
        plan = sensitivity(model, coarse, batches)
    assert [layer.modules for layer in plan.ranked] == [("layers.0",), ("layers.1",)]
    assert torch.equal(batches[0], before) and all(w.grad is None for w in model.parameters())


def test_bad_arguments_are_named(net):
    model, batches = mlp(2), [torch.randn(4, 32)]
    coarse, moved = rounded(model, {0: 4}), nn.Sequential(*mlp(2)[::2])
    scaled = rounded(moved, {0: 12})
    scaled[0].weight.data *= 8
    scaled[0].bias.data *= 8
    scaled[1].weight.data /= 8
    for arguments, text in [
        ((model, "x", batches), "x can't be read"),
        ((model, 3, batches), "must be a module"),
        ((model, coarse, batches[0]), r"pass \[batch\]"),
        ((model, coarse, []), "no batches"),
        ((model, coarse, [torch.randn(4, 3)]), "can't be exported"),
        ((export(model, (batches[0],)), coarse, [torch.randn(5, 32)]), "don't fit"),
        ((model, model, batches), "nothing .* differs"),
        (
            (model, nn.Sequential(coarse[0], nn.ReLU(), *coarse[2:]), batches),
            "more than quantization",
        ),
        ((moved, scaled, batches), "scales have been moved"),
        ((model, coarse, batches, lambda got, want: got), "the metric fails"),
    ]:
        with pytest.raises(InputError, match=text):
            sensitivity(*arguments)


@pytest.fixture
def convnet(net):
    def f(m, x):
        x = F.hardswish(m[1](m[0](x)), inplace=True)
        x = F.max_pool2d(m[2](x).relu() + x, 2)
        return m[4](m[3](x.flatten(1)).relu())

    norm = nn.BatchNorm2d(8)
    norm.running_var.uniform_(0.01, 4)
    convs = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1)
    return net(f, convs[0], norm, convs[1], nn.Linear(128, 32), nn.Linear(32, 16))


@needs_torchao
@pytest.mark.parametrize("config", [{}, {"is_per_channel": True, "is_dynamic": True}])
def test_pt2e_takes_the_result_and_gets_what_was_foretold(convnet, config):
    batches = torch.randn(4, 8, 3, 10, 10).unbind()
    program = export(convnet, (batches[0],), dynamic_shapes=(({0: Dim.AUTO},),))
    quantized = pt2e(program, batches, **config)
    plan = sensitivity(program, quantized, batches)
    assert plan.sqnr == pytest.approx(sqnr(convnet, quantized, batches), abs=0.01)
    for gain in (0.5, 2):
        found = plan.reach(plan.sqnr + gain)
        again = pt2e(program, batches, found.quantizes_node, **config)
        assert sqnr(convnet, again, batches) > found.score - 0.5 > plan.sqnr + gain - 0.5
    exported = sensitivity(program, export(quantized, (batches[0],)), batches)
    assert [layer.nodes for layer in exported.ranked] == [layer.nodes for layer in plan.ranked]


@needs_torchao
@pytest.mark.parametrize("cause", ["weights", "rounding", "clipping"])
def test_the_kinds_of_error_are_told_apart(net, cause):
    model = net(lambda m, x: m[2](m[1](m[0](x).relu()).sin()), *mlp(3)[::2])
    first, second = model.layers[:2]
    batches = torch.randn(4, 16, 32).unbind()
    if cause == "weights":  # This feature is always 0, so its weights only coarsen the others.
        first.bias.data[0], second.weight.data[:, 0] = -100, 10
    elif cause == "rounding":  # This one is not used, and only coarsens the other activations.
        first.bias.data[0], second.weight.data[:, 0] = 100, 0
    program = export(model, (batches[0],))
    quantized = pt2e(program, [x / 4 for x in batches] if cause == "clipping" else batches)
    worst = sensitivity(program, quantized, batches).ranked[0]
    assert worst.cause == cause and getattr(worst, cause) > 0.9
    assert worst.name == ("linear_1" if cause == "weights" else "linear")


@needs_torchao
@pytest.mark.parametrize("name", ["Int8WeightOnly", "Int8DynamicActivationInt8Weight"])
def test_torchaos_quantize_takes_the_result(name):
    from torchao import quantization

    def quantize(*choice):
        config = getattr(quantization, f"{name}Config")()
        quantization.quantize_(result := copy.deepcopy(model), config, *choice)
        return result

    model = nn.Sequential(*mlp(4)[::2]).eval()
    model[0].bias.data[0], model[1].weight.data[:, 0] = 60, 0
    model[1].weight.data[0], model[1].bias.data[0], model[2].weight.data[:, 0] = 0, 0, 3
    batches = [torch.randn(rows, 32) for rows in (24, 24, 18)]
    plan = sensitivity(model, quantize(), batches)
    want = ("1", "rounding") if "Activation" in name else ("2", "weights")
    assert (*plan.ranked[0].modules, plan.ranked[0].cause) == want
    found = plan.reach(plan.sqnr + 6)
    assert want[0] in found.modules and len(found.modules) < 4
    again = sqnr(model, quantize(found.quantizes_module), batches)
    assert again == pytest.approx(found.score, abs=0.01)


@needs_torchao
@pytest.mark.parametrize("backend", ["eager", "xnnpack"])
def test_a_ruined_output_fails_though_each_layer_passes(net, backend):
    model = net(lambda m, x: m[2](m[1](m[0](x))), *(nn.Linear(8, 8, bias=False) for _ in "abc"))
    model.layers[0].weight.data[0] *= 150
    model.layers[1].weight.data[:, 0] /= 150
    args = (torch.randn(32, 8),)
    program = export(model, args)
    quantized = pt2e(program, args, is_per_channel=True)
    report = compare(program, args, quantized, backend)
    assert [row.module for row in report.culprits] == ["layers.0"], report
    assert report.culprits[0].sqnr > 12 and "leave in float: linear, linear_1" in str(report)
    assert "What the layers cost" in report.to_html()
    assert Report.from_json(report.to_json()) == report
    assert not compare(program, args, quantized, backend, min_sqnr=0).culprits


@needs_torchao
def test_an_op_that_reads_a_value_before_it_is_clipped_is_exact(net):
    model = net(lambda m, x: (m[1](y := m[0](x).exp()), y.cumsum(0)), *mlp(2)[::2])
    args = (torch.randn(8, 32) * 3,)
    program = export(model, args)
    report = compare(program, args, pt2e(program, [args[0] / 2]), "eager")
    assert [row.own_error for row in report.rows if "cumsum" in row.nodes] == [0]


@needs_torchao
def test_a_folded_norm_before_an_in_place_op_is_no_fault(convnet):
    args = (torch.randn(8, 3, 10, 10),)
    program = export(convnet, args)
    report = compare(program, args, pt2e(program, args, is_per_channel=True), "eager")
    assert not report.culprits and report.ranked[0].sqnr > 25, report
    assert ("conv2d", "batch_norm") in [row.nodes for row in report.rows]


@needs_torchao
def test_a_pool_stays_quantized_for_as_long_as_the_layer_before_it(net):
    def f(m, x):
        return m[1](F.adaptive_avg_pool2d(m[0](x).relu(), 1).flatten(1))

    model, batches = (
        net(f, nn.Conv2d(3, 8, 3), nn.Linear(8, 4)),
        torch.randn(3, 8, 3, 24, 24).unbind(),
    )
    program = export(model, (batches[0],))
    plan = sensitivity(program, pt2e(program, batches), batches)
    found = plan.reach(plan.sqnr + 3)
    assert sqnr(model, pt2e(program, batches, found.quantizes_node), batches) > plan.sqnr + 3


def test_a_module_is_in_float_in_all_of_its_calls(net):
    model = net(lambda m, x: m[1](m[0](m[0](x).tanh()).tanh()), *mlp(2)[::2])
    coarse, batches = (
        copy.deepcopy(model),
        [torch.randn(1, 32), torch.randn(5, 32), torch.randn(9, 32)],
    )
    coarse.layers = rounded(model.layers, {0: 3, 1: 8})
    plan = sensitivity(model, coarse, batches)
    found = plan.reach(plan.sqnr + 0.1)
    coarse.layers = rounded(model.layers, {1: 8})
    assert found.modules == ("layers.0",)
    assert found.score == pytest.approx(sqnr(model, coarse, batches), abs=0.01)


def test_a_quantized_model_may_beat_the_float_one():
    model, batches = mlp(2), torch.randn(2, 64, 32).unbind()
    coarse = rounded(model, {0: 4, 2: 4})
    labels = [coarse(x).detach() for x in batches]
    plan = sensitivity(model, coarse, batches, F.mse_loss, targets=labels)
    assert plan.metric < plan.float_metric and plan.reach(1.0).layers == ()


@needs_torchao
@pytest.mark.parametrize("is_ruined", [False, True])
@pytest.mark.parametrize("end", ["argmax", "mask"])
def test_the_end_of_a_model_does_not_hide_its_loss(net, end, is_ruined):
    def f(m, x):
        y = m[2](m[1](m[0](x)))
        return y.argmax(1) if end == "argmax" else y.masked_fill(x > 1, torch.finfo().min)

    model, args = net(f, *(nn.Linear(8, 8, bias=False) for _ in "abc")), (torch.randn(32, 8),)
    model.layers[0].weight.data[0] *= 150 if is_ruined else 1
    model.layers[1].weight.data[:, 0] /= 150 if is_ruined else 1
    program = export(model, args)
    report = compare(program, args, pt2e(program, args, is_per_channel=True), "eager")
    assert [row.module for row in report.culprits] == ["layers.0"] * is_ruined, report
