"""Have an AOTInductor model name the line of a library call that fails, and pass its errors on."""

import sys
from collections.abc import Callable
from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V

from .._graphs import target_name
from .._message import PLACE, describe_briefly
from .._origin import origin
from .generated import cpp_string

_CALLS = (ir.FallbackKernel, ir.IndexPutFallback, ir.ScatterFallback)
_BODY = "[[maybe_unused]] const char* running_op = nullptr;"
_NAMES_A_LINE = f"std::string(e.what()).find({cpp_string(PLACE)}) != std::string::npos"
# Where libtorch keeps the op's own error, its runner raises that in place of the model's.
_HANDLER = f"""}} catch (const std::exception& e) {{
    if (!running_op || {_NAMES_A_LINE}) throw;
    auto get = (const char* (*)())dlsym(RTLD_DEFAULT, "_ZN5torch12aot_inductor14get_last_errorEv");
    auto set = (void (*)(const char*))dlsym(
        RTLD_DEFAULT, "_ZN5torch12aot_inductor14set_last_errorEPKc");
    if (get && set && get() && *get()) set((std::string(get()) + running_op).c_str());
    throw std::runtime_error(std::string(e.what()) + running_op);
}}
"""
# torch's own runner is C++, and can take an exception. A caller in C could not.
_RETHROW = (
    f"Dl_info caller; if ({_NAMES_A_LINE} && dladdr(__builtin_return_address(0), &caller)"
    ' && std::string(caller.dli_fname).find("libtorch") != std::string::npos) throw; '
)


def start_body(wrapper: Any) -> None:
    """Inductor writes the start of a model's function after the calls in it."""
    if hasattr(wrapper, "has_running_op"):
        wrapper.prefix.writeline(_BODY)


def _is_model(wrapper: Any) -> bool:
    return bool(V.graph.aot_mode) and isinstance(wrapper, CppWrapperCpu) and sys.platform != "win32"


def call_library(original: Callable[..., None], scheduler: Any, scheduler_node: Any) -> None:
    wrapper, call = V.graph.wrapper_code, scheduler_node.node
    is_named = _is_model(wrapper) and isinstance(call, _CALLS) and call.fx_node
    if not (is_named and (place := origin(call.fx_node))):
        return original(scheduler, scheduler_node)
    note = f"\n  raised by {target_name(call.fx_node)}{describe_briefly(place)}"
    vars(wrapper)["has_running_op"] = True
    wrapper.writeline(f"running_op = {cpp_string(note)};")
    original(scheduler, scheduler_node)
    return wrapper.writeline("running_op = nullptr;")


def finish(original: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    code, kernels = original(wrapper, *args, **kwargs)
    if not _is_model(wrapper):
        return code, kernels
    text, end = code.value, f"}} // {wrapper.aoti_model_class_name}::run_impl"
    if hasattr(wrapper, "has_running_op") and end in text:
        before, _, body = text.rpartition(_BODY)  # The function for constants comes first.
        text = f"{before}{_BODY} try {{{body.replace(end, _HANDLER + end)}"
    # Before torch 2.13, a model's C interface prints an error's text and returns only a code.
    if "AOTInductorGetLastError" not in text:
        report = 'std::cerr << "Error: " << e.what()'
        text = text.replace(report, _RETHROW + report, 1)
    code.value = text
    return code, kernels
