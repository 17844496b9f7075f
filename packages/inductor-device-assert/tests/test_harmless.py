"""Programs that stock torch gets right stay right. PYTEST_DONT_REWRITE

Each case is given `compiled`, which is once the identity and once `torch.compile`. It returns what
it saw, and that must be the same both times.
"""

import contextlib
import dataclasses
import gc
import io
import itertools
import math
import random
import sys
import threading
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from inductor_device_assert import check, deferred
from torch._dynamo.exc import TorchDynamoException, Unsupported
from torch._dynamo.utils import counters

T, NAN = torch.tensor, math.nan
WHOLE, BROKEN = [], []
"""The cases that compile as one graph, and those that need a graph break."""
whole, broken = WHOLE.append, BROKEN.append


def attempt(function, *args, **kwargs):
    try:
        return repr(function(*args, **kwargs))
    except TorchDynamoException:
        raise
    except Exception as error:
        chain = type(error).__name__, str(error), repr(error.__cause__), repr(error.__context__)
        return tuple(text.replace("DeviceAssertionError", "AssertionError") for text in chain)


# A Python number is a snapshot, with Python's arithmetic.


@whole
def item_then_write(compiled):
    def program(best, loss):
        before = best.item()
        best.copy_(loss)
        if loss.item() > 2 * before:
            raise RuntimeError("diverged")

    return [(attempt(compiled(program), best := T(1.0), T(loss)), best) for loss in (1.5, 100.0)]


@whole
def counter_advances(compiled):
    def program(step):
        old = int(step)
        step += 1
        assert int(step) == old + 1, "step did not advance"

    return [attempt(compiled(program), T(start)) for start in (1, 2**63 - 1)]


@whole
def integers_do_not_wrap(compiled):
    def program(x, limit):
        if x.item() * 1000 > 10**18:
            raise ValueError("big")
        assert -x.item() < limit, "small"

    numbers = [10**16, -(10**16), -(2**63), 3]
    function = compiled(program)
    return [attempt(function, T(n), limit) for limit in (5, 6, 2**63, 2**70) for n in numbers]


# An arm that is not taken does nothing.


@broken
def untaken_arm_advances_an_iterator(compiled):
    def program(x, weights):
        it = iter(weights)
        if x.sum() > 0:
            next(it)
        assert x.ndim == 1
        return x * next(it)

    return compiled(program)(T([-1.0]), [T([2.0]), T([3.0])])


@broken
def all_stops_early(compiled):
    def program(x):
        rows = zip(x.unbind(), itertools.count())
        assert not all(row > 0 for row, _ in rows)
        return next(rows)[1]

    return compiled(program)(T([1.0, -1.0, 1.0]))


@broken
def untaken_arm_registers_a_hook(compiled):
    def program(x):
        if x.sum() > 0:
            x.register_hook(lambda g: g * 0)
        assert x.ndim == 1
        return x * 1

    compiled(program)(x := T([-1.0], requires_grad=True)).sum().backward()
    return x.grad


@broken
def untaken_arm_updates_running_statistics(compiled):
    def program(x, mean):
        if x.isfinite().all():
            F.batch_norm(x, mean, torch.ones(1), training=True)
        assert x.ndim == 2

    compiled(program)(T([[NAN], [-1.0]]), mean := torch.zeros(1))
    return mean


@broken
def untaken_arm_prints(compiled):
    def program(x):
        if x.isnan().any():
            print("NaN seen")
        assert x.ndim == 1
        return x + 1

    with (
        torch._dynamo.config.patch(reorderable_logging_functions={print}),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        compiled(program)(T([1.0]))
    return printed.getvalue()


@broken
def python_draws_only_what_it_reaches(compiled):
    def program(x):
        y = x * random.random()
        if y.isnan().any():
            raise ValueError
        return y * random.random()

    random.seed(0)
    return attempt(compiled(program), T([NAN])), random.random()


# What came before a raise has happened, and what surrounds it runs.


@whole
def reader_gets_past_a_bad_row(compiled):
    class Reader:
        def __init__(self):
            self.at, self.rows = T(0), T([1.0, NAN, 3.0, 4.0])

        def read(self):
            x = self.rows.index_select(0, self.at[None])
            self.at.add_(1)
            if x.isnan().any():
                raise ValueError("bad row")
            return x

    read = compiled(Reader().read)
    return [attempt(read) for _ in range(4)]


@whole
@torch.inference_mode()
def write_in_inference_mode(compiled):
    def program(at, x):
        at.add_(1)
        if x.isnan().any():
            raise ValueError("bad row")

    return attempt(compiled(program), at := T(0), T([NAN])), at


@whole
def write_that_adds_is_made_once(compiled):
    def program(counts, i, x):
        counts.index_put_((i,), x, accumulate=True)
        if (x < 0).any():
            raise ValueError("negative")
        counts.mul_(2)

    return attempt(compiled(program), counts := torch.zeros(99), T([1]), T([-1.0])), counts[:3]


@whole
def plain_assert_after_two_kinds_of_write(compiled):
    def program(w, seen):
        y = w + 1
        seen += 1
        w[1] = 7
        assert y.sum() < 0

    return attempt(compiled(program), w := torch.zeros(3, 2), seen := T(0)), w, seen


@whole
def arm_sees_the_current_step(compiled):
    class Trainer:
        step, saved = 0, None

        def dump(self):
            self.saved = self.step

        def run(self, x):
            self.step += 1
            if x.isnan().any():
                self.dump()
                raise RuntimeError("nan")
            return x + 1

    return attempt(compiled((trainer := Trainer()).run), T([NAN])), vars(trainer)


@dataclasses.dataclass
class Transaction:
    events: list

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.events.append("rollback" if kind else "commit")


@whole
def context_manager_rolls_back(compiled):
    def program(x, events):
        with Transaction(events):
            if x.sum() > 0:
                raise ValueError("positive")
            return x + 1

    return attempt(compiled(program), T([1.0]), events := []), events


@whole
def any_signature_and_closure(compiled):
    total = 0

    def program(x, /, first, *rest, scale=2, **named):
        nonlocal total
        total += scale + sum(rest) + named["more"]
        if (x < 0).any():
            raise ValueError((lambda: first)())

    return attempt(compiled(program), T([-1.0]), "first", 1, 2, scale=10, more=100), total


@whole
def check_keeps_earlier_changes(compiled):
    def program(x, log):
        log.append("before")
        check(x > 0, "got {x}", x=x)
        log.append("after")

    return attempt(compiled(program), T([1, -2]), log := []), log


@whole
def error_while_handling_another(compiled):
    def program(x):
        try:
            raise KeyError("first")
        except KeyError:
            assert (x > 0).all(), "second"

    return attempt(compiled(program), T([-1.0]))


@broken
def after_a_graph_break(compiled):
    def program(x, log):
        log.append("first")
        with torch.no_grad():
            torch._dynamo.graph_break()
            log.append(torch.is_grad_enabled())
            if (x < 0).any():
                raise ValueError(f"{x * 2}")

    return attempt(compiled(program), T([-1.0]), log := []), log, torch.is_grad_enabled()


CALLS = []


@torch.library.custom_op("harmless::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(None)
    return x.clone()


counted.register_fake(torch.empty_like)


@torch.library.custom_op("harmless::advance", mutates_args=["n"])
def advance(n: torch.Tensor) -> None:
    n += 1


@broken
def custom_op_runs_once(compiled):
    def program(x, log):
        log.append(y := counted(x))
        if (y < 0).any():
            raise ValueError(f"{y}")

    CALLS.clear()
    return attempt(compiled(program), T([-1.0]), log := []), log, len(CALLS)


@whole
def custom_op_writes_once(compiled):
    def program(x, n):
        advance(n)
        if (x < 0).any():
            raise ValueError("negative")
        return x + 1

    return attempt(compiled(program), T([-1.0]), n := T([0])), n


@whole
def custom_op_and_another_write(compiled):
    def program(x, n, seen):
        advance(n)
        seen += 1
        if (x < 0).any():
            raise ValueError("negative")

    return attempt(compiled(program), T([-1.0]), n := T([0]), seen := T(0)), n, seen


# The exception is the user's, also when a second run would not fail.


class Done(Exception):
    pass


@whole
def random_failure_is_raised_where_it_happened(compiled):
    class Retry(Exception):
        pass

    def program(x, events, w):
        for step in range(2):
            with Transaction(events):
                events.append(step)
                if F.dropout(x, 0.5).sum() * step > 0:
                    raise Retry(step)
        w.add_(1)

    function, seen = compiled(program), []
    for _ in range(200):
        events, w = [], torch.zeros(())
        seen.append(repr((attempt(function, torch.ones(1), events, w), events, w)))
    return sorted(set(seen)), 70 < sum("Retry" in outcome for outcome in seen) < 130


@whole
def random_failure_in_a_longer_condition(compiled):
    def program(x, log):
        log.append("before")
        y = F.dropout(x, 0.5)
        assert y[0] > 0 or y[1] > 0, "both"
        torch._check(bool(y[2] > 0), lambda: "third")
        assert all(part > 0 for part in y[3:]), "rest"
        log.append("after")

    function, x = compiled(program), torch.ones(5)
    return sorted({repr((attempt(function, x, log := []), log)) for _ in range(300)})


@broken
def payload_is_the_one_that_failed(compiled):
    def program(x):
        y = F.dropout(x, 0.5)
        if y.sum() > 0:
            raise Done(y)

    function = compiled(program)
    return sorted({str(attempt(function, torch.ones(1))) for _ in range(60)})


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@whole
def frozen_exception(compiled):
    def program(x):
        if (y := x.sum()) > 0:
            raise Frozen(y.item())

    def in_a_block(x):
        with deferred():
            compiled(program)(x * 1)

    return attempt(compiled(program), T([1.0])), attempt(in_a_block, T([1.0]))


@whole
def message_shows_what_was_overwritten(compiled):
    def program(cache, position, x):
        old = cache.max()
        cache[position] = x
        if (x < 0).any():
            raise ValueError(f"{old}")

    return attempt(compiled(program), cache := torch.zeros(99, 2), T([1]), T([-1.0, 5])), cache[:2]


@broken
def hook_under_compiled_autograd(compiled):
    def hook(gradient):
        if gradient.isnan().any():
            raise ValueError(f"nan grad {gradient}")

    def program(x):
        (p * x).sqrt().sum().backward()

    (p := torch.nn.Parameter(torch.ones(2))).register_hook(hook)
    with torch._dynamo.config.patch(compiled_autograd=True):
        return attempt(compiled(program), T([-1.0, 4]))


@broken
def check_before_code_that_cannot_compile(compiled):
    def index(i, table):
        if (i >= table.shape[0]).any():
            raise KeyError("out of range")
        return table[i]

    def multiply(x):
        if x.isnan().any():
            raise KeyError("NaN")
        return x @ torch.ones(7)

    return attempt(compiled(index), T([1]), torch.arange(0.0)), attempt(
        compiled(multiply), T([NAN])
    )


@broken
def loop_that_only_a_raise_ends(compiled):
    def program(x):
        while True:
            if x > 100:
                raise Done(x)
            x = x * 2

    return attempt(compiled(program), T(1.0))


@whole
def other_threads_keep_their_random_numbers(compiled):
    def program(x):
        y = x @ x @ x @ x
        if y.isnan().any():
            raise ValueError(f"{y.sum()}")

    def draw():
        while not stop.is_set():
            draws.append(torch.randint(2**62, (1,)).item())

    function, x, draws, stop = compiled(program), torch.full((99, 99), NAN), [], threading.Event()
    attempt(function, x)
    (thread := threading.Thread(target=draw)).start()
    texts = {attempt(function, x) for _ in range(20)}
    stop.set()
    thread.join()
    return texts, len(draws) - len(set(draws))


@whole
def plain_assert_in_a_try(compiled):
    def layer(x):
        assert (x > 0).all(), "not positive"
        return x + 1

    def wraps(x):
        try:
            return layer(x)
        except Exception as error:
            raise RuntimeError("layer failed") from error

    def recovers(x):
        try:
            return layer(x)
        except AssertionError:
            return x.abs()

    return [attempt(compiled(f), T([x])) for f in (wraps, recovers) for x in (1.0, -1.0)]


def positive(x, name):
    if (x < 0).any():
        raise ValueError(f"{name} is negative")


@whole
def helper_that_only_eager_also_calls(compiled):
    def program(x, y, log):
        if not torch.compiler.is_compiling():
            positive(x, "x")
        log.append(1)
        positive(y, "y")

    return attempt(compiled(program), T([1.0]), T([-1.0]), log := []), log


@whole
def random_failure_in_a_nested_compile(compiled):
    @torch.compile(backend="eager")
    def inner(x):
        positive(F.dropout(x, 0.5) - 1, "the draw")

    def program(x, before, after):
        if x.sum() < 0:
            positive(x, "x")
            raise KeyError
        before.add_(1)
        inner(x)
        after.add_(1)

    function, seen = compiled(program), set()
    for _ in range(60):
        counts = [T(0), T(0)]
        seen.add(repr((attempt(function, torch.ones(1), *counts), counts)))
    return sorted(seen)


@whole
def recursion_fails_at_the_right_depth(compiled):
    def descend(x, log):
        if len(x) > 1:
            descend(x[1:], log)
        log.append(len(x))
        positive(x[0], len(x))

    return attempt(compiled(descend), T([1.0, -1.0, 1.0, 1.0]), log := []), log


@whole
def check_after_a_cond(compiled):
    def program(x, log):
        log.append(y := torch.cond(x.sum() > 0, torch.sin, torch.neg, (x,)))
        positive(-y, "y")

    return attempt(compiled(program), T([-1.0]), log := []), log


@whole
def later_op_raises(compiled):
    def program(x, ids, log):
        log.append(1)
        positive(x, "x")
        return F.embedding(ids, x)

    return attempt(compiled(program), torch.ones(3, 2), T([7]), log := []), log


@broken
def integer_that_has_become_dynamic(compiled):
    def program(x, n):
        torch._assert(n < 9, "large")
        return x + 1

    function = compiled(program)
    return [attempt(function, T(1), n) for n in (2, 10, 3)]


@broken
def lazy_module_ignores_a_rejected_input(compiled):
    layer = torch.nn.LazyLinear(2)
    function = compiled(lambda x: positive(x, "x") or layer(x).shape)
    return attempt(function, -torch.ones(3)), attempt(function, torch.ones(2))


@broken
def backward_computes_the_other_gradients(compiled):
    def program(a, b):
        y = a * 2
        y.register_hook(partial(positive, name="the gradient"))
        return (b * b).sum() - y.sum()

    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    return attempt(compiled(program)(a, b).backward), b.grad


@whole
def error_class_is_an_argument(compiled):
    class Lookup(Exception):
        def __getattr__(self, name):
            return object.__getattribute__(self, name) if name.startswith("__") else {}[name]

    def program(x, kind):
        n = x.item()
        n -= 0.5
        if n < 0:
            raise kind("low")

    return [attempt(compiled(program), T(0.25), kind) for kind in (KeyError, ValueError, Lookup)]


@whole
def failure_keeps_no_input_alive(compiled):
    def program(x, log):
        log.append(1)
        assert (x > 0).all()

    attempt(function := compiled(program), T([-1.0]), [])
    gc.disable()
    try:
        attempt(function, x := T([-1.0]), [])
        reference = weakref.ref(x)
        del x
        return reference()
    finally:
        gc.enable()


CASES = [(case, False) for case in WHOLE + BROKEN] + [(case, True) for case in WHOLE]


@pytest.mark.parametrize(("case", "fullgraph"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_is_unharmed(case, fullgraph):
    compiled = partial(torch.compile, fullgraph=fullgraph)
    got, want = repr(case(compiled)), repr(case(lambda function: function))
    assert got == want, f"\n{got}\n{want}"


def test_a_check_that_eager_skips_still_protects_a_write():
    def program(w, g, log):
        log.append(1)
        if torch.compiler.is_compiling():
            positive(g, "g")
        w.add_(g)

    outcome = attempt(torch.compile(program), w := T([1.0]), T([-1.0]), log := [])
    assert (outcome[:2], w.item(), log) == (("ValueError", "g is negative"), 1, [1])


def test_the_least_of_no_elements_is_still_an_error():
    def program(x):
        assert x.min() > 0

    with pytest.raises(RuntimeError, match="min"):
        torch.compile(program)(torch.ones(0))


def test_a_thread_that_outlives_main_gets_its_error(python):
    done = python("""
        import threading, torch

        @torch.compile
        def program(x):
            y = x * 2
            if y.isnan().any():
                raise ValueError(f"{y.isnan().sum()} NaNs")

        def fail():
            try:
                program(torch.tensor([torch.nan]))
            except ValueError as error:
                print(error)

        fail()
        threading.Thread(target=lambda: (threading.main_thread().join(), fail())).start()
    """)
    assert done.stdout == "1 NaNs\n" * 2


def skips_a_call(x, log):
    assert (x > 0).all() or log.pop()


def draws_in_python(x, log):
    if (x * random.uniform(1, 2) < 0).any():
        raise ValueError


def catches(x, log):
    try:
        if (x < 0).any():
            raise ValueError
    except ValueError:
        pass


@pytest.mark.parametrize(
    ("program", "construct"),
    [(skips_a_call, "may skip calls pop"), (draws_in_python, "`random`"), (catches, "a handler")],
)
def test_fullgraph_names_what_it_cannot_keep(program, construct):
    with pytest.raises(Unsupported, match=f"can't keep this check in the graph: .*{construct}"):
        torch.compile(program, fullgraph=True)(torch.ones(2), [1])


def test_fullgraph_reports_the_mistake_after_a_check():
    def program(x):
        assert not x.isnan().any()
        return x @ torch.ones(7)

    with pytest.raises(RuntimeError, match="matmul"):
        torch.compile(program, fullgraph=True)(torch.ones(2))


def test_dropout_that_is_off_breaks_no_graph():
    def program(x):
        y = F.scaled_dot_product_attention(x, x, F.dropout(x, 0.5, training=False))
        assert not y.isnan().any(), f"{y.isnan().sum()} NaNs"

    counters.clear()
    x = torch.full((1, 1, 2, 2), NAN)
    assert attempt(torch.compile(program), x) == attempt(program, x)
    assert not counters["graph_break"]


def test_a_failure_leaves_a_debugger_in_place():
    def program(x, log):
        log.append(1)
        assert (x > 0).all()

    outer, function = sys.gettrace(), torch.compile(program)
    function(T([1.0]), [])
    sys.settrace(debugger := lambda *_: None)
    try:
        attempt(function, T([-1.0]), [])
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(outer)


def reads_an_iterator(x):
    it = iter([1.0, 2.0, 3.0])
    if x.sum() > 0:
        assert x.max() > next(it)
    return x * next(it)


def calls_a_counter(x):
    seen = []

    def limit():
        seen.append(1)
        return 0

    assert x.sum() < 0 or x.max() > limit()
    return x * (1 + len(seen))


def suppresses(x):
    with contextlib.suppress(AssertionError):
        assert not (x < 0).any()
    return x


def catches_its_own(x):
    if x[0] < 0:
        try:
            raise ValueError
        except ValueError:
            pass
    return x


def extends_a_list(x):
    def note(seen):
        seen += [2]
        return True

    seen = []
    assert x.sum() < 0 or note(seen)
    return x + len(seen)


def compares_with_true(x):
    return x + 1 if torch.equal(x, x.abs()) is True else x


def has_a_default(x):
    class Holder:
        @property
        def value(self):
            if x[0] < 0:
                raise AttributeError
            return x + 1

    return getattr(Holder(), "value", x)


UNSAFE = [reads_an_iterator, calls_a_counter, suppresses, catches_its_own, extends_a_list]


@pytest.mark.parametrize(
    ("program", "strict"),
    [
        *itertools.product(UNSAFE, [False, True]),
        (compares_with_true, False),
        (has_a_default, False),
    ],
)
def test_export_refuses_what_it_would_get_wrong(program, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return program(x)

    with pytest.raises(Exception, match=r"(?i)data-dependent|aten.equal"):
        torch.export.export(Model(), (T([-1.0]),), strict=strict)


def test_export_follows_a_pure_helper():
    class Model(torch.nn.Module):
        limit = 9

        def is_small(self, x):
            return torch.abs(x).max() < self.limit

        def forward(self, x):
            assert x.sum() < 0 or self.is_small(x), "large"
            return x * 2

    exported = torch.export.export(Model(), (T([1.0]),), strict=False).module()
    assert [exported(T([x])).item() for x in (1.0, -99.0)] == [2, -198]
    with pytest.raises(RuntimeError, match="large"):
        exported(T([99.0]))
