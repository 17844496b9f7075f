"""Random programs that mix checks with effects, and a way to run one and see all that it changed.

python packages/inductor-device-assert/tests/programs.py FIRST_SEED LAST_SEED [cuda]
"""

import contextlib
import io
import logging
import random
import re
import sys
import textwrap
import types
import uuid
import warnings
from functools import partial

import inductor_device_assert
import torch
from torch._dynamo.exc import Unsupported, UserError

PRELUDE = """
import contextlib, dataclasses, math, random, torch
import torch.nn.functional as F

COUNT = 0

class Stop(Exception):
    def __init__(self, what, *, value):
        super().__init__(what)
        self.value = value

@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int

class State:
    def __init__(self, device):
        self.step, self.events, self.table = 0, [], {}
        self.mean, self.var = torch.zeros(4, device=device), torch.ones(4, device=device)
        self.seen = torch.zeros((), dtype=torch.long, device=device)
        self.scales = [1.0, 2.0, 3.0] * 9

    def bump(self):
        self.step += 1
        return self.step > 0

    def __enter__(self):
        self.events.append("enter")

    def __exit__(self, kind, *rest):
        self.events.append("rollback" if kind else "commit")

@contextlib.contextmanager
def scope(s):
    s.events.append("open")
    try:
        yield
    finally:
        s.events.append("close")

def counting(s):
    for k in range(40):
        s.table["yielded"] = k
        yield float(k)

def require(ok, message):
    if not ok:
        raise ValueError(message)

def is_small(t):
    if t.isnan().any():
        return False
    return (t.abs() < 500).all()

def step_and_check(s, t):
    s.step += 1
    if t.isnan().any():
        raise KeyError(s.step)
"""

CONDITIONS = [
    "{v}.isfinite().all()",
    "not {v}.isnan().any()",
    "({v} < 500).all()",
    "{v}.max() < 500",
    "{v}.sum() > -500",
    "-500 < {v}.min().item() < 500",
    "is_small({v})",
    "all((row < 500).all() for row in {v})",
    "not any(row.isnan().any() for row in {v}.unbind())",
    "torch.equal({v}, {v})",
    "(m < 8).all()",
    "(i < 3).all()",
    "w.max().item() < first + 500",
    "int(s.seen) >= seen",
    "int(n) - start < 5",
    "n.item() * 1000 < 10**18",
    "n.item() + n.item() >= -5",
    "abs(n.item()) < 2**62",
    "-n.item() < 2**63",
    "n.item() * n.item() - 1 < 10**30",
    "n.item() <= 2.0**53",
    "int({v}.sum()) > -500",
    "n.item() == float(n.item())",
]
FORKS = ["x[0, 0] > 0", "x[1, 1] < 0", "i[0] == 0", "{v}.isnan().any()", "x.sum().item() > 0"]
IMPURE = [
    "next(it) > 0",
    "next(numbers) >= 0",
    "s.bump()",
    "s.scales.pop() > 0",
    "s.table.setdefault('key', 1) > 0",
    "w.add_(1).sum() > 0",
    "(x[i] < 9).all()",
    "any(t > 1 for t in it)",
    "2.0 in it",
    "12 // n > -99",
]
EFFECTS = [
    "s.step += 1",
    "s.bump()",
    "s.events.append({k})",
    "s.events.append({v} + 1)",
    "s.table[{k}] = s.step",
    "s.seen += 1",
    "COUNT += 1",
    "next(it)",
    "next(numbers)",
    "w.add_({v}.nan_to_num(0))",
    "w[1] = 7",
    "w.T[2].mul_(2)",
    "w.diagonal().fill_(1000)",
    "w.index_copy_(0, i[:1] % 3, x[:1])",
    "w.data.add_(1)",
    "m.diagonal().fill_(100)",
    "n.sub_(n // 2)",
    "F.batch_norm(x.nan_to_num(0), s.mean, s.var, training=True)",
    "p.register_hook(lambda g: g * 2)",
    "s.table['random'] = random.random()",
    "print('at', {k})",
]
STEPS = [
    "{new} = {v} * 0.5 + {u}",
    "{new} = {v} - {u}.sum(1, keepdim=True)",
    "{new} = {v}.flip(0) * next(it)",
    "{new} = {v} + next(numbers)",
    "{new} = w + {v}",
    "{new} = {v}[:]",
    "if (i >= 3).any(): raise IndexError({k})\n{new} = {v}[i]",
]
MESSAGES = [
    "'{k}'",
    "'{k}'",
    "f'{k} at {{s.step}} {{COUNT}}'",
    "f'{k} {{tuple({v}.shape)}}'",
    "f'{k} {{{v}.isnan().sum()}} {{w.sum()}} {{s.seen}}'",
    "f'{k} {{first}} {{len(s.events)}}'",
]
CHECKS = [
    "assert {condition}, {message}",
    "assert {condition}, {message}",
    "if not ({condition}): raise ValueError({message})",
    "if {condition}: pass\nelse: raise Stop({message}, value={v})",
    "if not ({condition}): raise Frozen({k})",
    "if not ({condition}):\n    {effect}\n    raise KeyError({message})",
    "if not ({condition}): raise ValueError({message}) from KeyError({k})",
    "require({condition}, '{k}')",
    "torch._assert({condition}, '{k}')",
    "torch._check(bool({condition}), lambda: {message})",
    "step_and_check(s, {v})",
    "assert {fork} or {condition}, {message}",
    "if {fork}:\n    assert {condition}, {message}",
]
# These do more than check, so they break the graph.
BRANCHES = [
    "if {fork}:\n    {effect}",
    "if {fork}:\n    {effect}\nelse:\n    {effect2}",
    "if {fork}:\n    assert {condition}, {message}\n    {effect}",
    "assert {fork} or {impure}, {message}",
    "if {fork} and {impure}: raise KeyError({k})",
    "try:\n    assert {condition}\nexcept AssertionError:\n    {effect}",
    "with contextlib.suppress(ValueError):\n    require({condition}, '{k}')\n    {effect}",
]
BLOCKS = [
    "with s:\n{body}",
    "with scope(s):\n{body}",
    "with torch.no_grad():\n{body}",
    "try:\n{body}\nfinally:\n    s.events.append('finally')",
    "try:\n{body}\nexcept OSError:\n    s.step = -1",
    "for _ in range(2):\n{body}",
]
CALLERS = [
    "return body(*args)",
    "return body(*args)",
    "try:\n    return body(*args)\nexcept Exception as e:\n    return isinstance(e, KeyError)",
    "with args[0]:\n    return body(*args) + 1",
]
START = """global COUNT
it, numbers, m = iter(s.scales[:]), counting(s), i.expand(3, 3) % 8
first, start, seen = w.max().item(), int(n), int(s.seen)"""
EXTREMES = [0, 1, 2, 3, 7, 2**31, 2**53 + 1, 10**16, -(10**16), 2**62, 2**63 - 1, -(2**63)]


def random_program(rng):
    names, only_checks = ["x"], rng.random() < 0.6
    effects = rng.sample(EFFECTS, 5)

    def statement(k, depth):
        fields = {"v": rng.choice(names[-2:]), "u": rng.choice(names), "new": f"t{k}", "k": k}
        tables = {"condition": CONDITIONS, "fork": FORKS, "impure": IMPURE, "message": MESSAGES}
        for field, table in {**tables, "effect": effects, "effect2": effects}.items():
            fields[field] = rng.choice(table).format(**fields)
        table = rng.choices(
            [CHECKS, effects, STEPS, BRANCHES, BLOCKS], [5, 4, 2, 3 * (not only_checks), depth]
        )[0]
        if table is BLOCKS:
            inner = (statement(10 * k + n, depth - 1) for n in (1, 2))
            fields["body"] = textwrap.indent("\n".join(inner), "    ")
        if table is STEPS:
            names.append(fields["new"])
        return rng.choice(table).format(**fields)

    body = "\n".join(statement(k, 2) for k in range(1, rng.randint(4, 7)))
    # A line that nothing reads would only break the graph.
    start = START.splitlines()
    start[2:] = [
        f"{name} = {value}"
        for name, value in zip(*(side.split(", ") for side in start[2].split(" = ")), strict=True)
        if name in body.replace("s.seen", "")
    ]
    body = "\n".join([*start, body, f"return {names[-1]} * p"])
    caller = rng.choice(CALLERS)
    return "\n".join(
        f"def {head}:\n{textwrap.indent(text, '    ')}"
        for head, text in [("body(s, x, w, i, n, p)", body), ("program(*args)", caller)]
    )


def random_inputs(rng):
    x = [[float(rng.randint(-4, 4)) for _ in range(4)] for _ in range(3)]
    x[rng.randrange(3)][rng.randrange(4)] = rng.choice([0, 0, 0, 4096, -4096, torch.nan])
    return x, [rng.randrange(3), 1, rng.choice([2, 2, 2, 2, 9])], rng.choice([1] * 9 + EXTREMES)


def plain(value):
    if torch.is_tensor(value):
        return plain(value.tolist())
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, str):  # Inductor's own error names a generated file and variable.
        return re.sub(r".*\.(?:cpp|h):\d+, (index out of bounds|ZeroDivisionError).*", r"\1", value)
    return f"{value + 0.0:.4g}" if isinstance(value, float) else value


def observe(source, inputs, compile, device):
    """For each input: the result or the exception, and all the state afterwards."""
    name = f"program_{uuid.uuid4().hex}"  # Dynamo remembers a module by its name.
    module = sys.modules[name] = types.ModuleType(name)
    exec(PRELUDE + source, vars(module))
    torch._dynamo.reset()
    function, seen = compile(module.program), []
    for x, i, n in inputs:
        x, i, n = (torch.tensor(value, device=device) for value in (x, i, n))
        state, w, module.COUNT = module.State(device), torch.zeros_like(x), 0
        p = torch.ones((), device=device, requires_grad=True)
        random.seed(0)
        with (
            contextlib.redirect_stdout(io.StringIO()) as printed,
            torch._dynamo.config.patch(reorderable_logging_functions={print}),
        ):
            try:
                outcome = function(state, x, w, i, n, p)
            except (Unsupported, UserError):
                raise
            except Exception as error:
                is_ours = type(error) is inductor_device_assert.DeviceAssertionError
                kind = "AssertionError" if is_ours else type(error).__name__
                outcome = [kind, error.args, vars(error).get("value"), repr(error.__cause__)]
        (gradient,) = torch.autograd.grad(p * 1, p)  # This shows which hooks p has.
        state.scales = len(state.scales)
        changed = vars(state), x, w, n, gradient, module.COUNT, printed.getvalue(), random.random()
        seen.append(plain([outcome, *changed, torch.is_grad_enabled()]))
    return seen


@contextlib.contextmanager
def stock_torch():
    inductor_device_assert.uninstall()
    try:
        yield
    finally:
        inductor_device_assert.install()


def as_stock_raises(seen):
    """`DeviceAssertionError` is also the `RuntimeError` that stock raises for a plain assert."""
    (kind, *rest), *state = seen if isinstance(seen[0], list) else [[None]]
    return [["RuntimeError" if kind == "AssertionError" else kind, *rest], *state]


def third_behaviours(seed, device="cpu"):
    """Describes each input on which the compiled program is neither eager's nor stock's."""
    rng = random.Random(seed)
    source, inputs = random_program(rng), [random_inputs(rng) for _ in range(10)]
    is_whole = seed % 3 == 2 and "print" not in source  # Dynamo drops an inlined function's.

    def compiled(device):
        """With `fullgraph` for a third of the programs, unless that is refused."""
        how = partial(torch.compile, dynamic=seed % 5 == 4 or None)
        if is_whole:
            with contextlib.suppress(Unsupported, UserError):
                return observe(source, inputs, partial(how, fullgraph=True), device)
        return observe(source, inputs, how, device)

    eager, ours = observe(source, inputs, lambda function: function, device), compiled(device)
    if ours == eager:
        return []
    with stock_torch():
        stock = compiled("cpu")  # Its asserts would end a CUDA context.
    return [
        f"seed {seed}:\n{source}\ninput {given}\neager {a}\nstock {b}\nours  {c}"
        for given, a, b, c in zip(inputs, eager, stock, ours, strict=True)
        if c not in (a, b) and as_stock_raises(c) != b
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    seeds, harmed = range(int(sys.argv[1]), int(sys.argv[2]) + 1), 0
    for seed in seeds:
        if found := third_behaviours(seed, *sys.argv[3:]):
            harmed += 1
            print(found[0], end="\n\n", flush=True)
    print(f"torch {torch.__version__}: {harmed} of {len(seeds)} programs behave in a third way")
    sys.exit(harmed > 0)
