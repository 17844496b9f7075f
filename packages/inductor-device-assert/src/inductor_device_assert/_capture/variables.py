"""The variables that a raising arm reads, for building its message once the frame is gone.

Nothing here adds a guard, so a message that mentions a step counter causes no recompilation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import torch
from torch._dynamo import variables as v
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables.lazy import LazySymNodeFormatString
from torch._guards import Source
from torch.fx import Proxy

from .arm import Arm
from .outline import Needs, Outline, StandIns, is_error_class, is_literal
from .scalars import Scalar, example


@dataclass
class Values:
    """What the variables are rebuilt from."""

    loaded: Sequence[Any]
    """Objects from outside the graph, one for each of `Variables.sources`."""
    computed: Sequence[Any]
    """The graph's values, one for each of `Variables.computed`."""
    scope: Callable[[dict[str, Any]], dict[str, Any]]
    make: StandIns | None = None
    """Given if the values are stand-ins."""


Recipe = Callable[[Values], Any]


class Variables:
    """With `guard`, constants from outside are guarded, and so count as known."""

    def __init__(self, tx: Translator, arm: Arm, guard: bool, trust_numbers: bool) -> None:
        self.sources: list[Source] = []
        self.computed: list[Proxy] = []
        self.is_complete = True
        """False if a value exists only inside Dynamo, as an object that the call made does."""
        self.scope = tx.f_globals
        self._tx: Any = tx
        self._guard, self._depth = guard, 0
        self._examples: list[Any] = []
        self._recipes: dict[str, Recipe] = {}
        known = tx.symbolic_locals | getattr(tx, "symbolic_cellvars", {})
        for name in known.keys() & arm.cells:
            self._recipes[name] = self._contents(known[name])
        for name in sorted(known.keys() & arm.locals):
            if type(variable := tx.symbolic_locals[name]) is not v.misc.NullVariable:
                self._recipes[name] = self._recipe(variable)
        self.examples = [proxy.node.meta.get("example_value") for proxy in self.computed]
        self.outline = self._outline(arm, StandIns(trust_numbers))
        # Let go of Dynamo's state, and of the objects that the traced call happened to use.
        self._tx, self._examples = None, []
        self.examples = [x if isinstance(x, torch.Tensor) else object() for x in self.examples]

    def rebuild(self, values: Values) -> dict[str, Any]:
        return {name: recipe(values) for name, recipe in self._recipes.items()}

    def _outline(self, arm: Arm, make: StandIns) -> Outline:
        guarded = {}
        for name in arm.globals & self.scope.keys() if self._guard else ():
            if is_literal(self.scope[name]):
                self._tx._load_global(create_instruction("LOAD_GLOBAL", argval=name, arg=0))
                if (variable := self._tx.pop()).is_python_constant():
                    guarded[name] = variable.as_python_constant()
        make.need(Needs.OBJECTS if self.sources else Needs.NOTHING)
        loaded, computed = list(map(make.of, self._examples)), list(map(make.tensor, self.examples))
        values = self.rebuild(Values(loaded, computed, make.scope, make))
        return arm.outline(make, values, self.scope, guarded)

    def _recipe(self, variable: Any) -> Recipe:
        if type(variable) is Scalar:
            if (
                variable.kind is None
                or variable.attempt.is_truncated
                or not variable.tensor.is_tensor()
            ):
                return self._missing()
            return self._call(lambda tensor: tensor.item(), [variable.tensor])
        if not variable.is_realized():
            waiting = getattr(variable._cache, "value", None)
            if isinstance(waiting, LazySymNodeFormatString):
                return self._call(
                    waiting.fmt_var.as_python_constant().format, [waiting.sym_node_var]
                )
            if variable.source and not (self._guard and is_literal(waiting)):
                return self._load(variable.source, waiting)
        variable = variable.realize()
        if type(variable) in (v.TensorVariable, v.SymNodeVariable):
            if variable.source and not (getattr(example(variable), "_version", 0) or self._guard):
                return self._load(variable.source, example(variable))
            position = len(self.computed)
            self.computed.append(variable.as_proxy())
            return lambda values: values.computed[position]
        if type(variable) in (v.TupleVariable, v.lists.SizeVariable) and not variable.source:
            kind = variable.python_type()
            return self._call(lambda *x: kind(x) if is_literal(x) else x, variable.items)
        if isinstance(variable, v.StringFormatVariable) and not variable.sym_kwargs:
            return self._call(variable.format_string.format, variable.sym_args)
        if isinstance(variable, v.NestedUserFunctionVariable):
            return self._function(variable)
        constant = variable.as_python_constant() if variable.is_python_constant() else self
        if is_literal(constant) and (self._guard or not variable.source):
            return lambda values: constant
        if is_error_class(constant):
            return lambda values: values.make.of(constant) if values.make else constant
        if variable.source:
            return self._load(variable.source, vars(variable).get("value", self))
        return self._missing()

    def _missing(self) -> Recipe:
        self.is_complete = False
        return lambda values: values.make and values.make.unknown()

    def _load(self, source: Source, example: object) -> Recipe:
        try:
            PyCodegen(self._tx.output.root_tx)(source)
        except Exception:  # Some sources serve only for guards.
            return self._missing()
        position = len(self.sources)
        self.sources.append(source)
        self._examples.append(example)
        return lambda values: values.loaded[position]

    def _call(self, function: Callable[..., Any], args: Sequence[Any]) -> Recipe:
        recipes = [self._recipe(arg) for arg in args]
        return lambda values: function(*(recipe(values) for recipe in recipes))

    def _contents(self, cell: Any) -> Recipe:
        effects = self._tx.output.side_effects
        contents = cell.pre_existing_contents
        if effects.has_pending_mutation_of_attr(cell, "cell_contents"):
            contents = effects.load_attr(cell, "cell_contents", deleted_ok=True)
        return self._missing() if contents is None else self._recipe(contents)

    def _function(self, variable: Any) -> Recipe:
        """A `lambda`, such as the message of `torch._check`."""
        code, scope = variable.get_code(), variable.f_globals
        if code.co_name != "<lambda>" or variable.defaults or variable.kwdefaults or self._depth:
            return self._missing()
        self._depth += 1  # A lambda may refer to itself.
        cells = [self._contents(cell) for cell in getattr(variable.closure, "items", ())]
        self._depth -= 1
        return lambda values: FunctionType(
            code, values.scope(scope), closure=tuple(CellType(cell(values)) for cell in cells)
        )
