"""Try a reward function of TRL's or verl's at start-up, for the form that it reads.

Its signature does not say, and a function that gets the wrong form often pays 0 without an error.
The form then stays for the whole run. Imports no torch.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from grading.conventions import TURNS, Context, Function, Replies, Trial
from reading.conversation import said

# The function's rewards for replies, in a form. None, if it raises.
Paid = Callable[[Replies, Context, str], list[float] | None]

READS_CONTENT = re.compile(r"""\]\s*(\[|\.get\()\s*['"]content['"]""")
MODELS_ROLE = re.compile(r"(?i)assistant|model\b|/INST")
SEEN: set[Any] = set()


class Watched(dict[str, Any]):
    """A message that notes how it is used, even by code that hides its errors."""

    def __getitem__(self, key: str) -> Any:
        SEEN.add((key, "is_first" in self))
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __repr__(self) -> str:
        SEEN.add("as text")
        return super().__repr__()


def form_for_trl(
    function: Function, paid: Paid, trial: Trial, has_env: bool
) -> tuple[str, str | None]:
    """And a warning, if any. What the function does counts, and only then what its code says."""
    replies, context = [], trial.context
    for reply, row in trial.replies:
        first = [Watched(said(reply), is_first=True)] if trial.has_tools else []
        replies.append((reply, row | {TURNS: [*first, Watched(said(reply))]}))
    SEEN.clear()
    as_messages = paid(replies, context, "messages")
    reads_first, reads_last = ("content", True) in SEEN, ("content", False) in SEEN
    as_text = paid(trial.replies, context, "text")
    is_read = reads_first or reads_last
    if has_env and as_messages is None and as_text is None:
        is_chat = True  # it misses `environments`, which TRL gives only together with messages
    elif as_messages is None:  # a made-up reply may be the cause, and text may only hide that
        is_chat = is_read and not gains(paid, trial, "text")
    elif is_read or "as text" in SEEN:
        is_chat = is_read
    elif as_text is None and gains(paid, trial, "messages"):  # it has read a copy
        is_chat = True
    else:  # it may not apply to these rows
        is_chat = as_text in (None, as_messages) and bool(READS_CONTENT.search(source_of(function)))
    if is_chat and reads_first and not reads_last:  # TRL too would give it a reply's first turn
        return "messages", "reads a first message, and a reply's answer is in its last"
    return "messages" if is_chat else "auto", None


def source_of(function: Function) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(getattr(function, "func", function))
    return ""


def gains(paid: Paid, trial: Trial, form: str) -> bool:
    """Whether the right replies earn more than empty ones."""
    right = paid(trial.replies, trial.context, form)
    empty = paid([("", row) for _, row in trial.replies], trial.context, form)
    return right is not None and sum(right) > sum(empty or [])


def form_for_verl(paid: Paid, trial: Trial) -> tuple[str, str | None]:
    """Early verl put the prompt before the reply, and its scorers look for the model's role there.

    That a prompt raises the reward shows nothing: it may hold the tags that a format asks for.
    """
    prompts = [MODELS_ROLE.sub(lambda role: "x" * len(role[0]), p) for p in trial.context.prompts]
    named = paid(trial.replies, trial.context, "with_prompt")
    unnamed = paid(trial.replies, trial.context._replace(prompts=prompts), "with_prompt")
    if named and named != unnamed and all(map(float.__ge__, named, unnamed or [])):
        return "with_prompt", None
    doubt = (
        "pays no more for a right answer in the usual marks than for an empty reply. If it looks "
        "for the prompt in solution_str, as early verl's scorers do, set reward.completions="
        "with_prompt, and see that this model's prompt has what it looks for"
    )
    return "text", None if gains(paid, trial, "text") else doubt
