"""What is shipped: writes to buffers and inputs, other runtimes, and files that exist."""

import copy

import pytest
import torch
from debug_handle_match import InputError, backends, compare
from debug_handle_match._cli import main
from torch import nn
from torch.export import export

needs_runtimes = pytest.mark.executorch


class Caches(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(400, 8))
        self.register_buffer("steps", torch.tensor(10**6))

    def forward(self, x, at, given):
        return x @ self.write(self, x, at, given).T


def all_writes(m, x, at, given):
    m.steps += 1
    given[:1] = x
    return m.keys.index_copy_(0, at, x)


WRONG_WRITES = {
    "does not make this write to the buffer `keys`": lambda m, x, at, given: (
        m.steps.add_(1), given[:1].copy_(x), m.keys.index_copy(0, at, x),
    )[-1],
    "does not make this write to the buffer `steps`": lambda m, x, at, given: (
        given[:1].copy_(x), m.keys.index_copy_(0, at, x),
    )[-1],
    "does not make this write to the input `given`": lambda m, x, at, given: (
        m.steps.add_(1), m.keys.index_copy_(0, at, x),
    )[-1],
    "writes to the buffer `values`": lambda m, x, at, given: (
        m.steps.add_(1), given[:1].copy_(x), m.values.index_copy_(0, at, x),
    )[-1],
}  # fmt: skip


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("fault", [None, *WRONG_WRITES])
def test_writes_are_results(fault, functional):
    args = (torch.randn(1, 8), torch.tensor([3]), torch.zeros(4, 8))
    candidate = export(Caches(WRONG_WRITES.get(fault, all_writes)), copy.deepcopy(args))
    candidate = candidate.run_decompositions() if functional else candidate
    report = compare(Caches(all_writes), args, candidate, "eager")
    assert (
        fault in " ".join(row.detail for row in report.culprits) if fault else not report.culprits
    )
    assert not args[2].any()


class Average(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.register_buffer("state", torch.full((1, 8), first))

    def forward(self, x):
        self.state.mul_(0.9).add_(0.1 * x)
        return self.state * 2


@needs_runtimes
def test_executorch_loses_a_buffers_first_value_unless_it_is_told():
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    args = (torch.randn(1, 8),)
    (culprit,) = compare(Average(1.0), args, backend="xnnpack").culprits
    assert culprit.nodes == ("mul_",) and "`state` starts as zeros" in culprit.detail
    assert "InitializedMutableBufferPass(['b_state'])" in culprit.detail
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["b_state"])])
    assert not compare(Average(1.0), args, backend=backends.Xnnpack(config=config)).culprits
    assert not compare(Average(0.0), args, backend="executorch").culprits


@needs_runtimes
def test_a_departure_from_stock_is_noted(net):
    report = compare(net(lambda m, x: x.sin()), (torch.randn(3, 4).T,), backend="executorch")
    assert not report.culprits and "Export it contiguous" in report.notes[0]


@needs_runtimes
def test_onnx_keeps_no_write():
    (culprit,) = compare(Average(1.0), (torch.randn(1, 8),), backend="onnxruntime").culprits
    assert "write to the buffer `state` is lost" in culprit.detail and "mul_" in culprit.place.code


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("onnxruntime", marks=needs_runtimes),
        pytest.param("aot_inductor", marks=pytest.mark.thorough),
    ],
)
def test_another_runtime_finds_the_fault(net, backend):
    model = net(
        lambda m, x, n: (m[1](m[0](x).tanh()) * n, None, 3), nn.Linear(8, 8), nn.Linear(8, 8)
    )
    wrong = copy.deepcopy(model)
    wrong.layers[1].weight.data[0] *= 1.01
    report = compare(model, (torch.randn(4, 8), 2), wrong, backend)
    assert [row.module for row in report.culprits] == ["layers.1"]


def ship(program, path):
    if path.suffix == ".onnx":
        torch.onnx.export(program, f=path, verbose=False)
    else:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        path.write_bytes(edge.to_executorch().buffer)
    return path


@needs_runtimes
@pytest.mark.parametrize("name", ["model.pte", "model.onnx"])
def test_a_file_is_checked_by_its_outputs(chain, net, tmp_path, name, capsys):
    args, wrong = (torch.randn(4, 8),), copy.deepcopy(chain)
    wrong.layers[1].weight.data[0] *= 1.01
    file = ship(export(chain, args), tmp_path / name)
    report = compare(chain, args, file)
    assert not report.culprits and "only the outputs" in str(report)
    assert compare(wrong, args, str(file)).culprits
    with pytest.raises(InputError, match="has 1 outputs"):
        compare(net(lambda m, x: (x + 1, x + 2)), args, file)
    with pytest.raises(InputError, match="on these inputs"):
        compare(chain, (torch.randn(9, 8),), file)

    torch.export.save(export(chain, args), reference := tmp_path / "model.pt2")
    assert main(["compare", str(reference), "--candidate", str(file)]) == 0
    assert main(["compare", str(file.rename(reference))]) == 2
    assert ("ONNX" if "onnx" in name else ".pte") in capsys.readouterr().err


@needs_runtimes
def test_a_fault_of_stock_lowering_in_a_file_gets_its_op(tmp_path):
    args = (torch.randn(1, 8),)
    file = ship(export(Average(1.0), args), tmp_path / "model.pte")
    assert "starts as zeros" in compare(Average(1.0), args, file).culprits[0].detail


@needs_runtimes
@pytest.mark.parametrize("name", ["model.pte", "model.onnx"])
def test_a_quantized_file_is_judged_by_its_sqnr(chain, tmp_path, name):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from onnxruntime.quantization import quantize_dynamic
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    args, file = (torch.randn(4, 8),), tmp_path / name
    if name.endswith("onnx"):
        import onnx

        model = onnx.load(ship(export(chain, args), tmp_path / "float.onnx"))
        del model.graph.value_info[:]
        quantize_dynamic(model, file)
    else:
        config = xnnpack.get_symmetric_quantization_config()
        observed = prepare_pt2e(
            export(chain, args).module(), xnnpack.XNNPACKQuantizer().set_global(config)
        )
        observed(*args)
        ship(export(convert_pt2e(observed), args), file)
    report = compare(chain, args, file)
    assert not report.culprits and report.output_error > 1e-4
    assert compare(chain, args, file, min_sqnr=70).culprits


class Keeps(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.layer, self.write = nn.Linear(8, 8), write
        self.register_buffer("kept", torch.ones(3, 8))

    def forward(self, x):
        y = self.layer(x)
        self.write(self.kept, y)
        return y


WRITES = {
    "right": lambda kept, y: kept[:1].add_(y),
    "scaled": lambda kept, y: kept[:1].add_(y * 1.01),
    "misplaced": lambda kept, y: kept[1:2].add_(y),
    "dropped": lambda kept, y: None,
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("quantizes", [False, True])
def test_a_write_that_no_output_reads(name, quantizes):
    model, candidate = Keeps(WRITES["right"]).eval(), Keeps(WRITES[name]).eval()
    candidate.load_state_dict(model.state_dict())
    if quantizes:
        ao = pytest.importorskip("torch.ao.quantization")
        candidate = ao.quantize_dynamic(candidate)
    report = compare(model, (torch.randn(1, 8),), candidate, "eager")
    assert bool(report.culprits) == (name != "right" and (name, quantizes) != ("scaled", True))
    assert copy.deepcopy(model).kept.eq(1).all() and candidate.kept.eq(1).all()


@needs_runtimes
@pytest.mark.parametrize("name", ["model.pte", "model.onnx"])
def test_a_file_in_half_precision_takes_inputs_by_name(tmp_path, name):
    class Two(nn.Linear):
        def forward(self, x, shift):
            return super().forward(x) - shift

    model, x, shift = Two(8, 8).eval(), torch.randn(4, 8), torch.randn(4, 8)
    file = ship(export(copy.deepcopy(model).half(), (x.half(), shift.half())), tmp_path / name)
    report = compare(model, {"shift": shift, "x": x}, file)
    assert not report.culprits and report.output_error > 1e-5
