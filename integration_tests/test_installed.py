"""The installed packages, together. PYTEST_DONT_REWRITE"""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from inductor_device_assert import DeviceAssertionError
from torch.fx.traceback import annotate


def test_the_demo_runs_outside_the_checkout(tmp_path):
    command = Path(sys.executable).with_name("assert-suite")
    output = subprocess.check_output([command, "demo"], cwd=tmp_path, text=True)
    for expected in [
        "DeviceAssertionError: bad activation",
        " in layers.0\n",
        "still finite: True",
        "matches eager: True",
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
    example = Path(__file__).parents[1] / "examples" / "asserts_skip_bad_batches.py"
    lines = subprocess.check_output([sys.executable, example], text=True).splitlines()
    assert [line for line in lines if "loss" not in line] == [
        "batch 2: skipped, bad gradient (line 15)",
        "batch 4: skipped, label out of range (line 13)",
        "weights are finite: True",
    ], lines
