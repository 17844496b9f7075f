"""One model, from annotation to deployment, with whichever libraries are installed.

PYTEST_DONT_REWRITE
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[1] / "examples" / "end_to_end.py"


def needs(*modules):
    missing = [module for module in modules if find_spec(module) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


@pytest.fixture(scope="module")
def story():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE.parent)
        return vars(import_module(EXAMPLE.stem))


@pytest.fixture(scope="module")
def program(story, tmp_path_factory):
    torch._dynamo.reset()
    return story["export_save_and_load"](tmp_path_factory.mktemp("story"))


def place(text):
    """In the second layer, the line that holds the text."""
    lines = EXAMPLE.read_text().splitlines()
    line = 1 + next(number for number, line in enumerate(lines) if text in line)
    return str(EXAMPLE), line, "llama.layers.1.mlp", {"stage": "mlp"}


def test_the_saved_program_is_plain_aten_and_keeps_its_asserts(story, program):
    ops = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(op, "namespace", "aten") for op in ops} <= {"aten", "higher_order"}
    program.module()(story["GOOD"])
    with pytest.raises(RuntimeError, match="activation too large"):
        program.module()(story["BAD"])


@needs("fx_meta_propagate")
def test_every_node_has_its_origin(program):
    from fx_meta_propagate import audit, origin

    check = program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg)[1]
    found = origin(check)
    assert (found.filename, found.lineno, found.module, found.annotation) == place("assert h")
    assert not audit(program)


@needs("inductor_device_assert")
def test_inductor_names_the_origin(story, program):
    error = story["fail_under_inductor"](program)
    assert (error.filename, error.lineno, error.module, error.annotation) == place("assert h")


@needs("inductor_device_assert")
def test_aot_inductor_names_the_origin(story, program, tmp_path):
    text = "activation too large\n  {}:{} in {} {}".format(EXAMPLE.name, *place("assert h")[1:])
    assert text in str(story["fail_under_aot_inductor"](program, tmp_path))


@needs("debug_handle_match")
def test_compare_blames_a_planted_fault_with_its_origin(story, program):
    (row,) = story["compare_with_a_faulty_rewrite"](program).culprits
    assert (row.place.filename, row.place.lineno, row.module, row.annotation) == place("F.silu(")
