"""The private parts of the dispatcher and of autograd, by which we watch an eager run."""

import contextlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from .._heap import Trimmer

unwatched = _disable_current_modes


class Watcher(TorchDispatchMode):
    """Sees each ATen op, below autograd and autocast, but not those that Dynamo tries on fakes.

    It trims the heap as it goes. That would grow by every value of the run, however few are alive.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._trimmer = Trimmer()

    def op(self, op: Any, args: Any, kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.op(func, args, kwargs or {})
        self._trimmer.add(sum(x.nbytes for x in tree_leaves(result) if is_dense(x) and x.is_cpu))
        return result

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def op_name(op: Any) -> str:
    """The same for all of an operator's overloads, and for its in-place form."""
    return op.__name__.partition(".")[0].rstrip("_")


def written(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that the op changes in place."""
    formal = op._schema.arguments if hasattr(op, "_schema") else []
    given = dict(zip((a.name for a in formal), args, strict=False)) | kwargs
    return [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]


def newest_grad_fn() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return torch.autograd._get_sequence_nr() - 1


def running_grad_fn() -> int | None:
    """The sequence number of the autograd node that is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def running_node(frame: FrameType) -> Node | None:
    """The node that `frame` is running, if it is that of a graph."""
    if frame.f_code is Interpreter.run_node.__code__:
        return frame.f_locals["n"]
    if frame.f_code.co_name != "forward" or "eval_with_key" not in frame.f_code.co_filename:
        return None
    module = frame.f_locals.get("self")
    if not isinstance(module, GraphModule):
        return None
    index = (module._lineno_map or {}).get(frame.f_lineno - frame.f_code.co_firstlineno + 1)
    return None if index is None else list(module.graph.nodes)[index]


def trace(function: Callable[[Graph], Any], inputs: list[Any]) -> GraphModule:
    """The ATen ops that `function` really runs. It is given the graph, as that grows."""

    def traced(*_: Any) -> Any:
        return function(proxy_tensor.get_proxy_mode().tracer.graph)  # type: ignore[union-attr]

    def fake(value: torch.Tensor) -> torch.Tensor:
        with unwatched(), mode:
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=value.device
            )

    def extract(value: Any, *args: Any, **kwargs: Any) -> Any:
        is_real = isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)
        return fake(value) if is_real else original(value, *args, **kwargs)

    # Each value would get a fake mode of its own, which is slow, and no program may mix them.
    mode, original = FakeTensorMode(), proxy_tensor.extract_val
    with mock.patch.object(proxy_tensor, "extract_val", extract):
        return proxy_tensor.make_fx(traced, _error_on_data_dependent_ops=False)(*inputs)


def version(tensor: torch.Tensor) -> int:
    """A number that each write to the tensor raises."""
    return 0 if tensor.is_inference() else tensor._version


def is_dense(value: Any) -> bool:
    """Whether it is a plain tensor, whose elements are in a storage."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not torch._C._has_storage(value):
        return False
    is_odd = value.is_meta or value.is_nested or value.is_quantized or value._is_zerotensor()
    return value.layout == torch.strided and not is_odd


is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]

#: Within it, tensors can be made as if no `vmap` or `grad` were running.
outside_transforms = temporarily_clear_interpreter_stack


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """A graph enters a transform by one op and leaves it by another, which an error would skip."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
