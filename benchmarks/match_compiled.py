"""`compare`, the accuracy minifier and CompilerBisector on public reports of wrong results.

python benchmarks/match_compiled.py [--tools compare,minifier,bisector] [report number ...]

It runs the reports of match_reports.py that reproduce on this torch, and needs Linux. Each tool
runs in a fork with an Inductor cache of its own, which holds only what any compilation needs.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import match_models
import torch
from debug_handle_match import backends, compare
from match_reports import REPORTS, Report
from torch.utils._pytree import tree_leaves

LIMIT = 120
#: An answer with more ops than this names none of them.
FEW = 4


def names(report: Report, ops: list[str]) -> bool:
    def bare(op: str) -> str:
        return re.sub(r"_backward$|_\d+$", "", op.removesuffix("_backward")).strip("_")

    return len(ops) <= FEW and not set(map(bare, ops)).isdisjoint(map(bare, report.ops))


def with_compare(report: Report) -> tuple[str, str]:
    function, args = report.make()
    found = compare(function, args, backend=backends.Inductor(options=report.options))
    if not found.culprits:
        return "clean", ""
    found.reproduce("bug.py")
    row = found.culprits[0]
    verdict = "named" if names(report, list(row.nodes)) else "found"
    return verdict, f"{', '.join(row.nodes)} in {row.phase}, {row.stage}"


def results(report: Report, compiled: bool) -> list[object]:
    function, args = report.make()
    function = torch.compile(function, options=report.options) if compiled else function
    outputs = tree_leaves(function(*args))
    ends = [y for y in outputs if torch.is_tensor(y) and y.requires_grad]
    noise = torch.Generator().manual_seed(0)
    torch.autograd.backward(ends, [torch.randn(y.shape, generator=noise).to(y) for y in ends])
    tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
    return [outputs, tensors, [x.grad for x in tensors if x.is_leaf]]


def with_minifier(report: Report) -> tuple[str, str]:
    """After AOTAutograd, and then after Dynamo. It is at its fastest: no process for each try."""
    for level, flags in (
        ("aot", ["minify", "--no-isolate", "--strict-accuracy"]),
        ("dynamo", ["minify"]),
    ):
        torch._dynamo.reset()
        patch = {
            "repro_after": level,
            "repro_level": 4,
            "debug_dir_root": str(Path(level).resolve()),
        }
        with torch._dynamo.config.patch(patch), contextlib.suppress(Exception):
            results(report, compiled=True)
        for launcher in Path(level).resolve().rglob("minifier_launcher.py"):
            torch._dynamo.reset()
            if Path("repro.py").exists():  # Unlike the launcher, it has the inputs that failed.
                launcher = Path(shutil.copy("repro.py", "first.py"))
            sys.argv = [str(launcher), *flags]
            with contextlib.suppress(Exception, SystemExit):
                runpy.run_path(str(launcher), run_name="__main__")
            if not Path("repro.py").exists():
                return "found", "no smaller graph"
            body = re.search(r"def forward.*?return", Path("repro.py").read_text(), re.DOTALL)[0]
            ops = re.findall(r"^ +\w+ = (?:torch\.ops\.\w+\.|[\w.]*\.)(\w+)[.\w]*\(", body, re.M)
            return "named" if names(report, ops) else "found", ", ".join(ops)
    return "clean", ""


def with_bisector(report: Report) -> tuple[str, str]:
    from torch._inductor.compiler_bisector import CompilerBisector

    def is_right() -> bool:
        torch._dynamo.reset()
        try:
            both = results(report, True), results(report, False)
            torch.testing.assert_close(*both, rtol=1e-3, atol=1e-4, equal_nan=True)
        except AssertionError:
            return False
        return True

    found = CompilerBisector.do_bisect(is_right)
    if found is None:
        return "clean", ""
    ops = re.findall(r"(?:aten|prims)(?:\.|::)(\w+)", found.debug_info or "")
    return "named" if names(report, ops) else "found", f"{found.backend} {found.subsystem} {ops}"


TOOLS = {"compare": with_compare, "minifier": with_minifier, "bisector": with_bisector}


def in_a_fork(tool: str, report: Report, folder: Path, seed: Path) -> tuple[str, str, float]:
    def work() -> None:
        os.setpgid(0, 0)
        os.chdir(folder)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1), os.dup2(nowhere.fileno(), 2)
        try:
            sender.send(TOOLS[tool](report))
        except Exception as error:
            sender.send(("failed", f"{type(error).__name__}: {error}"[:80].replace("\n", " ")))

    shutil.copytree(seed, folder / "cache")
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child, start = multiprocessing.get_context("fork").Process(target=work), time.perf_counter()
    child.start()
    child.join(LIMIT)
    seconds = time.perf_counter() - start
    if child.is_alive():
        os.killpg(child.pid, 9)
    return *(receiver.recv() if receiver.poll() else ("failed", "died or timed out")), seconds


def shows_the_fault(folder: Path) -> bool:
    """The script has to fail in its comparison, or crash."""
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    env["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # It saves a test compilation for each instruction set.
    done = subprocess.run([sys.executable, "bug.py"], cwd=folder, env=env, capture_output=True)
    return done.returncode < 0 or b"in assert_close" in done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int)
    parser.add_argument("--tools", default=",".join(TOOLS))
    options = parser.parse_args()
    match_models.quiet()
    version, tools = ".".join(torch.__version__.split(".")[:2]), options.tools.split(",")
    chosen = [
        r for r in REPORTS if version in r.versions and r.number in (options.numbers or [r.number])
    ]
    table = []
    with tempfile.TemporaryDirectory() as root:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(seed := Path(root, "seed"))
        torch.compile(lambda x: x.sin())(torch.ones(2))
        for report in chosen:
            row = {}
            for tool in tools:
                (folder := Path(root, f"{report.number}-{tool}")).mkdir()
                verdict, detail, seconds = row[tool] = in_a_fork(tool, report, folder, seed)
                if (folder / "bug.py").exists():
                    row["script"] = shows_the_fault(folder)
                    detail += "; the script " + (
                        "shows it" if row["script"] else "DOES NOT show it"
                    )
                print(
                    f"{report.number} {report.phase:9}{tool:9}{verdict:7}{seconds:5.1f} s {detail}",
                    flush=True,
                )
            table.append(row)
    print(
        f"torch {version}: {len(table)} reports, {sum(r.get('script', 0) for r in table)} scripts"
    )
    for tool in tools:
        verdicts = [row[tool][0] for row in table]
        counts = ", ".join(
            f"{verdicts.count(v)} {v}" for v in ("named", "found", "clean", "failed")
        )
        print(f"  {tool:9}{counts}; {sum(row[tool][2] for row in table):.0f} s")
    if {"compare", "minifier"} <= set(tools):
        both = [row for row in table if row["minifier"][0] in ("named", "found")]
        ours, theirs = (sum(row[tool][2] for row in both) for tool in ("compare", "minifier"))
        print(f"  where the minifier sees the fault: compare {ours:.0f} s, minifier {theirs:.0f} s")


if __name__ == "__main__":
    main()
