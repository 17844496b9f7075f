"""Seeded random inputs against an oracle. PYTEST_DONT_REWRITE"""

import math
import operator
import os
import random
import runpy
from pathlib import Path

import pytest
import torch
from inductor_device_assert import DeviceAssertionError
from inductor_device_assert._capture import integers
from inductor_device_assert._ir.conditions import elementwise_tests, overflow_threshold
from inductor_device_assert._ir.encoding import decode, encode, is_encoded
from inductor_device_assert._ir.message import ascii_text
from inductor_device_assert._ir.place import Place
from inductor_device_assert._ir.site import Site
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Interpreter
from torch.fx.experimental.proxy_tensor import make_fx

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", 6))

CONDITIONS = [
    "{v}.isfinite().all()",
    "not {v}.isnan().any()",
    "({v} < 500).all()",
    "({v}.T.sum(0) > -500).all()",
    "{v}.max() < 500",
    "({v} > -500).all() & ({v}[1:] != 7).all()",
    "(i >= 0).all() and (i < 5).all()",
    "(i != 3).all()",
    "({v} < 500).all() or (i == 0).any()",
    "not ({v}.isnan().any() or {u}.max() > 500)",
    "-500 < {v}.min().item() < 500",
    "not {v}.max().item() > 500",
    "torch.equal({v}, {v})",
    "torch.allclose({v}, {v}.clamp(-500, 500))",
]
MESSAGES = ["{n}", "f'{n} {{tuple({v}.shape)}}'", "f'{n} {{{u}.isnan().sum()}} {{w.eq(0).all()}}'"]
CHECKS = [
    "assert {condition}, {message}",
    "assert {condition}, {message}",
    "if not ({condition}): raise ValueError({message})",
    "if {condition}: pass\n    else: raise KeyError({message})",
    "if i[0] == 0:\n        assert {condition}, {message}",
    "torch._assert({condition}, '{n}')",
]
# These make the graph break.
BRANCHES = [
    "{new} = {v} + 1\n    if {condition}: {new} = {new} - {u}",
    "{new} = {v}\n    try: assert {condition}\n    except AssertionError: {new} = {u} * 2",
]
STEPS = [
    "{new} = {v} * 0.5 + {u}",
    "{new} = {v} - {u}.mean(1, keepdim=True)",
    "{new} = {v} @ torch.eye(19, device=x.device)",
    "{new} = {v}.cumsum(0)",
    "{new} = {v}.flip(0) + {u}[:, :1]",
    "assert (i >= 0).all() and (i < 5).all(), 'id'; {new} = {v}[i]",
    "assert (i != 3).all(), 'divisor'; {new} = {v} + (12 // (i - 3))[:, None]",
    "w.add_({v}); {new} = {v} + 1",
    "w[2] = {v}[0]; {new} = w + 1",
]


def random_program(rng, steps):
    lines, names = [], ["x"]
    for number in range(rng.randint(5, 10)):
        fields = {
            "v": rng.choice(names[-3:]),
            "u": rng.choice(names),
            "new": f"t{number}",
            "n": number,
        }
        fields["condition"] = rng.choice(CONDITIONS).format(**fields)
        fields["message"] = rng.choice(MESSAGES).format(**fields)
        if rng.random() < 0.45:
            lines.append(rng.choice(CHECKS).format(**fields))
        else:
            lines.append(rng.choice(steps).format(**fields))
            names.append(fields["new"])
    return "\n    ".join(["def program(x, w, i):", *lines, f"return {names[-1]}"])


def outcome(function, x, i):
    w = torch.zeros_like(x)
    try:
        return function(x, w, i), w, None
    except (AssertionError, KeyError, ValueError) as error:
        kind = AssertionError if type(error) is DeviceAssertionError else type(error)
        return None, w, (kind, error.args)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_programs_behave_as_in_eager(device, seed):
    rng, scope = random.Random(seed), {"torch": torch}
    whole = seed % 4 != 3
    source = random_program(rng, STEPS if whole else STEPS + BRANCHES * 2)
    exec(source, scope)
    compiled = torch.compile(scope["program"], fullgraph=whole, dynamic=seed % 3 == 2)
    for _ in range(12):
        x = torch.randint(-4, 5, (5, 19), device=device).float()
        i = torch.tensor([0, 1, 2, 4, 4], device=device)
        x[rng.randrange(5), rng.randrange(19)] = rng.choice([0, 7, 1e5, -1e5, torch.nan])
        i[rng.randrange(5)] = rng.choice([0, 0, 0, 3, 10**9, -(10**9)])
        (want, want_w, in_eager), (got, w, error) = (
            outcome(function, x, i) for function in (scope["program"], compiled)
        )
        assert error == in_eager, source
        torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-4, atol=0.1, msg=source)
        # A write before the failed assert may be kept or undone. One after it must not happen.
        if error is None or (whole and w.any()):
            torch.testing.assert_close(w, want_w, equal_nan=True, rtol=1e-4, atol=0.1, msg=source)


def random_condition(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "a[:0]", "(a & b)", "(a | b)", "(~a)"]) + rng.choice(
            [
                ".all()",
                ".any()",
                ".any(1).all()",
                ".all(0).any()",
                ".float().all()",
                ".all(1).all()",
            ]
        )
    left, right = random_condition(rng, depth - 1), random_condition(rng, depth - 1)
    forms = [f"({left} & {right})", f"({left} | {right})", f"(~{left})", f"{left}.view(1)"]
    return rng.choice(forms)


def test_elementwise_tests_pass_exactly_when_the_condition_holds():
    rng = random.Random(0)
    for _ in range(60):
        source = random_condition(rng, rng.randint(0, 2))
        example = torch.ones(2, 2, 2, dtype=torch.bool).unbind()
        gm = make_fx(eval(f"lambda a, b: {source}"), select_decomp_table(), "fake")(*example)
        output = gm.graph.output_node()
        tests = list(elementwise_tests(output.args[0], output))
        for _ in range(20):
            run = Interpreter(gm, garbage_collect_values=False)
            holds = run.run(*(torch.rand(2, 2, 2) < rng.choice([0.1, 0.5, 0.9])))
            passed = all((run.env[test.tensor].bool() == test.want).all() for test in tests)
            assert passed == bool(holds), source


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_overflow_threshold_is_where_rounding_overflows(dtype):
    threshold = torch.tensor(overflow_threshold(dtype))
    assert threshold.to(dtype).isinf()
    assert threshold.nextafter(torch.tensor(0.0)).to(dtype).isfinite()


def test_a_program_from_another_machine_names_the_users_line():
    frames = ["/home/model.py", "C:\\env\\site-packages\\torch\\nn\\functional.py"]
    trace = "".join(f'  File "{file}", line 7, in forward\n' for file in frames)
    assert Place.of({"stack_trace": trace}).filename == "/home/model.py"


def test_any_site_survives_as_inert_text():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("a%7B'\"\\\n\r\0{}#*/ \u03c0\ud800", k=rng.randrange(12)))
        site = Site((text,), Place(text, 3, text, {text: [text, 1.5]}), waits=rng.random() < 0.5)
        assert decode(encode(site)) == site
        assert is_encoded(encode(site)) and not is_encoded(text)
        for inert in (encode(site), ascii_text(site)):
            assert inert.isascii() and inert.isprintable() and not set(inert) & set("'\"\\")


@pytest.mark.native
@pytest.mark.parametrize("seed", range(PROGRAMS * 2))
def test_random_programs_with_effects_behave_as_in_eager_or_in_stock(device, seed):
    programs = runpy.run_path(str(Path(__file__).with_name("programs.py")))
    assert not programs["third_behaviours"](seed, device)


def test_integer_arithmetic_is_pythons():
    rng = random.Random(0)
    edges = [0, 1, -1, 2**26, -(2**52), 2**53 + 1, 2**63 - 1, -(2**63)]

    def number(depth):
        if depth == 0:
            value = rng.choice([*edges, rng.getrandbits(63), -rng.getrandbits(40)])
            return value, torch.tensor(value), 64
        name, (a, *left), (b, *right) = (
            rng.choice(["add", "sub", "mul"]),
            number(depth - 1),
            number(0),
        )
        right = rng.choice([right, [b, b.bit_length()]])
        digits = integers.arithmetic(name, *left, *right)
        return getattr(operator, name)(a, b), digits, integers.result_bits(name, left[1], right[1])

    for _ in range(400):
        value, *held = number(rng.randrange(4))
        assert integers.sign(*held) == (value > 0) - (value < 0)
        if abs(value) < 2**104:
            assert integers.to_float(*held).item() == float(value)
            for bound in (float(value), math.nextafter(value, 0), 0.5, -math.inf):
                sign = integers.minus_float(*held, bound).sign()
                assert sign == (value > bound) - (value < bound)
