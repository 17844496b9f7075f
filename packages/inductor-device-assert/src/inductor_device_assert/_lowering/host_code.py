"""Lines for the wrapper that launches the kernels, in Python and in C++."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor import config
from torch._inductor.codegen.aoti_hipify_utils import maybe_hipify_code_wrapper as hipified
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V

from .._ir.encoding import encode
from .._ir.hazards import acts_on_the_world
from .._ir.message import compiled_text
from .._runtime import layout
from . import aot_code, client
from .aot_code import DEVICE_RECORD
from .state import State, current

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


def _at_top(wrapper: PythonWrapperCodegen, line: str) -> None:
    """Start the wrapper's function with the line, once."""
    if _is_first(wrapper, line):
        wrapper.lines.insert(0, line)  # type: ignore[arg-type]


def _is_first(wrapper: PythonWrapperCodegen, name: str) -> bool:
    """Whether the wrapper has yet to define this."""
    defined: set[str] = current().part(set, wrapper)
    is_first = name not in defined
    defined.add(name)
    return is_first


def record_size() -> int:
    return current().layout.size


def cpu_record_address() -> str:
    if V.graph.cpp_wrapper:
        return f"reinterpret_cast<int64_t>({_CPU_RECORD})"
    return f"addressof({_CPU_RECORD})"


def declare_cpu_record(wrapper: PythonWrapperCodegen) -> None:
    if V.graph.cpp_wrapper:
        _at_top(wrapper, f"int64_t {_CPU_RECORD}[{record_size()}] = {{}};")
    else:
        _at_top(wrapper, f"{_CPU_RECORD} = new_cpu_record()")


def declare_device_record(wrapper: PythonWrapperCodegen) -> None:
    if not V.graph.cpp_wrapper:
        _at_top(wrapper, f"{DEVICE_RECORD} = assert_runtime.record()")
        return
    _at_top(wrapper, f"RAIIAtenTensorHandle {DEVICE_RECORD};")
    if V.graph.aot_mode:
        make = aot_code.make_record(record_size())
        if _listens(wrapper):
            make += hipified(aot_code.LISTEN)
    else:
        make = f"words = static_cast<AtenTensorHandle>({_runtime(wrapper, 'record_handle')});"
    wrapper.writeline(
        f"if (!{DEVICE_RECORD}.get()) {{ AtenTensorHandle words; {make} "
        f"{DEVICE_RECORD} = RAIIAtenTensorHandle(words); }}"
    )


def _runtime(wrapper: PythonWrapperCodegen, function: str, *args: str) -> str:
    if not V.graph.cpp_wrapper:
        return f"assert_runtime.{function}({', '.join(args)})"
    if _is_first(wrapper, "call_assert_runtime"):
        wrapper.header.splice(_CALL_RUNTIME)
    passed = [f'"{"L" * len(args)}"', *(f"(long long){arg}" for arg in args)] if args else []
    return f"call_assert_runtime({', '.join([_cpp_string(function), *passed])})"


def report_kernel(name: str) -> str:
    """A launch from Python costs the host several microseconds, so most calls leave it out."""
    is_always = V.graph.cpp_wrapper or config.triton.autotune_at_compile_time
    is_always = is_always or current().has_checked_subgraph
    return name if is_always else f"assert_runtime.if_due({name})"


def _listens(wrapper: PythonWrapperCodegen) -> bool:
    """Whether an AOTInductor model waits for its checks. If so, this declares what that takes."""
    if listens := any(site.waits for site in current().sites):
        _at_top(wrapper, hipified(aot_code.MAILBOX))
    return listens


def _is_brief(nodes: list[BaseSchedulerNode]) -> bool:
    """Whether the kernels take a few microseconds, as those that move a position on do."""
    if len(nodes) > 32 or any(n.is_extern() or n.is_template() for n in nodes):
        return False
    accesses = (dep for node in nodes for dep in node.read_writes.reads_and_writes())
    return sum(dep.numbytes_hint() for dep in accesses if isinstance(dep, MemoryDep)) < 1 << 20


def mark(wrapper: PythonWrapperCodegen) -> None:
    if not V.graph.aot_mode:
        scheduler: Any = V.graph.scheduler
        later = scheduler.nodes[scheduler.nodes.index(scheduler.current_node) + 1 :]
        is_last = V.graph is current().root and _is_brief(later)
        wrapper.writeline(_runtime(wrapper, "mark", str(int(is_last))) + wrapper.ending)
    elif _listens(wrapper):
        wrapper.writeline(hipified(aot_code.MARK))


def wait(wrapper: PythonWrapperCodegen, code: int, written: Callable[[], list[str]]) -> None:
    if not V.graph.aot_mode:
        writes = bool(written()) or any(map(acts_on_the_world, V.graph.graph.nodes))
        args = [str(code), str(int(writes)), *([] if V.graph.cpp_wrapper else written())]
        wrapper.writeline(_runtime(wrapper, "wait", *args) + wrapper.ending)
    elif _listens(wrapper):
        throw = _throw_if_failed(wrapper, "key", code)
        wrapper.writeline(f"{hipified(aot_code.WAIT)} {throw} }} }}")


def _throw_if_failed(wrapper: PythonWrapperCodegen, key: str, code: int) -> str:
    if _is_first(wrapper, "assert_texts"):
        texts = ", ".join(_cpp_string(compiled_text(site)) for site in current().sites)
        _at_top(wrapper, f"static const char* const assert_texts[] = {{{texts}}};")
    text = f"assert_texts[({layout.code(0)} - ({key} >> {layout.INDEX_BITS})) / 2]"
    return f"if ({key} > {layout.last_key(code)}) throw std::underflow_error({text});"


def raise_if_failed(
    wrapper: PythonWrapperCodegen, code: int, written: Callable[[], list[str]]
) -> None:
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
    wrapper.writeline(_throw_if_failed(wrapper, f"{_CPU_RECORD}[0]", code))


def module_footer(state: State) -> list[str]:
    """The end of the generated Python module, after it has defined `call`."""
    device = state.device
    # With `autotune_at_compile_time` off, Inductor tunes a C++ wrapper's kernels by first
    # running a Python wrapper.
    rehearsal = config.cpp_wrapper and not V.graph.cpp_wrapper
    is_automatic = any(site.automatic for site in state.sites)
    lines = [
        "from ctypes import addressof",
        "from inductor_device_assert import _runtime as assert_runtime",
        client.current.get().call_finder if is_automatic else "find_call = None",
        "device_asserts = assert_runtime.Graph([",
        *(f'    "{encode(site)}",' for site in state.sites),
        f"], find_call, device={device and str(device)!r}, {rehearsal=})",
        f"new_cpu_record = device_asserts.cpu_record{'_in_block' * state.reads_cpu_record}",
    ]
    if device or state.tests_on_host or V.graph.cpp_wrapper:
        lines.append("call = device_asserts.guard(call)")
    return lines
