"""What a user reads when an exported program refuses the size of an input."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.export import Dim, export, unflatten
from torch.fx.traceback import annotate

DYNAMIC = {0: Dim.DYNAMIC}
ones = torch.ones
both_modes = pytest.mark.parametrize("strict", [False, True])


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Rows(nn.Module):
    def forward(self, x):
        with annotate({"stage": "rows"}):
            return x.reshape(10, -1).clone()  # reshape


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = Rows(), nn.Linear(3, 2)

    def forward(self, input, batch, scale, *, features):
        ids = batch["ids"]
        if ids.shape[0] > 5:  # branch
            ids = ids + 1
        torch._check(ids.shape[0] % 2 == 0, lambda: f"{ids.shape[0]} is odd")  # check
        rows = self.rows(input)
        total = input + batch["mask"]  # sum
        return rows, total, ids * scale, self.head(features)  # head


def call(function, input=40, mask=None, ids=8, scale=3, features=3, **options):
    args = (ones(input), {"ids": ones(ids), "mask": ones(mask or input)}, scale)
    return function(args, {"features": ones(features)}, **options)


def exported(model, strict=False):
    batch = {"ids": {0: Dim.DYNAMIC(max=16)}, "mask": DYNAMIC}
    shapes = {"input": DYNAMIC, "batch": batch, "scale": None, "features": None}
    return call(lambda *a: export(model, *a, dynamic_shapes=shapes, strict=strict))  # export


@pytest.fixture
def refusal(raised):
    return lambda module, **sizes: call(lambda a, k: raised(module, *a, **k), **sizes)


@both_modes
def test_each_kind_of_guard_names_its_input_size_and_line(strict, reloaded, refusal, marked):
    program = exported(Model(), strict)
    module, decomposed = program.module(), program.run_decompositions()
    others = (decomposed, reloaded(program), reloaded(decomposed), exported(module, strict))
    with_guards = (module, copy.deepcopy(module).forward, *(other.module() for other in others))
    for each in with_guards:
        assert refusal(each, input=47).splitlines()[1:] == [
            "  input.shape[0] = 47, but this line needs input.shape[0] % 10 == 0",
            f"  at {__file__}:{marked('reshape').split(':')[1]} in rows",
            "    return x.reshape(10, -1).clone()  # reshape",
            "  annotation: {'stage': 'rows'}",
        ]
        text = refusal(each, ids=7)
        assert "\n  7 is odd\n  batch['ids'].shape[0] = 7, " in text
        assert marked("check") in text
    without_guards = (unflatten(program), program.module(check_guards=False))
    for each in (*with_guards, *without_guards):
        for sizes, shown, marks in (
            ({"ids": 4}, "batch['ids'].shape[0] = 4, but this line", ["branch"]),
            ({"mask": 50}, "batch['mask'].shape[0] = 50, input.shape[0] = 40, but this", ["sum"]),
            ({"ids": 19}, "= 19, but the program was exported for batch['ids']", ["export"]),
            ({"scale": 4}, "scale = 4, but the program was exported for scale == 3", ["export"]),
            ({"features": 4}, "features.shape[0] = 4, but the program", ["export", "head"]),
        ):
            text = refusal(each, **sizes)
            assert shown in text
            assert all(marked(mark) in text for mark in marks), text
            assert marked("check") not in text


def test_type_and_first_line_are_torchs(stock):
    def error():
        with pytest.raises(AssertionError) as caught:
            call(lambda a, k: exported(Model()).module()(*a, **k), input=47)
        return str(caught.value)

    with stock():
        theirs = error()
    assert error().splitlines()[0] == theirs


@both_modes
def test_derived_and_shared_dims(strict, raised):
    n = Dim("n", min=3, max=20)
    model = Net(lambda a, b, c: (a.sin(), b.cos(), c.tan()))
    shapes = (({0: 2 * n + 1}, {0: n}, {0: n}),)
    module = export(model, (ones(9), ones(4), ones(4)), dynamic_shapes=shapes, strict=strict).module
    text = raised(module(check_guards=False), ones(11), ones(4), ones(4))
    assert "args[0].shape[0] = 11, args[1].shape[0] = 4, but the program was exported" in text
    text = raised(module(), ones(9), ones(4), ones(5))
    assert "args[1].shape[0] = 4, args[2].shape[0] = 5, but the program was exported" in text


def test_dynamic_int_wrong_rank_and_wrong_type(raised, marked):
    def scale(x, n):
        return x * n if n % 3 == 0 else x  # int

    module = export(Net(scale), (ones(2, 2), 6), dynamic_shapes=((None, Dim.DYNAMIC),)).module()
    text = raised(module, ones(2, 2), 7)
    assert "args[1] = 7, but this line needs args[1] % 3 == 0" in text
    assert marked("int") in text
    assert "args[0].dim() = 1, but the program was exported for" in raised(module, ones(2), 6)
    assert "args[0] is a float, but the program" in raised(module, 1.0, 6)


@both_modes
def test_range_that_decided_a_branch_names_the_branch(strict, raised, marked):
    def short(x):
        return x.sin() if x.shape[0] > 64 else x.cos()  # decided

    shapes = (({0: Dim("n", max=64)},),)
    module = export(Net(short), (ones(8),), dynamic_shapes=shapes, strict=strict).module()
    assert marked("decided") in raised(module, ones(65))


@both_modes
def test_guard_inside_a_cond(strict, raised, marked):
    def pairs(x):
        return x.reshape(2, -1).sum()  # pairs

    model = Net(lambda x: torch.cond(x.sum() > 0, pairs, lambda x: x.sum(), (x,)))
    module = export(model, (ones(8),), dynamic_shapes=((DYNAMIC,),), strict=strict).module()
    assert marked("pairs") in raised(module, ones(9))


def test_program_exported_by_stock_gets_the_sizes(stock, refusal):
    with stock():
        program = exported(Model())
    assert "input.shape = [47]" in refusal(program.module(), input=47)
    assert "features.shape[0] = 4" in refusal(program.module(), features=4)


@pytest.mark.parametrize("seed", range(6))
def test_generated_guards_blame_a_line_whose_condition_is_false(seed, tmp_path, stock):
    rng = random.Random(seed)
    example = {"a": 24, "b": 36}
    forms = ("{0} % {2} == 0", "{0} > {2}", "{0} < 9 * {2}", "{0} + {1} > 7 * {2}", "{0} < {1}")
    tests = [rng.choice(forms).format(*rng.sample("ab", 2), rng.randint(3, 6)) for _ in range(4)]
    body = "".join(f"    x = x + 1 if {test} else x - 1\n" for test in tests)
    source = f"def f(x, y):\n    a, b = x.shape[0], y.shape[0]\n{body}    return x, y * 2\n"
    (file := tmp_path / "generated.py").write_text(source)
    exec(compile(source, str(file), "exec"), namespace := {})

    def module():
        options = {"dynamic_shapes": ((DYNAMIC, DYNAMIC),), "strict": seed % 2 == 1}
        return export(Net(namespace["f"]), (ones(24), ones(36)), **options).module()

    def outcome(module, sizes):
        try:
            module(*map(ones, sizes.values()))
        except AssertionError as error:
            return str(error)
        return ""

    with stock():
        theirs = module()
    ours = module()
    for _ in range(60):
        sizes = {name: rng.randint(2, 60) for name in example}
        text = outcome(ours, sizes)
        assert text.split("\n")[0] == outcome(theirs, sizes)
        flipped = [i for i, t in enumerate(tests, 3) if eval(t, {**sizes}) != eval(t, {**example})]
        assert not text or any(f"{file}:{line}\n" in text for line in flipped), (sizes, text)
