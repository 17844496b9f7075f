"""Find the ops on which a backend crashes, hangs or raises, by lowering fewer and fewer."""

import math

import torch
from torch.fx import Node

from .._errors import BackendError, kind_of
from .._graph import cut
from .._graph.model import Model
from .._judge.judge import Verdict
from .._whole.state import copies
from .branches import holding
from .exported import Exported


def narrow(candidate: Exported, error: BackendError) -> Verdict:
    """Raises `error` if no op is to blame, since the backend fails on anything."""
    model = candidate.model

    def failure(module: torch.nn.Module, args: list[object]) -> BackendError | None:
        small = Model(torch.export.export(module, tuple(args)))
        small.bind(tuple(args), {})
        try:
            candidate.lower(small)
        except BackendError as other:
            return other
        return None

    def fails(nodes: list[Node]) -> bool:
        try:
            module, values = cut.cut(model.module, copies(list(model.values_in_order())), nodes)
            reads = holding(module, model, list(values))
            other = failure(module, [values[node] for node in reads])
        except Exception:  # These ops can't stand alone.
            return False
        return other is not None and kind_of(other) == kind_of(error)

    device = next((x.device for x in model.values.values() if torch.is_tensor(x)), None)
    # The ops at fault may be any, so one that works is enough.
    if all(
        failure(op, [torch.ones(2, device=device)]) for op in (torch.nn.ReLU(), torch.nn.Tanh())
    ):
        raise error
    nodes = cut.shrink(cut.calls(model.graph), fails)
    return Verdict(nodes, [], math.inf, math.inf, wrong=True, detail=str(error))
