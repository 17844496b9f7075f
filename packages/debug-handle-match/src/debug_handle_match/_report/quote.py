"""Write a script that quotes the user's own source, for a fault that no graph shows alone.

Functions and classes of the user's are copied as they were written. Whatever they name is defined
before them: an import, a constant, a tensor, or an object with its attributes.
"""

import ast
import inspect
import sys
import textwrap
import types
from typing import Any

import torch

from .._errors import summary
from .._hooks.compiler import Compiler, is_literal, switches
from .._whole.program import Program
from .._whole.state import global_names, is_users
from . import script
from .findings import Row

_CHECK = """\
def run(wrap):
    torch.manual_seed(0)
    fresh = copy.deepcopy(saved)
    quoted = sys.modules["quoted"] = types.ModuleType("quoted")
    quoted.fresh, quoted.torch = fresh, torch
    exec(PROGRAM, vars(quoted))
    function, results = wrap(quoted.function), []
    for call in quoted.calls:
        if callable(call):
            call()
            continue
        with {blocks}:
            outputs = tree_leaves(function(*call[0], **call[1]))
        outputs = [y for y in outputs if isinstance(y, (torch.Tensor, int, float))]
        results.append([y.detach().clone() if torch.is_tensor(y) else y for y in outputs])
{backward}
    tensors = [x for x in fresh.values() if torch.is_tensor(x)]
    return {{"outputs": results, "gradients": [x.grad for x in tensors], "state": tensors}}


eager = run(lambda function: function)
compiled = run(lambda function: torch.compile(function{settings}))
torch.testing.assert_close(compiled, eager, rtol=0, atol={atol:.3g}, equal_nan=True)
print("The compiled results are right.")
"""
_BACKWARD = """\
        ends = [y for y in outputs if torch.is_tensor(y) and y.requires_grad]
        noise = [torch.randn(y.shape, generator=seeded(i)).to(y) for i, y in enumerate(ends)]
        torch.autograd.backward(ends, noise)"""


def quote(program: Program, compiler: Compiler, row: Row, atol: float) -> script.Script | str:
    """The script, or else the reason why there is none."""
    writer = _Writer()
    try:
        function, calls = writer.write(program.function), writer.write(program.calls)
    except (OSError, TypeError, SyntaxError, RecursionError) as error:
        return f"the fault needs the function's own source, which can't be quoted: {summary(error)}"
    run = script.Run(program.modes, compiler.tracing, compiler.options, switches())
    check = _CHECK.format(
        blocks=run.blocks() or "torch.enable_grad()",
        backward=_BACKWARD * bool(program.backward and not program.does_backward),
        settings=run.settings(),
        atol=atol,
    )
    text = "\n".join([*writer.lines, f"function, calls = {function}, {calls}"])
    literal = '"""\\\n' + text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"') + '\n"""'
    head = [
        "import copy, sys, types",
        "from torch.utils._pytree import tree_leaves",
        *run.switches.splitlines(),
    ]
    body = [f"# It is run twice, from the same state.\nPROGRAM = {literal}\n", script.SEEDED, check]
    notes = [script.title(row), *run.left_out()]
    return script.assemble(notes, head + ["saved = {}"] * (not writer.saved), body, writer.saved)


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.saved: dict[str, Any] = {}
        self._made: dict[int, tuple[str, Any]] = {}
        self._bound: dict[str, Any] = {}

    def write(self, value: Any) -> str:
        """An expression for `value`, after the lines that it needs."""
        if is_literal(value) and not isinstance(value, list | dict):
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
            if key not in self._bound:
                self._bound[key] = scope[key]
                self.lines.append(f"{key} = {self.write(scope[key])}")
            elif self._bound[key] is not scope[key]:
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
