"""data.curriculum: draw rows by their recent pass rate.

A group that is all right or all wrong teaches nothing. So a row's chance follows p (1 - p), the
variance of its verdicts, times 1 - p, what is left to gain. A floor brings the solved and the
hopeless back now and then.

The rates are part of Learner.state, and the draws follow from them, the seed and the step. So
the run is the same on any ranks, with lag and across a resume.
"""

import base64
import statistics
from functools import lru_cache
from typing import Any

import numpy as np

import distributed
from config import derive_seed
from data import Data
from reading.rows import Row

Group = list[Any]  # of the episodes of episodes.py, which imports this file

RATES = "pass_rates"  # in the state: as text, which costs nothing to copy for each batch in flight
PLACE = "curriculum_place"  # a row's key: its place in Data.training
NEWEST = 0.75  # the weight of a row's newest group in its rate
FIRST = 0.9  # and of its first, beside a rate of 1/2: one failed group makes no row hopeless
FLOOR = 0.005  # the chance of a solved or hopeless row, over that of a new or half-solved one
SETTLED = 0.05  # a rate this near to 0 or 1 is logged as hopeless or solved


def rates_in(text: str, rows: int) -> np.ndarray:
    """(rows,), with NaN for a row that has not been tried."""
    if not text:
        return np.full(rows, np.nan)
    return np.frombuffer(base64.b64decode(text), "<f2").astype(float)


@lru_cache(maxsize=1)  # a step's rows are asked for one by one
def queues(text: str, pools: tuple[range, ...], seed: int) -> dict[range, np.ndarray]:
    """Each pool's rows, drawn by their chances without replacement (Efraimidis and Spirakis)."""
    rates = np.nan_to_num(rates_in(text, pools[-1].stop), nan=0.5)
    chances = np.maximum(8 * rates * (1 - rates) ** 2, FLOOR)
    waits = np.random.RandomState(seed % 2**32).standard_exponential(len(rates)) / chances
    return {pool: pool.start + waits[pool.start : pool.stop].argsort() for pool in pools}


def choose_row(dataset: Data, step: int, index: int, state: dict[str, Any]) -> Row:
    refill, index = divmod(index, dataset.config.rollout.prompts)
    seed = derive_seed("curriculum", dataset.config.seed, step, refill)
    pool, _, turn = dataset.draw(step, index)
    queue = queues(state.get(RATES, ""), dataset.pools, seed)[pool]
    place = int(queue[turn % len(queue)])
    return dataset.row_at(place) | {PLACE: place}


def pass_rate(group: Group) -> float:
    """Without verdicts, a group counts as half solved if its rewards differ, and else as failed."""
    scores = [episode.score for episode in group if episode.score.applies]
    if scores and all(score.correct is not None for score in scores):
        return statistics.fmean(bool(score.correct) for score in scores)
    return 0.5 if len({score.reward for score in scores}) > 1 else 0.0


def update(state: dict[str, Any], drawn: list[Group], dataset: Data) -> dict[str, float]:
    """Take in a step's groups from all ranks. Returns metrics."""
    rates = rates_in(state.get(RATES, ""), dataset.pools[-1].stop)
    mine = [(group[0].index, group[0].row[PLACE], pass_rate(group)) for group in drawn]
    for _, place, rate in sorted(distributed.gather(mine)):
        weight, before = (FIRST, 0.5) if np.isnan(rates[place]) else (NEWEST, rates[place])
        rates[place] = weight * rate + (1 - weight) * before
    state[RATES] = base64.b64encode(rates.astype("<f2").tobytes()).decode()
    kinds = {"untried": np.isnan(rates), "hopeless": rates < SETTLED, "solved": rates > 1 - SETTLED}
    return {f"curriculum/{name}": float(rows.mean()) for name, rows in kinds.items()}
