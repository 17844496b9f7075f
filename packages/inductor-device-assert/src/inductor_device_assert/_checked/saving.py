"""Save a failure: its batch, the random state, the faulty op's operands, and a script."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map

from .calls import Earlier, Recording
from .cause import Cause
from .tracer import Value

# The script is the same for every failure, so no text of the user's becomes code.
_SCRIPT = '''"""Runs the faulty op again on its saved operands. This needs only torch.

batch.pt has the arguments of the call that failed, and random_state.pt the generators' states then.
"""

from pathlib import Path

import torch

device = None if torch.cuda.is_available() else "cpu"
saved = torch.load(Path(__file__).with_name("operands.pt"), map_location=device)
if saved["op"] is None:
    raise SystemExit(f"No single op is to blame. See batch.pt.\\n{saved['error']}")
name, overload = saved["op"]
kwargs = {k: device or v if k == "device" else v for k, v in saved["kwargs"].items()}
result = getattr(getattr(torch.ops.aten, name), overload)(*saved["args"], **kwargs)
for x in result if isinstance(result, (tuple, list)) else [result]:
    is_finite = not torch.is_tensor(x) or (x.float() if x.itemsize == 1 else x).isfinite().all()
    assert is_finite, saved["error"]
print("The op did not fail this time.")
'''

_PLAIN = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout)


def save(
    folder: Path, step: int, error: BaseException, cause: Cause | None, call: Recording | None
) -> str:
    """Returns the end of the error's note. A full disk must not hide the error itself."""
    rank = vars(error).get("rank")
    name = f"step-{step}" if rank is None else f"step-{step}-rank-{rank}"
    try:
        path = _new_folder(folder, name)
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        torch.save({"error": text, **_operands(error, cause)}, path / "operands.pt")
        (path / "repro.py").write_text(_SCRIPT, encoding="utf-8")
        while call and (earlier := [x.call for x in call.args if isinstance(x, Earlier)]):
            call = earlier[0]
        if call:
            given = zip(call.names(), call.args, strict=True)
            batch = {name: _data(x) for name, x in given if not isinstance(x, torch.nn.Parameter)}
            torch.save(batch, path / "batch.pt")
            states = {str(device): state for device, state in call.random.items()}
            torch.save(states, path / "random_state.pt")
    except (OSError, RuntimeError) as reason:
        return f", which could not be saved: {reason}"
    return f"; run {path / 'repro.py'} to see it again"


def _new_folder(parent: Path, name: str) -> Path:
    """An earlier run's failure is not overwritten."""
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    path = next(parent / name for name in names if not (parent / name).exists())
    path.mkdir(parents=True)
    return path


def _operands(error: BaseException, cause: Cause | None) -> dict[str, Any]:
    values = vars(error).get("values") or {}
    op: Any = cause and cause.op
    if op and getattr(op.function, "namespace", None) == "aten":
        given = op.args, {k: v for k, v in op.kwargs.items() if k != "memory_format"}
        name, (args, kwargs) = op.function.__name__.split("."), tree_map(_data, given)
    elif values.keys() == {"index", "size"}:
        table = torch.zeros(1).expand(values["size"])
        name, args, kwargs = ["gather", "default"], (table, 0, torch.tensor([values["index"]])), {}
    elif values.keys() == {"value"}:  # A bad probability.
        name, args, kwargs = ["bernoulli", "default"], (torch.tensor([values["value"]]),), {}
    else:
        return {"op": None}
    return {"op": name, "args": list(args), "kwargs": dict(kwargs)}


def _data(x: Any) -> Any:
    """What `torch.load` takes without running any code. A view is saved without its base."""
    x = x.tensor if isinstance(x, Value) else x
    if torch.is_tensor(x):
        return getattr(x, "_local_tensor", x).detach().clone()
    return x if isinstance(x, _PLAIN) else None
