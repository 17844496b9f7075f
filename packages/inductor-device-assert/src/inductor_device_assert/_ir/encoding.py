"""A `Site` as a string that is inert wherever Inductor prints it: in comments, quotes or C++."""

from __future__ import annotations

import ast
from dataclasses import asdict, astuple
from urllib.parse import quote, unquote

from .place import Place, literal
from .site import Site

_PREFIX = "site:"
_DEFAULTS = asdict(Site(()))


def encode(site: Site) -> str:
    rest = {name: value for name, value in asdict(site).items() if value != _DEFAULTS[name]}
    given = {"args": None, **rest, "place": astuple(site.place)}
    given["args"] = tuple(map(literal, site.args))
    return _PREFIX + quote(ascii(given), safe=" /:,[]")


def is_encoded(text: object) -> bool:
    return isinstance(text, str) and text.startswith(_PREFIX + quote("{'args'"))


def decode(text: object) -> Site:
    given = ast.literal_eval(unquote(str(text).removeprefix(_PREFIX)))
    return Site(**given | {"place": Place(*given["place"])})
