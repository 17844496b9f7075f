"""`compare` on the gradients of torch's own OpInfo samples, where any culprit should be a real bug.

python benchmarks/match_opinfo.py [--device cuda] [--dtype bfloat16] [--samples N] [op ...]

It takes N seeded samples of each op that has a gradient. To save compilations, many go into one
function; a group with a culprit, or that fails, is halved. Needs expecttest.
"""

import argparse
import random
from typing import Any

import match_models
import torch
from debug_handle_match import BackendError, InputError, compare
from torch.testing._internal.common_methods_invocations import op_db

GROUP = 16


def samples(options: argparse.Namespace) -> list[tuple[str, Any, Any]]:
    dtype, chosen, found = getattr(torch, options.dtype), random.Random(options.seed), []
    for info in op_db:
        name = ".".join(filter(None, (info.name, info.variant_test_name)))
        has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes(
            options.device
        )
        if has_gradient and name in (options.ops or [name]):
            made = list(info.sample_inputs(options.device, dtype, requires_grad=True))
            picked = chosen.sample(made, min(options.samples, len(made)))
            found += [(name, info.op, (s.input, s.args, s.kwargs)) for s in picked]
    return found


def check(group: list[tuple[str, Any, Any]], tally: dict[str, list[str]]) -> None:
    # A line for each sample, so that Dynamo can resume after a break and rows can be told apart.
    calls = "".join(
        f"    y{i} = op{i}(x[{i}][0], *x[{i}][1], **x[{i}][2])\n" for i in range(len(group))
    )
    space = {f"op{index}": op for index, (_, op, _) in enumerate(group)}
    results = ", ".join(f"y{index}" for index in range(len(group)))
    exec(compile(f"def each(x):\n{calls}    return {results}", "samples", "exec"), space)
    each = space["each"]
    try:
        report = compare(each, ([given for _, _, given in group],), backend="inductor", timeout=120)
        skipped = [line for line in report.unchecked if "random numbers" not in line]
        kind, text = (
            "culprit" if report.culprits else "partly checked" if skipped else "clean",
            report,
        )
    except (InputError, BackendError) as error:
        kind, text = "not run", error
    if kind != "clean" and len(group) > 1:
        check(group[: len(group) // 2], tally)
        check(group[len(group) // 2 :], tally)
        return
    rows = text.rows if kind == "clean" else ()
    lines = {place.lineno for row in rows if row.phase == "backward" for place in row.places}
    for line, (name, _, _) in enumerate(group, 2):
        is_eager = kind == "clean" and line not in lines
        tally.setdefault("clean, with no backward row" if is_eager else kind, []).append(name)
    if kind != "clean":
        print(f"--- {group[0][0]}: {kind}\n{str(text).partition('own error  SQNR')[0]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="the sample to go on from")
    options = parser.parse_args()
    match_models.quiet()
    found, tally = samples(options), {}
    for start in range(options.start, len(found), GROUP):
        check(found[start : start + GROUP], tally)
        print(*(f"{len(names)} {kind};" for kind, names in tally.items()), flush=True)
    for kind, names in tally.items():
        print(f"{kind}: {len(names)}", *(names if kind != "clean" else ()))


if __name__ == "__main__":
    main()
