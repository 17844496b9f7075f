"""The variables that a raising arm reads: how to get each one's value when its check has failed.

Nothing here adds a guard, so a message that mentions a step counter causes no recompilation.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any

import torch
from torch._dynamo import variables as v
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.variables.lazy import LazySymNodeFormatString

from ..._capture.outline import StandIns, is_error_class, is_literal
from .arm import Arm, all_names
from .scalars import Scalar


class Unsupported(Exception):
    """The value exists only inside Dynamo."""


@dataclass
class Values:
    """What variables are rebuilt from."""

    loaded: Sequence[Any]
    """Objects from outside the graph, one for each of `Variables.sources`."""
    computed: Sequence[Any]
    """The graph's values, one for each of `Variables.computed`."""
    scope: Callable[[dict[str, Any]], dict[str, Any]] = lambda scope: scope
    stand_ins: StandIns | None = None
    built: dict[int, Any] = field(default_factory=dict)


Recipe = Callable[[Values], Any]


class Variables:
    """With `guard`, constants from outside are guarded, and so count as known."""

    def __init__(self, tx: Any, arm: Arm, guard: bool) -> None:
        self.sources: list[Any] = []
        self.computed: list[Any] = []
        self.scope: dict[str, Any] = tx.f_globals
        self._tx, self._guard, self._names = tx, guard, set(arm.names)
        self._examples: list[Any] = []
        self._seen: dict[int, Recipe] = {}
        self._recipes: dict[str, Recipe] = {}
        self._stores: list[tuple[Recipe | None, str, Recipe]] = []
        self._guarded: dict[str, Any] = {}
        cells = getattr(tx, "symbolic_cellvars", {})
        for name in arm.locals + arm.cells:
            variable = cells.get(name) if name in arm.cells else None
            if (variable := variable or tx.symbolic_locals.get(name)) is None:
                continue
            if name in arm.cells:
                self._recipes[name] = self._contents(variable)
            elif type(variable) is not v.misc.NullVariable:
                self._recipes[name] = self._recipe(variable)
        self._follow_pending_changes()
        if guard:
            self._guard_globals(arm)
        self.shapes = [proxy.node.meta.get("example_value") for proxy in self.computed]

    def detach(self) -> None:
        """Let go of Dynamo's state, and of the objects that the traced call happened to use."""
        self._tx = None
        self._examples, self._seen, self.computed = [], {}, []
        self.shapes = [x if isinstance(x, torch.Tensor) else object() for x in self.shapes]

    def rebuild(self, values: Values) -> dict[str, Any]:
        """The variables by name. Stores that eager would have made by now are made."""
        for owner, name, value in self._stores if values.stand_ins is None else ():
            if owner is None:
                values.scope(self.scope)[name] = value(values)
            else:
                setattr(owner(values), name, value(values))
        return {name: recipe(values) for name, recipe in self._recipes.items()}

    def stand_ins(self, make: StandIns) -> tuple[dict[str, Any], dict[str, Any]]:
        """The variables and the globals, for the outline."""
        make.exact &= not self._stores
        loaded = [make.of(example) for example in self._examples]
        values = Values(loaded, [make.tensor(shape) for shape in self.shapes], make.scope, make)
        scope = make.scope(self.scope)
        scope.update(self._guarded)
        return self.rebuild(values), scope

    def _recipe(self, variable: Any) -> Recipe:
        """One that makes the value once, however many others hold it, itself included."""
        key = id(variable)

        def once(values: Values) -> Any:
            if key not in values.built:
                values.built[key] = make(values)
            return values.built[key]

        if key not in self._seen:
            self._seen[key] = once
            make = self._new_recipe(variable)
        return self._seen[key]

    def _new_recipe(self, variable: Any) -> Recipe:
        if type(variable) is Scalar:
            if variable.kind is None:
                raise Unsupported
            tensor = self._from_graph(variable.tensor)
            return lambda values: tensor(values).item()
        if not variable.is_realized():
            waiting = getattr(variable._cache, "value", None)
            if isinstance(waiting, LazySymNodeFormatString):
                text = waiting.fmt_var.as_python_constant()
                return self._call(text.format, [waiting.sym_node_var])
            if variable.source and not (self._guard and is_literal(waiting)):
                return self._load(variable.source, waiting)
        variable = variable.realize()
        effects = self._tx.output.side_effects
        if isinstance(variable, (v.TensorVariable, v.SymNodeVariable)):
            return self._tensor(variable)
        if isinstance(variable, (v.BaseListVariable, v.ConstDictVariable)) and (
            variable.source is None or effects.is_modified(variable)
        ):
            return self._container(variable)
        constant = variable.as_python_constant() if variable.is_python_constant() else self
        if variable.source and not (is_literal(constant) or is_error_class(constant)):
            return self._load(variable.source, vars(variable).get("value"))
        if isinstance(variable, v.NestedUserFunctionVariable):
            return self._function(variable)
        if is_literal(constant):
            if variable.source and not self._guard:
                return self._load(variable.source, constant)
            return lambda values: constant
        if isinstance(variable, v.StringFormatVariable):
            return self._call(variable.format_string.format, variable.sym_args, variable.sym_kwargs)
        fields = vars(variable)
        if name := "obj" in fields and (fields.get("name") or fields.get("method_name")):
            return self._call(lambda owner: getattr(owner, name), [variable.obj])
        if type(variable) is v.UserDefinedObjectVariable and variable.cls_source:
            return self._object(variable)
        if constant is self:
            raise Unsupported
        return lambda values: values.stand_ins.of(constant) if values.stand_ins else constant

    def _load(self, source: Any, example: Any) -> Recipe:
        try:
            PyCodegen(self._tx.output.root_tx)(source)
        except Exception as error:
            raise Unsupported from error
        position = len(self.sources)
        self.sources.append(source)
        self._examples.append(example)
        return lambda values: values.loaded[position]

    def _from_graph(self, variable: Any) -> Recipe:
        position = len(self.computed)
        self.computed.append(variable.as_proxy())
        return lambda values: values.computed[position]

    def _tensor(self, variable: Any) -> Recipe:
        example = variable.as_proxy().node.meta.get("example_value")
        if type(variable) is v.NumpyNdarrayVariable:
            tensor = self._from_graph(variable)
            return lambda values: tensor(values).numpy()
        if variable.source and not getattr(example, "_version", 0) and not self._guard:
            return self._load(variable.source, example)
        return self._from_graph(variable)

    def _call(self, function: Any, args: Any, kwargs: Any = None) -> Recipe:
        positional = [self._recipe(arg) for arg in args]
        named = {name: self._recipe(arg) for name, arg in (kwargs or {}).items()}
        return lambda values: function(
            *(arg(values) for arg in positional), **{n: arg(values) for n, arg in named.items()}
        )

    def _container(self, variable: Any) -> Recipe:
        kind = variable.python_type()
        if kind in (list, tuple, torch.Size):
            return self._call(lambda *items: _sequence(kind, items), variable.items)
        if kind is not dict:
            raise Unsupported
        flat = [part for key, value in variable.items.items() for part in (key.vt, value)]
        return self._call(lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)), flat)

    def _contents(self, cell: Any) -> Recipe:
        effects = self._tx.output.side_effects
        if effects.has_pending_mutation_of_attr(cell, "cell_contents"):
            return self._recipe(effects.load_attr(cell, "cell_contents", deleted_ok=True))
        contents = cell.pre_existing_contents
        return self._recipe(contents) if contents is not None else lambda values: None

    def _function(self, variable: Any) -> Recipe:
        code, scope = variable.get_code(), variable.f_globals
        self._names.update(all_names(code))
        cells = (
            [self._contents(cell) for cell in variable.closure.items] if variable.closure else []
        )
        defaults = self._recipe(variable.defaults) if variable.defaults else lambda values: None
        if variable.kwdefaults:
            raise Unsupported
        return lambda values: FunctionType(
            code,
            values.scope(scope),
            argdefs=defaults(values),
            closure=tuple(CellType(cell(values)) for cell in cells),
        )

    def _object(self, variable: Any) -> Recipe:
        """One that the traced code made, such as a distribution that is checking its arguments."""
        kind, key = variable.python_type(), id(variable)
        stored = self._tx.output.side_effects.store_attr_mutations.get(variable, {})
        attributes = {
            name: self._recipe(value)
            for name, value in stored.items()
            if type(value) is not v.DeletedVariable
        }

        def build(values: Values) -> Any:
            if values.stand_ins:
                return values.stand_ins.unknown()
            made = values.built[key] = object.__new__(kind)
            for name, value in attributes.items():
                object.__setattr__(made, name, value(values))
            return made

        return build

    def _follow_pending_changes(self) -> None:
        """Dynamo changes real objects after the graph has run, so after a failure never."""
        output = self._tx.output
        for owner, stored in list(output.side_effects.store_attr_mutations.items()):
            for name in self._names & stored.keys() if owner.source else ():
                is_global = isinstance(owner, v.NewGlobalVariable)
                target = None if is_global else self._load(owner.source, None)
                self._stores.append((target, name, self._recipe(stored[name])))
        changed = [
            variable.source
            for variable in output.side_effects.id_to_variable.values()
            if isinstance(variable, (v.BaseListVariable, v.ConstDictVariable))
            and output.side_effects.is_modified(variable)
        ]
        for node in output.root_tracer.graph.find_nodes(op="placeholder"):
            if getattr(node.meta.get("example_value"), "_version", 0):
                changed.append(node.meta["grapharg"].source)
        for source in filter(None, changed):
            is_local = re.fullmatch(r"L\['\w+'\]", source.name)
            if not is_local and re.findall(r"[^\W\d]\w*", source.name)[-1] in self._names:
                raise Unsupported

    def _guard_globals(self, arm: Arm) -> None:
        tx = self._tx
        for name in arm.names & tx.f_globals.keys():
            if is_literal(tx.f_globals[name]):
                tx._load_global(create_instruction("LOAD_GLOBAL", argval=name, arg=0))
                if (variable := tx.pop()).is_python_constant():
                    self._guarded[name] = variable.as_python_constant()


def _sequence(kind: type, items: tuple[Any, ...]) -> Any:
    return items if kind is torch.Size and not is_literal(items) else kind(items)
