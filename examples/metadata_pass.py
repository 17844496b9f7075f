"""Find out what a hand-written pass does to metadata, then fix it with one `with` block."""

import torch
from fx_meta_propagate import audit_pass, origin, propagating
from torch import fx, nn
from torch.fx.traceback import annotate

aten = torch.ops.aten


class Model(nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        with annotate({"layer": 0, "step": "project"}):
            product = torch.mm(x, weight)
        with annotate({"layer": 0, "step": "residual"}):
            return product + x


def fuse_addmm(gm: fx.GraphModule) -> None:
    for add in gm.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        product, bias = add.all_input_nodes
        if product.target is aten.mm.default:
            with gm.graph.inserting_before(add):
                fused = gm.graph.call_function(aten.addmm.default, (bias, *product.args))
            add.replace_all_uses_with(fused)
    gm.graph.eliminate_dead_code()
    gm.recompile()


def fuse_addmm_carefully(gm: fx.GraphModule) -> None:
    with propagating(gm):
        fuse_addmm(gm)


def main() -> None:
    gm = torch.export.export(Model(), (torch.ones(2, 2), torch.ones(2, 2))).graph_module
    print(f"As written:\n{audit_pass(fuse_addmm, gm)}\n")
    print(f"Inside propagating():\n{audit_pass(fuse_addmm_carefully, gm)}\n")

    fuse_addmm_carefully(gm)
    (fused,) = gm.graph.find_nodes(op="call_function", target=aten.addmm.default)
    place = origin(fused)
    assert place is not None
    print(f"{fused} has the annotation {place.annotation}, and comes from")
    for each in (place, *place.merged):
        print(f"  {each}: {each.source}")


if __name__ == "__main__":
    main()
