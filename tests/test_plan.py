import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from snugfit.core.seeds import permute
from snugfit.data.tokens.plan import BatchPlan, sample_rows


def epoch_order(plan, epoch):
    steps = range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch)
    return np.concatenate([plan.batch(step) for step in steps])


@given(st.integers(1, 3000), st.integers(0, 2**62))
def test_permute_is_one_to_one(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


@given(
    rows=st.integers(1, 300),
    batch_size=st.integers(8, 70),
    block_rows=st.integers(1, 9),
    spans=st.tuples(*[st.integers(1, 6)] * 3),
    epoch=st.integers(0, 3),
)
def test_each_row_comes_once_an_epoch(rows, batch_size, block_rows, spans, epoch):
    order = epoch_order(BatchPlan(rows, batch_size, 0, block_rows, *spans), epoch)
    assert sorted(order) == list(range(rows))
    # The batch size only cuts that order.
    whole = BatchPlan(rows, rows, 0, block_rows, *spans).batch(epoch)
    assert order.tolist() == whole.tolist()


def test_no_two_seeds_or_epochs_share_an_order():
    orders = {
        tuple(BatchPlan(50, 50, seed).batch(epoch)) for seed in range(5) for epoch in range(5)
    }
    assert len(orders) == 25


def test_a_huge_file_sorted_by_label_mixes_from_first_step_to_last_in_little_memory():
    plan = BatchPlan(rows=10**11 + 7, batch_size=256, seed=0)
    plan.batch(0)
    tracemalloc.start()
    for step in (0, 10**6, plan.steps_per_epoch - 2):
        labels = np.bincount(plan.batch(step) * 4 // plan.rows, minlength=4)
        assert labels.min() > 40
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000


def test_a_window_reads_whole_blocks():
    plan = BatchPlan(rows=100_000, batch_size=512, seed=0, block_rows=64, window_blocks=8)
    assert len(set(plan.batch(3) // 64)) == 8


def test_a_stretch_of_an_epoch_reads_only_its_pool_of_shards():
    plan = BatchPlan(64_000, 640, 0, block_rows=4, window_blocks=8, run_blocks=16, pool_runs=10)
    runs = set(plan.batch(7) // 64)
    assert len(runs) == 10
    assert np.bincount(np.array([*runs]) // 250, minlength=4).min() >= 2


def test_the_order_is_fixed_for_good():
    """A checkpoint holds only a step number, so a different order would break its resume."""
    assert BatchPlan(1000, 5, seed=0).batch(201).tolist() == [512, 217, 796, 722, 58]
    assert BatchPlan(10**7, 3, seed=1).batch(10**6).tolist() == [5780702, 7781133, 5020818]


def test_a_sample_is_spread_over_the_store():
    rows = sample_rows(10**9, 1000, seed=0)
    assert len(set(rows)) == 1000
    assert np.bincount(rows // 10**8).min() > 60
    assert sample_rows(3, 1000, seed=0).tolist() == [0, 1, 2]
