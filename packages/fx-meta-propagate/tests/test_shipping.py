"""What a saved program gives away, and files that earlier versions saved."""

import io
import zipfile
from pathlib import Path

import pytest
import torch
from fx_meta_propagate import audit, origin, register_key
from torch import fx, nn
from torch.export import export
from torch.fx.traceback import annotate

aten = torch.ops.aten
X, N = torch.ones(8), torch.tensor(5)
FOLDER = Path(__file__).parent
SECRETS = (str(FOLDER), "not for customers", "torch._check(", "x.sin()")


class Model(nn.Module):
    def forward(self, x, y):
        def branch(v, w):
            torch._check(w.item() != 7)  # not for customers
            return v + 1

        n = y.item()
        with annotate({"stage": 1}):
            torch._check(n <= 77, lambda: f"{n} is too many")  # not for customers
        a = x.sin()  # not for customers
        b = a.cos().to(torch.float64)
        with torch.no_grad():
            return torch.cond(b.sum() > 0, branch, lambda v, w: v - 1, (b, y)).max(dim=0).values


def fused(program):
    """Give the program a node with a merged origin."""
    (match,) = fx.subgraph_rewriter.replace_pattern_with_filters(
        program.graph_module,
        lambda x: aten.cos.default(aten.sin.default(x)),
        lambda x: aten.abs.default(x),
    )
    (node,) = match.replacements
    node.meta["val"] = node.args[0].meta["val"]
    assert origin(node).merged
    return program


def edit_traces(program, edit):
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if trace := node.meta.pop("stack_trace", None):
                node.meta["stack_trace"] = edit(trace)
    return program


def secrets_in(file):
    with zipfile.ZipFile(file) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    return [secret for secret in SECRETS if secret.encode() in content]


def saved(program):
    torch.export.save(program, file := io.BytesIO())
    return file


@pytest.mark.parametrize("strict", [False, True])
def test_stripped_program_holds_no_path_or_source(strict, reloaded):
    program = fused(export(Model(), (X, N), strict=strict))
    assert secrets_in(saved(program))
    again = export(program.module(), (X, N), strict=strict)
    for result in (reloaded(program), program.run_decompositions(), again, program):
        assert not secrets_in(saved(edit_traces(result, lambda trace: None)))


def test_objects_in_an_annotation_do_not_give_away_their_path():
    with annotate({"folder": FOLDER, "code": Model.forward.__code__}):
        program = fused(export(Model(), (X, N)))
    assert not secrets_in(saved(edit_traces(program, lambda trace: None)))


def test_merged_origins_follow_an_edit_of_the_paths(reloaded, operations):
    program = edit_traces(fused(export(Model(), (X, N))), lambda t: t.replace(str(FOLDER), "src"))
    assert str(FOLDER) not in secrets_in(saved(program))
    (before,), (after,) = (
        origin(*operations(p, "abs")).merged for p in (program, reloaded(program))
    )
    assert (after.filename, after.lineno, after.source) == ("test_shipping.py", before.lineno, "")


def test_stripped_program_still_says_what_failed_and_where(reloaded):
    program = reloaded(edit_traces(export(Model(), (X, N)), lambda trace: None))
    with pytest.raises(RuntimeError) as raised:
        program.module()(X, torch.tensor(99))
    lines = str(raised.value).splitlines()
    line = Model.forward.__code__.co_firstlineno + 7
    assert lines[:2] == ["99 is too many", f"  at test_shipping.py:{line}"]
    assert lines[-1] == "  n = 99"


def test_file_saved_by_version_0_1(operations):
    """The file was saved by fx-meta-propagate 0.1.1 and torch 2.11, from /project/model.py."""
    register_key("shard")
    program = torch.export.load(FOLDER / "saved_by_0_1.pt2")
    assert not audit(program)
    for handle, node in enumerate(list(program.graph.nodes)[:-1]):
        assert node.meta["debug_handle"] == handle
    assert operations(program, "getitem")[0].meta["shard"] == ("getitem",)
    check = origin(*operations(program, "_assert_scalar"))
    assert check.annotation == {"stage": "route", "axes": (0, 1)}
    (merged,) = origin(*operations(program, "tanh")).merged
    assert (str(merged), merged.source) == ("/project/model.py:10 in router", "a = x.sin()")

    decomposed = program.run_decompositions()
    for result in (program, decomposed):
        with pytest.raises(RuntimeError) as raised:
            result.module()(X, torch.tensor(123))
        lines = str(raised.value).splitlines()
        assert lines[:4] == [
            "123 tokens, room for 77",
            "  at /project/model.py:9 in router",
            '    torch._check(n <= 77, lambda: f"{n} tokens, room for 77")  # a comment',
            "  annotation: {'stage': 'route', 'axes': (0, 1)}",
        ]
        assert lines[5:] == ["  n = 123"]
    content = saved(edit_traces(decomposed, lambda trace: None)).getvalue()
    assert b"/project" not in content and b"a comment" not in content


def test_guards_show_no_more_than_the_traces_do(reloaded, raised):
    class Branch(nn.Module):
        def forward(self, x):
            if x.shape[0] % 4 == 0:  # not for customers
                x = x + 1
            return x

    program = export(Branch(), (X,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert "not for customers" in raised(reloaded(program).module(), X[:7])
    for result in (reloaded(program), program.run_decompositions(), program):
        assert not secrets_in(saved(edit_traces(result, lambda trace: None)))
    line = Branch.forward.__code__.co_firstlineno + 1
    assert raised(reloaded(program).module(), X[:7]).endswith(f"\n  at test_shipping.py:{line}")
