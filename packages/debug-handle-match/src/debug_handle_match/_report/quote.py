"""Write a script that quotes the user's own source, for a fault that no graph shows alone.

Functions and classes of the user's are copied as they were written. Whatever they name is defined
before them: an import, a constant, a tensor, or an object with its attributes.
"""

import ast
import inspect
import re
import sys
import tempfile
import textwrap
import types
from pathlib import Path
from typing import Any

import torch

from .._errors import summary
from .._hooks.compiler import Compiler, afresh, is_literal, options_set, switches
from .._whole.program import Program
from .._whole.state import global_names, is_users
from .._whole.yardstick import Outcome
from . import script
from .findings import Row

_CHECK = """\
def at(value, *steps):
    for step in steps:
        if isinstance(step, str):
            value = getattr(value, step, None)
        elif isinstance(value, dict):
            value = value.get(step[0])
        else:
            value = value[step[0]] if step[0] < len(value or ()) else None
    return value


def run(wrap):
    torch.manual_seed(0), random.seed(0){seed}
    fresh = copy.deepcopy(saved)
    unique = "_quoted_" + uuid.uuid4().hex  # Dynamo remembers a module by its name.
    quoted = sys.modules[unique] = types.ModuleType(unique)
    quoted.fresh, quoted.torch = fresh, torch
    exec(PROGRAM, vars(quoted))
    function = wrap(quoted.function)
{before}    for number, call in enumerate(quoted.calls[:{count}]):
        if callable(call):
            call()
            continue
        with {blocks}:
            output = function(*call[0], **call[1])
{backward}    return {result}


eager = run(lambda function: function)
compiled = run(lambda function: torch.compile(function{settings}))
if any(x is None or isinstance(x, str) for x in (compiled, eager)):
    assert compiled is eager or repr(compiled) == repr(eager), f"not equal: {{compiled}}, {{eager}}"
else:
    torch.testing.assert_close(compiled, eager, rtol=0, atol={atol:.3g}, equal_nan=True)
print("The compiled results are right.")
"""
_BACKWARD = """\
        ends = [at(output, *steps) for steps in {ends!r}.get(number, ())]
        ends = [y for y in ends if torch.is_tensor(y) and y.requires_grad]
        noise = [torch.randn(y.shape, generator=seeded(i)).to(y) for i, y in enumerate(ends)]
        if ends:
            torch.autograd.backward(ends, noise)
"""
_HOOK = """\
    gradients = [torch.zeros_like(quoted.watched)]
    quoted.watched.register_hook(torch.compiler.disable(lambda g: gradients.append(g.clone())))
"""
_SHARES = "any({}.untyped_storage() is x.untyped_storage() for x in fresh.values())"
_STEP = re.compile(r"""\.([^.[]+)|\[('(?:\\.|[^'])*'|"(?:\\.|[^"])*"|[^]]*)\]""")


def quote(
    program: Program, compiler: Compiler, row: Row, outcome: Outcome | None
) -> script.Script | str:
    """The script, or else the reason why there is none. It compares the first wrong result.

    There is no `outcome` if the compiled run raised.
    """
    writer = _Writer()
    kind = outcome.first[0] if outcome else None
    name, last = program.split(outcome.first) if outcome else ("", len(program.calls) - 1)
    try:
        function, calls = writer.write(program.function), writer.write(program.calls)
        result = _result(program, writer, kind, name) if kind else "None"
        ends = {n: [_steps(end) for end in names] for n, names in program.ends.items() if names}
    except (OSError, TypeError, ValueError, SyntaxError, RecursionError) as error:
        return f"the fault needs the function's own source, which can't be quoted: {summary(error)}"
    run = script.Run(program.modes, compiler.tracing, compiler.options, switches())
    check = _CHECK.format(
        seed=', __import__("numpy").random.seed(0)' * program.draws_in_numpy,
        before=_HOOK * (kind == "gradient"),
        count=last + 1,
        blocks=run.blocks() or "torch.enable_grad()",
        backward=_BACKWARD.format(ends=ends) * bool(program.backward and ends),
        result=result,
        settings=run.settings(),
        atol=outcome.atol if outcome else 0,
    )
    text = "\n".join([*writer.lines, f"function, calls = {function}, {calls}"])
    literal = '"""\\\n' + text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"') + '\n"""'
    head = ["import copy, random, sys, types, uuid", *run.switches.splitlines()]
    body = [f"# It is run twice, from the same state.\nPROGRAM = {literal}\n", script.SEEDED, check]
    notes = [script.title(row), *run.left_out()]
    return script.assemble(notes, head + ["saved = {}"] * (not writer.saved), body, writer.saved)


def objection(written: script.Script, compiler: Compiler) -> str | None:
    """Run a quoted script, and say why it is of no use, unless it fails as it should."""
    with tempfile.TemporaryDirectory() as folder, afresh(), options_set(compiler.options):
        written.write(path := Path(folder, "script.py"))
        space: dict[str, Any] = {"__file__": str(path), "print": lambda *_: None}
        try:
            exec(compile(path.read_bytes(), path, "exec"), space)
        except Exception as error:
            is_fault = "compiled" not in space or isinstance(error, AssertionError)
            if "eager" in space and is_fault:
                return None
            return f"the function's own source does not run when it is quoted: {summary(error)}"
        finally:
            for name in [name for name in sys.modules if name.startswith("_quoted_")]:
                del sys.modules[name]
    return "the fault does not show in a script that quotes the function's own source"


def _result(program: Program, writer: "_Writer", kind: str, name: str) -> str:
    """An expression for the result of this name. It may define `watched` in the program."""
    if kind == "gradient":
        writer.lines.append(f"watched = {writer.write(program.leaves[name])}")
        return "sum(gradients)"
    if kind != "state":
        found = f"at(output, *{_steps(name)!r})"
        return _SHARES.format(found) if kind == "memory" else found
    root, roots = re.split(r"[.[]", name)[0], program.roots()
    if root in writer.bound and root not in roots:
        return f"at(quoted, *{[root, *_steps(name)]!r})"
    is_argument = bool(root) and root in roots
    owner = roots[root] if is_argument else getattr(program.function, "__self__", program.function)
    writer.lines.append(f"watched = {writer.write(owner)}")
    return f"at(quoted.watched, *{[root] * (not is_argument) + _steps(name)!r})"


def _steps(name: str) -> list[Any]:
    """What follows the first word of a name: each attribute, and each key in a list of its own."""
    return [attribute or [ast.literal_eval(key)] for attribute, key in _STEP.findall(name)]


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.saved: dict[str, Any] = {}
        self._made: dict[int, tuple[str, Any]] = {}
        self.bound: dict[str, Any] = {}

    def write(self, value: Any) -> str:
        """An expression for `value`, after the lines that it needs."""
        if type(value) is bytes or (is_literal(value) and not isinstance(value, list | dict)):
            return repr(value)
        if isinstance(value, float):
            return f"float({str(value)!r})"
        if isinstance(value, torch.dtype):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.{value!r}"
        if type(value) is tuple:
            return "(" + "".join(f"{self.write(item)}, " for item in value) + ")"
        if id(value) not in self._made:
            self._made[id(value)] = (name := f"value{len(self._made)}"), value
            self._define(name, value)
        return self._made[id(value)][0]

    def _define(self, name: str, value: Any) -> None:
        add = self.lines.append
        if torch.is_tensor(value):
            self.saved[name] = script.copies(value)
            add(f"{name} = fresh[{name!r}]")
        elif isinstance(value, types.ModuleType):
            if is_users(value):
                raise TypeError(f"it uses the module {value.__name__}")
            add(f"import {value.__name__} as {name}")
        elif isinstance(value, types.MethodType):
            add(f"{name} = getattr({self.write(value.__self__)}, {value.__name__!r})")
        elif isinstance(value, types.FunctionType | type | types.BuiltinFunctionType):
            if is_users(sys.modules.get(value.__module__)):
                self._copy(name, value)
            else:
                add(f"from {value.__module__} import {value.__name__} as {name}")
        else:
            self._rebuild(name, value)

    def _rebuild(self, name: str, value: Any) -> None:
        """As pickle would."""
        parts: list[Any] = [*value.__reduce_ex__(2), None, None, None]
        make, args, state, items, pairs = parts[:5]
        if type(value) in (dict, list):
            self.lines.append(f"{name} = {type(value)()}")
        elif getattr(make, "__name__", "") == "__newobj__":
            kind = self.write(args[0])
            self.lines.append(f"{name} = {kind}.__new__({kind}, *{self.write(args[1:])})")
        else:
            self.lines.append(f"{name} = {self.write(make)}(*{self.write(args)})")
        for item in items or ():
            self.lines.append(f"{name}.append({self.write(item)})")
        for key, item in pairs or ():
            self.lines.append(f"{name}[{self.write(key)}] = {self.write(item)}")
        if isinstance(value, torch.nn.Module):  # Most of its attributes are those of any module.
            self.lines.append(f"torch.nn.Module.__init__({name})")
            blank = vars(torch.nn.Module())
            state = {k: v for k, v in state.items() if k not in blank or v or blank[k]}
        if isinstance(state, tuple) and not hasattr(value, "__setstate__"):  # It has slots.
            state, slots = state
            for key, item in slots.items():
                self.lines.append(f"object.__setattr__({name}, {key!r}, {self.write(item)})")
        if state:
            how = "__setstate__" if hasattr(value, "__setstate__") else "__dict__.update"
            self.lines.append(f"{name}.{how}({self.write(state)})")

    def _copy(self, name: str, value: Any) -> None:
        tree = _parse(value)
        members = vars(value).values() if isinstance(value, type) else [value]
        functions = [getattr(member, "__func__", member) for member in members]
        scope = dict(vars(sys.modules[value.__module__]))
        for function in filter(inspect.isfunction, functions):
            scope |= inspect.getclosurevars(function).nonlocals
        scope |= {base.__name__: base for base in getattr(value, "__bases__", ())}
        used = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name)} & scope.keys()
        stored = {a.arg for a in ast.walk(tree) if isinstance(a, ast.arg)}
        free = {n for f in filter(inspect.isfunction, functions) for n in global_names(f)}
        for key in sorted(used):
            if scope[key] is value or (key in stored and key not in free):
                continue
            if key not in self.bound:
                self.bound[key] = scope[key]
                self.lines.append(f"{key} = {self.write(scope[key])}")
            elif self.bound[key] is not scope[key]:
                raise TypeError(f"{key} names two things")
        source = ast.unparse(_Flattener().visit(tree))
        is_lambda = isinstance(tree, ast.Lambda)
        self.lines.append(
            f"{name} = {source}" if is_lambda else f"{source}\n{name} = {value.__name__}"
        )


class _Flattener(ast.NodeTransformer):
    """The variables of a closure have become global ones."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        node.body = [ast.Global(s.names) if isinstance(s, ast.Nonlocal) else s for s in node.body]
        return node


def _parse(value: Any) -> ast.AST:
    if value.__name__ != "<lambda>":
        return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    whole = ast.parse("".join(inspect.findsource(value)[0]))
    line = value.__code__.co_firstlineno
    found = [n for n in ast.walk(whole) if isinstance(n, ast.Lambda) and n.lineno == line]
    if len(found) != 1:
        raise TypeError(f"line {line} holds more than one lambda")
    return found[0]
