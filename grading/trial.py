"""Try a reward function of TRL's or verl's once, at start-up, for the form that it reads.

Its signature does not say, and a function that gets the wrong form often pays 0 without an error.
The form then stays for the whole run. Imports no torch.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from grading.conventions import Replies, Trial

Paid = Callable[[Replies, str], list[float]]  # the function's rewards for replies, in a form


def watched_text(seen: set[Any]) -> type[str]:
    """A kind of text that notes what is looked up in it, even by code that hides its errors."""

    class Watched(str):
        is_first = False  # whether it came from [0]

        def __getitem__(self, key: Any) -> Any:
            if isinstance(key, str):  # as in completion[0]["content"]
                seen.add("first message" if self.is_first else "messages")
                return Watched(self)
            part = Watched(str(self)[key])
            part.is_first = key == 0
            return part

        def get(self, key: str, default: Any = None) -> Any:
            return self[key]

        def __iter__(self) -> Iterator[str]:
            return map(Watched, str(self))

    def noting(name: str) -> Callable[..., Any]:
        def method(text: str, *args: Any, **options: Any) -> Any:
            seen.add(args[:1])
            return getattr(str, name)(text, *args, **options)

        return method

    for name in ("__contains__", "find", "rfind", "split", "rsplit", "partition", "rpartition"):
        setattr(Watched, name, noting(name))
    return Watched


def looked_up(paid: Paid, replies: Replies) -> set[Any]:
    seen: set[Any] = set()
    watched = watched_text(seen)
    with suppress(Exception):  # a made-up reply is no reason to stop a run
        paid([(watched(reply), row) for reply, row in replies], "text")
    return seen


def form_for_trl(paid: Paid, trial: Trial) -> tuple[str, str | None]:
    """And a warning, if any."""
    seen = looked_up(paid, trial.replies)
    if "first message" in seen and trial.has_tools:  # TRL too would give it a reply's first turn
        return "messages", "reads a first message, and a reply's answer is in its last"
    return "messages" if seen & {"messages", "first message"} else "auto", None


def form_for_verl(paid: Paid, trial: Trial) -> tuple[str, str | None]:
    """Early verl put the prompt before the reply, and its scorers may find no answer without it."""

    def gain(form: str) -> float:
        with suppress(Exception):
            empty = [("", row) for _, row in trial.replies]
            return sum(paid(trial.replies, form)) - sum(paid(empty, form))
        return 0

    if gain("text") > 0:
        return "text", None
    sought = [
        str(args[0]) for args in looked_up(paid, trial.replies) if isinstance(args, tuple) and args
    ]
    marks = sorted(mark for mark in sought if re.search(r"(?i)assistant|model\b|\[/INST", mark))
    is_found = any(mark in prompt for mark in marks for prompt in trial.context.prompts)
    if is_found or gain("with_prompt") > 0:
        return "with_prompt", None
    lack = f"looks for {marks} in a reply, and neither that nor this model's prompt has it"
    return "text", lack if marks else None
