"""Right models have no culprit, and wrong ones have the planted fault as their only culprit.

Every case runs in eager, and on the backends that it names. With ALL_BACKENDS=1, or for Inductor
on a GPU, it runs on every backend that can lower it.
"""

import copy
import os
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from debug_handle_match import compare
from torch import nn
from torch.export import Dim, export
from torch.utils._pytree import tree_map_only

aten, randn = torch.ops.aten, torch.randn
CASES = {}


@dataclass
class Case:
    f: object
    layers: object = list
    inputs: object = lambda: (randn(4, 8),)
    edit: object = None
    blame: str = ""
    dtype: torch.dtype = torch.float32
    on: str = ""
    never: str = ""
    decompose: bool = False
    options: dict = field(default_factory=dict)


def case(name, *args, **kwargs):
    CASES[name] = Case(*args, **kwargs)


def linears(count, size=8):
    return lambda: [nn.Linear(size, size) for _ in range(count)]


def chain(m, x):
    return m[2](m[1](m[0](x).sigmoid()).tanh())


def gated(m, x):
    return m[1]((m[0](x).sigmoid() * x + x).tanh())


def in_turn(m, x):
    for layer in m:
        x = layer(x)
    return x


def image():
    return (randn(2, 3, 8, 8),)


def conv_block():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return [nn.Conv2d(3, 4, 3), norm, nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3)]


def wide_block():
    """Large enough for cuDNN to use TF32."""
    return [nn.Conv2d(64, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3), nn.AdaptiveAvgPool2d(1)]


def tiny_filter():
    conv = nn.Conv2d(3, 4, 3, bias=False)
    conv.weight.data[0] *= 1e-6
    return [conv, nn.ReLU()]


def encoder():
    return [nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True)]


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.full((1,), 3.0))
        self.register_buffer("rows", randn(6, 8))

    def forward(self, x):
        self.steps += 1
        self.rows[1:5] = x.sin()
        return (self.rows * self.steps).cos()


def through_views(m, x):
    y = x.exp()
    row = y[0]
    y[:, :2].mul_(3)
    y.add_(1)
    return row.sin(), y.cos(), y


def no_grad_block(m, x):
    with torch.no_grad():
        x = m[0](x).sigmoid().exp()
    return m[1](x)


def autocast_block(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        x = m[1](m[0](x).sigmoid())
    return x.float().exp()


def nested_blocks(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = m[0](x).softmax(-1)
        with torch.autocast(x.device.type, enabled=False):
            z = m[1](x)
        return y + z


def filled_in_parts(m, x):
    out = torch.empty_like(x)
    out[:2], out[2:] = x[2:].sin(), x[:2].cos()
    return out * 2


def two_outputs(m, x):
    a = m[0](x)
    return a.erf() + m[1](a.sigmoid()).erf()


def branch(m, x):
    y = m[0](x)
    return torch.cond(y.abs().sum() > 0, lambda v: v.sin().exp(), lambda v: v.cos(), (y,)).tanh()


def with_ties(m, x):
    y = x.round()
    return y.argmax(1), y.topk(3), y.max(0), y.gather(1, y.argmin(1, keepdim=True)) * 2


def saturated(m, x):
    tails = F.gelu(x - 4), F.silu(x - 20), (x + 9).sigmoid().log(), F.hardswish(x - 3)
    return *tails, (x * 1e-3).tanh(), F.elu(x * 1e-3), F.gelu(x, approximate="tanh")


def swap(name, target):
    def edit(module, nodes):
        nodes[name].target = target

    return edit


def set_arg(name, index, value):
    return lambda module, nodes: nodes[name].update_arg(index, value)


def scale(parameter, by=1.01):
    def edit(module, nodes):
        module.get_parameter(parameter).data[0] *= by

    return edit


def fuse(value, keep_meta=False):
    def edit(module, nodes):
        add, mul = nodes["add"], nodes["mul"]
        with module.graph.inserting_before(add):
            fused = module.graph.call_function(
                aten.addcmul.default, (add.args[1], *mul.args), {"value": value}
            )
        add.replace_all_uses_with(fused, propagate_meta=keep_meta)
        module.graph.erase_node(add), module.graph.erase_node(mul)

    return edit


def insert_after(name, *calls):
    def edit(module, nodes):
        last, users = nodes[name], list(nodes[name].users)
        for target, *args in calls:
            with module.graph.inserting_after(last):
                last = module.graph.call_function(target, (last, *args))
        for user in users:
            user.replace_input_with(nodes[name], last)

    return edit


def remove(name):
    def edit(module, nodes):
        nodes[name].replace_all_uses_with(nodes[name].args[0])
        module.graph.erase_node(nodes[name])

    return edit


def fold_norm(module, nodes):
    conv, norm = module.get_submodule("layers.0"), module.get_submodule("layers.1")
    weight, bias = nn.utils.fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias
    )
    conv.weight, conv.bias = weight, bias
    remove("batch_norm")(module, nodes)


def move_scale(module, nodes):
    first, second = module.get_submodule("layers.0"), module.get_submodule("layers.1")
    first.weight.data *= 3
    first.bias.data *= 3
    second.weight.data /= 3


def forget(module, nodes):
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.meta, node.name = {}, f"op_{node.name[::-1]}"


def in_branch(module, nodes):
    body = module.true_graph_0
    body.graph.find_nodes(op="call_function", target=aten.sin.default)[0].target = aten.tanh.default
    body.recompile()


def in_block(module, nodes):
    (body,) = (sub for sub in module.children() if isinstance(sub, torch.fx.GraphModule))
    (node,) = body.graph.find_nodes(op="call_function", target=aten.sigmoid.default)
    node.target = aten.tanh.default
    body.recompile()


def both(*edits):
    return lambda module, nodes: [edit(module, nodes) for edit in edits]


ET = "executorch xnnpack"
case("clean", chain, linears(3), on="executorch")
case("batch_of_sequences", chain, linears(3), lambda: (randn(2, 5, 8),), on="xnnpack")
case("unit_dimension", chain, linears(3), lambda: (randn(5, 1, 8),))
case("half", chain, linears(3), dtype=torch.float16, on="xnnpack")
case("double", chain, linears(3), dtype=torch.float64)
case("delegate_with_two_outputs", two_outputs, linears(2), on="xnnpack")
case(
    "multi_output_ops",
    lambda m, x: (x.topk(3)[0].sum(), x.max(1)[0], x.split(4, 1)[0] * 2),
    on="xnnpack",
)
case("infinite_mask", lambda m, x: x.masked_fill(x > 1, -torch.inf).softmax(-1), on="executorch")
case("in_place_relu", in_turn, conv_block, image, on="xnnpack")
case(
    "channels_last",
    in_turn,
    lambda: [nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), nn.ReLU()],
    lambda: (randn(1, 3, 8, 8).to(memory_format=torch.channels_last),),
    on="executorch",
    never="xnnpack",
)
case(
    "strided_input",
    lambda m, x: x.sin() + 1,
    inputs=lambda: (randn(8, 8)[::2, 1:].t(),),
    on="executorch",
)
case(
    "mutable_buffers",
    in_turn,
    lambda: [Cache()],
    on="inductor",
    never="executorch xnnpack onnxruntime",
)
case("mutated_input", lambda m, x: x.mul_(2).sin(), on="executorch")
case("writes_through_views", through_views, on="inductor executorch")
case("uninitialized_memory", filled_in_parts)
case(
    "outputs_that_are_inputs_or_repeats",
    lambda m, x: (x, y := x.sin(), y, None, 3),
    on="executorch",
)
case(
    "nested",
    lambda m, d, n: {"a": [d["x"] * n, (d["y"][0].sin(),)]},
    inputs=lambda: ({"x": randn(3), "y": [randn(2)]}, 3),
    on="executorch",
)
case(
    "integers_and_bools", lambda m, x: ((x > 0).sum(1) * 3, (x * 4).long() // 3, (x < 0) & (x > -1))
)
case("ties", with_ties, on="inductor executorch")
case("pooling_ties", lambda m, x: F.max_pool2d(x.relu(), 2, return_indices=True), inputs=image)
case(
    "random",
    lambda m, x: (F.dropout(x.sin(), 0.5) + torch.rand_like(x)).exp(),
    on="inductor",
    never=ET,
)
case("no_grad_block", no_grad_block, linears(2))
case("autocast_block", autocast_block, linears(2), never=ET)
case("cond", branch, linears(1), on="executorch")
case("scalar_from_data", lambda m, x: x * (x > 0).sum().item(), never=ET)
case("shape_from_data", lambda m, x: x[x > 0].exp().sum(), on="onnxruntime", never=ET)
case(
    "copies",
    lambda m, x: m[1](m[0](x).t().contiguous().t().clone()).relu_(),
    linears(2),
    on="xnnpack",
)
case("wide_convolutions", in_turn, wide_block, lambda: (randn(4, 64, 16, 16),))
case("random_fill", lambda m, x: torch.empty_like(x).normal_() * x, never=ET)
case("nested_blocks", torch.no_grad()(nested_blocks), linears(2), never=ET)
case("empty_tensor", lambda m, x: torch.cat([x[:0].sin(), x]))
case("complex", lambda m, x: torch.fft.rfft(x).abs(), on="onnxruntime", never=ET)
case(
    "dynamic_batch",
    lambda m, x: m[0](x).view(x.shape[0] * 2, 4).relu(),
    linears(1),
    options={"dynamic_shapes": (({0: Dim("batch", max=16)},),)},
    on="xnnpack",
)
case(
    "cancelling_sums",
    lambda m, x: ((x - x.mean()).sum(), (x * 1.0001 - x).sum(1)),
    inputs=lambda: (randn(64, 512) + 3,),
)
case(
    "layer_norm_far_from_zero",
    lambda m, x: F.layer_norm(x + 20, (256,)),
    inputs=lambda: (randn(8, 256),),
)
case(
    "steps_in_half",
    lambda m, x: ((x * 3.1).floor(), x.sigmoid() > 0.6, (x * 1.1).argmax(1), x * 1.01 - x),
    inputs=lambda: (randn(256, 256),),
    dtype=torch.bfloat16,
    on="inductor",
)
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    kind = str(dtype).removeprefix("torch.")
    case(f"transformer_{kind}", in_turn, encoder, lambda: (randn(2, 16, 64),), dtype=dtype)
    case(f"saturated_{kind}", saturated, inputs=lambda: (randn(64, 64),), dtype=dtype)
    case(f"convolutions_{kind}", in_turn, conv_block, image, dtype=dtype)
    case(
        f"long_products_{kind}",
        chain,
        linears(3, 1024),
        lambda: (randn(16, 1024),),
        dtype=dtype,
        on="executorch" if dtype == torch.bfloat16 else "",
    )

case("fused_correctly", gated, linears(2), edit=fuse(1))
case("fused_correctly_with_metadata", gated, linears(2), edit=fuse(1, keep_meta=True))
case("folded_norm", in_turn, conv_block, image, fold_norm)
case(
    "scale_moved_between_layers",
    in_turn,
    lambda: [nn.Linear(8, 8), nn.Linear(8, 8)],
    edit=move_scale,
)
case(
    "scale_moved_across_relu", lambda m, x: m[1](m[0](x).relu()).sin(), linears(2), edit=move_scale
)
case(
    "harmless_insertion",
    chain,
    linears(3),
    edit=insert_after("sigmoid", (aten.t.default,), (aten.t.default,)),
)
case("no_metadata", chain, linears(3), edit=forget)
case("decomposed", in_turn, encoder, lambda: (randn(2, 16, 64),), decompose=True)
case("decomposed_writes", through_views, decompose=True)
case("decomposed_buffers", in_turn, lambda: [Cache()], decompose=True)

case("fused_wrongly", gated, linears(2), edit=fuse(2), blame="add", on="xnnpack")
case("fused_wrongly_with_metadata", gated, linears(2), edit=fuse(2, keep_meta=True), blame="add")
case(
    "swapped_op",
    chain,
    linears(3),
    edit=swap("sigmoid", aten.relu.default),
    blame="sigmoid",
    on="executorch",
)
case(
    "weight_off_by_one_percent",
    chain,
    linears(3),
    edit=scale("layers.1.weight"),
    blame="linear_1",
    on="inductor xnnpack",
)
case(
    "weight_off_in_half",
    chain,
    linears(3, 64),
    lambda: (randn(32, 64),),
    scale("layers.1.weight", 1.1),
    "linear_1",
    torch.float16,
)
case(
    "swapped_op_in_bfloat16",
    chain,
    linears(3),
    edit=swap("tanh", aten.sin.default),
    blame="tanh",
    dtype=torch.bfloat16,
    inputs=lambda: (randn(64, 8) * 4,),
)
case(
    "nan_where_zero_belongs",
    lambda m, x: x.relu() * 2,
    inputs=lambda: (torch.tensor([[0.0, -1.0, 1.0, -4.0]]),),
    edit=swap("relu", aten.sqrt.default),
    blame="relu",
    on="xnnpack",
)
case(
    "approximate_gelu",
    lambda m, x: m[0](F.gelu(x)),
    linears(1),
    blame="gelu",
    edit=lambda module, nodes: nodes["gelu"].update_kwarg("approximate", "tanh"),
)
case(
    "wrong_beside_a_huge_mask",
    lambda m, x: (x.masked_fill(x > 0, -3e38) + 1).softmax(-1),
    edit=set_arg("add", 1, 1.001),
    blame="add",
)
case(
    "wrong_softmax_of_a_huge_mask",
    lambda m, x: x.masked_fill(x > 0, -1e9).softmax(-1),
    edit=set_arg("softmax", 1, 0),
    blame="softmax",
)
case(
    "wrong_comparison",
    lambda m, x: (x.round() > 0).float() * 2,
    edit=swap("gt", aten.ge.Scalar),
    blame="gt",
)
case(
    "wrong_integer",
    lambda m, x: (x + 1) * 2,
    inputs=lambda: (torch.arange(4) + 2**60,),
    edit=set_arg("add", 1, 2),
    blame="add",
)
case(
    "wrong_index",
    lambda m, x: x.argmax(1) + 1,
    edit=swap("argmax", aten.argmin.default),
    blame="argmax",
)
case(
    "wrong_multi_output_op",
    lambda m, x: x.max(1)[0] * 2,
    edit=swap("max_1", aten.min.dim),
    blame="max_1",
)
case(
    "wrong_shape_that_broadcasts",
    lambda m, x: x - x.sum(1, keepdim=True),
    inputs=lambda: (randn(8, 8),),
    edit=set_arg("sum_1", 2, False),
    blame="sum_1",
)
case(
    "wrong_output_shape",
    lambda m, x: x.exp().sum(1, keepdim=True),
    edit=set_arg("sum_1", 2, False),
    blame="sum_1",
)
case(
    "swapped_operands",
    lambda m, x: (x.sin() - x.cos()).exp(),
    blame="sub",
    edit=lambda module, nodes: setattr(nodes["sub"], "args", nodes["sub"].args[::-1]),
)
case(
    "one_filter_of_many",
    in_turn,
    wide_block,
    lambda: (randn(4, 64, 16, 16),),
    scale("layers.2.weight"),
    "conv2d_1",
)
case("tiny_filter", in_turn, tiny_filter, image, scale("layers.0.weight"), "conv2d")
case(
    "nan_that_later_ops_swallow",
    lambda m, x: m[0](x.abs()).relu().amax(1),
    linears(1),
    edit=swap("abs_1", aten.sqrt.default),
    blame="abs_1",
    on="xnnpack",
)
case("dropped_op", chain, linears(3), edit=remove("tanh"), blame="tanh")
case(
    "inserted_op",
    chain,
    linears(3),
    edit=insert_after("sigmoid", (aten.mul.Tensor, 1.01)),
    blame="sigmoid",
)
case(
    "inserted_before_two_readers",
    two_outputs,
    linears(2),
    edit=insert_after("linear", (aten.mul.Tensor, 1.01)),
    blame="linear",
)
case(
    "inserted_at_the_end",
    chain,
    linears(3),
    edit=insert_after("linear_2", (aten.mul.Tensor, 1.01)),
    blame="linear_2",
)
case(
    "lost_precision",
    chain,
    linears(3),
    never="inductor",  # which drops the two casts
    blame="tanh",
    edit=insert_after("tanh", (aten.to.dtype, torch.float16), (aten.to.dtype, torch.float32)),
)
case("wrong_in_place_op", in_turn, conv_block, image, swap("relu_", aten.sigmoid_.default), "relu_")
case("wrong_before_in_place_op", in_turn, conv_block, image, scale("layers.1.weight"), "batch_norm")
case("wrong_write_through_a_view", through_views, edit=set_arg("mul_", 1, 4), blame="mul_")
case("wrong_buffer_update", in_turn, lambda: [Cache()], edit=set_arg("add_", 1, 2), blame="add_")
case(
    "wrong_folded_norm",
    in_turn,
    conv_block,
    image,
    both(fold_norm, scale("layers.0.weight")),
    "conv2d",
)
case(
    "wrong_after_random",
    lambda m, x: (x + torch.rand(x.shape, device=x.device)).exp().sin(),
    edit=swap("exp", aten.cos.default),
    blame="exp",
)
case("wrong_in_no_grad_block", no_grad_block, linears(2), edit=in_block, blame="sigmoid")
case(
    "wrong_in_autocast_block", autocast_block, linears(2), edit=in_block, blame="sigmoid", never=ET
)
case("wrong_in_a_branch", branch, linears(1), edit=in_branch, blame="cond")
case(
    "wrong_without_metadata",
    chain,
    linears(3),
    edit=both(scale("layers.1.weight"), forget),
    blame="linear_1",
)
case(
    "swapped_without_metadata",
    chain,
    linears(3),
    edit=both(swap("sigmoid", aten.relu.default), forget),
    blame="sigmoid",
)
case(
    "wrong_and_decomposed",
    chain,
    linears(3),
    lambda: (randn(2, 5, 8),),
    scale("layers.1.weight"),
    "linear_1",
    decompose=True,
)
case(
    "wrong_in_a_decomposed_transformer",
    in_turn,
    encoder,
    lambda: (randn(2, 16, 64),),
    scale("layers.0.norm1.weight"),
    "layer_norm",
    decompose=True,
)


def _beyond_onnx(name, backend):
    """ONNX has no state, and its CPU kernels no bfloat16."""
    words = ("bfloat16", "buffer", "mutated", "autocast", "nested_blocks", "in_half")
    return backend == "onnxruntime" and any(word in name for word in words)


def runs():
    for name, c in CASES.items():
        for backend in ("eager", "inductor", "aot_inductor", "onnxruntime", *ET.split()):
            chosen = backend == "eager" or backend in c.on.split() or os.environ.get("ALL_BACKENDS")
            if chosen and backend not in c.never.split() and not _beyond_onnx(name, backend):
                marks = [pytest.mark.executorch] * (backend in (*ET.split(), "onnxruntime"))
                yield pytest.param(c, backend, "cpu", id=f"{name}-{backend}", marks=marks)
        if torch.cuda.is_available() and "inductor" not in c.never:
            yield pytest.param(c, "inductor", "cuda", id=f"{name}-cuda")


@pytest.mark.parametrize(("c", "backend", "device"), list(runs()))
def test_the_planted_fault_is_the_only_culprit(c, backend, device, net, rewritten):
    model = net(c.f, *c.layers()).to(device, c.dtype)
    args = tree_map_only(
        torch.Tensor, lambda x: x.to(device, c.dtype if x.is_floating_point() else None), c.inputs()
    )
    reference, candidate = export(model, args, **c.options), None
    if c.edit:
        candidate = rewritten(model, args, c.edit, **c.options)
    if c.decompose:
        candidate = (candidate or reference).run_decompositions()
    before = copy.deepcopy((args, reference.state_dict)), str(reference.graph)

    report = compare(reference, args, candidate, backend, isolate=backend in ET)

    assert len(report.culprits) == bool(c.blame), report.table(None)
    assert not [note for note in report.notes if "Export it contiguous" not in note], report
    if c.blame:
        assert c.blame in report.culprits[0].nodes, report.table(None)
        assert len(report.culprits[0].nodes) <= 3, report.table(None)
    tensors = {
        node.name
        for node in reference.graph.nodes
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
    }
    assert tensors <= {name for row in report.rows for name in row.nodes}, report.table(None)
    torch.testing.assert_close((args, reference.state_dict), before[0], rtol=0, atol=0)
    assert str(reference.graph) == before[1]
