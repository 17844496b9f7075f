"""Candidates that were quantized as modules: by torch.ao, by torchao and by hand."""

import copy

import pytest
import torch
from debug_handle_match import InputError, compare
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.bias = linear.bias
        self.register_buffer("scale", linear.weight.data.abs().amax(1, keepdim=True) / 127)
        self.register_buffer("weight", (linear.weight.data / self.scale).round().to(torch.int8))

    def forward(self, x):
        return nn.functional.linear(x, self.weight * self.scale, self.bias)


def by_hand(model, args):
    for block in model:
        block.up, block.down = Int8Linear(block.up), Int8Linear(block.down)
    return model


def dynamic(model, args):
    return ao.quantize_dynamic(model)


def static(model, args):
    observed = quantize_fx.prepare_fx(model, ao.get_default_qconfig_mapping(), args)
    observed(*args)
    return quantize_fx.convert_fx(observed)


def simulated(model, args):
    for block in model.train():
        block.down.qconfig = ao.get_default_qat_qconfig()
    model = ao.prepare_qat(model)
    model(*args)
    return model.apply(ao.disable_observer).eval()


def weight_only(model, args):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize(
    "quantize",
    [by_hand, dynamic, static, simulated, pytest.param(weight_only, marks=pytest.mark.executorch)],
)
def test_only_a_layer_that_quantizes_badly_is_a_culprit(quantize):
    model, args = nn.Sequential(Block(), Block(), Block()).eval(), (torch.randn(64, 32),)

    def report(**options):
        candidate = quantize(copy.deepcopy(model), args)
        return compare(model, args, candidate, "eager", min_sqnr=18, **options)

    sound = report()
    assert not sound.culprits and 20 < sound.ranked[0].sqnr < 70, sound

    model[1].up.weight.data[0], model[1].up.bias.data[0] = 0, -1  # This feature is always 0,
    model[1].down.weight.data[:, 0] = 300  # so its huge weights only coarsen the others.
    whole = report()
    assert [row.module for row in whole.culprits] == ["1.down"], whole
    assert report(memory_budget=100_000).rows == whole.rows


def test_a_fused_layer_shares_a_row_with_its_norm_and_activation():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)]
    model = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub()).eval()
    model[2].running_var.uniform_(0.1, 4)
    args = (torch.randn(2, 3, 12, 12),)
    fused = ao.fuse_modules(model, ["1", "2", "3"])
    fused.qconfig = ao.get_default_qconfig()
    observed = ao.prepare(fused)
    observed(*args)
    report = compare(model, args, ao.convert(observed), "eager")
    assert [row.nodes for row in report.rows] == [("conv2d", "batch_norm", "relu"), ("conv2d_1",)]
    assert not report.culprits, report


def test_a_module_that_cannot_be_exported_needs_the_eager_backend():
    model, args = Block().eval(), (torch.randn(4, 32),)
    with pytest.raises(InputError, match='backend="eager"'):
        compare(model, args, ao.quantize_dynamic(model), "inductor")


def test_one_byte_inputs_do_not_excuse_a_fault(net):
    model = net(lambda m, x: m[0](x / 255), nn.Linear(8, 8))
    wrong = copy.deepcopy(model)
    wrong.layers[0].weight.data[0] *= 1.01
    args = (torch.randint(255, (4, 8), dtype=torch.uint8),)
    assert [row.module for row in compare(model, args, wrong, "eager").culprits] == ["layers.0"]
