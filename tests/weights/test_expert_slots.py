"""The policy of the expert cache, with no model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specloom.engine.expert_streaming.slots import Slots


class Pool:
    """Slots, and what has really been written to each."""

    def __init__(self, count, layers):
        self.slots, self.held = Slots(count, layers), {}

    def visit(self, layer, recent, fail_at=None):
        """The experts that were read."""
        read, served = [], []

        def fill(missing):
            for expert, slot in missing.items():
                self.held[slot] = None
                if expert == fail_at:
                    raise KeyboardInterrupt
                self.held[slot] = layer, expert
                read.append(expert)

        for places in self.slots.passes(layer, recent, recent, fill):
            assert all(self.held[slot] == (layer, expert) for expert, slot in places.items())
            served += places
        assert served == sorted(recent) and len(set(read)) == len(read)
        assert set(self.held) <= set(range(self.slots.count))
        return read


EXPERT = st.integers(0, 9)


@given(
    st.integers(1, 30),
    st.lists(st.tuples(st.integers(0, 2), st.lists(EXPERT, unique=True), st.none() | EXPERT), max_size=30),
)
def test_each_expert_is_served_once_from_its_own_weights_whatever_failed_before(count, visits):
    pool = Pool(count, 3)
    for layer, recent, fail_at in visits:
        try:
            pool.visit(layer, recent, fail_at)
        except KeyboardInterrupt:
            assert pool.slots.find(layer, fail_at) is None


def test_the_least_recently_used_goes_first_whichever_layer_has_it():
    pool = Pool(3, 2)
    visits = [(0, 5), (1, 5), (0, 6), (0, 5), (0, 7), (0, 5), (0, 6), (1, 5)]
    assert [pool.visit(layer, [expert]) for layer, expert in visits] == [[5], [5], [6], [], [7], [], [], [5]]


@pytest.mark.parametrize(("count", "hits"), [(50, 10), (100, 20), (256, 64)])
def test_steps_that_need_every_expert_still_hit(count, hits):
    pool = Pool(count, 4)
    for _ in range(3):
        reads = [len(pool.visit(layer, list(range(64)))) for layer in range(4)]
    assert reads == [64 - hits] * 4


def test_a_long_step_leaves_what_its_last_tokens_used():
    pool, recent = Pool(9, 2), [17, 3, 11, *(expert for expert in range(20) if expert not in (17, 3, 11))]
    for layer in range(2):
        pool.visit(layer, recent)
    assert [pool.visit(layer, recent[:3]) for layer in range(2)] == [[], []]
