"""Properties of randomly generated models, whose every line has a known place."""

import importlib.util
import os
import random
import sys

import pytest
import torch
from fx_meta_propagate import audit, origin
from torch.export import Dim, export, unflatten

SEEDS = range(int(os.environ.get("FX_META_PROPAGATE_SEEDS", "6")))

# Each statement has a constant of its own, {k}, by which its nodes are found in the graph.
STATEMENTS = [
    ["x = x + {k}"],
    ["x = x.sin() * {k}"],
    ["x = (x.to(torch.float64) - {k}).float()"],
    ["x = x + self.linear(x).clamp(max={k})"],
    ["x = torch.cat([x, x]).reshape(2, x.shape[0], 4).sum(0) / {k}"],
    ["n = (y * {k} > 0).sum().item() + n"],
    ["x = x * n + {k}"],
    ["torch._check(n <= {k})"],
    ["torch._check(n != {k})"],
    ["torch._check(n + x.shape[0] != {k})"],
    ["rows = (x > -{k}).nonzero()", "x = x + rows.sum()"],
    ["with torch.no_grad():", "    x = x.cos() + {k}"],
    ["x = torch.cond(x.sum() > 0, lambda v: v + {k}, lambda v: v - {k}, (x,))"],
    ["x = helper(x) + {k}"],
]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = ["import torch", "from torch.fx.traceback import annotate"]
        self.lines += ["def helper(x):", "    return x.tanh()"]
        self.places = {}  # by constant
        self.paths = []
        self.module("Model", "", {})

    def module(self, name, path, outer):
        """Write a class, after those of its children. Each is called once, in a known region."""
        steps, children = [], []
        for _ in range(self.random.randint(2, 4)):
            region = {self.random.choice("ab"): self.random.randrange(100)}
            if path.count(".") < 1 and self.random.random() < 0.35:
                child = f"child{len(children)}"
                children.append(child)
                self.paths.append(f"{path}.{child}".lstrip("."))
                self.module(name + child, self.paths[-1], outer | region)
                steps.append((region, [f"x, n = self.{child}(x, y, n)"]))
            else:
                steps.append((region, self.random.choice(STATEMENTS)))
        self.lines += [f"class {name}(torch.nn.Module):", "  def __init__(self):"]
        self.lines += ["    super().__init__()", "    self.linear = torch.nn.Linear(4, 4)"]
        self.lines += [f"    self.{child} = {name}{child}()" for child in children]
        self.lines += ["  def forward(self, x, y, n=None):"]
        self.lines += [] if path else ["    n = y.item()"]
        for region, statement in steps:
            self.lines.append(f"    with annotate({region}):")
            for line in statement:
                constant = 1000 * len(self.lines)
                self.lines.append("      " + line.format(k=constant))
                self.places[constant] = (len(self.lines), path, outer | region)
        self.lines.append("    return x, n" if path else "    return x")


@pytest.fixture(params=SEEDS)
def generated(request, tmp_path, monkeypatch):
    writer = Writer(request.param)
    file = tmp_path / f"generated_{request.param}.py"
    file.write_text("\n".join(writer.lines) + "\n")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, file.stem, module)
    spec.loader.exec_module(module)
    options = {"strict": request.param % 3 == 2}
    if request.param % 2:
        options["dynamic_shapes"] = {"x": {0: Dim("batch", max=64)}, "y": None}
    return module.Model(), options, writer.places


def listing(program, operations):
    """The ops of `program` and how they are wired, without the text of the asserts."""
    return [
        (n.name, str(n.target), str(n.args[:1] if "assert_scalar" in n.name else n.args), n.kwargs)
        for n in operations(program)
    ]


def outcome(module, *args):
    try:
        return module(*args).tolist()
    except (RuntimeError, TypeError):
        return "fails"


def test_only_metadata_changes_and_it_is_right(generated, stock, operations):
    model, options, places = generated
    x, y = torch.randn(3, 4), torch.tensor(5)

    def stages():
        torch._dynamo.reset()
        program = export(model, (x, y), **options)
        return program, program.run_decompositions()

    with stock():
        expected = stages()
    for ours, theirs in zip(stages(), expected, strict=True):
        assert str(listing(ours, operations)) == str(listing(theirs, operations))
        with stock():  # the module stacks must suit a torch that has never heard of us
            reference, modules = theirs.module(), [unflatten(ours)]
            if outcome(unflatten(theirs), x, y) == "fails":
                modules.clear()  # torch can't unflatten some no_grad blocks
        trees = [unflatten(ours) for _ in modules]
        for value in (5, *list(places)[::3]):
            args = x, torch.tensor(value)
            result = outcome(reference, *args)
            for candidate in (ours.module(), *modules, *trees):
                assert outcome(candidate, *args) == result

        for program in (ours, *trees):
            assert not audit(program)
            for node in operations(program):
                asserted = node.args[0] if "assert_scalar" in node.name else node
                for constant in getattr(asserted, "args", ()):
                    if type(constant) is int and abs(constant) in places:
                        found = origin(node)
                        place = found.lineno, found.module, found.annotation
                        assert place == places[abs(constant)], node.format_node()
