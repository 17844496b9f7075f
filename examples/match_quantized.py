"""An int8 model has lost accuracy. Find the layer, and leave it in float.

Needs debug-handle-match[executorch].
"""

import torch
from debug_handle_match import compare
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.mix, self.head = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 8)
        self.stem.bias.data[0] = -1e3  # A dead unit, which does no harm in itself.
        self.mix.weight.data[:, 0] = 300  # But the weights that read it set this layer's scale.

    def forward(self, x):
        x = self.stem(x).relu()
        x = self.mix(x).tanh()
        return self.head(x)


def quantize(program, args, skip=()):
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    quantizer.set_filter_function(lambda node: node.name not in skip)
    prepared = prepare_pt2e(program.module(), quantizer)
    prepared(*args)
    return convert_pt2e(prepared)


torch.manual_seed(0)
args = (torch.randn(64, 32),)
program = torch.export.export(Net().eval(), args)

report = compare(program, args, quantize(program, args), backend="xnnpack")
print(report)

worst = report.ranked[0]
better = compare(program, args, quantize(program, args, worst.nodes), backend="xnnpack")
before, after = report.rows[-1].error, better.rows[-1].error
print(f"\nWith {worst.module} in float, the output's error goes from {before:.0%} to {after:.0%}.")
