"""Which rows a run trains and is evaluated on: generated, or read from files. Imports no torch.

    python data.py FILE [key=value ...]     # each usable row as it was understood, as JSON

A step's rows follow from the seed and the step, so a checkpoint needs no loader state.
"""

import gc
import heapq
import itertools
import json
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

import cli
import puzzles
import readers
from config import Config, UserError, require
from readers import Notify
from rows import FIELDS, Row, Unusable, derive_seed, identity, known_columns, understand

DEFAULT_EVAL_SIZE = 256
HOLD_OUT_ONE_IN = 10  # at most

Fits = Callable[[Row], bool]


@dataclass
class Table:
    """Rows, each pickled in memory, where that takes a fraction of what dicts do."""

    packed: list[bytes | None] = field(default_factory=list)  # None: its prompt is too long
    identities: list[int] = field(default_factory=list)
    tasks: set[str] = field(default_factory=set)
    fingerprint: str = ""

    def add(self, rows: Sequence[Row], fitting: list[bool]) -> None:
        pairs = zip(rows, fitting, strict=True)
        self.packed += [pickle.dumps(row) if fits else None for row, fits in pairs]
        self.identities += map(identity, rows)
        self.tasks.update(row["task"] for row in rows)

    def choose(self, count: int) -> set[int]:
        """`count` problems, by their hashes. Length matters only if none of them would fit."""
        pairs = zip(self.packed, self.identities, strict=True)
        fitting = {problem for text, problem in pairs if text is not None}
        chosen = set(heapq.nsmallest(count, set(self.identities)))
        return chosen if chosen & fitting else set(heapq.nsmallest(count, fitting))

    def rows(self, wanted: Callable[[int], bool]) -> list[bytes]:
        pairs = zip(self.packed, self.identities, strict=True)
        return [text for text, problem in pairs if text is not None and wanted(problem)]


@dataclass
class Data:
    config: Config
    training: list[bytes] | None  # None: generated
    held_out: list[Row]
    tasks: set[str]
    avoid: set[int]  # the problems of data.eval, which the generator leaves out
    fingerprints: dict[str, str]  # of the files, which a resumed run must have again

    def training_row(self, step: int, index: int) -> Row:
        """Files are walked in epochs, each in a new order. Each refill round has its own walk."""
        config, prompts = self.config, self.config.rollout.prompts
        if self.training is None:
            return puzzles.training_row(config.data, config.seed, step, index, self.avoid)
        refill, index = divmod(index, prompts)
        epoch, position = divmod((step - 1) * prompts + index, len(self.training))
        order = shuffled(len(self.training), derive_seed("epoch", config.seed, refill, epoch))
        return pickle.loads(self.training[order[position]])


@lru_cache(maxsize=32)
def shuffled(count: int, seed: int) -> np.ndarray:
    # RandomState, because NumPy promises never to change its numbers.
    return np.random.RandomState(seed % 2**32).permutation(count).astype(np.int32)


def load(config: Config, fits: Fits, notify: Notify, evaluating: bool = True) -> Data:
    """`fits` says whether a prompt is short enough. Which rows are held out does not rest on it."""
    size, files = config.eval.size, config.data
    train = read_table(files.train, "train", config, fits, notify)
    test = read_table(files.eval, "test", config, fits, notify)
    chosen: set[int] = set()
    if files.eval:
        chosen = test.choose(size or len(test.identities))
        held_out = [pickle.loads(text) for text in test.rows(chosen.__contains__)]
        if shared := len(chosen.intersection(train.identities)):
            notify(f"warning: {shared:,} of {len(chosen):,} evaluation problems are in data.train")
        chosen = set()
    elif files.train:
        problems = set(train.identities)
        most = max(len(problems) // HOLD_OUT_ONE_IN, len(problems) > 1)
        chosen = train.choose(min(size or DEFAULT_EVAL_SIZE, most))
        held_out = [pickle.loads(text) for text in train.rows(chosen.__contains__)]
    else:
        held_out = puzzles.held_out_rows(files, (size or DEFAULT_EVAL_SIZE) * evaluating)
    require(
        held_out or not evaluating, "no row is left to evaluate on: set data.eval or eval.every=0"
    )

    fingerprints = {"data.train": train.fingerprint, "data.eval": test.fingerprint}
    if files.train:
        training = train.rows(lambda problem: problem not in chosen)
        require(training, "no row is left to train on, once some are held out: set data.eval")
        return Data(config, training, held_out, train.tasks | test.tasks, set(), fingerprints)
    generated = {files.task or "countdown"} if files.has_generator else set()
    return Data(config, None, held_out, test.tasks | generated, set(test.identities), fingerprints)


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """Each full collection walks the growing table, which would make a long read quadratic."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@rare_garbage_collection()
def read_table(sources: list[str], split: str, config: Config, fits: Fits, notify: Notify) -> Table:
    table = Table()
    for source in sources:
        long = []
        before, usable = len(table.packed), usable_rows(source, split, config, notify)
        # One job at a time over a batch is faster than all jobs on each row in turn.
        while batch := list(itertools.islice(usable, readers.ROWS_PER_BATCH)):
            places, rows = zip(*batch, strict=True)
            fitting = list(map(fits, rows))
            long += [place for place, ok in zip(places, fitting, strict=True) if not ok]
            table.add(rows, fitting)
        if long:
            notice = (
                f"{source}: skipped {len(long):,} row(s), such as {long[0]}: the prompt is over "
                "data.max_prompt_tokens, or leaves no room in the model for rollout.max_tokens"
            )
            require(len(long) < len(table.packed) - before, f"{notice}. No row is left")
            notify(notice)
    table.fingerprint = f"{len(table.packed):,} rows, hash {readers.digest(sources, split)}"
    return table


def usable_rows(
    source: str, split: str, config: Config, notify: Notify
) -> Iterator[tuple[str, Row]]:
    """Each row, with its place. The others are counted, with an example."""
    counts: Counter[bool] = Counter()  # by whether usable
    example = ""
    for record in readers.read(source, split, known_columns(config.data.columns), notify):
        try:
            row = understand(record, config)
        except Unusable as error:
            counts[False] += 1
            example = example or f"{record.place}: {error}"
            columns = list(record.columns)
        except UserError as error:
            raise UserError(f"{source}: {record.place}: {error}") from None
        else:
            counts[True] += 1
            yield record.place, row
    require(counts, f"{source} has no rows")
    if not counts[True]:
        raise UserError(
            f"{source} has no usable row. {example[0].upper()}{example[1:]}. Its columns are "
            f"{columns!r:.300}; name others with data.columns=[question=A,answer=B], or give your "
            "own grader as reward.function"
        )
    if counts[False]:
        notify(f"{source}: skipped {counts[False]:,} unusable row(s), such as {example}")


def main(args: list[str]) -> None:
    require(args and not args[0].startswith("-"), "usage: python data.py FILE [key=value ...]")
    config = cli.load_config([*args[1:], f"data.train={json.dumps(args[:1], ensure_ascii=False)}"])
    for _, row in usable_rows(args[0], "train", config, lambda text: print(text, file=sys.stderr)):
        keys = ["task", *FIELDS[row["task"]], "prompt"]
        if row["task"] == "custom":  # any column may be what the user's grader reads
            keys += row
        print(json.dumps({key: row[key] for key in keys if key in row}, default=str))


if __name__ == "__main__":
    with cli.plain_errors():
        try:
            main(sys.argv[1:])
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
