"""Origins through folded batch norms and an ExecuTorch lowering."""

import pytest
import torch
from fx_meta_propagate import audit, origin, propagating
from torch import nn
from torch.export import export
from torch.fx.traceback import annotate

X = (torch.randn(2, 2, 4, 4),)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Linear(4, 4)
        self.late_norm = nn.BatchNorm2d(2)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        with annotate({"stage": 1}):
            x = self.conv(x)
            x = self.norm(x)
            x = x.relu()  # relu
        return self.head(self.late_norm(x.cumsum(1)))


def merged_modules(node):
    return [other.module for other in origin(node).merged]


def imported(name):
    pytest.importorskip("executorch")
    return pytest.importorskip(name)


@pytest.mark.parametrize("folds", [True, False])
def test_own_pass_that_folds_a_batch_norm(folds, operations):
    gm = export(Net().eval(), X).module()
    (conv,), (norm, _) = operations(gm, "conv2d"), operations(gm, "batch_norm")
    with propagating(gm), gm.graph.inserting_before(norm):
        norm.replace_all_uses_with(conv if folds else gm.graph.call_function(torch.neg, (conv,)))
        gm.graph.erase_node(norm)
    assert merged_modules(conv) == (["norm"] if folds else [])


@pytest.mark.executorch
def test_delegate_calls_have_the_origins_inside_them(operations, marked, stock):
    exir = imported("executorch.exir")
    xnnpack = imported("executorch.backends.xnnpack.partition.xnnpack_partitioner")
    model = Net().eval()

    def lowered():
        partitioner = [xnnpack.XnnpackPartitioner()]
        edge = exir.to_edge_transform_and_lower(export(model, X), partitioner=partitioner)
        return edge.to_executorch()

    result = lowered()
    program = result.exported_program()
    assert not audit(program)
    calls = operations(program, "executorch_call_delegate")
    (call,) = [call for call in calls if "conv" in merged_modules(call)]
    assert str(origin(call)).endswith(marked("relu"))
    assert sorted(merged_modules(call)) == ["conv", "norm"]
    assert origin(call).annotation == {"stage": 1}
    assert [origin(user).lineno for user in call.users] == [origin(call).lineno]
    with stock():
        assert lowered().buffer == result.buffer


@pytest.mark.executorch
def test_executorch_passes_that_fold_a_batch_norm(operations):
    exir = imported("executorch.exir")
    shared = imported("executorch.backends.transforms.fuse_batch_norm_with_conv")
    xnnpack = imported("executorch.backends.xnnpack._passes")
    for fold in (shared.FuseBatchNormWithConvPass, xnnpack.FuseBatchNormPass):
        edge = exir.to_edge(export(Net().eval(), X))
        program = edge.transform([fold(edge.exported_program())]).exported_program()
        merges = {n: merged_modules(n) for n in operations(program) if merged_modules(n)}
        assert merges == {operations(program, "convolution")[0]: ["norm"]}


@pytest.mark.executorch
@pytest.mark.parametrize("training", [False, True])
def test_quantization_that_folds_a_batch_norm(training, operations, reloaded):
    xnnpack = imported("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    pt2e = imported("torchao.quantization.pt2e.quantize_pt2e")
    config = xnnpack.get_symmetric_quantization_config(is_qat=training)
    prepare = pt2e.prepare_qat_pt2e if training else pt2e.prepare_pt2e
    gm = export(Net().train(training), X).module()
    gm = prepare(gm, xnnpack.XNNPACKQuantizer().set_global(config))
    gm(*X)
    gm = pt2e.convert_pt2e(gm)
    for program in (gm, reloaded(export(gm, X))):
        (conv,) = operations(program, "conv2d")
        assert (origin(conv).module, merged_modules(conv)) == ("conv", ["norm"])
