"""The user's calls of a function, which can be run again and again from the same state."""

import contextlib
import functools
import inspect
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._heap import trim
from .._hooks.compiler import forcing_eager, mark_dynamic
from .._hooks.dispatch import is_dense, unwinding
from .._hooks.programs import leaves, map_tensors
from .state import Snapshot, copies, users_names, walk

Call = tuple[tuple[Any, ...], dict[str, Any]]
#: A way to run a function, such as a compiler. It yields what to call in the function's place.
Runner = Callable[[Any], AbstractContextManager[Callable[..., Any]]]
#: The kinds of result, with causes before their effects. "memory" marks an output that is a view
#: of an argument or of state.
KINDS = ("output", "memory", "gradient", "state")
#: By kind and name, the tensors, numbers and strings that a run left.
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
        self._snapshot = Snapshot(self.roots())
        objects = self._snapshot.objects.values()
        #: Whether gradients are checked.
        self.backward = backward
        if backward is None:
            given = leaves([call for call in self.calls if not callable(call)])
            self.backward = self.modes.grad and any((*map(_is_leaf, given), *map(_trains, objects)))
        tensors = {n: x for n, x in self._snapshot.objects.items() if torch.is_tensor(x)}
        shortest = {id(x): name for name, x in reversed(tensors.items())}
        self._aliases = tensors.keys() - shortest.values()
        self.leaves = {n: x for n, x in tensors.items() if _is_leaf(x) and n not in self._aliases}
        self._users = users_names(objects)
        #: By call, the outputs that the first run gave gradients to.
        self.ends: dict[int, list[str]] = {}
        #: By call, the outputs whose graphs the function itself has used up.
        self._spent: dict[int, set[str]] = {}
        self._forward_only = backward is False
        #: Whether a run has drawn random numbers, and whether the function itself ran backward.
        self.draws = self.draws_in_numpy = self.does_backward = False
        #: Whether it counts that an output shares memory with an argument or with state.
        self.watches_memory = True
        #: Whether to write to the outputs after a call, which shows what shares their memory.
        self.overwrites = False
        #: For each positional argument, the dimensions whose sizes Dynamo is to leave open.
        self.dynamic: Sequence[list[int] | None] = ()
        self._flat = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._snapshot = Snapshot(self.roots())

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

    @property
    def iterators(self) -> list[str]:
        """The names of those that it can reach. They can't be put back."""
        found = self._snapshot.objects.items()
        return [n for n, x in found if isinstance(x, Iterator) and not isinstance(x, io.IOBase)]

    def run(self, runner: Runner = eager, read: Callable[[Any], Any] = copy) -> Results:
        """Make the calls, and put everything back. `read` copies a tensor that is a result."""
        results: Results = {}
        events: set[str] = set()

        @torch.compiler.disable
        def arrived(name: str, gradient: torch.Tensor | None) -> None:
            if gradient is not None and "probing" not in events:
                events.add("arrived")
                key, new = ("gradient", name), read(gradient)
                results[key] = results[key] + new if key in results else new

        # `autograd.grad` makes gradients arrive too, but only `backward` stores them.
        stored = torch.compiler.disable(lambda _: events.add("stored"))
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.restored())
            self._snapshot.restore()
            for name, leaf in {} if self._forward_only else self.leaves.items():
                stack.callback(leaf.register_hook(functools.partial(arrived, name)).remove)
                stack.callback(leaf.register_post_accumulate_grad_hook(stored).remove)
            function = stack.enter_context(runner(self.function))
            for number, call in enumerate(self.calls):
                if callable(call):
                    call()
                    continue
                label = f" of call {number}" * (len(self.calls) > 1)
                events.clear()
                with self.modes.applied():
                    args, kwargs = self._rejoined(call)
                    for value, dims in zip(args, self.dynamic, strict=False):
                        mark_dynamic(value, dims or ())
                    returned = function(*args, **kwargs)
                if self._flat:
                    returned = copies([x for x in leaves(returned) if not isinstance(x, str)])
                outputs = dict(_values({"output": returned}))
                results |= {("output", n + label): _read(x, read) for n, x in outputs.items()}
                results |= {("memory", n + label): True for n in self._views(outputs, args, kwargs)}
                self.does_backward |= "stored" in events
                if self.backward and "stored" not in events:
                    self._differentiate(number, outputs, events)
                for output in filter(torch.is_tensor, outputs.values() if self.overwrites else ()):
                    output.detach().add_(output.new_ones(()))
                if self.overwrites:
                    results |= {("output", n): _read(x, read) for n, x in outputs.items()}
                del returned, outputs
                if number < len(self.calls) - 1:  # A later call may write over a wrong value.
                    results |= self._state(read, f" after call {number}")
            self.draws |= self._snapshot.has_drawn()
            self.draws_in_numpy |= self._snapshot.has_drawn_in_numpy()
            return results if self._flat else results | self._state(read)

    def split(self, key: tuple[str, str]) -> tuple[str, int]:
        """A result's own name, and the number of the call after which it was read."""
        word = {"state": "after", "gradient": None}.get(key[0], "of")
        found = re.fullmatch(rf"(.*) {word} call (\d+)", key[1], re.DOTALL) if word else None
        return (found[1], int(found[2])) if found else (key[1], len(self.calls) - 1)

    def initial(self, key: tuple[str, str]) -> Any:
        """What a run that has no result of this name has left there, or else None."""
        old = self._snapshot.objects.get(self.split(key)[0]) if key[0] == "state" else None
        return _read(old, lambda x: x) if _is_numeric(old) else None

    def is_users(self, key: tuple[str, str]) -> bool:
        """Whether the user's own code names this state. If not, it is a library's."""
        name = self.split(key)[0]
        variable = re.sub(r"\[.*?\]", "", name).rpartition(".")[2]
        is_named = variable in self._users or variable in self.roots()
        return is_named and not name.endswith("['capturable']")  # Dynamo sets this one.

    def is_private(self, key: tuple[str, str]) -> bool:
        """Libraries keep private counters and caches, such as of whether they have warned."""
        is_kept = torch.is_tensor(self.initial(key))
        return bool(_PRIVATE.search(key[1])) and not is_kept and not self.is_users(key)

    def _differentiate(self, number: int, outputs: dict[str, Any], events: set[str]) -> None:
        ends = {n: x for n, x in outputs.items() if torch.is_tensor(x) and x.requires_grad}
        if number not in self._spent:
            suspects = ends if "arrived" in events else {}
            events.add("probing")
            self._spent[number] = {n for n, x in suspects.items() if self._is_spent(x)}
            events.remove("probing")
        ends = {name: x for name, x in ends.items() if name not in self._spent[number]}
        self.ends.setdefault(number, list(ends))
        if ys := list(ends.values()):
            torch.autograd.backward(ys, [tangent(y, index) for index, y in enumerate(ys)])

    def _is_spent(self, output: torch.Tensor) -> bool:
        wanted, given = list(self.leaves.values()), torch.ones_like(output)
        try:
            torch.autograd.grad(output, wanted, given, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            return "a second time" in str(error)
        return False

    def _views(self, outputs: dict[str, Any], *given: Any) -> Iterator[str]:
        storages = {x.untyped_storage() for x in leaves(given) if is_dense(x)}
        for name, x in outputs.items() if self.watches_memory and not self._flat else ():
            is_held = is_dense(x) and (self._snapshot.owns(x) or x.untyped_storage() in storages)
            if is_held and x.numel():
                yield name

    def _state(self, read: Callable[[Any], Any], label: str = "") -> Results:
        state: Results = {}
        for name, value in _values(self.roots()):
            old = self._snapshot.objects.get(name)
            if isinstance(value, str) or (value is old and name in self._aliases):
                continue
            if isinstance(value, int | float):
                is_new = type(old) is not type(value) or (value is not old and value != old)
            else:
                is_new = value is not old or self._snapshot.has_changed(value)
            if is_new:
                state["state", name + label] = _read(value, read)
            grad = value.grad if _is_leaf(value) and self.does_backward else None
            if grad is not None:  # A step may go on to clip it.
                state["state", f"{name}.grad{label}"] = read(grad)
        return state

    def roots(self) -> dict[str, Any]:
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
    return ((n, x) for n, x in walk(roots) if _is_numeric(x) or isinstance(x, str))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.number):
        return value.dtype.kind in "biufc" and value.dtype.isnative and value.dtype.char not in "gG"
    return isinstance(value, torch.Tensor | int | float)


def _read(value: Any, read: Callable[[Any], Any]) -> Any:
    if isinstance(value, np.ndarray | np.number):
        return torch.from_numpy(np.array(value))
    return read(value) if torch.is_tensor(value) else value


def _is_leaf(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf


def _trains(module: Any) -> bool:
    is_on = isinstance(module, torch.nn.Module) and module.training
    return is_on and any(weight.requires_grad for weight in module.parameters(recurse=False))
