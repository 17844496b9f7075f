"""Watch a second run op by op, and keep the ops whose results hold a NaN or an infinity.

A bad element is known by its place in memory, so views need no record of their own. The run leaves
no trace: writes to tensors from before it are undone, and it ends before an op that would crash or
wait for other ranks.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves, tree_map_only

from .._ir.fx import named
from .._ir.place import Place
from . import rules
from .floats import is_finite, is_inexact
from .seeds import Seeds

_CHOOSING = {"argmax", "argmin", "topk", "sort", "max", "min"}
_MASKING = ("_scaled_dot_product", "_safe_softmax")
"""Some of eager's kernels for these take a row of NaNs for one that is masked, and give zeros."""
_OPERATORS = {"truediv": "div", "rtruediv": "div", "itruediv": "div", "getitem": "indexing"}
_OPERATORS |= {
    side + op: op for side in "ri" for op in ("add", "sub", "mul", "div", "pow", "matmul")
}


class Stopped(BaseException):
    """The second run can go no further. The program's own handlers must not catch this."""


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The schemas of batch norm do not say that it writes its statistics."""
    if not hasattr(op, "_schema"):
        return []
    given = named(op, args, kwargs)
    names = [a.name for a in op._schema.arguments if a.is_write or a.name.startswith("running_")]
    return [x for x in tree_leaves([given.get(name) for name in names]) if torch.is_tensor(x)]


class Value:
    """A tensor as it was at one moment, and where in memory it was."""

    def __init__(self, tensor: torch.Tensor, time: int) -> None:
        self.tensor, self.time = tensor.detach(), time
        self._storage = tensor.untyped_storage()  # While this is held, its key is nobody else's.
        self.key = self._storage._cdata
        self._start = int(tensor.storage_offset()) * tensor.itemsize
        self._steps = [stride * tensor.itemsize for stride in tensor.stride()]

    def address(self, index: tuple[int, ...]) -> int:
        return self._start + sum(at * step for at, step in zip(index, self._steps, strict=True))

    def index_of(self, address: int) -> tuple[int, ...] | None:
        shape, rest = self.tensor.shape, address - self._start
        index = [0] * len(shape)
        for dim in sorted(range(len(shape)), key=self._steps.__getitem__, reverse=True):
            if shape[dim] > 1 and self._steps[dim] and rest >= 0:
                index[dim] = min(rest // self._steps[dim], shape[dim] - 1)
                rest -= index[dim] * self._steps[dim]
        return tuple(index) if 0 <= rest < self.tensor.itemsize and self.tensor.numel() else None


@dataclass(frozen=True)
class Written:
    """An op as the user wrote it."""

    name: str
    place: Place
    is_gradient: bool = False


@dataclass(eq=False)
class Op:
    """Its tensors that can hold a NaN are `Value`s."""

    function: Any
    args: Any
    kwargs: dict[str, Any]
    written: Written
    results: list[Any] = field(default_factory=list)
    scalar: Value | None = None
    """The tensor whose `item()` was a NaN that the op was given."""
    returned: Value | None = None
    """What the user's own call returned, which may have another shape than the op's result."""


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, locate: Callable[[], Place]) -> None:
        super().__init__()
        self.locate = locate
        self.seeds = Seeds()
        self.names = _Names()
        self.writers: defaultdict[int, list[Op]] = defaultdict(list)
        self.kept: list[Value] = []
        """The bad values that were chosen from, hidden, or written to older tensors."""
        self.compared: list[Value] = []
        """The last bad value from which an op made booleans."""
        self._clock = itertools.count()
        self._outer_task = torch._C._current_graph_task_id()
        self._scalar: Value | None = None
        self._made: set[int] = set()
        self._values: defaultdict[int, list[Value]] = defaultdict(list)
        self._originals: dict[tuple[object, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self._forward: dict[int, Written] = {}
        """By the sequence number of the autograd node that the op made."""

    def value(self, tensor: torch.Tensor) -> Value:
        return Value(tensor, next(self._clock))

    def undo(self) -> None:
        while self._originals:
            tensor, original = self._originals.popitem()[1]
            with torch.inference_mode():
                tensor.copy_(original)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            written_as = self._written_as(op)
            if _is_for_effect(op):
                return None
            if getattr(op, "is_view", False):
                return op(*args, **kwargs)
            self._stop_if_harmful(op, args, kwargs)
            return self._run(op, args, kwargs, written_as)

    def _written_as(self, op: Any) -> Written:
        name = self.names.current or op.__name__.partition(".")[0].strip("_")
        # A checkpoint enables gradients again, to recompute its forward.
        if torch._C._current_graph_task_id() != self._outer_task and not torch.is_grad_enabled():
            node = torch._C._current_autograd_node()
            if forward := node and self._forward.get(node._sequence_nr()):
                if not isinstance(node, BackwardCFunction):
                    return Written(forward.name, forward.place, is_gradient=True)
                # The user has written this backward, and its line tells more than forward's.
                own = self.locate()
                place = replace(forward.place, filename=own.filename, lineno=own.lineno)
                function = node.name().removesuffix("Backward")
                return Written(function, place if own.filename else forward.place, is_gradient=True)
        written = Written(name.removeprefix("native_"), self.locate())
        self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, written)
        return written

    def _stop_if_harmful(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if "c10d" in op.namespace:
            raise Stopped("it would need the other ranks")
        is_guarded = rules.family(op) in rules.INDEXING or rules.family(op) in rules.PROBABILITIES
        for limits in rules.ranges(op, args, kwargs) if is_guarded else ():
            if limits.outside().any():
                self.kept += self._bad([limits.tensor])
                raise Stopped(f"an operand of {rules.family(op)} was out of range")

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], written_as: Written) -> Any:
        written = written_by(op, args, kwargs)
        operands = tree_map_only(
            torch.Tensor, lambda x: self.value(x) if is_inexact(x) else x, (args, kwargs)
        )
        values = [x for x in tree_leaves(operands) if isinstance(x, Value)]
        from_before = [x for x in written if self._about_to_change(x, values)]
        result = self.seeds.run(op, args, kwargs, written_as.name)

        results = [*tree_leaves(result), *written]
        read = {_key(x) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        new = [x for x in results if torch.is_tensor(x) and _key(x) not in read]
        self._made.update(map(_key, new))
        changed = {id(x) for x in (*new, *written)}
        bad = [self._bad([x] if id(x) in changed else []) for x in results]
        if any(bad):
            record = Op(
                op,
                operands[0],
                operands[1],
                written_as,
                [found[0] if found else None for found in bad],
            )
            self.names.ops.append(record)
            if any(x != x for x in tree_leaves((args, kwargs)) if isinstance(x, float)):
                record.scalar = self._scalar
            for value in values:
                self._values[value.key].append(value)
            for value in filter(None, record.results):
                self.writers[value.key].append(record)
            self.kept += self._bad(from_before)
        if getattr(result, "dtype", None) == torch.bool:
            self.compared = self._bad(args[:1]) or self.compared
        if isinstance(result, float) and result != result:
            self._scalar = next(iter(self._bad(args[:1])), None)
        if rules.family(op) in _CHOOSING and not all(map(is_inexact, results)):
            self.kept += self._bad(args[:1])
        elif rules.family(op).startswith(_MASKING) and not (bad and bad[0]):
            self.kept += self._bad(args[:2])
        return result

    def _bad(self, tensors: Any) -> list[Value]:
        values = [self.value(x) for x in tensors if is_inexact(x) and not is_finite(x)]
        for value in values:
            self._values[value.key].append(value)
        return values

    def _about_to_change(self, tensor: torch.Tensor, operands: list[Value]) -> bool:
        """Returns whether the tensor is from before the run."""
        key = _key(tensor)
        for value in [*self._values.pop(key, ()), *operands]:
            if value.key == key:
                value.tensor = value.tensor.clone()
        if key is None or key in self._made:
            return False
        view = key, tensor.storage_offset(), tensor.shape, tensor.stride()
        if view not in self._originals:
            self._originals[view] = tensor.data, tensor.clone()
        return True


def _is_for_effect(op: Any) -> bool:
    """An assert would trap on a GPU, and a `print` has been seen."""
    if (schema := getattr(op, "_schema", None)) is None:
        return op.__name__ == "print"
    return not (schema.returns or schema.is_mutable)


def _key(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


class _Names(TorchFunctionMode):
    """Knows the function that the user has called: `linear`, where ATen sees `addmm`."""

    def __init__(self) -> None:
        super().__init__()
        self.current: str | None = None
        self.ops: list[Op] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if isinstance(function, torch._ops.HigherOrderOperator):
            return function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "").partition(".")[0].strip("_")
        self.current, self.ops = _OPERATORS.get(name, name), []
        try:
            result = function(*args, **(kwargs or {}))
        finally:
            self.current = None
        for op in self.ops if is_inexact(result) and type(result) is torch.Tensor else ():
            op.returned = Value(result.data, 0)
        return result
