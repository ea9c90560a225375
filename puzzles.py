"""Generated puzzles: countdown and multiplication. Imports no torch.

There is no data set to store or to walk through: the puzzle at (seed, step, index) is drawn from
those three values. A hash of a puzzle's sorted numbers holds one in five out, so no seed, order of
the numbers or evaluation size can bring a held-out puzzle into training.
"""

import itertools
import random
from collections.abc import Callable, Container
from functools import lru_cache

from config import DataConfig, UserError
from rows import Row, derive_seed, identity

HELD_OUT_ONE_IN = 5
MAX_DRAWS = 5000

Accept = Callable[[Row], bool]


def training_row(
    config: DataConfig, seed: int, step: int, index: int, avoid: Container[int] = ()
) -> Row:
    """A puzzle that is not held out, and whose identity is not in `avoid`."""
    rng = random.Random(derive_seed("puzzle", seed, step, index))
    row = draw(config, rng, lambda row: not is_held_out(row) and identity(row) not in avoid)
    if row is None:
        raise UserError(
            f"found no training puzzle in {MAX_DRAWS} draws: with data.operators="
            f"{config.operators}, numbers from {config.min_number} to {config.max_number} hardly "
            f"ever reach a target from {config.min_target} to {config.max_target}"
        )
    return row


def held_out_rows(config: DataConfig, size: int) -> list[Row]:
    """`size` different puzzles, the same for every run with these `data` settings."""
    rng = random.Random(derive_seed("held out"))
    rows: dict[int, Row] = {}
    while len(rows) < size:
        row = draw(config, rng, lambda row: is_held_out(row) and identity(row) not in rows)
        if row is None:
            raise UserError(
                f"eval.size is {size}, but only {len(rows)} held-out puzzles were found: lower "
                "it, or widen the ranges under data"
            )
        rows[identity(row)] = row
    return list(rows.values())


def is_held_out(row: Row) -> bool:
    return identity(row) % HELD_OUT_ONE_IN == 0


def draw(config: DataConfig, rng: random.Random, accept: Accept) -> Row | None:
    generate = draw_product if config.task == "multiply" else draw_countdown
    return generate(config, rng, accept)


def longest(config: DataConfig) -> Row:
    if config.task == "multiply":
        return product_row(10**config.digits - 1, 10**config.digits - 1)
    return countdown_row([config.max_number] * max(config.numbers), config.max_target)


def draw_product(config: DataConfig, rng: random.Random, accept: Accept) -> Row | None:
    for _ in range(MAX_DRAWS):
        a, b = (rng.randrange(10 ** (config.digits - 1), 10**config.digits) for _ in range(2))
        if accept(row := product_row(a, b)):
            return row
    return None


def product_row(a: int, b: int) -> Row:
    return {"task": "multiply", "question": f"What is {a} * {b}?", "answer": str(a * b)}


def draw_countdown(config: DataConfig, rng: random.Random, accept: Accept) -> Row | None:
    """Random numbers and one of the targets that they reach, redrawn until `accept` holds."""
    # Each count gets its turn whole: few numbers reach fewer targets, and would lose their share.
    for count in rng.sample(config.numbers, len(config.numbers)):
        for _ in range(MAX_DRAWS):
            nums = [rng.randint(config.min_number, config.max_number) for _ in range(count)]
            targets = possible_targets(config, nums)
            if targets and accept(row := countdown_row(nums, rng.choice(targets))):
                return row
    return None


def countdown_row(nums: list[int], target: int) -> Row:
    return {"task": "countdown", "nums": nums, "target": target}


def possible_targets(config: DataConfig, nums: list[int]) -> list[int]:
    values = reachable(tuple(sorted(nums)), config.operators)
    return sorted(value for value in values if config.min_target <= value <= config.max_target)


@lru_cache(maxsize=2048)
def reachable(nums: tuple[int, ...], operators: str) -> set[int]:
    """The values of all expressions that use each of `nums` once and whose divisions are exact."""
    if len(nums) == 1:
        return set(nums)
    values: set[int] = set()
    for subset in range(1, 2 ** len(nums) - 1):
        left = tuple(n for i, n in enumerate(nums) if subset >> i & 1)
        right = tuple(n for i, n in enumerate(nums) if not subset >> i & 1)
        pairs = list(itertools.product(reachable(left, operators), reachable(right, operators)))
        if "+" in operators:
            values.update(a + b for a, b in pairs)
        if "-" in operators:
            values.update(a - b for a, b in pairs if a >= b)
        if "*" in operators:
            values.update(a * b for a, b in pairs)
        if "/" in operators:
            values.update(a // b for a, b in pairs if b and a % b == 0)
    return values
