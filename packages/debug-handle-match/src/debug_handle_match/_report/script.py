"""Write a script that shows a fault, and needs only torch."""

import base64
import io
import math
import re
import textwrap
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from .._hooks.compiler import custom_passes, is_literal
from .._hooks.dispatch import is_dense
from .._whole.program import Modes
from .._whole.state import copies
from .findings import Row
from .text import printable

#: Tensors of up to this many elements are written out as numbers.
_LISTED = 64
#: Saved tensors of more bytes than this go in a file beside the script.
_EMBEDDED = 256 << 10
_DATA = "# The saved tensors are loaded here."
_CHECK = """

def run(function):
    torch.manual_seed(0)
    inputs = make_inputs()
    leaves = [x for x in inputs if torch.is_tensor(x) and x.is_leaf and x.requires_grad]
{call}
    return {{"outputs": outputs, "gradients": [x.grad for x in leaves], "inputs": inputs}}


eager = run(f)
compiled = run(torch.compile(f{settings}))
torch.testing.assert_close(compiled, eager, rtol=0, atol={atol:.3g}, equal_nan=True)
print("The compiled results are right.")
"""
_BACKWARD = """\
    ends = [y for y in outputs if y.requires_grad]
    noise = [torch.randn(y.shape, generator=seeded(i)).to(y) for i, y in enumerate(ends)]
    torch.autograd.backward(ends, noise)"""
_OVERWRITE = """\
    for y in outputs:  # This must not reach an input or another output, unless it does in eager.
        y.detach().add_(y.new_ones(()))"""
SEEDED = "def seeded(seed):\n    return torch.Generator().manual_seed(seed)\n"


@dataclass(frozen=True)
class Script:
    text: str
    #: What the script loads as `saved`.
    saved: dict[str, Any] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        loader = ""
        if self.saved:
            torch.save(self.saved, data := io.BytesIO())
            if data.tell() > _EMBEDDED:
                beside = _unused(path, data.getvalue())
                beside.write_bytes(data.getvalue())
                where = f"pathlib.Path(__file__).with_name({beside.name!r})"
                loader = f"import pathlib\n\nsaved = torch.load({where})"
            else:
                packed = f"zlib.decompress(base64.b85decode({_packed(data.getvalue())!r}))"
                loader = f"import base64, io, zlib\n\nsaved = torch.load(io.BytesIO({packed}))"
        head, _, tail = self.text.rpartition(f"\n{_DATA}\n")
        path.write_text(f"{head}\n{loader}\n{tail}", encoding="utf-8")


def _packed(data: bytes) -> str:
    return base64.b85encode(zlib.compress(data)).decode()


def _unused(script: Path, data: bytes) -> Path:
    """Named for its content, so that it can't replace a file of the user's."""
    return script.with_name(f"{script.stem}-{zlib.crc32(data):08x}.pt")


class Source:
    """A graph as a function `f`, with a function for each of its subgraphs."""

    def __init__(self, module: GraphModule) -> None:
        self._globals: dict[str, Any] = {}
        self._count = 0
        self.text = self._define(module, "f")
        if self._count:  # Dynamo can't trace its own control-flow ops a second time.
            self.text += "\n\ntorch.compiler.allow_in_graph(graph := f)\n"
            self.text += "f = lambda *inputs: graph(*inputs)\n"
        self.names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        targets = (
            n.target for m in module.modules() if isinstance(m, GraphModule) for n in m.graph.nodes
        )
        spaces = {getattr(target, "namespace", "aten") for target in targets}
        #: The ops that stock torch lacks.
        self.foreign = sorted(spaces - {"aten", "prims", "higher_order", "inductor", "quantized"})

    def function(self) -> Callable[..., Any]:
        space = {"torch": torch, **self._globals}
        with Modes.current().applied():  # Tracing a subgraph runs its changes of mode.
            exec(self.text, space)
        space.get("graph", space["f"]).__module__ = "excerpt"  # FX can't name it otherwise.
        return space["f"]

    def imports(self) -> list[str]:
        lines = []
        for name, value in self._globals.items():
            if name == "torch" or not re.search(rf"(?<![\w.]){name}\b(?! =)", self.text):
                continue
            if isinstance(value, float):
                lines.append(f"from math import {name}")
            elif isinstance(value, type(math)):
                lines.append(f"import {value.__name__} as {name}")
            else:
                home = getattr(value, "__module__", None) or "torch"
                lines.append(f"from {home} import {getattr(value, '__name__', name)} as {name}")
        return [re.sub(r" (\w+) as \1$", r" \1", line) for line in lines]

    def _define(self, module: GraphModule, name: str) -> str:
        for node in module.graph.nodes:
            node.type = None
        code = module.graph.python_code("self")
        self._globals |= code.globals
        text = code.src[code.src.index("def forward(") :].rstrip() + "\n"
        text = re.sub(r"def forward\(self(, )?", f"def {name}(", text, count=1)
        text = re.sub(r";  [\w =]+ = None$", "", text, flags=re.MULTILINE)
        text = _with_blocks(text)
        for path, child in module.named_children():
            if isinstance(child, GraphModule):
                self._count += 1
                inner = f"subgraph{self._count}"
                text = re.sub(rf"\bself\.{path}$", inner, text, flags=re.MULTILINE)
                text = f"@torch.fx.symbolic_trace\n{self._define(child, inner)}\n\n{text}"
        return text


def _with_blocks(text: str) -> str:
    """Dynamo enters and leaves autocast by two calls, but can trace only a `with` block."""
    lines: list[str] = []
    depth = 0
    for line in text.splitlines():
        if entered := re.fullmatch(r" +\w+ = [\w.]+\._enter_autocast(\(.*\))", line):
            lines.append("    " * depth + f"    with torch.autocast{entered[1]}:")
            depth += 1
        elif re.fullmatch(r" +\w+ = [\w.]+\._exit_autocast\(\w+\)", line):
            depth -= 1
            if lines[-1].endswith(":"):
                lines.pop()
        else:
            lines.append("    " * depth + line)
    return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class Inputs:
    values: Mapping[str, Any]
    #: Python that makes some of them.
    recipes: Mapping[str, str] = field(default_factory=dict)
    #: The dimensions whose sizes Dynamo left open.
    dynamic: Mapping[str, list[int]] = field(default_factory=dict)

    def source(self) -> tuple[str, dict[str, Any]]:
        """A function `make_inputs`, and the tensors that it needs to have saved."""
        tensors = [x for x in self.values.values() if is_dense(x)]
        storages = [id(x.untyped_storage()) for x in tensors]
        lines, saved, marks = [], {}, []
        for name, value in self.values.items():
            is_alone = is_dense(value) and storages.count(id(value.untyped_storage())) == 1
            if name in self.recipes:
                made = self.recipes[name]
            elif is_alone and _is_listable(value):
                made = f"torch.tensor({value.tolist()!r}, {_kind(value)})"
            elif is_literal(value):
                made = repr(value)
            else:
                saved[name] = value.detach() if torch.is_tensor(value) else value
                made = f"fresh[{name!r}]"
            if getattr(value, "requires_grad", False):
                made += ".requires_grad_()" + ".clone()" * (not value.is_leaf)
            if isinstance(value, torch.nn.Parameter):
                made = f"torch.nn.Parameter({made}, {value.requires_grad})"
            lines.append(f"{name} = {made}")
            if dims := self.dynamic.get(name):
                marks.append(f"torch._dynamo.maybe_mark_dynamic({name}, {dims})")
        lines = ["fresh = copy.deepcopy(saved)"] * bool(saved) + lines + marks
        body = textwrap.indent("\n".join([*lines, f"return [{', '.join(self.values)}]"]), "    ")
        return "import copy\n\n\n" * bool(saved) + f"def make_inputs():\n{body}\n", copies(saved)


@dataclass(frozen=True)
class Run:
    """How the function is called and compiled."""

    modes: Modes
    tracing: Mapping[str, Any]
    options: Mapping[str, Any]
    switches: str
    backward: bool = False
    overwrite: bool = False
    atol: float = 0.0

    def settings(self) -> str:
        options = {key: value for key, value in self.options.items() if is_literal(value)}
        given = {**self.tracing, **({"options": options} if options else {})}
        return "".join(f", {key}={value!r}" for key, value in given.items())

    def blocks(self) -> str:
        blocks = [f"torch.autocast({device!r}, {dtype})" for device, dtype in self.modes.autocast]
        return ", ".join(blocks + ["torch.no_grad()"] * (not self.modes.grad))

    def left_out(self) -> list[str]:
        names = [key for key, value in self.options.items() if not is_literal(value)]
        names = list(dict.fromkeys(names + custom_passes()))
        return [f"Set Inductor's option {name} first: it can't be written here." for name in names]


def title(row: Row) -> str:
    where = f" at {row.place}" if str(row.place) else ""
    return f"{row.op}{where} is wrong in {row.phase}" + f", from {row.stage} on" * bool(row.stage)


def compiled(heading: str, source: Source, inputs: Inputs, run: Run) -> Script:
    """A script that compiles `source`, and compares it with eager."""
    call = ["    outputs = function(*inputs)"]
    if blocks := run.blocks():
        call = [f"    with {blocks}:", f"    {call[0]}"]
    call += [_BACKWARD] * run.backward + [_OVERWRITE] * run.overwrite
    made, saved = inputs.source()
    check = _CHECK.format(call="\n".join(call), settings=run.settings(), atol=run.atol)
    body = [source.text, SEEDED * ("seeded(" in made + check), made.rstrip() + "\n" + check]
    notes = [heading, *run.left_out(), *_foreign(source)]
    return assemble(notes, [*source.imports(), *run.switches.splitlines()], body, saved)


def recorded(heading: str, source: Source, inputs: Inputs, actual: Any, atol: float) -> Script:
    """For a backend that torch lacks: a script that compares eager with what the backend gave."""
    made, saved = inputs.source()
    check = (
        "eager = f(*make_inputs())[-1]\n"
        'backend = saved["the backend\'s result"].to(eager.device)\n'
        f"torch.testing.assert_close(\n    backend, eager, rtol=0, atol={atol:.3g},"
        " equal_nan=True, check_dtype=False\n)\n"
    )
    saved["the backend's result"] = torch.as_tensor(actual).detach().clone()
    return assemble(
        [heading, *_foreign(source)], source.imports(), [source.text, made, check], saved
    )


def assemble(notes: list[str], head: list[str], body: list[str], saved: dict[str, Any]) -> Script:
    notes = [
        *notes,
        f"Seen with torch {torch.__version__}. The script raises while the fault lasts.",
    ]
    lines = [
        *(f"# {printable(note)}" for note in notes),
        "",
        *dict.fromkeys(["import torch", *head]),
    ]
    # A comment on the first two lines could name an encoding, so the user's text starts lower.
    text = "# coding: utf-8\n" + "\n".join([*lines, _DATA, ""])
    return Script(text + "\n" + "\n\n".join(filter(None, body)), saved)


def _foreign(source: Source) -> list[str]:
    return [f"First import the code that defines torch.ops.{name}." for name in source.foreign]


def can_draw(value: Any) -> bool:
    """Whether random numbers can take its place, with the same strides."""
    if not is_dense(value) or not value.is_floating_point() or value.element_size() < 2:
        return False
    is_whole = value.nbytes == value.untyped_storage().nbytes() and value.numel() > 1
    return is_whole and bool(value.isfinite().all())


def draw(like: torch.Tensor, seed: int) -> str:
    """Python for a random tensor with the layout, mean and spread of `like`."""
    spread, mean = (x.item() for x in torch.std_mean(like.detach().double()))
    noise = f"torch.randn({tuple(like.shape)}, generator=seeded({seed + 100}))"
    empty = f"torch.empty_strided({tuple(like.shape)}, {like.stride()}, {_kind(like)})"
    return f"{empty}.copy_({noise} * {spread:.3g} + {mean:.3g})"


def evaluate(recipe: str, like: torch.Tensor) -> torch.Tensor:
    space = {"torch": torch}
    exec(SEEDED, space)
    value = eval(recipe, space).requires_grad_(like.requires_grad)
    if isinstance(like, torch.nn.Parameter):
        return torch.nn.Parameter(value, like.requires_grad)
    return value if like.is_leaf else value.clone()


def _kind(value: torch.Tensor) -> str:
    return f"dtype={value.dtype}" + f", device={str(value.device)!r}" * (value.device.type != "cpu")


def _is_listable(value: torch.Tensor) -> bool:
    is_plain = value.is_contiguous() and not value.storage_offset() and 0 < value.numel() <= _LISTED
    return is_plain and is_literal(value.tolist())
