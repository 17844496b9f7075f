"""pt2e int8 candidates. The quantizer comes with ExecuTorch."""

import pytest
import torch
from debug_handle_match import compare
from torch import nn
from torch.export import export

pytestmark = pytest.mark.executorch


def quantized(model, args, **config):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = xnnpack.XNNPACKQuantizer()
    quantizer.set_global(xnnpack.get_symmetric_quantization_config(**config))
    observed = prepare_pt2e(export(model, args).module(), quantizer)
    observed(*args)
    return convert_pt2e(observed)


@pytest.fixture
def convnet(net):
    def f(m, x):
        x = m[1](m[0](x)).relu_()
        x = (m[2](x) + x).relu()
        return m[3](x.mean((2, 3)))

    norm = nn.BatchNorm2d(8)
    norm.running_var.uniform_(0.1, 4)
    return net(f, nn.Conv2d(3, 8, 3), norm, nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 16))


@pytest.mark.parametrize("backend", ["eager", "xnnpack"])
def test_a_sound_quantization_has_a_row_for_each_layer_and_no_culprit(convnet, backend):
    args = (torch.randn(2, 3, 12, 12),)
    report = compare(convnet, args, quantized(convnet, args), backend)
    assert not report.culprits, report
    rows = {row.nodes: row for row in report.rows}
    layers = [("conv2d", "batch_norm", "relu_"), ("conv2d_1",), ("add", "relu"), ("linear",)]
    assert all(25 < rows[layer].sqnr < 70 for layer in layers), report
    assert rows[layers[0]].module == "layers.0"
    assert [row.sqnr for row in report.ranked] == sorted(row.sqnr for row in report.rows)


@pytest.mark.parametrize(
    ("backend", "config"),
    [("eager", {}), ("xnnpack", {"is_dynamic": True, "is_per_channel": True})],
)
def test_the_layer_that_quantizes_worst_is_ranked_first(net, backend, config):
    model = net(lambda m, x: m[2](m[1](m[0](x).relu()).relu()), *(nn.Linear(32, 32) for _ in "abc"))
    model.layers[0].bias.data[0] = -100  # This feature is always 0,
    model.layers[1].weight.data[:, 0] = 40  # so its huge weights only coarsen the others.
    args = (torch.randn(16, 32),)
    report = compare(model, args, quantized(model, args, **config), backend)
    assert report.ranked[0].module == "layers.1", report
    assert report.culprits == report.ranked[:1], report


def test_a_quantized_reference_tests_the_integer_kernels(convnet):
    args = (torch.randn(2, 3, 12, 12),)
    report = compare(export(quantized(convnet, args, is_per_channel=True), args), backend="xnnpack")
    assert not report.culprits, report
    assert len(report.rows) >= 5
