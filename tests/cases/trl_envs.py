"""Environments as TRL's users write them for `environment_factory`."""

import asyncio
import functools
import random
import sqlite3
import zlib

import numpy as np


class Counter:
    """It pays nothing itself."""

    def __init__(self, start=0):
        self.start = start

    def reset(self, **kwargs):
        self.count, self.row = self.start, kwargs
        return kwargs.get("opening")

    def step(self, by: int) -> int:
        """Count on.

        Args:
            by: How far.

        Returns:
            The new count.
        """
        if by < 0:
            raise ValueError("Only forwards.")
        self.count += by
        return self.count

    async def look(self) -> str:
        """Tell the count."""
        await asyncio.sleep(0)
        return f"It is {self.count}."

    @property
    def broken(self):
        raise RuntimeError("a property is no tool")

    def _cheat(self):
        self.count = 5


class Paying(Counter):
    def get_reward(self):
        return self.row.get("pays", self.count / 5)


class Waiting(Counter):
    async def reset(self, question):  # the other columns are not for it
        super().reset()

    async def get_reward(self):
        return self.count / 5


def factory():
    return Paying()


from_two = functools.partial(Paying, start=2)


def counted(completions, environments, prompts, **kwargs):
    assert all(c[0]["role"] == "assistant" for c in completions)
    for prompt, env in zip(prompts, environments, strict=True):
        assert prompt[-1]["content"].endswith(env.row.get("opening", ""))
    return [float(env.count == 5) for env in environments]


def count(environments, **kwargs):
    return [env.count for env in environments]


class Dice:
    """All that it does is by chance."""

    def reset(self, **kwargs):
        self.rolls = [random.randrange(10), np.random.randint(10)]
        return f" {self.rolls[0]} {self.rolls[1]}"

    def add(self, a: int) -> int:
        """Add two numbers.

        Args:
            a: The first.
        """
        self.rolls.append(random.random() + np.random.random())
        return a + 1

    def get_reward(self):
        return sum(self.rolls) + random.random()


def rolled(completions, **kwargs):
    pairs = zip(completions, kwargs.get("environments", []), strict=False)
    return [zlib.crc32(f"{c[-1]['content']} {env.rolls}".encode()) % 7 / 7 for c, env in pairs]


class Unseeded(Paying):
    def reset(self, **kwargs):
        return str(np.random.default_rng().random())


class Database:
    def reset(self, **kwargs):
        self.connection = sqlite3.connect(":memory:")

    def ask(self, query: str) -> int:
        """Run a query.

        Args:
            query: In SQL.
        """
        return self.connection.execute(query).fetchone()[0]

    def get_reward(self):
        self.connection.close()
        return 0


class Meeting:
    barrier = asyncio.Barrier(4)

    def reset(self, **kwargs): ...

    async def meet(self) -> str:
        """Return once four calls are waiting."""
        await asyncio.wait_for(self.barrier.wait(), 60)
        return "met"

    def get_reward(self):
        return 0


class Careless(Paying):
    def helper(self): ...


class Unmade(Paying):
    def __init__(self):
        raise OSError("no server")


class Ours:
    """Not TRL's, though it has a `reset` and can do without its row."""

    def __init__(self, row=None): ...

    def reset(self): ...

    def step(self, text):
        return None, 1, True


def no_environment():
    return 3
