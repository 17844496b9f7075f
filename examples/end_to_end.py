"""Annotate a Llama, export it, save and load it, and compile it twice. Needs transformers.

A failed assert and a numerical fault are both traced to the same block of the source.
"""

import copy
import tempfile
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.fx.traceback import annotate
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaModel

GOOD, BAD = torch.tensor([[1, 2, 3, 4]]), torch.tensor([[1, 2, 99, 4]])
CONFIG = LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)


class CheckedMLP(LlamaMLP):
    def forward(self, x):
        with annotate({"stage": "mlp"}):
            h = F.silu(self.gate_proj(x)) * self.up_proj(x)
            assert h.abs().le(150).all(), "activation too large"
            return self.down_proj(h)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.llama = LlamaModel(CONFIG)
        for layer in self.llama.layers:
            layer.mlp = CheckedMLP(CONFIG)
            layer.mlp.down_proj.weight.data *= 0.01
        # One unit of the last layer answers far too strongly to token 99.
        direction = F.normalize(self.llama.embed_tokens.weight.data[99], dim=0)
        layer.mlp.gate_proj.weight.data[0] = layer.mlp.up_proj.weight.data[0] = 3 * direction

    def forward(self, ids):
        return self.llama(ids, use_cache=False).last_hidden_state


def export_save_and_load(folder):
    torch.manual_seed(0)
    program = torch.export.export(Encoder().eval(), (GOOD,), strict=True)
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
    silu = candidate.graph.find_nodes(op="call_function", target=torch.ops.aten.silu.default)[1]
    silu.target = torch.ops.aten.gelu.default
    candidate.graph_module.recompile()
    return compare(program, (GOOD,), candidate, backend="inductor")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        program = export_save_and_load(Path(name))
        print("Inductor:", *traceback.format_exception_only(fail_under_inductor(program)))
        print("AOTInductor:", fail_under_aot_inductor(program, Path(name)), end="\n\n")
        print(compare_with_a_faulty_rewrite(program))
