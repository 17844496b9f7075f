"""Give a second run the random numbers that Inductor's kernels drew, which are not eager's.

A compiled graph draws one seed for each of its random ops, all at once, and a kernel makes an
element from its op's seed and its position.
"""

from __future__ import annotations

import ctypes
import functools
from collections import deque
from typing import Any

import torch
from torch._decomp.decompositions_for_rng import extra_random_decomps
from torch._inductor import config, inductor_prims
from torch._inductor.compile_fx import compile_fx_inner
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._ir.fx import all_nodes, calls, graphs, named
from .rules import family

aten = torch.ops.aten

_MODES = {"rand": "rand", "rand_like": "rand", "randn": "randn", "randn_like": "randn"}
_INT64 = torch.iinfo(torch.int64)


def random_devices(gm: GraphModule) -> list[torch.device]:
    """Those on which a graph draws random numbers in any way."""
    nodes = (node for node in all_nodes(gm) if _is_random(node.target))
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return list({value.device for value in values if torch.is_tensor(value)})


def _is_random(op: object) -> bool:
    is_wrapped = "rng_state" in getattr(op, "__name__", "")
    return is_wrapped or torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def seed_counts(gm: GraphModule) -> dict[torch.device, int]:
    """By device, how many seeds a graph that Inductor has lowered draws."""
    nodes = (node for module in graphs(gm) for node in calls(module.graph, inductor_prims.seeds))
    return {node.meta["val"].device: node.args[0] for node in nodes}


def generator(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


def position(device: torch.device) -> object:
    """Tells apart the states that a device's generator passes through."""
    if device.type == "cuda":
        return device, generator(device).get_offset()
    state = generator(device).get_state()
    return ctypes.string_at(state.data_ptr(), len(state))


class Seeds:
    def __init__(self) -> None:
        self.starts: dict[object, int] = {}
        """For each `position` at which a compiled graph started, how many seeds it drew."""
        self._due = 0
        self._drawn: deque[torch.Tensor] = deque()

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], written_as: str = "") -> Any:
        if not self.starts or not (_is_random(op) and hasattr(op, "_schema")):
            return op(*args, **kwargs)
        given = named(op, args, kwargs)
        like = next((x for x in given.values() if torch.is_tensor(x)), None)
        device = torch.empty(0, device=given.get("device") or getattr(like, "device", "cpu")).device
        if count := self.starts.get(position(device)):
            self._due = count
            self._drawn.clear()
        if not (self._due or self._drawn) or given.get("generator") is not None:
            return op(*args, **kwargs)
        if family(op) in _MODES:
            result = (
                torch.empty_like(like) if like is not None else torch.empty(args[0], device=device)
            )
            numbers = self._draw(_MODES[family(op)], result.shape, device)
            return result.to(given.get("dtype") or result.dtype).copy_(numbers)
        if op is aten.bernoulli.default:
            return (self._draw("rand", args[0].shape, device) < args[0]).to(args[0].dtype)
        # Where eager's dropout is not one op, it keeps an element with this probability.
        if op is aten.bernoulli_.float and written_as == "dropout":
            return args[0].copy_(self._draw("rand", args[0].shape, device) > 1 - args[1])
        if op in extra_random_decomps:
            with _Drawing(self):
                result = extra_random_decomps[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return op(*args, **kwargs)

    def _draw(self, mode: str, size: torch.Size, device: torch.device) -> torch.Tensor:
        if self._due:
            seeds = torch.randint(_INT64.min, _INT64.max, [self._due], device=device)
            self._drawn, self._due = deque(seeds.split(1)), 0
        return _kernel(mode, size.numel(), device)([self._drawn.popleft().clone()])[0].view(size)


class _Drawing(TorchDispatchMode):
    def __init__(self, seeds: Seeds) -> None:
        super().__init__()
        self._seeds = seeds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._seeds.run(op, args, kwargs or {})


@functools.lru_cache(maxsize=64)
def _kernel(mode: str, count: int, device: torch.device) -> Any:
    def numbers(seeds: torch.Tensor) -> tuple[torch.Tensor]:
        return (inductor_prims.random([count], inductor_prims.lookup_seed(seeds, 0), mode),)

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seeds = torch.zeros(1, dtype=torch.int64, device=device)
        gm = make_fx(numbers, tracing_mode="fake")(seeds)
        example = next(iter(gm.graph.nodes)).meta["val"]
        context = torch._guards.TracingContext(example.fake_mode)
        with torch._guards.tracing(context), config.patch(fx_graph_cache=False):
            return compile_fx_inner(gm, [example], is_inference=True)
