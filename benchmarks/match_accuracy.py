"""How often a seeded, planted fault is the first culprit, beside ExecuTorch's own tools.

python benchmarks/match_accuracy.py [--models M ...] [--tools T ...] [--faults N]
Needs ExecuTorch, timm and transformers.

`compare` gets the faulty program as its candidate. The Inspector and `tap_compare` take no
candidate, so for them the XNNPACK partitioner plants the same fault. They give no verdict either:
a row counts as flagged if its relative error is over 1e-4.
"""

import argparse
import random
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import match_models as models
import torch
from debug_handle_match import compare
from torch.export import ExportedProgram, export

aten = torch.ops.aten
THRESHOLD = 1e-4
#: The position of each op's weight among its arguments.
WEIGHTS = {aten.conv2d: 1, aten.linear: 1, aten.addmm: 2, aten.batch_norm: 1, aten.layer_norm: 2}
EPSILONS = {aten.batch_norm: 7, aten.layer_norm: 4}
SWAPS = {aten.relu_: aten.leaky_relu_.default, aten.tanh: aten.hardtanh.default}


@dataclass
class Fault:
    kind: str
    op: torch._ops.OpOverload
    #: Which of the nodes that call `op`, and its name in the reference.
    occurrence: int
    name: str
    seed: int

    def node(self, program: ExportedProgram) -> torch.fx.Node:
        return program.graph.find_nodes(op="call_function", target=self.op)[self.occurrence]

    def plant(self, program: ExportedProgram) -> ExportedProgram:
        node, op = self.node(program), self.op.overloadpacket
        if self.kind == "one channel off by 1%":
            key = program.graph_signature.inputs_to_parameters[node.args[WEIGHTS[op]].name]
            weight = program.state_dict[key].detach().clone()
            channels = weight.t() if op is aten.addmm else weight
            channels[self.seed % len(channels)] *= 1.01
            program.state_dict[key] = torch.nn.Parameter(weight)
        elif self.kind == "epsilon of 0.01":
            node.args = (*node.args[: EPSILONS[op]], 0.01, *node.args[EPSILONS[op] + 1 :])
        elif self.kind == "constant off by 1%":
            node.update_arg(1, node.args[1] * 1.01)
        else:
            node.target = SWAPS[op]
        program.graph_module.recompile()
        return program


def draw(program: ExportedProgram, count: int) -> list[Fault]:
    sites: dict[str, list[torch.fx.Node]] = {}
    for node in program.graph.nodes:
        op = getattr(node.target, "overloadpacket", None)
        kinds = {
            # A weight that two ops share would be two faults.
            "one channel off by 1%": op in WEIGHTS and len(node.args[WEIGHTS[op]].users) == 1,
            "epsilon of 0.01": op in EPSILONS,
            "constant off by 1%": op is aten.mul and isinstance(node.args[1], float),
            "another activation": op in SWAPS,
        }
        for kind in filter(kinds.get, kinds):
            sites.setdefault(kind, []).append(node)
    faults, kinds = [], [*sorted(sites), "one channel off by 1%"]
    for seed in range(count):
        rng = random.Random(seed)
        node = rng.choice(sites[kind := kinds[seed % len(kinds)]])
        occurrence = program.graph.find_nodes(op="call_function", target=node.target).index(node)
        faults.append(Fault(kind, node.target, occurrence, node.name, rng.randrange(1 << 20)))
    return faults


def planting(fault: Fault | None) -> list[object]:
    class Planting(type(models.partitioners()[0])):
        def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
            program = super().transform_for_pre_decomposition(program)
            return fault.plant(copied(program)) if fault else program

    return [Planting()]


def copied(program: ExportedProgram) -> ExportedProgram:
    return export(program.module(check_guards=False), program.example_inputs[0])


def flagged(tool: str, model, args, reference: ExportedProgram, fault: Fault | None) -> list:
    """The names of the nodes in each row that `tool` flags, in order."""
    if tool == "tap_compare":
        from executorch.devtools import intermediate_output_tap as tap

        def is_tensor(node: torch.fx.Node) -> bool:  # By default it taps asserts too, and raises.
            return tap.select_all_call_function()(node) and torch.is_tensor(node.meta.get("val"))

        rules = is_tensor, tap.FULL_TENSOR
        table, _ = tap.tap_compare(model, args, planting(fault), rules=rules)
        return [(name,) for name in table.node_name[table.sqnr_db < 80]]
    if tool == "Inspector":
        from executorch.devtools import Inspector

        with tempfile.TemporaryDirectory() as folder:
            record, etdump, buffer = (Path(folder, name) for name in ("record", "dump", "buffer"))
            models.dump(models.lower(reference, record, planting(fault)), args, etdump, buffer)
            inspector = Inspector(str(etdump), etrecord=str(record), debug_buffer_path=str(buffer))
            table = inspector.calculate_numeric_gap(models.lenient_error())
        return [
            ops for ops, gaps in zip(table.aot_ops, table.gap, strict=True) if max(gaps) > THRESHOLD
        ]
    candidate = fault and fault.plant(export(model, args))
    return [row.nodes for row in compare(reference, args, candidate, tool).culprits]


def score(name: str, tool: str, count: int) -> None:
    model, args = models.load(name)
    reference = export(model, args)
    alarms = len(flagged(tool, model, args, reference, None))
    first = only = 0
    counts = []
    for fault in draw(reference, count):
        rows = flagged(tool, model, args, reference, fault)
        hit = bool(rows) and fault.name in rows[0] and len(rows[0]) <= 3
        first, only = first + hit, only + (hit and len(rows) == 1)
        counts.append(len(rows))
        if not hit:
            found = f"{len(rows[0])} ops from {rows[0][0]}" if rows else "nothing"
            print(f"  missed {fault.kind} in {fault.name}: blamed {found}", flush=True)
    print(
        f"{name:11}{tool:12}{alarms:3} flagged when clean; of {count} faults, {first} first and"
        f" {only} alone; {statistics.median(counts):.0f} rows flagged for the median fault",
        flush=True,
    )


if __name__ == "__main__":
    models.quiet()
    parser = argparse.ArgumentParser(description=__doc__)
    tools = ("xnnpack", "inductor", "Inspector", "tap_compare")
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=models.MODELS)
    parser.add_argument("--tools", nargs="+", default=tools, help="backends, or the two others")
    parser.add_argument("--faults", type=int, default=20)
    options = parser.parse_args()
    for name in options.models:
        for tool in options.tools:
            score(name, tool, options.faults)
