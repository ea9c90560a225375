"""Countdown puzzles and their prompts. Imports no torch.

There is no data set to store or to walk through: the puzzle at (seed, step, index) is drawn from
those three values. A hash of a puzzle's sorted numbers and target holds one in five out, so no
seed, order of the numbers or evaluation size can bring a held-out puzzle into training.
"""

import hashlib
import itertools
import random
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from config import DataConfig, UserError, require

Row = dict[str, Any]

HELD_OUT_ONE_IN = 5
MAX_DRAWS = 5000
QUESTION = (
    "Combine the numbers {numbers} into an expression that equals {target}. Use each number "
    "exactly once, and nothing else but + - * / and parentheses. Think it through first if that "
    "helps. Then write the expression in answer tags, like <answer>(7 - 2) * 3</answer>. Only "
    "your last answer counts."
)
DIALOGUE = f"A user sets a puzzle and an assistant solves it.\n\nUser: {QUESTION}\n\nAssistant:"
# A special token such as <|im_start|>, a Mistral or Gemma turn, or a line opened by "Assistant:".
CHAT_MARKUP = re.compile(
    r"<[|｜][^\s|｜]+[|｜]>|\[INST\]|<start_of_turn>|^Assistant:", re.MULTILINE
)


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that is the same on every machine and unrelated to that of other parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def training_row(config: DataConfig, seed: int, step: int, index: int) -> Row:
    rng = random.Random(derive_seed("puzzle", seed, step, index))
    row = draw_puzzle(config, rng, accept=lambda row: not is_held_out(row))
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
    rows: dict[object, Row] = {}
    while len(rows) < size:
        row = draw_puzzle(config, rng, lambda row: is_held_out(row) and identity(row) not in rows)
        if row is None:
            raise UserError(
                f"eval.size is {size}, but only {len(rows)} held-out puzzles were found: lower "
                "it, or widen the ranges of numbers and targets under data"
            )
        rows[identity(row)] = row
    return list(rows.values())


def draw_puzzle(
    config: DataConfig, rng: random.Random, accept: Callable[[Row], bool]
) -> Row | None:
    """Random numbers and one of the targets that they reach, redrawn until `accept` holds."""
    # Each count gets its turn whole: few numbers reach fewer targets, and would lose their share.
    for count in rng.sample(config.numbers, len(config.numbers)):
        for _ in range(MAX_DRAWS):
            nums = [rng.randint(config.min_number, config.max_number) for _ in range(count)]
            targets = possible_targets(config, nums)
            if targets and accept(row := {"nums": nums, "target": rng.choice(targets)}):
                return row
    return None


def possible_targets(config: DataConfig, nums: list[int]) -> list[int]:
    values = reachable(tuple(sorted(nums)), config.operators)
    return sorted(value for value in values if config.min_target <= value <= config.max_target)


def identity(row: Row) -> tuple[tuple[int, ...], int]:
    return tuple(sorted(row["nums"])), row["target"]


def is_held_out(row: Row) -> bool:
    return derive_seed(identity(row)) % HELD_OUT_ONE_IN == 0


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


def uses_chat_template(config: DataConfig, tokenizer: Any) -> bool:
    has_template = bool(tokenizer.chat_template)
    if config.chat_template == "auto":
        return has_template and not CHAT_MARKUP.search(config.prompt or QUESTION)
    require(
        has_template or config.chat_template == "off",
        "data.chat_template is on, but this model's tokenizer has no chat template",
    )
    return config.chat_template == "on"


def fill_in(template: str, row: Row) -> str:
    """Not str.format: other braces, as in \\boxed{}, are the user's text."""
    numbers = ", ".join(str(number) for number in row["nums"])
    return template.replace("{numbers}", numbers).replace("{target}", str(row["target"]))


def question(config: DataConfig, row: Row) -> str:
    """The puzzle as a user would put it, without any model's template."""
    return fill_in(config.prompt or QUESTION, row)


def build_prompt(config: DataConfig, tokenizer: Any, row: Row) -> tuple[str, list[int]]:
    """The prompt's text and its ids. This is the only place where a prompt is tokenised."""
    chat = uses_chat_template(config, tokenizer)
    text = fill_in(config.prompt or (QUESTION if chat else DIALOGUE), row)
    if chat:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(text, add_special_tokens=False)
    # Plain text gets a BOS if the tokenizer would add one, but never a second BOS or an EOS.
    bos = [tokenizer.bos_token_id]
    if not chat and ids[:1] != bos and tokenizer.encode("a")[:1] == bos:
        ids = bos + ids
    return text, ids
