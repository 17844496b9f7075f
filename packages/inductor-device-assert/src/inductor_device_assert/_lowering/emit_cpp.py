"""C++ that reads and writes the record: a few words of the wrapper's, passed by address."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import KernelArgs
from torch._inductor.codegen.cpp import CppKernel, CppTile2DKernel, CppVecKernel
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP, INDEX_TYPE, CppCSEVariable, cexpr_index
from torch._inductor.utils import sympy_index_symbol, sympy_subs
from torch._inductor.virtualized import V

from .._install.patches import Function
from .._ir.conditions import HALF, overflow_threshold
from .._runtime import layout
from . import host_code
from .state import current, state_of

_ARGUMENT = "record_address"
_LIMITS = [overflow_threshold(dtype) for dtype in (torch.float32, *HALF)]


@dataclass
class _Arguments:
    has_record: bool = False


@dataclass
class _Pattern:
    """What a vector variable is known to be: `test` of `subject`, or the constant `limit`."""

    subject: str = ""
    test: str = ""
    limit: float | None = None


def argdefs(original: Function, args: KernelArgs, *a: object, **k: object) -> Any:
    definitions, call_args, types = original(args, *a, **k)
    if (state := state_of(V.graph)) and state.part(_Arguments, args).has_record:
        definitions.append(f"const {INDEX_TYPE} {_ARGUMENT}")
        call_args.append(host_code.cpu_record_address())
        types.append(f"const {INDEX_TYPE}")
    return definitions, call_args, types


def _record(kernel: CppKernel, ctype: str) -> str:
    current().part(_Arguments, kernel.args).has_record = True
    return f"reinterpret_cast<{ctype}*>({_ARGUMENT})"


def check(
    kernel: CppKernel,
    _offset: sympy.Expr,
    element: sympy.Expr,
    ok: CppCSEVariable,
    values: list[CppCSEVariable],
    code: str,
) -> None:
    """The lines are written out: a call here would make the loop keep its vectors in memory."""
    if isinstance(kernel, CppTile2DKernel):
        element = kernel.transform_indexing(element)
    lane = sympy_index_symbol("lane")
    if isinstance(kernel, CppVecKernel):
        position = kernel.itervars[kernel.tiling_idx]
        element = sympy_subs(element, {position: position + lane})
    stores = "".join(
        f"words[{layout.VALUES + slot}] = {_word(value)}; " for slot, value in enumerate(values)
    )
    _unless(
        kernel,
        ok,
        f"auto* words = {_record(kernel, 'std::atomic<int64_t>')}; "
        f"int64_t key = int64_t({code}) << {layout.INDEX_BITS} "
        f"| ({layout.LAST_INDEX} - {cexpr_index(kernel.rename_indexing(element))}); "
        f"if (key > words[{layout.FAILURE}]) {{ while (words[{layout.LOCK}].exchange(1)) {{}} "
        f"if (key > words[{layout.FAILURE}]) {{ words[{layout.FAILURE}] = key; {stores}}} "
        f"words[{layout.LOCK}] = 0; }}",
    )


def _in_lane(value: Any) -> str:
    if not value.is_vec:
        return str(value)
    if value.dtype == torch.bool:
        return f"{value}.is_masked(lane)"
    array = f"{DTYPE_TO_CPP[value.dtype]} all[decltype({value})::size()]"
    return f"[&] {{ {array}; {value}.store(all); return all[lane]; }}()"


def _word(value: Any) -> str:
    if value.dtype.is_floating_point:
        return f"c10::bit_cast<int64_t>(static_cast<double>({_in_lane(value)}))"
    return f"static_cast<int64_t>({_in_lane(value)})"


def _unless(kernel: Any, ok: CppCSEVariable, action: str) -> None:
    """Run the action for each lane that is not ok.

    One branch serves all of a loop body's checks. It need only be taken whenever one of them has
    something to do, so it tests less than they do: lanes that hold garbage are left in.
    """
    lanes = kernel.num_elems if isinstance(kernel, CppVecKernel) else 1
    mask = kernel._load_mask
    holds = [*([_in_lane(mask)] if mask else []), f"!{_in_lane(ok)}"]
    loop = f"for (int64_t lane = 0; lane < {cexpr_index(lanes)}; ++lane)"
    code = f'_Pragma("GCC unroll 1") {loop} if ({" && ".join(holds)}) {{ {action} }}'
    is_scoped = kernel.compute is kernel.loads  # Inside the lambda of a masked load.
    lines = kernel.compute if is_scoped else kernel.stores
    branch = current().part(_Branch, lines)
    branch.add(kernel, ok, code)
    lines._lines = [line for line in lines._lines if line is not branch.line]
    lines.writeline(branch.text(kernel))
    branch.line = lines._lines[-1]


@dataclass
class _Branch:
    """The one `if` at the end of a loop body."""

    line: object = None
    body: list[str] = field(default_factory=list)
    tests: list[str] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)
    """Vectors of flags that should all be true."""
    not_nan: list[str] = field(default_factory=list)
    finite: list[str] = field(default_factory=list)
    """Vectors that are added up and tested once: one instruction each, where a mask takes four."""

    def add(self, kernel: CppVecKernel, ok: CppCSEVariable, code: str) -> None:
        self.body.append(code)
        pattern = current().part(_Pattern, ok)
        if not ok.is_vec:
            self.tests.append(f"!{ok}")
        elif pattern.test == "not nan":
            self.not_nan.append(pattern.subject)
        elif pattern.test == "finite":
            self.finite.append(pattern.subject)
        else:
            self.masks.append(str(kernel._get_mask_cast(ok, torch.float)))

    def text(self, kernel: CppVecKernel) -> str:
        masks, tests, start = list(self.masks), list(self.tests), ""
        if self.not_nan:
            start = f"auto total = {' + '.join(self.not_nan)}; "
            masks.append(f"{kernel._get_mask_type(torch.float)}(total == total)")
        if masks:
            tests.append(f"!({' & '.join(masks)}).all_masked()")
        if self.finite:
            parts, count = self.finite, kernel._get_num_vectors(torch.float)
            if count > 1:  # A loop over half-precision values holds its floats in two registers.
                parts = [f"({vectors})[{n}]" for vectors in parts for n in range(count)]
            tests.append(f"({' + '.join(parts)}).has_inf_nan()")
        return f"if ({start}C10_UNLIKELY({' || '.join(tests)})) {{ {' '.join(self.body)} }}"


def update_on_args(original: Function, result: Any, op: str, args: Any, kwargs: object) -> None:
    """Follow `x != x`, `abs(x) < inf` and the like, for which `_Branch` has a faster test."""
    original(result, op, args, kwargs)
    if not (args and (state := state_of(V.graph))):
        return
    first, new = args[0], state.part(_Pattern, result)
    known = state.part(_Pattern, first)
    is_floats = getattr(first, "is_vec", False) and first.dtype == torch.float
    if is_floats and (op == "abs" or (op in ("ne", "eq") and first is args[1])):
        new.subject, new.test = str(first), {"abs": "abs", "ne": "nan", "eq": "not nan"}[op]
    elif op == "lt" and known.test == "abs" and (limit := state.part(_Pattern, args[1]).limit):
        # A half-precision value overflows early. Scaled up, it overflows in float32 too.
        scale = f" * decltype({known.subject})({2**128 * 1.001 / limit}f)"
        new.subject, new.test = known.subject + ("" if limit == math.inf else scale), "finite"
    elif op == "logical_not" and known.test == "nan":
        new.subject, new.test = known.subject, "not nan"
    elif op == "constant" and first in _LIMITS:
        new.limit = first


def passed(kernel: CppKernel, code: str) -> Any:
    line = f"*{_record(kernel, 'const int64_t')} >> {layout.INDEX_BITS} <= {code}"
    return kernel.cse.generate(kernel.loads, line, dtype=torch.bool)


def rounded(kernel: CppKernel, x: CppCSEVariable, dtype: torch.dtype) -> Any:
    def cast(value: CppCSEVariable, target: torch.dtype) -> Any:
        # The comment hides the cast from the backend, which skips a round trip that it recognizes.
        line = kernel.get_to_dtype_expr(value, target, value.dtype) + " /* as stored */"
        result = kernel.cse.generate(kernel.compute, line, dtype=target)
        result.update_on_args("to_dtype", (value, target), {})
        return result

    return cast(x if x.dtype == dtype else cast(x, dtype), torch.float32)
