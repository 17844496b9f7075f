"""Find a bug in an Inductor pass, although looking at the values makes it go away.

python examples/match_faulty_fusion.py [report.html]      needs a C++ compiler
"""

import sys
from pathlib import Path

import torch
from debug_handle_match import backends, compare

aten = torch.ops.aten


class Gate(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate = x.sigmoid()
        mixed = gate * x + x
        return mixed.tanh()


def fuse_multiply_add(graph: torch.fx.Graph) -> None:
    """Like any fusion, it applies only where nothing else reads the product. It has a bug."""
    for add in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        product = add.args[0]
        if product.target == aten.mul.Tensor and len(product.users) == 1:
            add.target = aten.sub.Tensor


torch.manual_seed(0)
backend = backends.Inductor(options={"post_grad_custom_post_pass": fuse_multiply_add})
report = compare(Gate(), (torch.randn(4, 8),), backend=backend)
print(report)
if len(sys.argv) > 1:
    Path(sys.argv[1]).write_text(report.to_html(), encoding="utf-8")
