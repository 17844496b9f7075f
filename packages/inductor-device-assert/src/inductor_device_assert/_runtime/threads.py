"""torch's state for the calling thread: its stream, and what it hands to autograd's threads."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

_KEYS = [f"inductor_device_assert.block.{byte}" for byte in range(2)]
_NEVER_COMPILED = eval_frame._FrameExecStrategy(
    eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP
)
_streams: dict[tuple[torch.device, int], Any] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled_alone(function: Callable[..., Any]) -> None:
    """Dynamo compiles no frame of the function or below it, but still inlines it."""
    eval_frame.set_code_exec_strategy(function.__code__, _NEVER_COMPILED)


def untraced(function: Function) -> Function:
    """`torch.compiler.disable`, with no wrapper to slow each call and no import of Dynamo."""
    never_compiled_alone(function)
    vars(function)["_torchdynamo_disable"] = True
    return function


@cache
def stream_getter(device: torch.device) -> Callable[[], int]:
    """Gives the current stream's handle, a hundred times faster than torch's own function."""
    if device.type != "cuda":
        return int
    return partial(torch._C._cuda_getCurrentRawStream, device.index)


def current_stream(device: torch.device) -> int:
    return stream_getter(device)()


class _NoStream:
    """Triton's interpreter runs kernels on the CPU, at once."""

    def synchronize(self) -> None:
        pass


def stream_object(device: torch.device, handle: int | None = None) -> Any:
    """The current stream, whose handle the caller may know. It is always the same object."""
    key = device, current_stream(device) if handle is None else handle
    if (stream := _streams.get(key)) is None:
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else _NoStream()
        stream = _streams.setdefault(key, stream)
    return stream


def capturing() -> bool:
    """Whether the current stream is being captured. The default stream, 0, can't be."""
    return torch._C._cuda_isCurrentStreamCapturing()


def may_be_capturing() -> bool:
    """`capturing`, for a program that may have no GPU."""
    return torch.cuda.is_initialized() and capturing()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


class HostCopy:
    """A GPU's scalar on its way to the host, behind the work that is queued now."""

    def __init__(self, scalar: torch.Tensor) -> None:
        self._copy, self._copied = scalar.to("cpu", non_blocking=True), torch.cuda.Event()
        self._copied.record(stream_object(scalar.device))

    @property
    def has_arrived(self) -> bool:
        return self._copied.query()

    def value(self) -> Any:
        if not self.has_arrived:
            self._copied.synchronize()
        return self._copy.tolist()


def outside_memory_pools(allocate: Callable[[], Any], stream: object) -> Any:
    """Call `allocate` for memory that must last, on the stream and in a thread of its own.

    The calling thread may be allocating from a private pool, as when CUDA graphs warm up a custom
    op that calls compiled code. They refuse to find a tensor there that is not among their outputs.
    """
    result: Future[Any] = Future()

    def run() -> None:
        try:
            if isinstance(stream, torch.cuda.Stream):
                torch.cuda.set_stream(stream)
            result.set_result(allocate())
        except BaseException as error:
            result.set_exception(error)

    try:
        threading.Thread(target=run).start()
    except RuntimeError:  # Python 3.12 and later start no thread while they exit.
        with torch.inference_mode(False):
            return allocate()
    return result.result()


def share_with_backward(number: int) -> None:
    """A GPU's backward runs on another thread, which gets this state but no context variable.

    It is stored as bytes because Python never frees a small int. torch 2.11 releases a reference
    to a stashed object that it never took.
    """
    torch._C._stash_obj_in_tls(_KEYS[0], number >> 8)
    torch._C._stash_obj_in_tls(_KEYS[1], number & 255)


def shared_by_forward() -> int:
    """The number that the thread which started this backward pass has shared, or 0."""
    if not (in_backward() and torch._C._is_key_in_tls(_KEYS[0])):
        return 0
    return int.from_bytes(map(torch._C._get_obj_in_tls, _KEYS))


def handle(tensor: torch.Tensor) -> Any:
    """A capsule that holds a new `AtenTensorHandle`, for a C++ wrapper to own."""
    return torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(tensor)
