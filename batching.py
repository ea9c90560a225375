"""Cut groups into batches under a budget, for decoding and for training."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def pack(
    groups: Sequence[list[T]], budget: float, cost: Callable[[list[T]], int] = len
) -> list[list[list[T]]]:
    """Batches of groups, in order, whose costs add up to `budget` at most.

    Only a group that is over the budget by itself is split. One item always makes a batch.
    """
    batches: list[list[list[T]]] = []
    spent = 0
    for group in groups:
        for piece in split(group, budget, cost):
            if not batches or spent + cost(piece) > budget:
                batches.append([])
                spent = 0
            batches[-1].append(piece)
            spent += cost(piece)
    return batches


def split(group: list[T], budget: float, cost: Callable[[list[T]], int]) -> list[list[T]]:
    if cost(group) <= budget:
        return [group]
    pieces = [group[:1]]
    for item in group[1:]:
        if cost([*pieces[-1], item]) <= budget:
            pieces[-1].append(item)
        else:
            pieces.append([item])
    return pieces
