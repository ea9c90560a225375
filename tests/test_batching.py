from hypothesis import given, settings
from hypothesis import strategies as st

from batching import pack


def cost(group):
    return 3 + sum(group)  # a prompt of 3 tokens, paid again by each piece


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=6)), st.integers(1, 40))
def test_batches_keep_everything_in_order_and_within_the_budget(groups, budget):
    batches = pack(groups, budget, cost)
    pieces = [piece for batch in batches for piece in batch]
    assert [x for piece in pieces for x in piece] == [x for group in groups for x in group]
    assert all(group in pieces for group in groups if cost(group) <= budget)
    for batch in batches:
        assert sum(map(cost, batch)) <= budget or [len(piece) for piece in batch] == [1]


def test_batches_are_filled():
    assert pack([[1, 2], [3], [4, 5, 6, 7]], budget=3) == [[[1, 2], [3]], [[4, 5, 6]], [[7]]]
