"""Checks as people write them: the compiled outcome is eager's, type and text included."""

import math
import sys
import textwrap
import types

import pytest
import torch
from inductor_device_assert import DeviceAssertionError
from torch._dynamo.utils import counters

NAN = math.nan
INPUTS = [[1, 2, 3], [1, -2, 3], [1, NAN, 3], [1, 2, 30], [-1, NAN, 30], [-1, -2, -3], [4, 5, 6]]

PRELUDE = """
import contextlib, math, torch
from inductor_device_assert import check
from torch.distributions import Categorical
MESSAGE, LOG = "need positive", []

class Invalid(Exception):
    def __init__(self, what, *, worst):
        super().__init__(f"{what}: {worst}")

def is_clean(x):
    if x.isnan().any():
        return False
    return (x > 0).all()

def in_range(x):
    least = x.min().item()
    return (
        least > 0
        and x.max() < 9
    )

def has_nan(x):
    return bool(x.isnan().any())

class Halving:
    def __init__(self, x):
        self.x = x.nan_to_num().abs()

    def __iter__(self):
        return self

    def __next__(self):
        if self.x.max() < 1:
            raise StopIteration
        self.x = self.x / 2
        return self.x

def require(ok, message):
    if not ok:
        raise ValueError(message)

def forgiving(x):
    with contextlib.suppress(AssertionError):
        assert (x > 0).all()

def complain():
    LOG.append("complained")
"""

CONDITIONS = [
    "assert not (x < 0).any() and not x.isnan().any()",
    "assert (x > 0).all() or (x < 0).all(), 'mixed'",
    "assert ((x > 0).all() and (x < 9).all()) or x[0] < 0, 'nested'",
    "assert not ((x < 0).any() and (x > 9).any()), 'both'",
    "assert (x > 0).all() if x[0] > 0 else (x < 0).all(), 'ternary'",
    "assert (x > 0).all() or len(x) > 5, 'constant operand'",
    "assert x[0] < 0 or torch.allclose(x, x.abs()), 'temporaries'",
    "assert 0 < x.min() < 4, 'chained'",
    "assert torch.allclose(x, x.abs(), atol=1e-3), 'close'",
    "assert x.allclose(x.abs(), equal_nan=True)",
    "assert torch.equal(x, x.abs()) and not x.equal(x[:2])",
    "assert x.min().item() > 0, 'item'",
    "assert not x.min().item() <= 0, 'NaN is neither'",
    "assert x[1].item() == x[1].item(), 'NaN is not itself'",
    "assert abs(x.sum().item() - 6) / 2 < 5 and -x[0].item() < 0",
    "assert (x * 0.1)[0].item() > 0.1, 'float32 0.1 is above the double'",
    "assert (x > 0).sum().item() == len(x), 'count'",
    "assert (x > 0).all().item() and float(x.max()) < 9",
    "assert math.isfinite(x.sum().item()) and not math.isnan(x[0])",
    "assert int(x.min()) > 0, 'truncated'",
    "assert in_range(x), 'a helper of several lines'",
    "torch._check(cond=x.min().item() > 0, message=lambda: 'keywords')",
    "assert all((part > 0).all() for part in x.unbind()), 'all'",
    "assert not any(part.isnan() for part in x.unbind()), 'any'",
    "assert is_clean(x) and not has_nan(x), 'helpers'",
    "ok = not x.isnan().any()\nassert ok, f'ok is {ok}'",
    "ok = (x > 0).all() and (x < 9).all()\nassert ok",
    "torch._assert(not x.isnan().any() and 0 < x.max() < 9, 'call')",
    "torch._check(x.min().item() > 0, lambda: f'least is {x.min()}')",
    "torch._check(0 < x[1].item() < 3)",
    "torch._check_value(bool(x[1] > 0), lambda: 'value')",
    "torch._check_tensor_all(x > 0, lambda: 'tensor')",
    "torch._check_tensor_all_with(KeyError, x > 0, lambda: 'key')",
    "if (x < 0).any():\n    raise ValueError('negative')",
    "if (x > 0).all():\n    x = x + 1\nelse:\n    raise KeyError('not positive')",
    "if (x > 0).all():\n    return x\nraise IndexError",
    "if x.isnan().any() or (x < 0).any():\n    raise FloatingPointError('either')",
    "if x.isnan().any() and (x < 0).any():\n    raise ValueError('both')",
    "if x.min() < 0:\n    raise ValueError('a NaN hides it')",
    "if not 0 < x.max() < 9:\n    raise ValueError('chained')",
    "if 0 < x.max() < 4:\n    raise ValueError('within')",
    "if x[0] > 0:\n    assert (x > 0).all(), 'conditional'",
    "if x[0] < 0:\n    raise KeyError('first')\nelif x[1] < 0:\n    raise ValueError('second')",
    "if x[x < 0].numel() > 0:\n    raise ValueError('selected')",
    "for n in range(3):\n    assert x[n] > 0 or x[n] < -1, f'at {n}'",
    "for n in range(3):\n    if x[n] > 0:\n        continue\n    raise ValueError(n)",
    "with torch.no_grad():\n    assert x[1] > 0 or x[0] < 0\n    return x + 1",
    "try:\n    if x[1] < 0:\n        raise ValueError('uncaught')\nexcept KeyError:\n    return x",
    "require(x.min().item() > 0, 'required')",
    "Categorical(x, validate_args=True).log_prob(torch.tensor(1, device=x.device))",
    "if x[0] > 0:\n    check(x > 0, '{x}', x=x)",
    "torch.distributions.Normal(x, x + 1, validate_args=True)",
    "x = torch.distributions.Exponential(x.abs().nan_to_num(1), validate_args=True).log_prob(x)",
]

MESSAGES = [
    "assert (x > 0).all(), MESSAGE",
    "y = x * 2\nassert (y > 0).all(), f'{y.shape} {y.dtype} {y.size(0)}'",
    "y = x * 2\nassert (y > 0).all(), f'{y.min():.2f} in {y} at {(y < 0).nonzero().tolist()}'",
    "y = x * 2\nassert (y > 0).all(), 'least %.1f' % y.min().item()",
    "least = (x + 1).min().item()\nassert least > 0, f'{least!r:>8}'",
    "assert (x > 0).all(), ('a tuple', 1, [x.min().item()])",
    "parts = {'a': x + 1, 'b': [x * 2]}\nassert (x > 0).all(), str(parts)",
    "y = x + 1\nassert (y > 0).all(), [float(v) for v in y if v < y.max()]",
    "y = x + 1\ntorch._assert((y > 0).all(), f'least {y.min()}')",
    "x.mul_(2)\nassert (x > 0).all(), f'{x}'",
    "x[0] += 1\nx.index_add_(0, x.new_ones(1).long(), x[:1] * 0.5)\nassert (x > 0).all(), f'{x}'",
    "if (x < 0).any():\n    raise Invalid('negative', worst=(x * 3).min().item())",
    "if (x < 0).any():\n    bad = x[x < 0]\n    LOG.append(len(bad))\n    raise ValueError(bad)",
    "if (x < 0).any():\n    raise (KeyError if x[0] < 0 else ValueError)('which')",
    "if (x < 0).any():\n    raise ValueError('outer') from KeyError('cause')",
]

NEED_PYTHON = [
    "forgiving(x)",
    "for half in Halving(x):\n    x = x + half",
    "if (x < 0).any():\n    x = x.abs()",
    "if (x < 0).any():\n    complain()\nassert len(x)",
    "if (x < 0).any():\n    if x[0] < 0:\n        raise ValueError('maybe')\n    x = -x",
    "try:\n    if (x < 0).any():\n        raise ValueError\nexcept ValueError:\n    return x.abs()",
    "try:\n    assert (x > 0).all()\nfinally:\n    return x + 1",
    "with contextlib.suppress(ValueError):\n    if (x < 0).any():\n        raise ValueError",
    "if x < 0:\n    raise ValueError('several values')",
    "i = x.nan_to_num(0).long()[2]\nassert i.abs() >= 3 or x[i[None]] > 0, 'short circuit'",
    "n = (x > 0).sum()\nassert n == 0 or 6 // n > 2, 'short circuit'",
    "assert (x > 0).all() or complain(), 'side effect'",
    "assert (x > 0).all() or x.add_(1).sum() > 0, 'write'",
    "n = (x > 0).sum().item()\nassert n > 0, 'a size'\nx = x[:n]",
    "least = x.nan_to_num().min().item()\nassert least > 0, 'a result'\nx = x + least",
    "ok = x[0] and x[1]\nassert ok\nx = x + ok",
    "assert 1 / (x > 0).sum().item() < 1, 'Python divides by zero'",
]


def define(body):
    sys.modules["program"] = types.ModuleType("program")
    scope = vars(sys.modules["program"])
    source = f"{PRELUDE}\ndef program(x):\n{textwrap.indent(body, '    ')}\n    return x * 2"
    exec(compile(source, "<program>", "exec"), scope)
    return scope


def outcome(function, scope, values, device):
    scope["LOG"].clear()
    try:
        result = function(torch.tensor(values, dtype=torch.float32, device=device))
    except torch._dynamo.exc.TorchDynamoException:
        raise
    except Exception as error:
        kind = AssertionError if type(error) is DeviceAssertionError else type(error)
        return kind, str(error), repr(error.__cause__), list(scope["LOG"])
    return None, str(result), None, list(scope["LOG"])


def compare(body, device, **options):
    scope = define(body)
    compiled = torch.compile(scope["program"], **options)
    outcomes = [outcome(scope["program"], scope, values, device) for values in INPUTS]
    assert [outcome(compiled, scope, values, device) for values in INPUTS] == outcomes
    return outcomes


def some(bodies):
    """The shorter sessions take every fourth."""
    return [
        pytest.param(b, marks=[pytest.mark.thorough] * (n % 4 > 0)) for n, b in enumerate(bodies)
    ]


@pytest.mark.parametrize("body", some(CONDITIONS + MESSAGES))
def test_stays_in_the_graph(body, device):
    counters.clear()
    outcomes = compare(body, device, fullgraph="numel" in body)
    assert not counters["graph_break"] and not counters["unimplemented"]
    assert counters["stats"]["unique_graphs"] == 1
    assert {kind is None for kind, *_ in outcomes} == {True, False} or "0.1" in body


@pytest.mark.native
@pytest.mark.parametrize("body", some(NEED_PYTHON))
def test_is_left_to_python(body):
    compare(body, "cpu")


@pytest.mark.parametrize("body", MESSAGES[1:3])
def test_messages_follow_dynamic_shapes(body, device):
    scope = define(body)
    compiled = torch.compile(scope["program"], fullgraph=True, dynamic=True)
    for values in ([1, 2, 3], [1, -2, 3, 4], [-1] * 7):
        assert outcome(compiled, scope, values, device) == outcome(
            scope["program"], scope, values, device
        )


NEED_STRICT = (
    "bool(",
    "float(",
    "math.",
    "int(",
    "in_range",
    "cond=",
    "all((",
    "any(p",
    "is_clean",
    "ok =",
    "_assert(",
    "_check(0",
    "_check(x.min()",  # Left to stock, which before torch 2.13 can't export it.
    "check(x >",
    " if ",
)
EXPORTS = [
    pytest.param(body, strict, marks=[pytest.mark.thorough] * (number % 4 > 0))
    for number, body in enumerate(CONDITIONS + MESSAGES[:3])
    for strict in (False, True)
    if strict or not any(text in body for text in (*NEED_STRICT, "len(x) > 5"))
]


@pytest.mark.parametrize(("body", "strict"), EXPORTS)
def test_survives_export(body, strict):
    scope = define(body)

    class Model(torch.nn.Module):
        def forward(self, x):
            return scope["program"](x)

    program = torch.export.export(Model(), (torch.ones(3),), strict=strict)
    ops = {
        node.target
        for node in program.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
    }
    assert {op.namespace for op in ops} <= {"aten"}
    for values in INPUTS:
        kind, text, *_ = outcome(scope["program"], scope, values, "cpu")
        exported_kind, exported_text, *_ = outcome(program.module(), scope, values, "cpu")
        assert (exported_kind is None) == (kind is None)
        assert kind or exported_text == text


def test_non_strict_export_refuses_a_branch_that_is_more_than_a_check():
    class Model(torch.nn.Module):
        def forward(self, x):
            parts = [x]
            if x[0] > 0:
                parts.append(x)
            return sum(parts)

    with pytest.raises(Exception, match="data-dependent"):
        torch.export.export(Model(), (torch.ones(3),), strict=False)


def test_an_async_assert_holds_only_where_its_arm_is_taken():
    scope = define("if x[0] > 0:\n    torch._assert_async((x > 0).all(), 'no')\nassert len(x)")
    compiled = torch.compile(scope["program"], fullgraph=True)
    assert outcome(compiled, scope, [-1, -2], "cpu")[0] is None
    assert outcome(compiled, scope, [1, -2], "cpu")[:2] == (AssertionError, "no")
