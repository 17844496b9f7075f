"""The installed packages, together. PYTEST_DONT_REWRITE"""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from inductor_device_assert import DeviceAssertionError
from torch.fx.traceback import annotate

ROOT = Path(__file__).parents[1]
COMMAND = Path(sys.executable).with_name("assert-suite")
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [*ROOT.glob("docs/*.md"), ROOT / "README.md", *ROOT.glob("packages/*/README.md")]


@pytest.mark.parametrize(
    "page",
    sorted(str(page.relative_to(ROOT)) for page in PAGES if EXAMPLE.search(page.read_text())),
)
def test_the_examples_in_the_manual_run(page, tmp_path, monkeypatch):
    script = tmp_path / "page.py"
    script.write_text("\n\n".join(EXAMPLE.findall((ROOT / page).read_text())))
    monkeypatch.chdir(tmp_path)
    torch._dynamo.reset()
    runpy.run_path(str(script), run_name="page")


def test_the_doctor_finds_nothing_wrong():
    output = subprocess.check_output([COMMAND, "doctor"], text=True)
    assert output.endswith("\n0 problems\n") and "stops a NaN on the CPU" in output, output
    assert "checked() names and skips a NaN and a bad index on the CPU" in output


def test_the_doctor_says_what_is_off_and_why():
    weak = {
        "INDUCTOR_DEVICE_ASSERT": "0",
        "FX_META_PROPAGATE": "0",
        "TORCHINDUCTOR_SCALAR_ASSERTS": "0",
    }
    done = subprocess.run([COMMAND, "doctor", "--json"], env=os.environ | weak, capture_output=True)
    report = json.loads(done.stdout)
    failed = {(f["section"], f["name"]): f["detail"] for f in report["findings"] if not f["ok"]}
    assert (done.returncode, report["ok"]) == (1, False)
    assert failed["hooks", "inductor-device-assert"] == "INDUCTOR_DEVICE_ASSERT=0"
    assert failed["hooks", "fx-meta-propagate"] == "FX_META_PROPAGATE=0"
    assert ("settings", "torch._inductor.config.scalar_asserts=False") in failed
    assert ("self-tests", "inductor-device-assert") in failed


def test_the_decode_server_drops_the_bad_request_and_no_other(capsys):
    torch._dynamo.reset()
    runpy.run_path(str(ROOT / "examples" / "serve_with_a_cuda_graph.py"))
    lines = capsys.readouterr().out.splitlines()
    assert "token 5000" in lines[1] and "not finite" in lines[5], lines
    assert lines[3] == lines[7] == "the others got what they get alone: True", lines


def test_the_server_example_survives_both_bad_requests(capsys):
    torch._dynamo.reset()
    runpy.run_path(str(ROOT / "examples" / "serve_bad_requests.py"))
    lines = capsys.readouterr().out.splitlines()
    assert [line[:3] for line in lines] == ["200", "400", "400", "200"], lines
    assert "index 5000" in lines[1] and "div produced a NaN" in lines[2], lines


@pytest.mark.executorch
def test_the_quantization_example_finds_the_layer():
    pytest.importorskip("executorch")
    story = runpy.run_path(str(ROOT / "examples" / "match_quantized.py"))
    assert [row.module for row in story["report"].culprits] == ["mix"]
    assert story["after"] < story["before"] / 10


def test_the_demo_runs_outside_the_checkout(tmp_path):
    output = subprocess.check_output([COMMAND, "demo"], cwd=tmp_path, text=True)
    for expected in [
        "DeviceAssertionError: bad activation",
        " in layers.0\n",
        "still finite: True",
        "matches eager: True",
        "DeviceAssertionError: div produced a NaN",
        "4 of 6 steps were made, and the weights are finite: True",
        "fx-meta-propagate",
    ]:
        assert expected in output, output


class Checked(torch.nn.Module):
    def forward(self, x):
        with annotate({"region": "input"}):
            assert (x > 0).all(), "not positive"
        return x * 2


def test_an_exported_assert_is_plain_aten_and_names_its_origin_when_compiled():
    x = torch.ones(4)
    program = torch.export.export(torch.nn.Sequential(Checked()), (x,), strict=True)
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg)
    assert node.args[1] == "not positive"

    compiled = torch._inductor.compile(program.module(check_guards=False), [x])
    with pytest.raises(DeviceAssertionError, match="not positive") as caught:
        compiled(-x)
    error, line = caught.value, inspect.getsourcelines(Checked.forward)[1] + 2
    assert (error.filename, error.lineno, error.module) == (__file__, line, "0")
    assert error.annotation == {"region": "input"}


def test_the_training_example_skips_both_bad_batches():
    example = ROOT / "examples" / "asserts_skip_bad_batches.py"
    lines = subprocess.check_output([sys.executable, example], text=True).splitlines()
    assert [line for line in lines if "loss" not in line] == [
        "batch 2: skipped, bad gradient (line 15)",
        "batch 4: skipped, label out of range (line 13)",
        "weights are finite: True",
    ], lines


def test_a_demo_that_cannot_go_on_says_so_without_a_traceback():
    off = os.environ | {"INDUCTOR_DEVICE_ASSERT": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([COMMAND, "demo"], env=off, capture_output=True, text=True)
    assert done.returncode == 1 and "assert-suite doctor" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr
