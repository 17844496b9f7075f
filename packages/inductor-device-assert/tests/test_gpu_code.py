"""The kernels that we have Inductor write compile for NVIDIA and AMD. This needs no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(
        torch.__version__ < "2.16", reason="older releases lack some of these kinds of kernel"
    ),
]

ASM = re.compile(r'tt\.elementwise_inline_asm "(.*?)" \{')


def is_self_contained(ptx):
    """Whether it closes the scopes that it opens, and declares every name that it uses."""
    depth = 0
    for brace in re.findall("[{}]", ptx):
        depth += 1 if brace == "{" else -1
        if depth < 0:
            return False
    declarations = " ".join(re.findall(r"\.reg \.\w+ ([^;]*)", ptx) + re.findall(r"(\w+):", ptx))
    without_opcodes = re.sub(r"[\w.]*\.\w+|\bbra\b", "", ptx)
    used, declared = (set(re.findall(r"\b[A-Za-z]\w*", s)) for s in (without_opcodes, declarations))
    return depth == 0 and used <= declared


@pytest.mark.parametrize(
    ("ptx", "expected"),
    [
        ("{ .reg .pred p; setp.ne.u32 p, $1, 0; @!p bra END; st.global.u32 [$2], 1; END: }", True),
        ("{ .reg .pred seen; mov.pred seen, 0;", False),
        ("setp.ne.or.u32 seen, $1, 0, seen;", False),
        ("} {", False),
    ],
)
def test_what_counts_as_self_contained(ptx, expected):
    assert is_self_contained(ptx) == expected


@pytest.mark.parametrize(
    ("target", "way"),
    [
        ("sm_90", "assert"),
        ("sm_90", "check"),
        ("sm_90", "inductor_checked"),
        ("gfx942", "check"),  # With no PTX, an assert is this without the values.
        ("gfx942", "inductor_checked"),
    ],
)
def test_every_kernel_compiles(tmp_path, target, way):
    pytest.importorskip("triton")
    script, output = Path(__file__).with_name("compile_for_gpu.py"), tmp_path / "kernels.json"
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    env.pop("TRITON_INTERPRET", None)
    subprocess.run([sys.executable, script, target, output, way], env=env, check=True, timeout=600)
    results = json.loads(output.read_text())
    assert not (errors := {name: r["error"] for name, r in results.items() if "error" in r}), errors

    pieces = []
    for name, result in results.items():
        ours = [kernel for kernel in result["kernels"] if "record_ptr" in kernel["source"]]
        assert any(re.search(result["kind"], kernel["source"]) for kernel in ours), name
        for kernel in result["kernels"]:
            assert kernel["machine_code_bytes"], name
            pieces += ASM.findall(kernel["triton_ir"])
            # Triton pads with `undef` where a piece asks for more elements than a thread has.
            assert not re.search(
                r"asm sideeffect .*\.reg \.pred p;.*(undef|poison)", kernel["llvm"]
            )
            # AOTInductor ships a kernel's source, and its text for a trap.
            assert str(script.parent) not in kernel["source"], name
    assert [piece for piece in pieces if not is_self_contained(piece)] == []
    assert bool(pieces) == (target == "sm_90")
