"""C++ with which an AOTInductor model hears of a failure on a GPU, with no package to call."""

from __future__ import annotations

import sys

from .._runtime import layout

DEVICE_RECORD = "workspace_asserts"
"""The prefix makes Inductor's tuning script take the variable as given."""


def _line(code: str) -> str:
    return " ".join(code.split())


# `words[1]` is the mailbox, and `words[0]` its address, to copy into a record from.
MAILBOX = _line("""
struct AssertMailbox {
    int64_t* words = nullptr;
    cudaEvent_t checked = nullptr;
    ~AssertMailbox() { (void)cudaFreeHost(words); if (checked) (void)cudaEventDestroy(checked); }
    static void ok(cudaError_t error) {
        if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
    }
};
AssertMailbox* assert_mailbox = nullptr;
void* assert_words = nullptr;
""")

# A CUDA graph is replayed with no host to throw, so there the record gets no mailbox, and traps.
LISTEN = " " + _line(f"""
cudaStreamCaptureStatus capture;
AssertMailbox::ok(cudaStreamIsCapturing(stream, &capture));
if (capture == cudaStreamCaptureStatusNone) {{
    static thread_local std::unordered_map<int32_t, AssertMailbox> mailboxes;
    AssertMailbox& box = mailboxes[device];
    if (!box.checked) {{
        box.ok(cudaHostAlloc(reinterpret_cast<void**>(&box.words), 16, cudaHostAllocDefault));
        box.ok(cudaEventCreateWithFlags(&box.checked, cudaEventDisableTiming));
        box.words[0] = reinterpret_cast<int64_t>(box.words + 1);
    }}
    box.words[1] = 0;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(words, &assert_words));
    box.ok(cudaMemcpyAsync(
        static_cast<int64_t*>(assert_words) + {layout.MAILBOX}, box.words, 8,
        cudaMemcpyHostToDevice, stream));
    assert_mailbox = &box;
}}
""")

MARK = _line(
    "if (assert_mailbox) AssertMailbox::ok(cudaEventRecord(assert_mailbox->checked, stream));"
)


def make_record(size: int) -> str:
    """Sets `words` to a record of zeros. This runs at its first use, on the model's stream."""
    calls = [
        "get_current_device_index(&device)",
        "empty_strided(1, &size, &stride, aoti_torch_dtype_int64(), "
        "aoti_torch_device_type_cuda(), device, &words)",
        "zero_(words)",
    ]
    checked = (f"AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_{call});" for call in calls)
    return f"int32_t device; int64_t size = {size}, stride = 1; {' '.join(checked)}"


# This waits for the last `MARK`, and leaves two scopes open in which `key` is the failure's.
WAIT = _line("""
if (assert_mailbox) {
    AssertMailbox::ok(cudaEventSynchronize(assert_mailbox->checked));
    if (*static_cast<volatile int64_t*>(assert_mailbox->words + 1)) {
        int64_t key;
        AssertMailbox::ok(
            cudaMemcpyAsync(&key, assert_words, 8, cudaMemcpyDeviceToHost, stream));
        AssertMailbox::ok(cudaStreamSynchronize(stream));
""")


def let_text_reach_python(source: str) -> str:
    """Before torch 2.13, AOTInductor's C interface drops an exception's text, with no hook for it.

    Where Python is the caller, torch's C++ runner is in between, and can take the exception itself.
    """
    if "AOTInductorGetLastError" in source or sys.platform == "win32":
        return source
    handler = "} catch (const std::exception& e) {"
    is_ours = "dynamic_cast<const std::underflow_error*>(&e)"
    rethrow = f'if ({is_ours} && dlsym(RTLD_DEFAULT, "Py_IsInitialized")) throw;'
    return source.replace(handler, f"{handler} {rethrow}", 1)
