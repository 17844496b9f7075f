"""C++ that reads and writes the record: one word on the wrapper's stack, passed by address."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor.codegen.common import KernelArgs
from torch._inductor.codegen.cpp_utils import INDEX_TYPE, cexpr_index

from . import host_code
from .patches import Function, Patches

_ARGUMENT = "record_address"


def apply(patches: Patches) -> None:
    patches.wrap(KernelArgs, "cpp_argdefs", _argdefs)


def _argdefs(original: Function, args: Any, *a: Any, **k: Any) -> Any:
    definitions, call_args, types = original(args, *a, **k)
    if hasattr(args, "takes_record"):
        definitions.append(f"const {INDEX_TYPE} {_ARGUMENT}")
        call_args.append(host_code.cpu_record_address())
        types.append(f"const {INDEX_TYPE}")
    return definitions, call_args, types


def _record(kernel: Any, ctype: str) -> str:
    kernel.args.takes_record = True
    return f"reinterpret_cast<{ctype}*>({_ARGUMENT})"


def check(kernel: Any, index: Any, ok: Any, code: str) -> None:
    if ok.is_vec:
        # Lanes past the loop's end, or past the tile, hold garbage and count as passed.
        mask, lanes = kernel._get_mask_type(torch.float), cexpr_index(kernel.num_elems)
        ok = kernel._get_mask_cast(ok, torch.float)
        ok = f"{mask}::set({mask}::from(1), {ok}, {lanes}).all_masked()"
    # An atomic max, written out: a call here would make the loop keep its vectors in memory.
    kernel.stores.writeline(
        f"if (C10_UNLIKELY((!{ok}))) {{ auto* word = {_record(kernel, 'std::atomic<int64_t>')}; "
        f"for (int64_t seen = word->load(std::memory_order_relaxed); "
        f"seen < {code} && !word->compare_exchange_weak(seen, {code});) {{}} }}"
    )


def passed(kernel: Any, code: str) -> Any:
    line = f"*{_record(kernel, 'const int64_t')} <= {code}"
    return kernel.cse.generate(kernel.loads, line, dtype=torch.bool)


def rounded(kernel: Any, x: Any, dtype: torch.dtype) -> Any:
    def cast(value: Any, target: torch.dtype) -> Any:
        # The comment hides the cast from the backend, which skips a round trip that it recognizes.
        line = kernel.get_to_dtype_expr(value, target, value.dtype) + " /* as stored */"
        result = kernel.cse.generate(kernel.compute, line, dtype=target)
        result.update_on_args("to_dtype", (value, target), {})
        return result

    return cast(x if x.dtype == dtype else cast(x, dtype), torch.float32)
