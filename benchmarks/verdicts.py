"""How often compare.py gives any verdict in a study whose groups are all equal.

    python benchmarks/verdicts.py [--studies 4000]

Each line has the rate in each of four worlds, which differ in where the luck lies.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import compare

# In logits: what a seed does to all groups; a seed to one; and a problem to one.
WORLDS = {
    "replies": (0, 0, 0),
    "seeds": (0.5, 0.5, 0),
    "problems": (0.3, 0, 2),
    "all": (0.5, 0.2, 1),
}


def simulated(
    rng: np.random.Generator,
    seeds: int,
    problems: int,
    world: str,
    gain: float = 0.0,
    groups: int = 2,
    repeats: int = 1,
) -> Iterator[np.ndarray]:
    """Each group's scores (seeds, problems). Without `gain`, they differ by chance alone.

    A score is the mean over a problem's repeats, as compare.py takes it.
    """
    shared, own, knack = WORLDS[world]
    common = rng.normal(-0.5, 1.5, problems) + rng.normal(0, shared, (seeds, 1))
    for lift in [0] + [gain] * (groups - 1):
        logits = common + lift + rng.normal(0, own, (seeds, 1)) + rng.normal(0, knack, problems)
        yield (rng.logistic(size=(repeats, *logits.shape)) < logits).mean(axis=0)


def false_verdicts(
    groups: int, seeds: int, problems: int, repeats: int, world: str, studies: int
) -> float:
    rng, count = np.random.default_rng([groups, seeds, problems, repeats]), 0
    for _ in range(studies):
        tables = simulated(rng, seeds, problems, world, groups=groups, repeats=repeats)
        first, *others = (
            {seed: dict(enumerate(row)) for seed, row in enumerate(table.tolist())}
            for table in tables
        )
        found = (compare.difference(first, other, groups) for other in others)
        count += any(own and not own["low"] <= 0 <= own["high"] for own in found)
    return count / studies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--studies", type=int, default=4000)
    studies = parser.parse_args().studies
    print("groups seeds problems repeats", *(f"{world:>8}" for world in WORLDS))
    shapes = [(30, 1), (500, 1), (30, 32)]
    for groups, seeds, (problems, repeats) in itertools.product([2, 5, 14], [3, 5], shapes):
        rates = (false_verdicts(groups, seeds, problems, repeats, w, studies) for w in WORLDS)
        cells = (f"{rate:8.1%}" for rate in rates)
        print(f"{groups:6} {seeds:5} {problems:8} {repeats:7}", *cells, flush=True)


if __name__ == "__main__":
    main()
