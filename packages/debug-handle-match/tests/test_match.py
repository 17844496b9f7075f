import random

import pytest
import torch
from debug_handle_match import InputError, match


def paired(matching):
    return {(pair.aot, pair.runtime): pair.runtime_value for pair in matching.pairs}


def left(matching, side):
    return {entry.handles for entry in matching.unmatched if entry.side == side}


def test_an_event_pairs_with_the_output_it_ends_in_and_no_other():
    found = match({(2,): 20, (9,): 90}, {(2, 3): (30, 1), (8, 9): (91, 1)})
    assert found.pairs == [((9,), (8, 9), 90, 91)]
    assert (left(found, "runtime"), left(found, "aot")) == ({(2, 3)}, {(2,)})
    assert "ends in handle 3" in found.unmatched[0].reason


def test_one_aot_op_may_be_several_events():
    found = match({(1, 2, 3): 3}, {(3,): (30, 1), (1,): (10, 1), (2,): (20, 1)})
    assert paired(found) == {((1, 2, 3), (3,)): 30}
    assert left(found, "runtime") == {(1,), (2,)}


def test_overlapping_events_each_pair():
    found = match({(1,): 1, (2,): 2, (3,): 3}, {(2, 3): (30, 1), (1, 2): (20, 1)})
    assert paired(found) == {((2,), (1, 2)): 20, ((3,), (2, 3)): 30}


def test_a_delegate_logs_its_inputs_first_and_its_outputs_need_not_be_its_last_ops():
    x, a, b, c = torch.randn(4, 2, 3)
    found = match({(1,): a, (2,): b, (3,): c}, {(1, 2, 3): ([x, a * 1.01, -c], 2)})
    assert [pair.aot for pair in found.pairs] == [(1,), (3,)]
    assert found.pairs[1].runtime_value.equal(-c)


def test_outputs_are_told_by_shape_whatever_their_order_and_values():
    aot = {(1,): torch.ones(2), (2,): torch.ones(3), (3,): torch.ones(4)}
    found = match(aot, {(1, 2, 3): ([torch.zeros(4), torch.zeros(2)], 2)})
    assert {p.aot: len(p.runtime_value) for p in found.pairs} == {(3,): 4, (1,): 2}


def test_an_output_that_could_be_either_of_two_ops_is_not_guessed():
    a, b, c, wrong = torch.randn(4, 50)
    found = match({(1,): a, (2,): b, (3,): c}, {(1, 2, 3): ([wrong, c], 2)})
    assert [pair.aot for pair in found.pairs] == [(3,)]
    assert "1 of its 2 outputs" in found.unmatched[0].reason


def test_an_op_with_several_results_keeps_them_all():
    values, indices = torch.randn(4, 3).max(1)
    for logged in ([values, indices], [[values, indices]]):
        (pair,) = match({(1,): [values, indices]}, {(1,): (logged, 1)}).pairs
        assert pair.runtime_value == [values, indices]


def test_the_output_is_found_among_the_extra_results_of_a_kernel():
    out, mean = torch.randn(2, 8), torch.randn(2, 1)
    (pair,) = match({(1,): out}, {(1,): ([out, mean, mean], 1)}).pairs
    assert pair.runtime_value is out


@pytest.mark.parametrize("event", [(None, 1), ([], 1), ([1.0], 0), ([1.0], 2)])
def test_an_event_without_its_outputs_is_unmatched(event):
    found = match({(1,): 1.0}, {(1,): event, (): (1.0, 1)})
    assert not found.pairs
    assert left(found, "runtime") == {(1,), ()}


@pytest.mark.parametrize(
    ("aot", "runtime", "message"),
    [({1: 0}, {}, "keys of aot"), ({}, {1: (0, 1)}, "keys of runtime"), ({}, {(1,): 0}, "a pair")],
)
def test_other_shapes_are_refused(aot, runtime, message):
    with pytest.raises(InputError, match=message):
        match(aot, runtime)


def oracle(aot, runtime, truth):
    """Try every op against every output of every event, whose true handles are known."""
    return {
        (ours, theirs)
        for theirs in runtime
        for handle in truth[theirs]
        for ours in aot
        if ours[-1] == handle
    }


@pytest.mark.parametrize("seed", range(200))
def test_match_agrees_with_brute_force(seed):
    rng = random.Random(seed)
    handles = rng.sample(range(1000), rng.randint(1, 30))
    value = {handle: torch.randn(rng.choice([32, 48])) for handle in handles}
    aot, runtime, truth, rest = {}, {}, {}, handles
    while rest:  # Ops of one to three handles, of which a rewrite has lost some.
        cut = rng.choice([1, 1, 1, 2, 3])
        key, rest = tuple(rest[:cut]), rest[cut:]
        if rng.random() < 0.8:
            aot[key] = value[key[-1]]
    for _ in range(rng.randint(0, 12)):  # Events that overlap, skip handles and repeat them.
        start = rng.randrange(len(handles))
        run = [h for h in handles[start : start + rng.randint(1, 6)] if rng.random() < 0.9]
        key = tuple(h for h in run for _ in range(rng.choice([1, 1, 2])))
        if key:
            truth[key] = [h for h in run[:-1] if rng.random() < 0.3] + [run[-1]]
            outputs = [value[h] * 1.001 for h in truth[key]]
            runtime[key] = [torch.zeros(7)] * rng.randint(0, 2) + outputs, len(outputs)

    def shuffled(mapping):
        return dict(rng.sample(list(mapping.items()), len(mapping)))

    found, expected = match(shuffled(aot), shuffled(runtime)), oracle(aot, runtime, truth)
    assert sorted(paired(found)) == sorted(expected) and len(found.pairs) == len(expected)
    assert all(pair.runtime_value.equal(value[pair.aot[-1]] * 1.001) for pair in found.pairs)
    assert left(found, "aot") == aot.keys() - {ours for ours, _ in expected}
    whole = {key for key in runtime if sum(key == k for _, k in expected) == len(truth[key])}
    assert left(found, "runtime") == runtime.keys() - whole
    assert all(entry.reason for entry in found.unmatched)
