"""From a row to the text and ids that the model sees. Imports no torch."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

from config import DataConfig, UserError, require
from rows import Messages, Row

WORDING = {
    "countdown": (
        "Combine the numbers {numbers} into an expression that equals {target}. Use each number "
        "exactly once, and nothing else but + - * / and parentheses. Think it through first if "
        "that helps. Then write the expression in answer tags, like <answer>(7 - 2) * 3</answer>. "
        "Only your last answer counts."
    ),
    "multiply": (
        "{question} Work it out first if that helps. Then write the number in answer tags, like "
        "<answer>42</answer>."
    ),
    "math": "{question}\n\nWork through the problem, and write the final answer in \\boxed{}.",
    "code": (
        "{question}\n\nGive the complete solution in a fenced ```python block. Only your last "
        "block is run."
    ),
    "custom": "{question}",
}
DIALOGUE = "A user sets a puzzle and an assistant solves it.\n\nUser: {}\n\nAssistant:"
PLACEHOLDER = re.compile(r"\{(numbers|target|question)\}")
# A special token such as <|im_start|>, a Mistral or Gemma turn, or a line opened by "Assistant:".
CHAT_MARKUP = re.compile(
    r"<[|｜][^\s|｜]+[|｜]>|\[INST\]|<start_of_turn>|^Assistant:", re.MULTILINE
)


def own_wording(config: DataConfig, row: Row) -> str | None:
    """data.prompt, if it is written for this kind of row."""
    needed = "{numbers}" if row["task"] == "countdown" else "{question}"
    return config.prompt if config.prompt and needed in config.prompt else None


def fill_in(template: str, row: Row) -> str:
    """In one pass, and not by str.format: other braces, as in \\boxed{}, are somebody's text."""
    is_puzzle = row["task"] == "countdown"
    values = row | {"numbers": ", ".join(map(str, row["nums"]))} if is_puzzle else row
    return PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), template)


def conversation(config: DataConfig, row: Row) -> Messages:
    """The row as a user would put it, without any model's template."""
    prompt = row.get("prompt") or fill_in(own_wording(config, row) or WORDING[row["task"]], row)
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def question(config: DataConfig, row: Row) -> str:
    return "\n\n".join(message["content"] for message in conversation(config, row))


def uses_chat_template(config: DataConfig, tokenizer: Any, row: Row) -> bool:
    has_template = bool(tokenizer.chat_template)
    if config.chat_template == "auto":
        # Markup counts in a prompt's own wording, not in a question that is filled into it.
        text = row.get("prompt") or own_wording(config, row) or ""
        return has_template and not (isinstance(text, str) and CHAT_MARKUP.search(text))
    require(
        has_template or config.chat_template == "off",
        "data.chat_template is on, but this model's tokenizer has no chat template",
    )
    return config.chat_template == "on"


def templated(tokenizer: Any, messages: Messages) -> str:
    begun = messages[-1]["role"] == "assistant"  # the file has written the reply's first words
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
        )
    except Exception as error:  # a template raises whatever it likes, as for a system turn
        roles = ", ".join(message["role"] for message in messages)
        raise UserError(f"the model's chat template refuses the turns {roles}: {error}") from None


def plain(config: DataConfig, row: Row) -> str:
    messages = conversation(config, row)
    if len(messages) > 1:
        turns = [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
        return "\n\n".join(turns if messages[-1]["role"] == "assistant" else [*turns, "Assistant:"])
    text = messages[0]["content"]
    return text if "prompt" in row or own_wording(config, row) else DIALOGUE.format(text)


def build_prompt(config: DataConfig, tokenizer: Any, row: Row) -> tuple[str, list[int]]:
    """The prompt's text and its ids. This is the only place where a prompt is tokenised."""
    chat = uses_chat_template(config, tokenizer, row)
    text = templated(tokenizer, conversation(config, row)) if chat else plain(config, row)
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    # Plain text gets a BOS if the tokenizer would add one, but never a second BOS or an EOS.
    bos = [tokenizer.bos_token_id]
    if not chat and ids[:1] != bos and tokenizer.encode("a")[:1] == bos:
        ids = bos + ids
    return text, ids


def length_check(config: DataConfig, tokenizer: Any, limit: int) -> Callable[[Row], bool]:
    """Whether a row's prompt has `limit` tokens at most. Short prompts are not tokenised."""
    per_turn = len(DIALOGUE)
    if tokenizer.chat_template:
        per_turn += len(templated(tokenizer, [{"role": "user", "content": "a"}]).encode())

    def fits(row: Row) -> bool:
        messages = conversation(config, row)
        most = sum(per_turn + most_tokens(message["content"]) for message in messages)
        return most <= limit or len(build_prompt(config, tokenizer, row)[1]) <= limit

    return fits


def most_tokens(text: str) -> int:
    """A token holds a byte or more of the text, which a tokenizer may first have normalised."""
    if text.isascii():
        return len(text)
    return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
