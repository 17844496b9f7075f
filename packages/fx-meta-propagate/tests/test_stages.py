"""Each model keeps the right place on every node, through each of torch's transformations."""

import copy
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from fx_meta_propagate import origin
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim, export
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.passes.split_module import split_module
from torch.fx.traceback import annotate

FIRST, SECOND = {"part": "first"}, {"part": "second"}


class Model(nn.Module):
    #: By op, or by the constant that is compared with: text of the line, annotation and module.
    expected = None
    options = {}  # noqa: RUF012

    def inputs(self):
        return torch.randn(6), torch.tensor(4)


class Count(nn.Module):
    def forward(self, x, y):
        with annotate(FIRST):
            count = y.item()
            return x.cos(), count


class Limit(nn.Module):
    def forward(self, x, count):
        with annotate(SECOND):
            torch._check(count <= 50)
            torch._check(count != 21)
            return x * count


class ChecksInAnotherModule(Model):
    expected = (
        ("item _local_scalar_dense", "y.item()", FIRST, "count"),
        ("cos", "x.cos()", FIRST, "count"),
        ("50", "count <= 50", SECOND, "limit"),
        ("21", "count != 21", SECOND, "limit"),
        ("mul", "x * count", SECOND, "limit"),
    )

    def __init__(self):
        super().__init__()
        self.count, self.limit = Count(), Limit()

    def forward(self, x, y):
        return self.limit(*self.count(x, y))


class ImpliedCheck(Model):
    expected = (("0 ones full", "torch.ones(length)", SECOND, ""),)

    def forward(self, x, y):
        with annotate(FIRST):
            length = y.item()
        with annotate(SECOND):
            return torch.ones(length)


class DataDependentSize(Model):
    expected = (("nonzero 0", "x.nonzero()", FIRST, ""), ("4", "shape[0] != 4", SECOND, ""))

    def forward(self, x, y):
        with annotate(FIRST):
            where = x.nonzero()
        with annotate(SECOND):
            torch._check(where.shape[0] != 4)
            return where + y


class DeferredGuard(Model):
    expected = (("2 0", "% 2 == 0", SECOND, ""), ("exp", "x.exp()", FIRST, ""))
    options = {  # noqa: RUF012
        "dynamic_shapes": ({0: Dim.DYNAMIC}, None),
        "prefer_deferred_runtime_asserts_over_guards": True,
    }

    def forward(self, x, y):
        with annotate(FIRST):
            x = x.exp()
        with annotate(SECOND):
            torch._check(x.shape[0] % 2 == 0)
            return x + y


class SizeArithmetic(Model):
    expected = (("sym_size mul", "doubled.shape[0]", SECOND, ""),)
    options = {"dynamic_shapes": ({0: Dim("rows")}, None)}  # noqa: RUF012

    def forward(self, x, y):
        with annotate(FIRST):
            doubled = torch.cat([x, x])
        with annotate(SECOND):
            return torch.arange(doubled.shape[0]) + doubled


def widen(x):
    return x.to(torch.float64)


class DtypeAssertInHelper(Model):
    expected = (("to _to_copy _assert_tensor_metadata", "torch.float64", SECOND, ""),)

    def forward(self, x, y):
        with annotate(FIRST):
            x = x + y
        with annotate(SECOND):
            return widen(x)


class Branches(Model):
    expected = (
        ("30", "count <= 30", SECOND, ""),
        ("neg", "-v", FIRST, ""),
        ("cond", "torch.cond", FIRST, ""),
    )

    def forward(self, x, y):
        def scale(v, w):
            count = w.item()
            with annotate(SECOND):
                torch._check(count <= 30)
            return v * count

        def negate(v, w):
            return -v

        with annotate(FIRST):
            return torch.cond(y > 0, scale, negate, (x, y))


class Loops(Model):
    expected = (("sin", "v.sin()", FIRST, ""), ("cos", "row.cos()", SECOND, ""))

    def forward(self, x, y):
        def step(i, v):
            return i - 1, v.sin()

        with annotate(FIRST):
            _, x = torch._higher_order_ops.while_loop(lambda i, v: i > 0, step, (y, x))
        with annotate(SECOND):
            return torch._higher_order_ops.map(lambda row: row.cos(), x.view(2, 3))


class Blocks(Model):
    expected = (
        ("wrap_with_set_grad_enabled _set_grad_enabled", "torch.no_grad()", FIRST, ""),
        ("wrap_with_autocast", "torch.autocast", SECOND, ""),
        ("sin", "x.sin()", FIRST, ""),
        ("cos", "x.cos()", SECOND, ""),
    )

    def forward(self, x, y):
        with annotate(FIRST), torch.no_grad():
            x = x.sin()
        with annotate(SECOND), torch.autocast("cpu", enabled=False):
            x = x.cos()
        with annotate(SECOND):
            return x + y


class Mutation(Model):
    expected = (("mul mul_ copy_", "total.mul_(x)", FIRST, ""),)

    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.ones(6))

    def forward(self, x, y):
        with annotate(FIRST):
            self.total.mul_(x)
        with annotate(SECOND):
            return self.total + y


class Layers(Model):
    expected = (("linear addmm", "self.layer(", FIRST, "layer"), ("relu", "relu()", SECOND, ""))

    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(3, 3), nn.Parameter(torch.ones(3))

    def forward(self, x, y):
        with annotate(FIRST):
            x = self.layer(x.view(2, 3))
        with annotate(SECOND):
            return x.relu() * self.scale.exp()


MODELS = Model.__subclasses__()


@pytest.fixture
def verify(operations):
    def labels(node):
        name = operations.name_of(node)
        if name in ("_assert_scalar", "_check", "sym_not"):
            return labels(node.args[0])
        if name in ("le", "ge", "eq", "ne", "mod"):
            return {str(arg) for arg in node.args if type(arg) is int}
        return {name}

    def check(model, program):
        matched = 0
        for node in operations(program):
            place = origin(node)
            assert place and place.filename == __file__, node.format_node()
            assert place.annotation in (FIRST, SECOND), node.format_node()
            for names, text, annotation, module in model.expected:
                if labels(node) & set(names.split()):
                    matched += 1
                    assert text in place.source, node.format_node()
                    assert (place.annotation, place.module) == (annotation, module)
        assert matched

    return check


def split_in_two(program):
    gm = program.module(check_guards=False)
    later = set(list(gm.graph.nodes)[len(gm.graph.nodes) * 2 // 3 :])
    return split_module(gm, gm, lambda node: int(node in later), keep_original_order=True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_export_and_what_follows(model, strict, verify, reloaded):
    model = model()
    program = export(model, model.inputs(), strict=strict, **model.options)
    decomposed = program.run_decompositions()
    for result in (
        program,
        program.module(),
        decomposed,
        decomposed.module(),
        copy.deepcopy(program),
        torch.export.unflatten(program),
        reloaded(program),
        fx.Transformer(program.graph_module).transform(),
        export(program.module(), model.inputs(), **model.options),
        split_in_two(decomposed),
    ):
        verify(model, result)


@pytest.mark.parametrize("model", [ChecksInAnotherModule, Blocks])
def test_decomposing_a_loaded_program(model, verify, reloaded):
    model = model()
    verify(model, reloaded(export(model, model.inputs())).run_decompositions())


def test_draft_export(verify):
    model = ChecksInAnotherModule()
    verify(model, torch.export.draft_export(model, model.inputs()))


def test_constant_folding(verify):
    model = Layers()
    folded = split_const_subgraphs(export(model, model.inputs()).module(check_guards=False))
    folded.run_folding()
    verify(model, folded)


def compile_and_run(model, backend):
    torch._dynamo.reset()
    config = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(config):
        return torch.compile(model, backend=backend, fullgraph=True)(*model.inputs())


COMPILED = [ChecksInAnotherModule, ImpliedCheck, DataDependentSize, Branches, Blocks, Mutation]


@pytest.mark.parametrize("model", COMPILED)
def test_dynamo_and_aot_autograd(model, verify):
    model, seen = model(), []

    def forward_compiler(gm, inputs):
        seen.append(gm)
        return make_boxed_func(gm.forward)

    def backend(gm, inputs):
        verify(model, gm)
        aot = aot_autograd(fw_compiler=forward_compiler, keep_inference_input_mutations=True)
        return aot(gm, inputs)

    compile_and_run(model, backend)
    verify(model, *seen)


class Lowering(BaseException):
    """Ends a compilation before it needs a C++ compiler."""


def test_inductor_keeps_both_origins_of_a_fused_node(operations):
    from torch._inductor.graph import GraphLowering

    class Affine(Model):
        def forward(self, x, y):
            with annotate({"part": "first", "block": 1}):
                product = x.view(2, 3) @ x.view(3, 2)
            with annotate({"part": "second", "block": 1}):
                return product + x[:2]

    def stop(lowering, *args):
        raise Lowering(lowering.orig_gm)

    with (
        mock.patch.object(GraphLowering, "run", stop),
        torch._inductor.config.patch(force_disable_caches=True),
        pytest.raises(Lowering) as stopped,
    ):
        compile_and_run(Affine(), "inductor")
    (fused,) = map(origin, operations(stopped.value.args[0], "addmm"))
    assert "product + " in fused.source
    assert fused.annotation == {"block": 1}
    assert [other.annotation["part"] for other in fused.merged] == ["first"]


@pytest.mark.executorch
@pytest.mark.parametrize("model", [ChecksInAnotherModule, SizeArithmetic, Blocks, Layers])
def test_to_edge(model, verify):
    exir = pytest.importorskip("executorch.exir")
    model = model()
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    edge = exir.to_edge(export(model, model.inputs(), **model.options), compile_config=config)
    verify(model, edge.exported_program())


@pytest.mark.executorch
@pytest.mark.parametrize("training", [False, True])
def test_quantization(training, operations):
    xnnpack = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.head = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Linear(4, 4)

        def forward(self, x):
            with annotate(FIRST):
                x = self.norm(self.conv(x))
            with annotate(SECOND):
                return self.head(x)

    x = torch.randn(2, 2, 4, 4)
    config = xnnpack.get_symmetric_quantization_config(is_qat=training)
    prepare = pt2e.prepare_qat_pt2e if training else pt2e.prepare_pt2e
    gm = export(Net().train(training), (x,)).module()
    gm = prepare(gm, xnnpack.XNNPACKQuantizer().set_global(config))
    gm(x)
    gm = pt2e.convert_pt2e(gm)

    assert all(origin(node).filename == __file__ for node in operations(gm))
    for name, annotation in (("conv2d", FIRST), ("linear", SECOND)):
        (node,) = operations(gm, name)
        weight, (result,) = node.args[1], node.users
        assert [origin(n).annotation for n in (node, weight, result)] == [annotation] * 3
        assert origin(weight).inferred
    for place in map(origin, operations(gm)):
        assert ("self.head" in place.source) == (place.annotation == SECOND)
