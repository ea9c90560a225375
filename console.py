"""What a run shows on the screen. Only rank 0 speaks."""

import sys
import time

from tqdm import tqdm

import distributed
from cli import printable

SECONDS_BETWEEN_PLAIN_LINES = 10


def say(text: str) -> None:
    if distributed.rank() == 0:
        tqdm.write(printable(text))
        sys.stdout.flush()


def quoted(text: str) -> str:
    return "\n".join(f"  | {line}" for line in text.split("\n"))


class Progress:
    """A bar with an ETA on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, start: int, steps: int) -> None:
        self.start, self.steps = start, steps
        self.began = time.monotonic()
        self.last_line = -float("inf")
        self.bar = None
        if distributed.rank() == 0 and sys.stdout.isatty():
            self.bar = tqdm(
                initial=start,
                total=steps,
                file=sys.stdout,
                dynamic_ncols=True,
                smoothing=0.02,
                bar_format="{n}/{total} |{bar}| {elapsed}, ETA {remaining}{postfix}",
            )

    def advance(self, step: int, status: str) -> None:
        now = time.monotonic()
        if self.bar is not None:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update()
        elif now - self.last_line >= SECONDS_BETWEEN_PLAIN_LINES or step == self.steps:
            self.last_line = now
            remaining = (now - self.began) / (step - self.start) * (self.steps - step)
            say(f"step {step}/{self.steps}, ETA {tqdm.format_interval(remaining)}, {status}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
