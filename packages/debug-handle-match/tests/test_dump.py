"""Dumps that ExecuTorch's own runtime writes."""

import copy
import random
import warnings

import pytest
import torch
from debug_handle_match import InputError, compare_dump
from debug_handle_match._cli import main
from torch import nn
from torch.export import Dim, export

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


class Lowered:
    """A record of `model`, and dumps of runs of it, or of `actual` in its place."""

    def __init__(self, folder, model, x, delegate, actual=None, passes=None, **options):
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        def lower(module):
            return to_edge_transform_and_lower(
                export(module, (x,), **options),
                passes,
                [XnnpackPartitioner()] * delegate,
                generate_etrecord=True,
            ).to_executorch()

        self.program = lower(model)
        self.folder, self.record, self.runs = folder, folder / "etrecord.bin", 0
        record = self.program.get_etrecord()
        record.update_representative_inputs((x,))
        record.save(self.record)
        if actual:
            self.program = lower(actual)
        self.files = self.run(x)

    def run(self, x):
        from executorch.runtime import Runtime

        self.runs += 1
        paths = [self.folder / f"{self.runs}.{kind}" for kind in ("etdp", "bin")]
        loaded = Runtime.get().load_program(
            self.program.buffer, enable_etdump=True, debug_buffer_size=100_000
        )
        loaded.load_method("forward").execute((x,))
        loaded.write_etdump_result_to_file(*map(str, paths))
        return self.record, *paths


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
        ((record, dump, record), "from another model"),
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
