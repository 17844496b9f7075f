import os
import subprocess
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path
from subprocess import PIPE

import pytest
import torch
from fx_meta_propagate import audit, origin
from fx_meta_propagate._cli import main
from torch import fx, nn
from torch.export import export


class Gate(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x,))


@pytest.fixture
def program():
    return export(nn.Sequential(Gate(), nn.Linear(2, 2)), (torch.ones(2),))


def test_finds_bare_nodes_in_subgraphs(program, operations):
    assert not audit(program)
    assert not audit(program.module())
    (sin,) = operations(program, "sin")
    del sin.meta["stack_trace"]
    assert audit(program) == [sin]
    assert str(audit(program)).splitlines() == [
        "module  nodes  with origin  coverage  inferred  annotated",
        "0           6            5       83%         0          0",
        "1           1            1      100%         0          0",
        "",
        "no origin         target            module",
        "true_graph_0/sin  aten.sin.default  0",
        "",
        "6 of 7 nodes have an origin",
    ]


def test_names_can_not_steer_a_terminal(program, operations):
    operations(program)[0].meta["nn_module_stack"] = {"key": ("\x1b[2J\nred", "Module")}
    assert "\\x1b[2J\\nred" in str(audit(program))


@pytest.mark.parametrize(
    ("trace", "expected"),
    [
        (None, None),
        ("no frames here", None),
        ('File "torch/fx/passes/runtime_assert.py", line 24, in insert', None),
        ('File "<eval_with_key>.3", line 5, in forward\n    add = x + 1', None),
        ('File "/home/me/torch/net.py", line 7, in forward\n    y = f(x)', 7),
        (
            'File "C:\\net.py", line 3, in forward\n    self.fc(x)\n    ^^^^^^^^^^\n'
            '  File "C:\\env\\site-packages\\torch\\nn\\linear.py", line 99, in forward',
            3,
        ),
    ],
)
def test_origin_reads_traces_from_anywhere(trace, expected):
    node = fx.Graph().call_function(print)
    node.stack_trace = trace
    assert getattr(origin(node), "lineno", None) == expected


def test_wrong_arguments():
    with pytest.raises(TypeError, match="takes a torch.fx.Node, not str"):  # noqa: RUF043
        origin("add")
    with pytest.raises(TypeError, match="Linear has no FX graph"):
        audit(nn.Linear(1, 1))


def test_command(program, operations, tmp_path, capsys):
    file = str(tmp_path / "model.pt2")
    torch.export.save(program, file)
    assert main(["audit", file]) == 0
    assert capsys.readouterr().out.endswith("7 of 7 nodes have an origin\n")

    del operations(program, "linear")[0].meta["stack_trace"]
    torch.export.save(program, file)
    assert main(["audit", file]) == 1
    assert "linear     aten.linear.default  1" in capsys.readouterr().out


def truncated(program, file):
    torch.export.save(program, file)
    file.write_bytes(file.read_bytes()[:2000])


def damaged(program, file):
    torch.export.save(program, whole := file.with_name("whole.pt2"))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            target.writestr(name, b"{" if name.endswith("model.json") else source.read(name))


def misnamed(program, file):
    torch.export.save(program, file)
    file.write_bytes(file.read_bytes().replace(b"model.json", b"m\xffdel.json"))


def with_unknown_op(program, file):
    torch.export.save(program, file)
    file.write_bytes(file.read_bytes().replace(b"aten.linear", b"acme.linear"))


def test_a_closed_pipe_and_an_ascii_terminal_are_no_error(tmp_path):
    layers = torch.nn.Sequential(OrderedDict((f"été{n}", torch.nn.ReLU()) for n in range(2)))
    torch.export.save(torch.export.export(layers, (torch.ones(1),)), tmp_path / "model.pt2")
    command = [Path(sys.executable).with_name("fx-meta-propagate"), "audit", tmp_path / "model.pt2"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, env=ascii_only) as process:
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda program, file: None, "No such file or directory"),
        (lambda program, file: file.mkdir(), "Is a directory"),
        (lambda program, file: file.write_bytes(b""), "not a .pt2 archive"),
        (lambda program, file: torch.save({}, file), "holds no program"),
        (truncated, "truncated or damaged"),
        (damaged, "can't load it"),
        (misnamed, "truncated or damaged"),
        (with_unknown_op, "acme.linear"),
    ],
)
def test_unreadable_file_gets_one_line(write, reason, program, tmp_path, capfd):
    write(program, file := tmp_path / "model.pt2")
    assert main(["audit", str(file)]) == 2
    out, err = capfd.readouterr()
    assert not out
    assert len(err.splitlines()) == 1
    assert str(file) in err and reason in err
