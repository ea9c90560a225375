"""Render a chat with the model's own template."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from config import UserError
from reading.rows import Messages
from support import cli


def end_of_turn(tokenizer: Any) -> list[int]:
    """The added token with which the chat template closes a reply, if it has one."""
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Goodbye"}]
    with suppress(Exception):  # no template, or one that raises whatever it likes
        after = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("Goodbye")[2]
        added = tokenizer.get_added_vocab()
        closing = [token for token in added if token.strip() and after.lstrip().startswith(token)]
        return [added[max(closing, key=len)]] if closing else []
    return []


# A special token such as <|im_start|>, a Mistral or Gemma turn, or a line opened by "Assistant:".
CHAT_MARKUP = re.compile(r"<[|｜][^\s|｜]+[|｜]>|\[INST\]|<start_of_turn>|^Assistant:", re.M)
OPEN_THOUGHT = re.compile(r"<think>\s*(</think>\s*)?\Z")
CLOCK_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
TODAY = "2024-07-26"  # for templates that print the date, as Llama 3's do without a clock


def with_last_question(messages: Messages, change: Callable[[str], str]) -> Messages:
    last = max((i for i, turn in enumerate(messages) if turn["role"] == "user"), default=None)
    return [
        m | {"content": change(m["content"])} if i == last else m for i, m in enumerate(messages)
    ]


def template_options(tokenizer: Any, entries: Sequence[str]) -> dict[str, Any]:
    """Parse data.template_args. The date is fixed, so that a resumed run has the same prompts."""
    options: dict[str, Any] = {}
    for name, _, text in (entry.partition("=") for entry in entries):
        options[name] = cli.BOOLEANS.get(text.lower(), text)
        with suppress(ValueError):
            options[name] = json.loads(text)
    try:
        today = datetime.fromisoformat(str(options.pop("today", TODAY)))
    except ValueError:
        raise UserError(f"data.template_args: today must be a date like {TODAY}") from None
    # transformers accepts no function as a variable, so replace the calls in the template's text.
    template = tokenizer.get_chat_template(tools=options.get("tools"))
    dated = CLOCK_CALL.sub(lambda call: json.dumps(today.strftime(call[2])), template)
    return options | {"chat_template": dated}


def templated(tokenizer: Any, messages: Messages, args: Sequence[str]) -> str:
    begun = messages[-1]["role"] == "assistant"  # the file has written the reply's first words
    if begun and "think>" in str(tokenizer.chat_template):
        # Qwen3's would put an empty thought before them, and DeepSeek's would drop their own.
        opening, words = templated(tokenizer, messages[:-1], args), messages[-1]["content"]
        return (OPEN_THOUGHT.sub("", opening) if "<think>" in words else opening) + words
    options = template_options(tokenizer, args)
    options |= {"add_generation_prompt": not begun, "continue_final_message": begun}
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template raises whatever it likes, as for a system turn
        roles = ", ".join(message["role"] for message in messages)
        raise UserError(f"the model's chat template refuses the turns {roles}: {error}") from None
