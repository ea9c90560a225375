import itertools
import re
from collections import Counter
from fractions import Fraction

import pytest

import puzzles
from config import DataConfig, UserError
from puzzles import countdown_row
from reward import OPERATIONS


def solvable(values, target, operators):
    """Brute force, by another method than the generator's."""
    if len(values) == 1:
        return values[0] == target
    return any(
        solvable([OPERATIONS[operator](a, b), *rest], target, operators)
        for a, b, *rest in set(itertools.permutations(values))
        for operator in operators
        if operator != "/" or b
    )


def training_rows(config, count, seed=0, step=1):
    return [puzzles.training_row(config, seed, step, index) for index in range(count)]


@pytest.mark.parametrize("operators", ["+-*/", "+-", "*/"])
def test_puzzles_are_solvable_and_in_tinyzeros_ranges(operators):
    config = DataConfig(operators=operators)
    for row in training_rows(config, 25) + puzzles.held_out_rows(config, 10):
        assert len(row["nums"]) in (3, 4)
        assert all(1 <= number <= 99 for number in row["nums"])
        assert 10 <= row["target"] <= 100
        assert solvable([Fraction(n) for n in row["nums"]], row["target"], operators)


def test_three_and_four_numbers_are_equally_common():
    counts = Counter(len(row["nums"]) for row in training_rows(DataConfig(), 600))
    assert 260 < counts[3] < 340


def test_no_seed_or_order_brings_a_held_out_puzzle_into_training():
    config = DataConfig(numbers=[3], max_number=6, min_target=1, operators="+-")
    held_out = [(tuple(sorted(r["nums"])), r["target"]) for r in puzzles.held_out_rows(config, 25)]
    rows = [row for seed in range(3) for row in training_rows(config, 700, seed)]
    trained = {(tuple(sorted(row["nums"])), row["target"]) for row in rows}
    assert len(set(held_out)) == 25
    assert len(trained) > 100  # most of the others
    assert not trained & set(held_out)


def test_puzzles_follow_from_seed_step_and_index():
    config = DataConfig()
    keys = list(itertools.product(range(3), repeat=3))
    rows = [puzzles.training_row(config, *key) for key in keys]
    assert len({str(row) for row in rows}) == len(keys)
    assert rows[::-1] == [puzzles.training_row(config, *key) for key in reversed(keys)]


def test_the_split_is_the_same_in_every_release():
    """Otherwise an old model would be scored on puzzles that it was trained on."""
    held_out = [t for t in range(1, 30) if puzzles.is_held_out(countdown_row([9, 2, 4], t))]
    assert held_out == [4, 5, 7, 18, 21, 26, 27]


def test_impossible_settings_are_named():
    with pytest.raises(UserError, match="no training puzzle"):
        puzzles.training_row(DataConfig(max_number=2, operators="+"), 0, 1, 0)
    with pytest.raises(UserError, match=r"eval\.size is 50, but only \d+"):
        puzzles.held_out_rows(DataConfig(numbers=[2], max_number=4, min_target=1), 50)


@pytest.mark.parametrize("digits", [1, 2, 30])
def test_products_are_right_and_a_held_out_one_is_never_trained_on_reversed(digits):
    config = DataConfig(task="multiply", digits=digits)

    def factors(rows):
        found = [sorted(map(int, re.findall(r"\d+", row["question"]))) for row in rows]
        assert [str(a * b) for a, b in found] == [row["answer"] for row in rows]
        assert {len(str(factor)) for pair in found for factor in pair} == {digits}
        return set(map(tuple, found))

    held_out = factors(puzzles.held_out_rows(config, 4))
    assert len(held_out) == 4
    assert not held_out & factors(training_rows(config, 500))
