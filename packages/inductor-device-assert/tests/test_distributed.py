"""Two gloo processes on loopback, and NCCL alone. PYTEST_DONT_REWRITE"""

import json

import pytest
import torch
import torch.distributed as dist
from inductor_device_assert import deferred

SCRIPT = """
import datetime, json, sys
from functools import partial
import torch, torch.distributed as dist
from inductor_device_assert import check, checked, deferred
from inductor_device_assert._checked import world
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 4), nn.Linear(4, 2)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, ids):
        y = self.head(self.embed(ids))
        self.seen += y.detach().sum()
        return y.sum()


def outcome(function):
    try:
        function()
    except Exception as error:
        return [type(error).__name__, str(error), vars(error).get("rank"), vars(error).get("index")]


def train(wrap, rank):
    torch.manual_seed(0)
    model = wrap(Net())
    compiled = torch.compile(model, backend="inductor_checked")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def state():
        return [getattr(p, "_local_tensor", p).tolist() for p in model.parameters()]

    def steps(*last_ids):
        with deferred(group=dist.group.WORLD):
            for last in last_ids:
                compiled(torch.tensor([1, last])).backward()
                optimizer.step()
                optimizer.zero_grad()

    clean, before = outcome(lambda: steps(2, 3)), state()
    failed, intact = outcome(lambda: steps(99 if rank else 2, 3)), state() == before
    optimizer.zero_grad()
    return clean, failed, intact, outcome(lambda: steps(2))


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, ids):
        assert (ids < 8).all(), "bad id"
        torch._dynamo.graph_break()
        return self.head(self.norm(self.embed(ids))).square().mean()


def skips(wrap, rank, options):
    '''Whether 200 steps with 20 bad batches, each on one rank, end as the 180 good ones do.'''
    batches = torch.randint(8, (200, 6), generator=torch.Generator().manual_seed(rank))
    batches[10 * rank :: 20, 3] = 99

    def run(numbers):
        torch.manual_seed(0)
        model, failures = wrap(Normed()), 0
        compiled, optimizer = torch.compile(model), torch.optim.AdamW(model.parameters(), **options)
        for number in numbers:
            optimizer.zero_grad()
            try:
                with deferred(group=dist.group.WORLD):
                    compiled(batches[number]).backward()
                    optimizer.step()
            except AssertionError as error:
                failures += (str(error), error.rank) == ("bad id", number // 10 % 2)
        states = (t for state in optimizer.state.values() for t in state.values())
        tensors = *model.parameters(), *states
        return failures, [getattr(t, "_local_tensor", t).tolist() for t in tensors]

    (none, want), (failures, got) = run([n for n in range(200) if n % 10]), run(range(200))
    return none, failures, got == want


def in_checked(wrap, rank, compile):
    torch.manual_seed(0)
    model, errors = wrap(Net()), []
    optimizer, function = torch.optim.SGD(model.parameters(), 0.1), compile(model)
    with checked(model, on_failure=errors.append):
        for step in range(5):
            loss = function(torch.tensor([1, 99 if (step, rank) == (1, 1) else 2 + rank]))
            (loss * (torch.nan if (step, rank) == (3, 1) else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    first = [[e.step, e.index, e.module] for e in errors[:1]]
    return first, len(errors), [w.tolist() for w in weights]


def uneven(rank):
    '''Rank 0 runs out of inputs, and at times works alone.'''
    world.PATIENCE, errors = 1, []

    def steps(model, last_ids):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for last in last_ids:
            model(torch.tensor([1, last])).backward()
            optimizer.step()
            optimizer.zero_grad()

    if rank == 0:
        with checked(on_failure=errors.append):
            steps(Net(), [2, 98, 3])
    model = nn.parallel.DistributedDataParallel(Net())
    with checked(on_failure=errors.append):
        with model.join():
            steps(model, [2, 3, 4, 99, 5] if rank else [97, 2])
        if rank == 0:
            steps(Net(), [96, 2])
        dist.barrier()
        world.PATIENCE = 200
        steps(Net(), [2, 95 if rank else 2])
    return [e.values["index"] for e in errors], model.module.head.weight.tolist()


def other_joins(rank):
    errors, model = [], nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    plain = torch.optim.SGD(model.parameters(), 0.1)
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)

    def steps(optimizer, values):
        for value in values:
            model(torch.full((2,), value)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    with checked(on_failure=errors.append):
        with model.join():
            steps(plain, [1.0] * rank)
        steps(plain, [torch.nan if rank else 1.0])
        if rank == 0:  # This calls no module.
            world.PATIENCE, temperature = 1, nn.Parameter(torch.ones(()))
            temperature.backward()
            torch.optim.SGD([temperature]).step()
        dist.barrier()
        world.PATIENCE = 200
        with Join([model, zero]):
            steps(zero, [1.0] * (1 + 2 * rank))
    with model.join(), checked():
        steps(plain, [1.0] * (1 + 2 * rank))
    return len(errors), model.module.weight.tolist()


def nan_in_a_sharded_models_input(mesh):
    model = fully_shard(nn.Linear(2, 2), mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with checked():
        model(torch.tensor([1, torch.nan if dist.get_rank() else 1.0])).sum().backward()
        optimizer.step()


def sharded(rank, mesh):
    @torch.compile(fullgraph=True)
    def program(x, total):
        assert (x > 0).all(), "not positive"
        check(x < 9, "{x} is too large", x=x)
        total.add_(x.sum().full_tensor())

    def run(last):
        x = distribute_tensor(torch.tensor([1.0, 2, 3, last]), mesh, [Shard(0)])
        total = torch.zeros(())

        def block():
            with deferred(group=mesh.get_group()):
                program(x, total)
        return outcome(block), total.item()

    return run(4), run(-4), run(10)


def collectives(rank):
    @torch.compile(fullgraph=True)
    def program(x):
        if (x < 0).any():
            raise ValueError(f"rank {rank} has {x.min()}")

    def block(value):
        with deferred(group=dist.group.WORLD):
            for _ in range(3):
                program(torch.tensor([value]))

    block(1)
    with torch.profiler.profile() as profile:
        block(1)
    count = sum(event.name.startswith("c10d::") for event in profile.events())
    return count, outcome(lambda: block(-1 - rank)), outcome(lambda: program(torch.tensor([-rank])))


def main(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    results = {
        "ddp": train(nn.parallel.DistributedDataParallel, rank),
        "fsdp": train(lambda net: fully_shard(net, mesh=mesh), rank),
        "skips": [
            skips(wrap, rank, options)
            for wrap in [nn.parallel.DistributedDataParallel, partial(fully_shard, mesh=mesh)]
            for options in [{"foreach": True}, {"fused": True}]
        ],
        "checked": [
            in_checked(wrap, rank, compile)
            for wrap in [nn.parallel.DistributedDataParallel, partial(fully_shard, mesh=mesh)]
            for compile in [lambda model: model, torch.compile]
        ],
        "uneven": uneven(rank),
        "joins": other_joins(rank),
        "input": outcome(partial(nan_in_a_sharded_models_input, mesh)),
        "dtensor": sharded(rank, mesh),
        "plain": collectives(rank),
    }
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(results, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
"""


@pytest.mark.thorough
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_every_rank_raises_the_same_error_and_none_hangs(python, tmp_path):
    python(SCRIPT, tmp_path, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    ours = "DeviceAssertionError"
    bad_id = [ours, "index 99 is out of range for embedding, whose size is 8", 1, [1]]
    for results in ranks:
        assert results["ddp"] == results["fsdp"] == [None, bad_id, True, None]
        assert results["skips"] == [[0, 20, True]] * 4
        passed, negative, large = (error for error, _ in results["dtensor"])
        assert (passed, negative[:2]) == (None, [ours, "not positive"])
        assert large == [ours, "10.0 is too large", 1, [1]]
        assert results["plain"][:2] == [1, ["ValueError", "rank 0 has -1", 0, [0]]]
    assert ranks[0]["checked"] == ranks[1]["checked"]
    for first, count, weights in ranks[0]["checked"]:
        assert (first, count) == ([[1, [1], "embed"]], 2)
        assert all(torch.tensor(weight).isfinite().all() for weight in weights)
    assert [results["uneven"][0] for results in ranks] == [[98, 97, 96, 95], [97, 99, 95]]
    assert ranks[0]["uneven"][1] == ranks[1]["uneven"][1]
    assert ranks[0]["joins"] == ranks[1]["joins"] and ranks[0]["joins"][0] == 1
    assert ranks[0]["input"] == ranks[1]["input"] == [ours, "input `input` holds a NaN", 1, [1]]
    assert ranks[0]["dtensor"][1][0] == ranks[1]["dtensor"][1][0]
    assert [total for _, total in ranks[1]["dtensor"]] == [10, 0, 0]
    assert [results["plain"][2] for results in ranks] == [
        None,
        ["ValueError", "rank 1 has -1", 1, [0]],
    ]


def test_nccl_on_one_gpu(gpu, tmp_path):
    @torch.compile(fullgraph=True)
    def update(weight, gradient, name):
        assert gradient.isfinite().all(), f"bad {name}"
        weight.sub_(gradient)

    def block(*values):
        with deferred(group=dist.group.WORLD):
            for step, value in enumerate(values):
                update(weight, torch.full_like(weight, value), f"step {step}")
                steps.append(step)

    weight, steps = torch.zeros(9, device=gpu), []
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        block(1)
        with pytest.raises(AssertionError, match="bad step 1") as raised:
            block(1, torch.nan, 1)
    finally:
        dist.destroy_process_group()
    assert (raised.value.rank, steps, weight[0].item()) == (0, [0, 0, 1, 2], -2)


ON_THE_DEVICE = """
import json, sys, torch, torch.distributed as dist
from inductor_device_assert import deferred
from inductor_device_assert._runtime import ranks


@torch.compile
def loss(model, x):
    assert x.isfinite().all(), "bad batch"
    return model(x).square().sum()


def main(rank, folder):
    ranks.agrees_on = lambda group, device: True  # NCCL can't have two ranks on one GPU.
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
    optimizer, outcomes = torch.optim.AdamW(model.parameters(), fused=True), []
    for steps in (5, 40):
        try:
            with deferred(group=dist.group.WORLD):
                for step in range(steps):
                    optimizer.zero_grad()
                    loss(model, x / 0 if (rank, step) == (1, 3) else x).backward()
                    optimizer.step()
        except AssertionError as error:
            outcomes.append([step, error.rank, optimizer.state[model.weight]["step"].item()])
    json.dump([outcomes, model.weight.tolist()], open(f"{folder}/{rank}.json", "w"))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
"""


def test_ranks_that_agree_on_the_device_skip_and_raise_at_the_same_steps(gpu, python, tmp_path):
    python(ON_THE_DEVICE, tmp_path, GLOO_SOCKET_IFNAME="lo")
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second and first[0] == [[4, 1, 3], [19, 1, 6]]


def test_a_group_must_be_a_process_group():
    with pytest.raises(TypeError, match="takes a ProcessGroup"), deferred(group=True):
        pass
