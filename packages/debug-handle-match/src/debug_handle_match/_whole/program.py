"""The user's calls of a function, which can be run again and again from the same state."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._heap import trim
from .._hooks.compiler import forcing_eager, mark_dynamic
from .._hooks.dispatch import unwinding
from .._hooks.programs import leaves, map_tensors
from .state import Snapshot, copies, walk

Call = tuple[tuple[Any, ...], dict[str, Any]]
#: A way to run a function, such as a compiler. It yields what to call in the function's place.
Runner = Callable[[Any], AbstractContextManager[Callable[..., Any]]]
#: By kind ("output", "gradient" or "state") and name, the tensors and numbers that a run left.
Results = dict[tuple[str, str], Any]
NO_GRADIENTS = "Gradients. Pass backward=True to check them."
_PRIVATE = re.compile(r"(^|\.|\[')_")


@dataclass(frozen=True)
class Modes:
    """The settings of a thread that change what ops do."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def current(cls) -> "Modes":
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
        return cls(
            torch.is_grad_enabled(), tuple((d, torch.get_autocast_dtype(d)) for d in devices)
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.enter_context(unwinding())
            wanted = dict(self.autocast)
            for device in {"cpu", *wanted, *dict(Modes.current().autocast)}:
                stack.enter_context(torch.autocast(device, wanted.get(device), device in wanted))
            torch.clear_autocast_cache()  # Its casts of weights belong to an earlier run.
            yield


@contextlib.contextmanager
def eager(function: Any) -> Iterator[Callable[..., Any]]:
    with forcing_eager():
        yield function


def tangent(output: torch.Tensor, seed: int) -> torch.Tensor:
    """A gradient for an output. All ones would hide the gradient of a softmax or a norm."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    return noise.to(output.device, output.dtype)


def copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


class Program:
    """`calls` may hold functions too, which are run in plain Python between the others."""

    def __init__(
        self,
        function: Any,
        calls: Sequence[Call | Callable[[], Any]],
        backward: bool | None,
        modes: Modes | None = None,
    ) -> None:
        self.function, self.modes = function, modes or Modes.current()
        #: The arguments that are part of the user's autograd graph, by the leaves that stand in.
        self._inner: list[torch.Tensor] = []
        self.calls = [call if callable(call) else self._cut_off(call) for call in calls]
        self._snapshot = Snapshot(self._roots())
        objects = self._snapshot.objects.values()
        #: Whether gradients are checked.
        self.backward = backward
        if backward is None:
            given = leaves([call for call in self.calls if not callable(call)])
            self.backward = self.modes.grad and any((*map(_is_leaf, given), *map(_trains, objects)))
        self._leaves = {name: x for name, x in self._snapshot.objects.items() if _is_leaf(x)}
        self._forward_only = backward is False
        #: Whether a run has drawn random numbers, and whether the function itself ran backward.
        self.draws = self.does_backward = False
        #: Whether to write to the outputs after a call, which shows what shares their memory.
        self.overwrites = False
        #: For each positional argument, the dimensions whose sizes Dynamo is to leave open.
        self.dynamic: Sequence[list[int] | None] = ()
        self._flat = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._snapshot = Snapshot(self._roots())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._snapshot.restore()
            trim()

    @contextlib.contextmanager
    def outputs_only(self) -> Iterator[None]:
        """For runs whose results are a flat list of outputs, as an exported graph's are."""
        before = self.backward, self._flat
        self.backward, self._flat = False, True
        try:
            yield
        finally:
            self.backward, self._flat = before

    @property
    def modules(self) -> dict[int, str]:
        """By a module's id, its path in the outermost one that holds it."""
        found = [m for m in self._snapshot.objects.values() if isinstance(m, torch.nn.Module)]
        inner = {id(child) for module in found for child in module.children()}
        roots = reversed([module for module in found if id(module) not in inner])
        return {id(module): path for root in roots for path, module in root.named_modules()}

    def run(self, runner: Runner = eager, read: Callable[[Any], Any] = copy) -> Results:
        """Make the calls, and put everything back. `read` copies a tensor that is a result."""
        results: Results = {}
        arrivals = 0

        @torch.compiler.disable
        def arrived(name: str, gradient: torch.Tensor | None) -> None:
            nonlocal arrivals
            if gradient is not None:
                arrivals += 1
                key, new = ("gradient", name), read(gradient)
                results[key] = results[key] + new if key in results else new

        with contextlib.ExitStack() as stack:
            stack.enter_context(self.restored())
            self._snapshot.restore()
            for name, leaf in {} if self._forward_only else self._leaves.items():
                stack.callback(leaf.register_hook(functools.partial(arrived, name)).remove)
            function = stack.enter_context(runner(self.function))
            for number, call in enumerate(self.calls):
                if callable(call):
                    call()
                    continue
                before, label = arrivals, f" of call {number}" * (len(self.calls) > 1)
                with self.modes.applied():
                    args, kwargs = self._rejoined(call)
                    for value, dims in zip(args, self.dynamic, strict=False):
                        mark_dynamic(value, dims or ())
                    returned = function(*args, **kwargs)
                outputs = dict(
                    _values({"output": copies(leaves(returned)) if self._flat else returned})
                )
                results |= {("output", n + label): _read(x, read) for n, x in outputs.items()}
                ends = [x for x in outputs.values() if torch.is_tensor(x) and x.requires_grad]
                self.does_backward |= arrivals > before
                if self.backward and ends and arrivals == before:
                    torch.autograd.backward(ends, [tangent(x, i) for i, x in enumerate(ends)])
                for output in filter(torch.is_tensor, outputs.values() if self.overwrites else ()):
                    output.detach().add_(output.new_ones(()))
                if self.overwrites:
                    results |= {("output", n): _read(x, read) for n, x in outputs.items()}
                del returned, outputs, ends
            self.draws |= self._snapshot.has_drawn()
            return results if self._flat else results | self._state(read)

    def initial(self, key: tuple[str, str]) -> Any:
        """What a run that has no result of this name has left there, or else None."""
        return self._snapshot.objects.get(key[1]) if key[0] == "state" else None

    def _state(self, read: Callable[[Any], Any]) -> Results:
        state: Results = {}
        for name, value in _values(self._roots()):
            old = self._snapshot.objects.get(name)
            if not torch.is_tensor(value):
                # Libraries keep private counters, such as of whether they have warned already.
                if type(old) is type(value) and value != old and not _PRIVATE.search(name):
                    state["state", name] = value
                continue
            is_cache = not torch.is_tensor(old) and _PRIVATE.search(name)
            if not is_cache and (value is not old or self._snapshot.has_changed(value)):
                state["state", name] = read(value)
            grad = value.grad if _is_leaf(value) and self.does_backward else None
            if grad is not None:  # A step may go on to clip it.
                state["state", f"{name}.grad"] = read(grad)
        return state

    def _roots(self) -> dict[str, Any]:
        roots = {"": self.function}
        for number, call in enumerate(self.calls):
            named = {"": call} if callable(call) else _by_name(self.function, call)
            suffix = f" of call {number}" * (len(self.calls) > 1)
            roots |= {name + suffix: value for name, value in named.items()}
        return roots

    def _cut_off(self, call: Call) -> Call:
        """Our backward pass must not run on into the graph that computed an argument."""

        @functools.cache
        def leaf(tensor: torch.Tensor) -> torch.Tensor:
            self._inner.append(tensor.detach().requires_grad_())
            return self._inner[-1]

        return _replaced(call, lambda x: not x.is_leaf, leaf)

    def _rejoined(self, call: Call) -> Call:
        """Unlike a leaf, the argument that it stands for may be written in place."""
        inner = set(map(id, self._inner))
        return _replaced(call, lambda x: id(x) in inner, functools.cache(torch.clone))


def _replaced(call: Call, chosen: Callable[[Any], bool], by: Callable[[Any], Any]) -> Call:
    """A container is rebuilt only if it has to be, since the function may write to it."""

    def replace(argument: Any) -> Any:
        holds = any(torch.is_tensor(x) and chosen(x) for x in leaves(argument))
        return map_tensors(lambda x: by(x) if chosen(x) else x, argument) if holds else argument

    return tuple(map(replace, call[0])), {key: replace(x) for key, x in call[1].items()}


def _by_name(function: Any, call: Call) -> Mapping[str, Any]:
    try:
        given = inspect.signature(getattr(function, "forward", function)).bind(*call[0], **call[1])
        return given.arguments
    except (TypeError, ValueError):
        return {"args": call[0], **call[1]}


def _values(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in walk(roots):
        if isinstance(value, np.ndarray | np.number) and value.dtype.kind in "biufc":
            if name.startswith("output"):
                yield name, torch.tensor(np.array(value))
        elif isinstance(value, torch.Tensor | bool | int | float):
            yield name, value


def _read(value: Any, read: Callable[[Any], Any]) -> Any:
    return read(value) if torch.is_tensor(value) else value


def _is_leaf(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf


def _trains(module: Any) -> bool:
    is_on = isinstance(module, torch.nn.Module) and module.training
    return is_on and any(weight.requires_grad for weight in module.parameters(recurse=False))
