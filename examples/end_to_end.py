"""Annotate a small transformer, export it, save and load it, and compile it twice.

A failed assert and a numerical fault are both traced to the same block of the source.
"""

import copy
import tempfile
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.traceback import annotate

GOOD, BAD = torch.tensor([[1, 2, 3, 4]]), torch.tensor([[1, 2, 99, 4]])


class Block(nn.Module):
    def __init__(self, limit, width=32):
        super().__init__()
        self.limit = limit
        self.qkv, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        with annotate({"stage": "attention"}):
            x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        with annotate({"stage": "mlp"}):
            h = F.gelu(self.up(x))
            assert h.le(self.limit).all(), "activation too large"
            return x + self.down(h)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 32)
        self.embed.weight.data[99] *= 1000
        self.blocks = nn.Sequential(Block(limit=1e6), Block(limit=50))

    def forward(self, ids):
        return self.blocks(self.embed(ids))


def export_save_and_load(folder):
    torch.manual_seed(0)
    program = torch.export.export(Transformer().eval(), (GOOD,), strict=True)
    torch.export.save(program, folder / "model.pt2")
    return torch.export.load(folder / "model.pt2")


def failure(model):
    with torch.no_grad():
        model(GOOD)
        try:
            model(BAD)
        except RuntimeError as error:
            return error
    raise SystemExit("The assert did not fire.")


def fail_under_inductor(program):
    return failure(torch.compile(program.module(), fullgraph=True))


def fail_under_aot_inductor(program, folder):
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "aot.pt2"))
    return failure(torch._inductor.aoti_load_package(path))


def compare_with_a_faulty_rewrite(program):
    from debug_handle_match import compare

    candidate = copy.deepcopy(program)
    gelu = candidate.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default)[1]
    gelu.target = torch.ops.aten.silu.default
    candidate.graph_module.recompile()
    return compare(program, (GOOD,), candidate, backend="inductor")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        program = export_save_and_load(Path(name))
        print("Inductor:", *traceback.format_exception_only(fail_under_inductor(program)))
        print("AOTInductor:", fail_under_aot_inductor(program, Path(name)), end="\n\n")
        print(compare_with_a_faulty_rewrite(program))
