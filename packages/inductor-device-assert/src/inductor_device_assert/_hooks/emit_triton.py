"""Triton that reads and writes the record, which a kernel takes as one more argument."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.codegen.common import WorkspaceArg, WorkspaceZeroMode
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V

from .. import _record as layout
from .._site import Site
from . import host_code
from .patches import Function, Patches

_ARGUMENT = "record_ptr"


def apply(patches: Patches) -> None:
    patches.wrap(TritonKernel, "codegen_kernel", _codegen_kernel)
    patches.wrap(CachingAutotuner, "bench", _bench)


def _codegen_kernel(original: Function, kernel: Any, *args: Any, **kwargs: Any) -> str:
    if not hasattr(kernel, "traps"):
        return original(kernel, *args, **kwargs)
    # This flag is also what makes Triton keep `tl.device_assert`.
    with config.patch(assert_indirect_indexing=True):
        return original(kernel, *args, **kwargs)


def _bench(original: Function, tuner: Any, launcher: Any, *args: Any, **kwargs: Any) -> float:
    """Copy the record once. Copying it in the timed loop is noise enough to pick a slow config."""
    mutated = tuner.mutated_arg_names
    if _ARGUMENT not in mutated:
        return original(tuner, launcher, *args, **kwargs)
    scratch, position = list(args), tuner.fn.arg_names.index(_ARGUMENT)
    scratch[position] = args[position].clone()
    tuner.mutated_arg_names = [name for name in mutated if name != _ARGUMENT]
    try:
        return original(tuner, launcher, *scratch, **kwargs)
    finally:
        tuner.mutated_arg_names = mutated


def _word(kernel: Any, word: int) -> str:
    """A pointer to one word of the record."""
    if all(arg.inner_name != _ARGUMENT for arg in kernel.args.workspace_args):
        kernel.args.workspace_args.append(
            WorkspaceArg(
                count=sympy.Integer(layout.WORDS),
                zero_mode=WorkspaceZeroMode.ZERO_ON_CALL,  # So tuning runs get a scratch copy.
                device=V.graph.get_current_device_or_throw(),
                outer_name=host_code.DEVICE_RECORD,
                inner_name=_ARGUMENT,
                dtype=torch.int64,
            )
        )
    return f"{_ARGUMENT} + {word}" if word else _ARGUMENT


def check(kernel: Any, index: Any, ok: Any, code: str) -> None:
    """Count the failures within each thread, so that a passing check needs no shuffle or barrier.

    The count is a float: that takes two instructions an element, where integers take three.
    """
    indexing = kernel.indexing(index, dense_indexing=True)
    in_range = f" & {indexing.mask_str}" if indexing.has_mask() else ""
    on_nvidia = V.graph.get_current_device_or_throw().type == "cuda" and not torch.version.hip
    threads = "tl.extra.cuda.num_threads()" if on_nvidia else "1"
    bad = kernel.cse.newvar(dtype=torch.float32, shape=ok.shape)
    by_thread = f"[min({bad}.numel, {threads}), max({bad}.numel // {threads}, 1)]"
    word = f"{_word(kernel, layout.FAILURE)} + tl.zeros_like({bad}_count).to(tl.int32)"
    kernel.stores.splice(
        f"""
        {bad} = tl.where(({ok} == 0){in_range}, 1.0, tl.zeros([1], tl.float32))
        {bad}_count = tl.sum(tl.reshape({bad}, {by_thread}, can_reorder=True), 1)
        tl.atomic_max({word}, {code}, mask={bad}_count > 0, sem='relaxed')
        """
    )
    if not kernel.inside_reduction:
        kernel.outside_loop_vars.add(ok)


def passed(kernel: Any, code: str) -> Any:
    ones = ["1"] * kernel.triton_tensor_ndim()
    line = (
        f"tl.broadcast_to(tl.load({_word(kernel, layout.FAILURE)}) <= {code}, [{', '.join(ones)}])"
    )
    return kernel.cse.generate(kernel.loads, line, dtype=torch.bool, shape=tuple(ones))


@contextmanager
def only_if_passed(kernel: Any, code: str) -> Iterator[None]:
    line = f"tl.load({_word(kernel, layout.FAILURE)}) <= {code}"
    flag = kernel.cse.generate(kernel.loads, line, dtype=torch.bool, shape=())
    kernel.stores.writeline(f"if {flag}:")
    with kernel.stores.indent():
        yield


def rounded(kernel: Any, x: Any, dtype: torch.dtype) -> Any:
    line = f"{x}.to({triton_type(dtype)}).to(tl.float32)"
    result = kernel.cse.generate(kernel.compute, line, dtype=torch.float32, shape=x.shape)
    result.update_on_args("to_dtype", (x,), {})
    return result


def report(kernel: Any, code: int, sites: Sequence[Site]) -> None:
    kernel.traps = True
    failure, lines = _word(kernel, layout.FAILURE), kernel.stores
    lines.splice(
        f"""
        failure = tl.load({failure})
        if (failure > {code}) & (failure < {layout.LATCHED}):
            address = tl.load({_word(kernel, layout.MAILBOX)})
            if address != 0:
                mailbox = address.to(tl.pointer_type(tl.int64))
                clock = tl.load({_word(kernel, layout.CLOCK)}).to(tl.pointer_type(tl.int64))
                tl.store(mailbox + 1, tl.atomic_add(clock, 1))
                tl.store(mailbox, failure)
                tl.store({failure}, {layout.LATCHED})
            else:
        """
    )
    with lines.indent(2):
        for number, site in enumerate(sites[: layout.number(code)]):
            lines.writeline(
                f'tl.device_assert(failure != {layout.code(number)}, "{site.plain_text}")'
            )
