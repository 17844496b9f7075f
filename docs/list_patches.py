"""Write assert-patches.md from inductor-device-assert's table. `--check` only compares the two."""

import runpy
import sys
from pathlib import Path

PAGE = Path(__file__).with_name("assert-patches.md")
SOURCE = PAGE.parents[1] / "packages/inductor-device-assert/src/inductor_device_assert"

INTRODUCTION = """# What inductor-device-assert patches

`python docs/list_patches.py` writes this page from `_install/table.py`, which also has each
function's expected parameters. If they differ in your torch, or if a hook trips over one of torch's
other private names while Dynamo compiles, the package warns once and leaves stock behaviour.

Two things are replaced only for a while: `SymBool.__bool__` during a non-strict export, and
Dynamo's stance during a second run, for that thread alone.
"""


def page() -> str:
    table, lines = runpy.run_path(str(SOURCE / "_install/table.py")), [INTRODUCTION]
    for group, patches in table["PATCHES"].items():
        lines += [
            f"## {group.capitalize()}\n",
            f"Applied once `{table['TRIGGERS'][group]}` has been imported.\n",
        ]
        lines += ["| in torch | our module | why |", "|---|---|---|"]
        for patch in patches:
            target, module = patch.target.partition(":")[2], patch.hook.partition(":")[0]
            lines.append(f"| `{target}` | `{module}` | {patch.reason} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit(f"{PAGE.name} is out of date: run python docs/list_patches.py")
