"""The parts of `assert-suite doctor` that need torch. Each imports it for itself."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any

Rows = list[tuple[str, bool, str]]
"""A name, whether all is well, and the details."""

_SWITCHES = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")
_WEAK_IF_ON = {
    "_dynamo.config.suppress_errors": "code that fails to compile runs without inductor_checked",
    "_inductor.config.cpp.enable_unsafe_math_opt_flag": "C++ may reorder what a check tests",
    "_dynamo.config.do_not_emit_runtime_asserts": "torch._check on a size is dropped",
}
_WEAK_IF_OFF = {
    "_dynamo.config.rewrite_assert_with_torch_assert": "every assert breaks the graph",
    "_inductor.config.scalar_asserts": "torch._check on a size is dropped",
    "_inductor.config.size_asserts": "a custom op's wrong strides go unnoticed",
    "_inductor.config.assert_indirect_indexing": "plain Inductor reads out of bounds",
}


def run(examination: Callable[[], Rows]) -> Rows:
    try:
        return examination()
    except Exception as error:
        return [("", False, summary(error))]


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def hooks() -> Rows:
    with warnings.catch_warnings(record=True, action="always") as caught:
        for module in ("torch._inductor.compile_fx", "torch.export._trace"):
            import_module(module)
    import fx_meta_propagate
    import inductor_device_assert

    def off(*variables: str) -> list[str]:
        return [f"{name}=0" for name in variables if os.environ.get(name) == "0"]

    not_loaded = off("TORCH_DEVICE_BACKEND_AUTOLOAD")
    states = inductor_device_assert.status()
    if reasons := sorted(set(states.values()) - {"active"}):
        first = False, "; ".join(not_loaded or reasons)
    else:
        first = True, f"active: {', '.join(states)}"
    if fx_meta_propagate.is_installed():
        second = True, "active"
    else:
        said = [str(w.message) for w in caught if str(w.message).startswith("fx-meta-propagate")]
        second = False, "; ".join(said + not_loaded + off("FX_META_PROPAGATE")) or "not loaded"
    return [("inductor-device-assert", *first), ("fx-meta-propagate", *second)]


def settings() -> Rows:
    import torch._inductor.config

    weak = {"python -O": "Python removes every assert statement"} if sys.flags.optimize else {}
    for name in _SWITCHES:
        if os.environ.get(name) == "1":
            weak[f"{name}=1"] = "nothing is compiled, so inductor_checked checks nothing"
    for value, table in ((True, _WEAK_IF_ON), (False, _WEAK_IF_OFF)):
        for path, effect in table.items():
            if attrgetter(path)(torch) == value:
                weak[f"torch.{path}={value}"] = effect
    rows = [(name, False, effect) for name, effect in weak.items()]
    return rows or [("", True, "none weakens a check")]


def asserts() -> Rows:
    import torch
    from inductor_device_assert import DeviceAssertionError

    @torch.compile(fullgraph=True)
    def update(weight: torch.Tensor, gradient: torch.Tensor) -> None:
        assert not gradient.isnan().any(), "bad gradient"
        weight.sub_(gradient)

    rows = []
    for device, where in _devices().items():
        weight, bad, index = torch.ones(99, device=device), torch.ones(99, device=device), None
        bad[70] = torch.nan
        try:
            update(weight, bad)
        except DeviceAssertionError as error:
            index = error.index
        update(weight, torch.ones_like(weight))
        ok = index == (70,) and not weight.any()
        rows.append(
            ("", ok, f"a compiled assert {'stops' if ok else 'does not stop'} a NaN on {where}")
        )
    return rows


def training() -> Rows:
    import torch
    from inductor_device_assert import checked

    rows = []
    for device, where in _devices().items():
        model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.LayerNorm(2, eps=0))
        model[0].get_parameter("weight").data[1] = 0  # This row has no variance to divide by.
        optimizer = torch.optim.SGD(model.to(device).parameters(), fused=True)
        errors: list[Any] = []
        with checked(model, on_failure=errors.append):
            for ids in torch.tensor([[0], [1], [9], [2]], device=device):
                model(ids).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        ok = [(error.step, error.module) for error in errors] == [(1, "1"), (2, "0")]
        ok &= all(weight.isfinite().all() for weight in model.parameters())
        verb = "names and skips" if ok else "does not name and skip"
        rows.append(("", ok, f"checked() {verb} a NaN and a bad index on {where}"))
    return rows


def _devices() -> dict[str, str]:
    import torch

    gpu = {"cuda": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    return {"cpu": "the CPU", **gpu}


def metadata() -> Rows:
    import torch
    from fx_meta_propagate import audit, origin
    from torch.fx.traceback import annotate

    class Model(torch.nn.Module):
        def forward(self, count: torch.Tensor) -> torch.Tensor:
            size = count.item()
            with annotate({"stage": "limit"}):
                torch._check(size <= 77)
            return count + size

    program = torch.export.export(Model(), (torch.tensor(3),))
    checks = program.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_scalar.default
    )
    annotations = [place and place.annotation for place in map(origin, checks)]
    ok = not audit(program) and annotations == [{"stage": "limit"}]
    return [("", ok, f"an exported check {'keeps' if ok else 'loses'} its line and annotation")]


def matching() -> Rows:
    import torch
    from debug_handle_match import compare

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    args = (torch.linspace(-1, 1, 8).view(2, 4),)
    reference, candidate = (torch.export.export(model, args) for _ in range(2))
    for node in candidate.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.target = torch.ops.aten.sigmoid.default
    candidate.graph_module.recompile()
    blamed = [row.module for row in compare(reference, args, candidate, backend="eager").culprits]
    ok = blamed == ["1"] and not compare(reference, args, backend="eager").culprits
    return [("", ok, f"compare {'names' if ok else 'does not name'} a planted fault")]


GROUPS: list[dict[tuple[str, str], Callable[[], Rows]]] = [
    {
        ("hooks", "all"): hooks,
        ("settings", "all"): settings,
        ("self-tests", "fx-meta-propagate"): metadata,
        ("self-tests", "debug-handle-match"): matching,
    },
    {("self-tests", "inductor-device-assert"): asserts, ("self-tests", "checked"): training},
]
"""By section and name. Each group has one process."""
