"""CUDA graphs that the user captures, replayed inside `deferred()`. PYTEST_DONT_REWRITE"""

import pytest
import torch
from inductor_device_assert import DeviceAssertionError, check, deferred
from torch import nn
from torch._inductor.compile_fx import compile_fx


def captured(function, warm_up=lambda function: function()):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        warm_up(function), warm_up(function)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = function()
    return graph, result


def inside_a_block(function):
    with deferred():
        function()


def replay(graph, times=1):
    with deferred():
        torch.cuda._sleep(10**7)
        for _ in range(times):
            graph.replay()


def lookup(w, ids, count):
    check(ids < 8, "bad id {id}", id=ids)
    count.add_(1)
    return w[ids]


WAYS = {
    "inductor": {},
    "inductor_checked": {"backend": "inductor_checked"},
    "a backend that calls Inductor": {"backend": lambda gm, inputs: compile_fx(gm, inputs)},
    "cpp_wrapper": {"options": {"cpp_wrapper": True}},
}


def arguments(gpu):
    return torch.arange(8.0, device=gpu), torch.tensor([1, 5], device=gpu), torch.zeros(1).to(gpu)


@pytest.mark.parametrize("way", WAYS)
def test_a_replay_raises_and_the_graph_stays_usable(gpu, way):
    compiled, (w, ids, count) = torch.compile(lookup, **WAYS[way]), arguments(gpu)
    graph, result = captured(lambda: compiled(w, ids, count))
    count.zero_()
    for bad in (0, 1):
        ids[bad] = 10**9
        with pytest.raises(DeviceAssertionError, match="bad id 1000000000") as raised:
            replay(graph, 3)
        assert (raised.value.index, raised.value.filename) == ((bad,), __file__)
        ids[bad] = 2
        replay(graph)
        graph.replay()
        assert result.tolist() == ids.tolist()
    assert count.item() == 4


def test_a_replay_does_not_wait_and_honours_an_earlier_failure(gpu):
    compiled, (w, ids, count) = torch.compile(lookup), arguments(gpu)
    graph, _ = captured(lambda: compiled(w, ids, count))
    bad = ids + 8
    replay(graph)
    compiled(w, ids, count)
    count.zero_()
    with pytest.raises(DeviceAssertionError, match="bad id 9"), deferred():
        torch.cuda._sleep(10**9)
        graph.replay()
        compiled(w, bad, count)
        graph.replay()
        is_busy = not torch.cuda.current_stream().query()
    assert is_busy and count.item() == 1


def test_several_graphs_and_calls_in_one_capture(gpu):
    @torch.compile
    def layer(x, name):
        assert (x < 9).all(), f"{name} got {x.max().item():.0f}"
        return x * 2

    store, x, last = torch.compile(torch.Tensor.copy_), *torch.ones(2, 1, 4, device=gpu)
    last = last.clone()
    graph, _ = captured(lambda: store(last, layer(layer(x, "a"), "b")), inside_a_block)
    for value, message in [(5, "b got 10"), (20, "a got 20")] * 2:
        x.fill_(2)
        replay(graph, 2)
        x.fill_(value)
        with pytest.raises(DeviceAssertionError, match=message):
            replay(graph, 2)
        assert last.unique().tolist() == [8]


@pytest.mark.parametrize("warm_up", [inside_a_block, lambda function: function()])
def test_an_index_after_a_graph_break(gpu, warm_up):
    @torch.compile
    def program(w, ids):
        assert (ids < 8).all(), "bad id"
        ids = ids + 0
        torch._dynamo.graph_break()
        return w[ids]

    w, ids, _ = arguments(gpu)
    graph, result = captured(lambda: program(w, ids), warm_up)
    ids[1] = 10**9
    with pytest.raises(DeviceAssertionError, match="bad id"):
        replay(graph)
    ids[1] = 3
    replay(graph)
    assert result.tolist() == [1, 3]


def test_each_thread_hears_of_its_own_graphs_failure(gpu, in_threads):
    compiled = torch.compile(lookup)
    inputs = [arguments(gpu) for _ in range(4)]
    graphs = [captured(lambda args=args: compiled(*args))[0] for args in inputs]
    for number, (_, ids, count) in enumerate(inputs):
        ids += 8 * (number % 2)
        count.zero_()
    torch.cuda.synchronize()

    def caller(number):
        failures = 0
        for _ in range(100):
            try:
                with torch.cuda.stream(torch.cuda.Stream()), deferred():
                    graphs[number].replay()
            except DeviceAssertionError:
                failures += 1
        return failures, inputs[number][2].item()

    assert in_threads(caller, 4) == [(0, 100), (100, 0)] * 2


def training_step(gpu, **options):
    model, x = nn.Linear(4, 4).to(gpu), torch.ones(2, 4, device=gpu)
    compiled = torch.compile(model, backend="inductor_checked")
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True, **options)

    def step():
        optimizer.zero_grad()
        compiled(x).sum().backward()
        optimizer.step()

    return step, x, model, optimizer


def test_a_whole_training_step_with_a_fused_optimizer(gpu):
    step, x, model, optimizer = training_step(gpu, fused=True)
    graph, _ = captured(step)
    replay(graph, 2)
    before = model.weight.clone()
    x[1, 2] = torch.nan
    with pytest.raises(DeviceAssertionError, match="NaN"):
        replay(graph, 3)
    assert torch.equal(model.weight, before)
    x.fill_(1)
    replay(graph)
    assert optimizer.state[model.weight]["step"] == 5 and model.weight.isfinite().all()


def test_an_optimizer_that_comes_before_the_failing_check_stops_with_the_next_replay(gpu):
    (first, _, model, optimizer), (second, x, *_) = (training_step(gpu, fused=True) for _ in "ab")
    graph, _ = captured(lambda: (first(), second()))
    x.fill_(torch.nan)
    with pytest.raises(DeviceAssertionError):
        replay(graph, 4)
    assert optimizer.state[model.weight]["step"] == 3
    x.fill_(1)
    graph.replay()
    assert optimizer.state[model.weight]["step"] == 4


def test_a_block_inside_a_capture_inside_a_block(gpu):
    compiled, (w, ids, count) = deferred()(torch.compile(lookup)), arguments(gpu)
    with deferred():
        graph, result = captured(lambda: compiled(w, ids, count))
        graph.replay()
    assert result.tolist() == [1, 5]


@pytest.mark.parametrize("with_group", [False, True])
def test_an_optimizer_in_a_graph_of_its_own(gpu, one_rank, with_group):
    group = one_rank("nccl") if with_group else None
    step, _, model, optimizer = training_step(gpu)
    step()
    graph, _ = captured(optimizer.step)
    compiled, before = torch.compile(lookup), model.weight.clone()
    w, ids, count = arguments(gpu)
    compiled(w, ids, count)
    with pytest.raises(DeviceAssertionError, match="bad id"), deferred(group=group):
        torch.cuda._sleep(10**8)
        compiled(w, ids + 8, count)
        graph.replay()
    assert torch.equal(model.weight, before)


def test_a_write_that_cannot_be_skipped_is_preceded_by_a_trap(gpu, python):
    script = """
        import torch
        from inductor_device_assert import deferred

        @torch.compile
        def positive(x):
            assert (x > 0).all(), "not positive"
            return x * 2

        x, total = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
        add = torch.compile(lambda y: total.add_(y))
        add(positive(x))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            add(positive(x))
        with deferred():
            graph.replay()
        print(total.sum().item(), flush=True)
        x.neg_()
        with deferred():
            graph.replay()
    """
    done = python(script, ok=False)
    assert done.stdout.startswith("16.0")
    assert "call it once inside deferred()" in done.stderr
    assert "not positive at " in done.stdout + done.stderr
