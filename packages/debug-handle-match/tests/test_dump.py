"""Dumps that ExecuTorch's own runtime writes."""

import copy
import functools
import random
import types
import warnings

import pytest
import torch
from debug_handle_match import InputError, compare_dump
from debug_handle_match._cli import main
from torch import nn
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves as leaves

pytestmark = pytest.mark.executorch
X = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        a = self.a(x)
        y = self.norm(a.erf() + self.b(a.sigmoid()).erf()).relu_()
        left, right = y.split(4, -1)
        return left * right, *y.max(1)


def lower(programs, delegate, passes=None, config=None):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    partitioners = [XnnpackPartitioner()] * delegate
    edge = to_edge_transform_and_lower(programs, passes, partitioners, generate_etrecord=True)
    return edge.to_executorch(config)


def execute(program, stem, *runs):
    """Make the runs, each a method's name and its inputs. Returns the ETDump and debug buffer."""
    from executorch.runtime import Runtime

    paths = [stem.with_suffix(suffix) for suffix in (".etdp", ".bin")]
    loaded = Runtime.get().load_program(program.buffer, enable_etdump=True, debug_buffer_size=10**6)
    load = functools.cache(loaded.load_method)
    for method, *args in runs:
        load(method).execute([x.clone() for x in args])
    loaded.write_etdump_result_to_file(*map(str, paths))
    return paths


def dumped(folder, program, *runs):
    program.get_etrecord().save(folder / "record")
    return folder / "record", *execute(program, folder / "dump", *runs)


class Lowered:
    """A record of `model`, and dumps of runs of it, or of `actual` in its place."""

    def __init__(self, folder, model, x, delegate, actual=None, passes=None, **options):
        self.program = lower(export(model, (x,), **options), delegate, passes)
        self.folder, self.record, self.runs = folder, folder / "etrecord.bin", 0
        record = self.program.get_etrecord()
        record.update_representative_inputs((x,))
        record.save(self.record)
        if actual:
            self.program = lower(export(actual, (x,), **options), delegate, passes)
        self.files = self.run(x)

    def run(self, *inputs):
        self.runs += 1
        runs = (("forward", x) for x in inputs)
        return self.record, *execute(self.program, self.folder / str(self.runs), *runs)


@pytest.fixture(scope="module", params=[False, True], ids=["portable", "xnnpack"])
def lowered(request, tmp_path_factory):
    pytest.importorskip("executorch")
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return Lowered(tmp_path_factory.mktemp("run"), Model().eval(), X, request.param)


def test_a_right_run_has_no_culprit_and_a_row_for_every_op(lowered):
    report = compare_dump(*lowered.files)
    assert not report.culprits and max(row.error for row in report.rows) < 1e-5, report
    rows = [row.nodes for row in report.rows]
    assert {("linear",), ("erf",), ("layer_norm",), ("max_1", "getitem_2", "getitem_3")} <= {*rows}
    assert {"sigmoid", "linear_1", "add", "relu_", "split", "mul"} <= {n for r in rows for n in r}
    assert report.rows[0].source.startswith(__file__) and report.rows[0].module == "a"
    assert main(["dump", *map(str, lowered.files)]) == 0


@pytest.mark.parametrize("delegate", [False, True])
def test_a_wrong_weight_is_the_only_culprit(tmp_path, delegate):
    model = Model().eval()
    actual = copy.deepcopy(model)
    actual.b.weight.data[0] *= 1.01
    files = Lowered(tmp_path, model, X, delegate, actual).files
    (row,) = compare_dump(*files).culprits
    assert (row.nodes[-1], row.module) == ("linear_1", "b")
    assert main(["dump", *map(str, files)]) == 1


def test_a_pass_that_makes_a_nan_is_the_culprit(tmp_path, net):
    from executorch.exir.dialects._ops import ops
    from executorch.exir.pass_base import ExportPass

    class Swap(ExportPass):
        def call_operator(self, op, *rest):
            wrong = op == ops.edge.aten.relu.default
            return super().call_operator(ops.edge.aten.sqrt.default if wrong else op, *rest)

    files = Lowered(tmp_path, net(lambda m, x: x.relu() * 2), X, False, passes=[Swap()]).files
    assert [row.nodes for row in compare_dump(*files).culprits] == [("relu",)]


def test_channels_last(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).to(memory_format=torch.channels_last)
    x = torch.randn(1, 3, 8, 8).to(memory_format=torch.channels_last)
    report = compare_dump(*Lowered(tmp_path, model, x, False).files)
    assert len(report.rows) == 2 and not report.culprits, report


def test_a_dynamic_batch(tmp_path):
    shapes = ({0: Dim("batch", max=9)},)
    lowered = Lowered(tmp_path, Model().eval(), X, False, dynamic_shapes=shapes)
    x = torch.randn(5, 3, 8)
    report = compare_dump(*lowered.run(x), args=(x,))
    assert len(report.rows) >= 9 and not report.culprits, report
    report = compare_dump(*lowered.run(X, x, X[:1]), args=(x,))
    assert "run 1 of" in report.notes[0] and not report.culprits, report


def test_a_record_without_the_exported_program_uses_the_edge_graph(lowered, tmp_path):
    record = copy.copy(lowered.program.get_etrecord())
    record.exported_program = None
    record.save(tmp_path / "edge.bin")
    report = compare_dump(tmp_path / "edge.bin", *lowered.files[1:])
    assert len(report.rows) >= 8 and not report.culprits, report
    assert ("aten_erf_default",) in [row.nodes for row in report.rows]


def test_a_delegate_that_logs_its_own_ops_gets_a_row_for_each(tmp_path, net):
    """XNNPACK logs none, so one event is added to its dump, as a vendor's delegate would log it."""
    from executorch.devtools.etdump import serialize

    lowered = Lowered(tmp_path, net(lambda m, x: x.sigmoid().relu().sigmoid()), X, True)
    record, dump, buffer = lowered.files
    assert len(compare_dump(*lowered.files).rows) == 1
    content = serialize.deserialize_from_etdump_flatcc(dump.read_bytes())
    events = content.run_data[-1].events
    event = copy.deepcopy(next(event for event in events if event.debug_event))
    event.debug_event.delegate_debug_id_int = 7
    event.debug_event.debug_entry.tensor.offset = 50_000
    events.insert(0, event)
    data = serialize.serialize_to_etdump_flatcc(content)
    dump.write_bytes(len(data).to_bytes(4, "little") + data)
    with buffer.open("r+b") as file:
        file.seek(50_000)
        file.write(X.sigmoid().numpy().tobytes())
    etrecord = lowered.program.get_etrecord()
    etrecord._delegate_map["forward"][0]["delegate_map"] = {7: [1]}
    etrecord.save(record)
    report = compare_dump(record, dump, buffer)
    assert [row.nodes for row in report.rows] == [("sigmoid",), ("relu", "sigmoid_1")]
    assert not report.culprits


def test_a_damaged_weight_in_the_record_is_noticed(lowered, tmp_path):
    record, dump, buffer = lowered.files
    weight = lowered.program.get_etrecord().exported_program.state_dict["b.weight"]
    data = weight.detach().numpy().tobytes()
    (tmp_path / "record").write_bytes(record.read_bytes().replace(data, data[::-1]))
    with pytest.raises(InputError, match="CRC"):
        compare_dump(tmp_path / "record", dump, buffer)


def test_other_inputs_are_refused_until_they_are_given(lowered):
    x = torch.randn_like(X)
    files = lowered.run(x)
    with pytest.raises(InputError, match="from other inputs"):
        compare_dump(*files)
    assert not compare_dump(*files, args=(x,)).culprits
    assert compare_dump(*files, check_origin=False).culprits[0].nodes == ("linear",)


def test_another_model_is_refused(lowered, tmp_path, chain):
    delegate = bool(lowered.program.delegate_map["forward"])
    for index, other in enumerate([chain, Model().eval()]):
        (tmp_path / str(index)).mkdir()
        files = Lowered(tmp_path / str(index), other, X, delegate).files
        for mixed in ((lowered.record, *files[1:]), (files[0], *lowered.files[1:])):
            with pytest.raises(InputError, match="from another model"):
                compare_dump(*mixed)


def test_missing_and_truncated_files_are_named(lowered, tmp_path):
    record, dump, buffer = lowered.files

    def cut(path, size):
        (tmp_path / path.name).write_bytes(path.read_bytes()[:size])
        return tmp_path / path.name

    for files, message in [
        ((record, dump), "debug buffer, which was not given"),
        ((record, dump, tmp_path / "none"), "debug buffer can't be read"),
        ((record, dump, cut(buffer, 500)), "debug buffer is truncated"),
        ((record, cut(dump, 500), buffer), "is truncated: it has 500"),
        ((record, buffer, dump), "not an ETDump"),
        ((cut(record, 500), dump, buffer), "ETRecord .* can't be read"),
        ((record, dump, record), "debug buffer is not this ETDump's"),
    ]:
        with pytest.raises(InputError, match=message):
            compare_dump(*files)
    with pytest.raises(InputError, match="has no method 'decode'"):
        compare_dump(record, dump, buffer, method="decode")


def test_a_corrupt_dump_gives_an_error_or_a_report_and_nothing_else(lowered, tmp_path):
    record, dump, buffer = lowered.files
    rng, data, messages = random.Random(0), dump.read_bytes(), []
    for _ in range(40):
        broken = bytearray(data)
        for _ in range(rng.choice([1, 30])):
            broken[rng.randrange(12, len(data))] = rng.randrange(256)
        (tmp_path / "broken").write_bytes(broken)
        try:
            compare_dump(record, tmp_path / "broken", buffer)
        except InputError as error:
            messages.append(str(error))
    assert sum("corrupt" in message for message in messages) > 10


def quantized(model, x, dynamic):
    import executorch.kernels.quantized  # noqa: F401
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as q
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = q.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
    prepared = prepare_pt2e(export(model, (x,)).module(), q.XNNPACKQuantizer().set_global(config))
    prepared(x)
    return export(convert_pt2e(prepared), (x,))


@pytest.mark.parametrize("delegate", [False, True], ids=["portable", "xnnpack"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_int8_is_blamed_only_for_a_fault(tmp_path, net, dynamic, delegate):
    """XNNPACK has no `erf`, so one delegate returns both int8 and float values."""

    def f(m, x):
        hidden = m[0](x).relu()
        return m[2]((m[1](hidden).erf() + hidden).erf())

    inputs = torch.randn(4, 2, 5, 32)
    program = quantized(net(f, *(nn.Linear(32, 32) for _ in range(3))), inputs[0], dynamic)
    files = dumped(tmp_path, lower(program, delegate), *(("forward", x) for x in inputs))
    for x in inputs:
        report = compare_dump(*files, args=(x,))
        assert len(report.rows) >= 6 and not report.culprits and not report.unmatched, report

    program.state_dict["_frozen_param1"][3] //= 2
    faulty = execute(lower(program, delegate), tmp_path / "faulty", ("forward", inputs[0]))
    (row,) = compare_dump(files[0], *faulty).culprits
    assert "dequantize_per_channel_1" in row.nodes


def test_int8_layers_in_one_delegate(tmp_path):
    layers = [layer for _ in range(3) for layer in (nn.Conv2d(8, 8, 3), nn.ReLU())]
    model, inputs = nn.Sequential(*layers[:-1]).eval(), torch.randn(4, 1, 8, 24, 24)
    program = quantized(model, inputs[0], dynamic=False)
    lowered = lower(program, True)
    files = dumped(tmp_path, lowered, *(("forward", x) for x in inputs))
    assert not any(compare_dump(*files, args=(x,)).culprits for x in inputs)

    record = lowered.get_etrecord()
    record.exported_program = export(model, (inputs[0],))  # The float model is no reference.
    record.save(tmp_path / "float")
    assert not compare_dump(tmp_path / "float", *files[1:], args=(inputs[0],)).culprits

    # With the inputs in the log, even the grossest fault is not put down to another model.
    program.state_dict["_frozen_param2"].random_(-127, 127)
    faulty = execute(lower(program, True), tmp_path / "faulty", ("forward", inputs[0]))
    assert compare_dump(files[0], *faulty).culprits


def test_weights_that_torchao_has_quantized(tmp_path):
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    model, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(3, 32)
    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    report = compare_dump(*dumped(tmp_path, lower(export(model, (x,)), True), ("forward", x)))
    assert report.rows and not report.culprits, report


def test_numbers_among_the_outputs(tmp_path, net):
    def f(m, x):
        return 2.5, x.mul_(2).sin(), x.shape[0] * 3, True, x.argmax().item(), 3

    shapes = (({0: Dim("batch", max=9)},),)
    program = lower(export(net(f), (X.clone(),), dynamic_shapes=shapes), False)
    report = compare_dump(*dumped(tmp_path, program, ("forward", X)), args=(X,))
    assert not report.culprits and {("sin",), ("item",)} <= {row.nodes for row in report.rows}


def test_none_among_the_outputs(tmp_path, net):
    """ExecuTorch 1.6 aborts when it logs None, so the dump is of the model without it."""
    program = lower(export(net(lambda m, x: (x.sin(), x.cos())), (X,)), False)
    record, *files = dumped(tmp_path, program, ("forward", X))
    other = lower(export(net(lambda m, x: (x.sin(), None, x.cos())), (X,)), False)
    other.get_etrecord().save(record)
    report = compare_dump(record, *files)
    assert len(report.rows) == 2 and not report.culprits, report


@pytest.mark.parametrize("delegate", [False, True])
def test_each_run_goes_to_its_own_method(tmp_path, net, delegate):
    """Two of the methods differ only in their weights."""
    models = {name: net(lambda m, x: m[0](x).relu(), nn.Linear(8, 8)) for name in ("a", "twin")}
    models["forward"] = net(lambda m, x: m[0](x).erf(), nn.Linear(8, 3))
    program = lower({name: export(model, (X,)) for name, model in models.items()}, delegate)
    rng, inputs = random.Random(0), torch.randn(3, *X.shape)
    runs = rng.sample([(name, x) for name in models for x in inputs], 9)
    files = dumped(tmp_path, program, *runs)
    for index, (name, x) in enumerate(runs):
        number = [other for other, _ in runs[:index]].count(name)
        report = compare_dump(*files, args=(x,), method=name)
        assert not report.culprits and f"run {number} of the runs 0 to 2" in report.notes[0]
    assert compare_dump(*files, args=(x,), method=name, run=-1) == report
    for run, message in [(0, "from other inputs"), (3, "no run 3"), ("0", "must be an integer")]:
        with pytest.raises(InputError, match=message):
            compare_dump(*files, args=(x,), method=name, run=run)
    with pytest.raises(InputError, match=r"no run of 'forward', only of \['twin'\]"):
        compare_dump(*dumped(tmp_path, program, ("twin", X)))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("keys", torch.zeros(5, 4))

    def forward(self, x, at):
        self.keys.index_copy_(0, at, self.key(x))
        return (x @ self.keys.T).softmax(-1)


STEPS = [(X[:1, i, :4].contiguous(), torch.tensor([i])) for i in range(3)]


@pytest.mark.parametrize("delegate", [False, True])
def test_a_later_run_starts_from_the_buffers_that_the_last_one_left(tmp_path, delegate):
    from executorch.devtools.etdump import serialize

    program = lower(export(Cache(), STEPS[0]), delegate)
    record, dump, buffer = dumped(tmp_path, program, *(("forward", *args) for args in STEPS))
    for args in STEPS:
        report = compare_dump(record, dump, buffer, args=args)
        assert not report.culprits and max(row.error for row in report.rows) < 1e-5, report

    # A device that restarts its dump after each run leaves no trace of the earlier ones.
    content = serialize.deserialize_from_etdump_flatcc(dump.read_bytes())
    del content.run_data[:-1]
    data = serialize.serialize_to_etdump_flatcc(content)
    dump.write_bytes(len(data).to_bytes(4, "little") + data)
    report = compare_dump(record, dump, buffer, args=STEPS[-1])
    assert not report.culprits and "what b_keys held" in report.unmatched[0].reason


def test_a_first_value_that_was_not_stored_is_the_cause(tmp_path):
    model = Cache()
    for buffer in model.buffers():
        buffer.fill_(1)
    files = dumped(tmp_path, lower(export(model, STEPS[0]), False), ("forward", *STEPS[0]))
    assert "starts as zeros" in compare_dump(*files, args=STEPS[0]).culprits[0].detail


def test_a_cache_that_is_lost_between_runs_is_the_culprit(tmp_path):
    model = Cache()
    program = lower(export(model, STEPS[0]), False)
    runs = [("forward", *args) for args in STEPS]
    record, *_ = dumped(tmp_path, program, *runs)
    chain = program.executorch_program.execution_plan[0].chains[0]
    write = chain.instructions[3].instr_args.args
    write[0] = write[-1] = write[1]  # The copy into the cache now copies its source onto itself.
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

    pte = bytes(serialize_pte_binary(PTEFile(program.executorch_program)))
    files = execute(types.SimpleNamespace(buffer=pte), tmp_path / "lost", *runs)
    (row,) = compare_dump(record, *files, args=STEPS[1]).culprits
    assert row.nodes == ("index_copy_",)


@pytest.mark.parametrize("share", [False, True])
def test_methods_may_share_a_cache(tmp_path, share):
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    model, first = Cache(), (X[0, :2, :4].contiguous(), torch.tensor([0, 1]))
    programs = {"prefill": export(model, first), "decode": export(model, STEPS[2])}
    planning = MemoryPlanningPass(share_mutable_buffers=share)
    program = lower(programs, False, config=ExecutorchBackendConfig(memory_planning_pass=planning))
    files = dumped(tmp_path, program, ("prefill", *first), ("decode", *STEPS[2]))
    report = compare_dump(*files, args=STEPS[2], method="decode")
    assert len(report.rows) >= 5 and not report.culprits, report


def test_the_reader_agrees_with_executorch_s_own(lowered):
    from debug_handle_match._dump.etdump import read_runs
    from executorch.devtools.etdump import serialize
    from executorch.devtools.inspector._inspector_utils import inflate_runtime_output

    _, dump, buffer = lowered.run(X, X + 1)
    blocks = serialize.deserialize_from_etdump_flatcc(dump.read_bytes()).run_data
    assert [block.name for block in blocks] == ["Default", "Execute", "Execute"]
    for run, block in zip(read_runs(dump, buffer), blocks[1:], strict=True):
        entries = [event.debug_event.debug_entry for event in block.events if event.debug_event]
        theirs = [inflate_runtime_output(entry, buffer.read_bytes()) for entry in entries]
        ours = [*(x for values in run.values.values() for x in values), *run.outputs]
        torch.testing.assert_close(ours, leaves(theirs), rtol=0, atol=0)
        assert len(run.outputs) == sum(bool(entry.output) for entry in entries) == 3
