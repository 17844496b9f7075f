"""How `propagating`, `audit` and `audit_pass` scale, in CPU microseconds for each node.

python benchmarks/metadata_scaling.py
"""

import gc
import time
from collections.abc import Callable

import torch
from fx_meta_propagate import audit, audit_pass, propagating
from torch import fx

SIZES = (10_000, 100_000)


def chain(size: int) -> fx.GraphModule:
    """Every node has a line of its own, so that no cache helps."""
    gm = fx.GraphModule(torch.nn.Module(), fx.Graph())
    node = gm.graph.placeholder("x")
    for line in range(size):
        node = gm.graph.call_function(torch.sin, (node,))
        node.stack_trace = f'File "model.py", line {line}, in forward\n    x = x.sin()'
        node.meta["nn_module_stack"] = {"layer": (f"layers.{line // 100}", "Layer")}
        node.meta["custom"] = {"stage": line // 1000}
    gm.graph.output(node)
    return gm


def replace_each(gm: fx.GraphModule, fuse: bool = False) -> None:
    """Replace every node. With `fuse`, each new node swallows the one before it."""
    for old in gm.graph.find_nodes(op="call_function", target=torch.sin):
        (source,) = old.all_input_nodes
        swallow = fuse and source.op != "placeholder"
        with gm.graph.inserting_after(old):
            new = gm.graph.call_function(torch.cos, source.args if swallow else old.args)
        old.replace_all_uses_with(new)
        gm.graph.erase_node(old)
        if swallow:
            gm.graph.erase_node(source)


def replace_propagating(gm: fx.GraphModule, fuse: bool = False) -> None:
    with propagating(gm):
        replace_each(gm, fuse)


WORK: dict[str, Callable[[fx.GraphModule], object]] = {
    "replace every node, alone": replace_each,
    "  with propagating": replace_propagating,
    "  fusing all into one, with propagating": lambda gm: replace_propagating(gm, fuse=True),
    "audit": audit,
    "audit_pass": lambda gm: audit_pass(replace_propagating, gm),
}


def microseconds(work: Callable[[fx.GraphModule], object], size: int) -> float:
    gm = chain(size)
    gc.collect()
    gc.disable()  # as timeit does
    start = time.process_time()
    work(gm)
    elapsed = time.process_time() - start
    gc.enable()
    return 1e6 * elapsed / size


def main() -> None:
    print(f"{'torch ' + torch.__version__:<42}{SIZES[0]:>9,}{SIZES[1]:>9,}{'ratio':>8}")
    for name, work in WORK.items():
        rounds = [[microseconds(work, size) for size in SIZES] for _ in range(3)]
        small, large = map(min, zip(*rounds, strict=True))
        print(f"{name:<42}{small:>9.1f}{large:>9.1f}{large / small:>8.2f}", flush=True)


if __name__ == "__main__":
    main()
