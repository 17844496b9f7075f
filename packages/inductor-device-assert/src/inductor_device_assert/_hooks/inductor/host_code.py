"""Lines for the wrapper that launches the kernels, in Python and in C++."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch._inductor import config
from torch._inductor.virtualized import V

from ..._runtime import layout
from .plan import Plan, plan_of

DEVICE_RECORD = "workspace_asserts"
"""The prefix makes Inductor's tuning script take the variable as given."""

_CPU_RECORD = "failed_assert"

# A C++ wrapper that Python has called reaches the runtime through this.
_CALL_RUNTIME = """
template <typename... Args>
static void* call_assert_runtime(const char* function, const char* format = nullptr, Args... args) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject* runtime = PyImport_ImportModule("inductor_device_assert._runtime");
    PyObject* result = runtime ? PyObject_CallMethod(runtime, function, format, args...) : nullptr;
    bool raised = result == nullptr;
    void* pointer = !raised && result != Py_None ? PyCapsule_GetPointer(result, nullptr) : nullptr;
    PyErr_Clear();
    Py_XDECREF(result);
    Py_XDECREF(runtime);
    PyGILState_Release(gil);
    if (raised) throw std::runtime_error("a device assert failed");
    return pointer;
}
"""


def _cpp_string(text: str) -> str:
    escaped = (
        chr(b) if (chr(b).isalnum() and b < 128) or b in b" .,:_-/" else f"\\{b:03o}"
        for b in text.encode()
    )
    return f'"{"".join(escaped)}"'


def _at_top(wrapper: Any, line: str) -> None:
    """Start the wrapper's function with the line, once."""
    written = vars(wrapper).setdefault("assert_declarations", set())
    if line not in written:
        written.add(line)
        wrapper.lines.insert(0, line)


def record_size() -> int:
    plan: Any = plan_of(V.graph)
    return plan.layout.size


def cpu_record_address() -> str:
    if V.graph.cpp_wrapper:
        return f"reinterpret_cast<int64_t>({_CPU_RECORD})"
    return f"addressof({_CPU_RECORD})"


def declare_cpu_record(wrapper: Any) -> None:
    if V.graph.cpp_wrapper:
        _at_top(wrapper, f"int64_t {_CPU_RECORD}[{record_size()}] = {{}};")
    else:
        _at_top(wrapper, f"{_CPU_RECORD} = new_cpu_record()")


def declare_device_record(wrapper: Any) -> None:
    if not V.graph.cpp_wrapper:
        _at_top(wrapper, f"{DEVICE_RECORD} = assert_runtime.record()")
        return
    _at_top(wrapper, f"RAIIAtenTensorHandle {DEVICE_RECORD};")
    if V.graph.aot_mode:
        # Made at its first use, which is on the model's stream. With no mailbox, it traps.
        calls = [
            "get_current_device_index(&device)",
            "empty_strided(1, &size, &stride, aoti_torch_dtype_int64(), "
            "aoti_torch_device_type_cuda(), device, &words)",
            "zero_(words)",
        ]
        make = f"int32_t device; int64_t size = {record_size()}, stride = 1; " + " ".join(
            f"AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_{call});" for call in calls
        )
    else:
        make = f"words = static_cast<AtenTensorHandle>({_runtime(wrapper, 'record_handle')});"
    wrapper.writeline(
        f"if (!{DEVICE_RECORD}.get()) {{ AtenTensorHandle words; {make} "
        f"{DEVICE_RECORD} = RAIIAtenTensorHandle(words); }}"
    )


def _runtime(wrapper: Any, function: str, *args: str) -> str:
    if not V.graph.cpp_wrapper:
        return f"assert_runtime.{function}({', '.join(args)})"
    if not hasattr(wrapper, "calls_assert_runtime"):
        wrapper.calls_assert_runtime = True
        wrapper.header.splice(_CALL_RUNTIME)
    passed = [f'"{"L" * len(args)}"', *(f"(long long){arg}" for arg in args)] if args else []
    return f"call_assert_runtime({', '.join([_cpp_string(function), *passed])})"


def mark(wrapper: Any) -> None:
    if not V.graph.aot_mode:
        plan: Any = plan_of(V.graph)
        scheduler = V.graph.scheduler
        is_last = V.graph is plan.root and scheduler.current_node is scheduler.nodes[-1]
        wrapper.writeline(_runtime(wrapper, "mark", str(int(is_last))) + wrapper.ending)


def wait(wrapper: Any, written: Callable[[], list[str]]) -> None:
    if not V.graph.aot_mode:
        inputs = [] if V.graph.cpp_wrapper else written()
        wrapper.writeline(_runtime(wrapper, "wait", *inputs) + wrapper.ending)


def raise_if_failed(wrapper: Any, code: int, written: Callable[[], list[str]]) -> None:
    """Raise for any check before `code`. A later one may have run, but must wait its turn."""
    declare_cpu_record(wrapper)
    failed = f"{_CPU_RECORD}[0] > {layout.last_key(code)}"
    if not V.graph.cpp_wrapper:
        wrapper.writeline(
            f"if {failed}: device_asserts.fail({', '.join([_CPU_RECORD, *written()])})"
        )
        return
    if not V.graph.aot_mode:
        call = _runtime(wrapper, "fail", cpu_record_address(), str(len(written())))
        wrapper.writeline(f"if ({failed}) {call};")
        return
    if not hasattr(wrapper, "has_assert_texts"):
        wrapper.has_assert_texts = True
        plan: Any = plan_of(V.graph)
        texts = ", ".join(_cpp_string(site.text) for site in plan.sites)
        _at_top(wrapper, f"static const char* const assert_texts[] = {{{texts}}};")
    text = f"assert_texts[({layout.code(0)} - ({_CPU_RECORD}[0] >> {layout.INDEX_BITS})) / 2]"
    wrapper.writeline(f"if ({failed}) throw std::underflow_error({text});")


def let_text_reach_python(source: str) -> str:
    """AOTInductor's C interface turns an exception into a code, and older ones drop its text.

    Where Python is the caller, torch's C++ runner is in between, and can take the exception itself.
    """
    if "AOTInductorGetLastError" in source or sys.platform == "win32":
        return source
    handler = "} catch (const std::exception& e) {"
    is_ours = "dynamic_cast<const std::underflow_error*>(&e)"
    rethrow = f'if ({is_ours} && dlsym(RTLD_DEFAULT, "Py_IsInitialized")) throw;'
    return source.replace(handler, f"{handler} {rethrow}", 1)


def module_footer(plan: Plan) -> list[str]:
    """The end of the generated Python module, after it has defined `call`."""
    device, training = plan.device, not plan.root.is_inference
    # Some versions tune a C++ wrapper's kernels by running a Python wrapper first.
    rehearsal = config.cpp_wrapper and not V.graph.cpp_wrapper
    lines = [
        "from ctypes import addressof",
        "from inductor_device_assert import _runtime as assert_runtime",
        "device_asserts = assert_runtime.Graph([",
        *(f'    "{site.encode()}",' for site in plan.sites),
        "], [",
        *(f'    "{site.encode()}",' for site in plan.watches),
        f"], device={device and str(device)!r}, training={training}, rehearsal={rehearsal})",
        "new_cpu_record = device_asserts.cpu_record",
    ]
    has_parameters = any(watch.parameter for watch in plan.watches)
    if device or has_parameters or plan.tests_on_host or V.graph.cpp_wrapper:
        lines.append("call = device_asserts.guard(call)")
    return lines
