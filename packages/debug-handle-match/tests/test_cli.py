import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from debug_handle_match import Report
from debug_handle_match._cli import main


@pytest.fixture
def files(chain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    args, wrong = (torch.randn(4, 8),), copy.deepcopy(chain)
    wrong.layers[1].weight.data[0] *= 1.01
    torch.export.save(torch.export.export(chain, args), "model.pt2")
    torch.export.save(torch.export.export(wrong, args).run_decompositions(), "wrong.pt2")
    torch.save(torch.randn(4, 8), "inputs.pt")
    torch.save(torch.randn(5, 8), "misfit.pt")
    Path("cut.pt2").write_bytes(Path("model.pt2").read_bytes()[:-100])
    Path("empty").touch()


def run(line):
    return main(line.split())


def test_the_installed_command_exits_with_0_on_a_clean_model(files):
    command = [Path(sys.executable).with_name("debug-handle-match"), "compare", "model.pt2"]
    output = subprocess.check_output([*command, "--backend", "eager", "--all"], text=True)
    assert output.startswith("No culprit in 5 rows on eager.")


def test_a_fault_exits_with_1_and_is_saved(files, capsys):
    line = "compare model.pt2 --backend eager --candidate wrong.pt2 --inputs inputs.pt"
    assert run(f"{line} --memory-budget 1.5M --json r.json --html r.html") == 1
    printed = capsys.readouterr().out
    assert "linear_1 (aten.linear.default) is wrong" in printed
    assert Path("r.html").read_text() == Report.from_json(Path("r.json").read_text()).to_html()
    assert run("show r.json") == 1
    assert capsys.readouterr().out == printed
    assert run(f"{line} --atol 0.1") == 0


def test_bad_input_exits_with_2_and_one_line(files, capsys):
    model = Path("model.pt2").read_bytes()
    Path("loop").symlink_to("loop")
    for line, message in {
        "compare missing.pt2": "No such file",
        "compare .": "Is a directory",
        "compare empty": "not written by torch.export.save",
        "compare cut.pt2": "truncated",
        "compare inputs.pt": "not written by torch.export.save",
        "compare model.pt2 --inputs empty": "empty ",
        "compare loop": "symbolic links",
        f"compare model.pt2 --json {'x' * 300}": "name too long",
        "compare model.pt2 --inputs misfit.pt": "inputs don't fit",
        "compare model.pt2 --rtol -1": "rtol must be",
        "compare model.pt2 --json nowhere/r.json": "folder does not exist",
        "compare model.pt2 --html ./model.pt2": "would be written over",
        "dump model.pt2 empty": "not an ETDump",
        "dump model.pt2 missing": "No such file",
        "show empty": "not a report",
    }.items():
        assert run(line + " --backend eager" * line.startswith("compare")) == 2
        error = capsys.readouterr().err
        assert message in error and error.count("\n") == 1, error
    assert Path("model.pt2").read_bytes() == model


@pytest.mark.parametrize(
    "line",
    ["", "compare", "compare m.pt2 --memory-budget lots", f"compare m --memory-budget {9**400}"],
    ids=range(4),
)
def test_bad_arguments_get_the_usage(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(line)
    assert "usage: debug-handle-match" in capsys.readouterr().err


@pytest.mark.executorch
def test_a_model_that_the_backend_cannot_run_has_a_culprit(net, tmp_path, capsys):
    program = torch.export.export(net(lambda m, x: x.lgamma()), (torch.rand(3),))
    torch.export.save(program, tmp_path / "m.pt2")
    assert main(["compare", str(tmp_path / "m.pt2"), "--backend", "executorch"]) == 1
    assert "lgamma (aten.lgamma.default) is wrong" in capsys.readouterr().out
