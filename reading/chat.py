"""Messages to a model's ids, and its turns back to answers and calls. Imports no torch.

Prompts, supervised steps, turns and graders all ask a Chat, which goes by the model's template.
Without one it writes a plain dialogue, and where the template knows no tools, it explains ours.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from config import DataConfig, require
from reading import calls
from reading.calls import CLOSE_CALL, OPEN_CALL, TAG, Call, Schemas
from reading.conversation import (
    CLOSE_RESULT,
    OPEN_RESULT,
    THOUGHT,
    Message,
    Messages,
    is_taught,
    said,
    user,
    with_last_question,
    with_thought_apart,
)
from reading.rows import Lost
from reading.template import Template, common_length
from support.console import say

DIALOGUE = "A user sets a puzzle and an assistant solves it.\n\nUser: {}\n\nAssistant:"
TOOLS_EXPLAINED = (
    "To use a tool, write <tool_call>name: input</tool_call>, with several inputs as a JSON "
    "object. Its result follows in <tool_response> tags. The tools:\n{}\n\n"
)
OPENING_TOKENS = 32  # at most, with which a template begins the model's turn
SEAM = "\ufdd1"  # a noncharacter. No token may reach across one


class Posed(NamedTuple):
    """A row as a user would put it, in no model's format."""

    messages: Messages
    tools: Schemas = ()  # the row's own
    has_markup: bool = False  # it has been through a template already, or opens a turn itself
    stands_alone: bool = False  # without a template, a lone question is put in no dialogue


class Lesson(NamedTuple):
    """A conversation for supervised steps, from its first taught turn on."""

    prompt: str
    prompt_ids: list[int]
    ids: list[int]
    mask: list[bool]  # True at the ids that are taught
    turns: Messages  # the taught ones as they are written, and the messages between them


class Part(NamedTuple):
    context: str
    taught: str  # with its end token
    place: int  # among the messages


def end_ids(tokenizer: Any, *configs: Any) -> list[int]:
    """The configs' EOS ids, and the added tokens with which the chat template closes a turn."""
    named = [getattr(config, "eos_token_id", None) for config in configs]
    found = [token for ids in named for token in ([ids] if isinstance(ids, int) else ids or [])]
    found += tokenizer.convert_tokens_to_ids(Template(tokenizer).stop_tokens)
    return list(dict.fromkeys(found))


def most_tokens(text: str) -> int:
    """A token holds a byte or more of the text, which a tokenizer may first have normalised."""
    if text.isascii():
        return len(text)
    return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))


class Chat:
    def __init__(self, config: DataConfig, tokenizer: Any, tools: Schemas = ()) -> None:
        """`tools` are the run's, which every prompt offers."""
        require(
            tokenizer.chat_template or config.chat_template != "on",
            "data.chat_template is on, but this model's tokenizer has no chat template",
        )
        self.config, self.tokenizer, self.tools = config, tokenizer, tools
        self.template = Template(tokenizer, config.template_args)
        added = tokenizer.added_tokens_decoder
        self.added = {index: token.content for index, token in added.items()}
        # Qwen's <tool_response> and <think> are not marked as special, but serve as such.
        tags = [t.content for t in added.values() if t.special or t.content.startswith(("<", "["))]
        self.control = re.compile(f"(?=(?:{'|'.join(map(re.escape, tags)) or '(?!)'})).", re.S)
        self.special = [token.content for token in added.values() if token.special]
        self.encode_piece = lru_cache(256)(self.encode_in_text)  # observations often agree
        self.unknown, self.has_warned = tokenizer.unk_token_id, False
        self.checked: dict[int, int] = {}  # for each shape of conversation, the size of one
        self.prompt_limit = sys.maxsize  # in tokens: start-up sets it, for prompts that grow later

    def is_templated(self, posed: Posed) -> bool:
        if self.config.chat_template == "auto":
            return bool(self.tokenizer.chat_template) and not posed.has_markup
        return self.config.chat_template == "on"

    def is_tagged(self, posed: Posed) -> bool:
        """Whether tools are called in our form, and not the template's."""
        return not (self.template.call_form and self.is_templated(posed))

    def has_turn_end(self, prompt: str) -> bool:
        """A file's prompts may have had the template applied already."""
        return any(end and end in prompt for end in (self.template.end, self.template.past_end))

    # --- Text -------------------------------------------------------------------------------------
    def offered(self, posed: Posed) -> Schemas:
        names = {tool["function"]["name"] for tool in self.tools}
        return [*self.tools, *(t for t in posed.tools if t["function"]["name"] not in names)]

    def explanation(self, posed: Posed) -> str:
        """Of the tools, unless the template or the prompt's own words give one."""
        tools = self.offered(posed)
        if not (tools and self.is_tagged(posed)):
            return ""
        words = " ".join(m["content"] for m in posed.messages if m["role"] != "assistant")
        if OPEN_CALL in words and all(tool["function"]["name"] in words for tool in tools):
            return ""
        if not self.is_templated(posed) and self.has_turn_end(words):
            raise Lost(
                "tools cannot be described in a prompt that has chat markup of its own: give the "
                f"prompt as messages, or let it name each tool and {OPEN_CALL} itself"
            )
        return TOOLS_EXPLAINED.format("\n".join(map(calls.in_a_line, tools)))

    def written(self, posed: Posed, messages: Messages) -> Messages:
        """With the calls and results that the template would not write, as text."""
        is_tagged, written = self.is_tagged(posed), Messages()
        for role, group in groupby(messages, key=lambda message: message["role"]):
            if role == "tool" and is_tagged:
                results = (OPEN_RESULT + message["content"] + CLOSE_RESULT for message in group)
                written.append(user("\n".join(results)) | {"is_result": True})
            elif role == "assistant" and (is_tagged or not self.template.writes_calls):
                written += (self.with_calls_in_text(posed, message) for message in group)
            else:
                written += group
        return written

    def with_calls_in_text(self, posed: Posed, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        functions = [call["function"] for call in message["tool_calls"]]
        if self.is_tagged(posed):
            texts = [calls.tagged(function, self.offered(posed)) for function in functions]
        else:
            texts = [
                f"{OPEN_CALL}\n{json.dumps(f, ensure_ascii=False)}\n{CLOSE_CALL}" for f in functions
            ]
        text = "\n".join(filter(None, [message["content"], *texts]))
        return {key: message[key] for key in message if key != "tool_calls"} | {"content": text}

    def for_template(self, posed: Posed, rest: Messages) -> tuple[Messages, Schemas]:
        explanation = self.explanation(posed)
        messages = with_last_question(posed.messages, lambda text: explanation + text) + rest
        return self.written(posed, messages), () if self.is_tagged(posed) else self.offered(posed)

    def prompt_text(self, posed: Posed) -> str:
        if self.is_templated(posed):
            return self.template.prompt(*self.for_template(posed, []))
        return self.explanation(posed) + self.plain_text(posed)

    def plain_text(self, posed: Posed) -> str:
        messages = self.written(posed, posed.messages)
        if len(messages) == 1:
            text = messages[0]["content"]
            return text if posed.stands_alone else DIALOGUE.format(text)
        turns = [f"{m['role'].capitalize()}: {self.template.with_thought(m)}" for m in messages]
        return "\n\n".join(turns if messages[-1]["role"] == "assistant" else [*turns, "Assistant:"])

    def between(self, posed: Posed, prompt: str, told: Messages) -> tuple[str, str]:
        """The token that ends a turn, if any, and what follows up to the model's next words."""
        if self.is_templated(posed) or self.has_turn_end(prompt):
            return self.template.between(told, () if self.is_tagged(posed) else self.offered(posed))
        text = "\n".join(message["content"] for message in told)
        if "is_result" not in told[0] and re.search("^Assistant:", prompt, re.M):
            return "", f"\n\nUser: {text}\n\nAssistant:"
        return "", f"\n{text}\n"

    # --- Supervised steps -------------------------------------------------------------------------
    def parts(self, posed: Posed, reply: Messages) -> tuple[list[Part], Messages]:
        """The conversation's text, cut before and after each taught turn; and its messages."""
        messages, begun = posed.messages + reply, posed.messages[-1]
        if begun["role"] == "assistant" and "tool_calls" not in begun:  # the reply's first words
            rest = [reply[0] | {"content": reply[0]["content"].removeprefix(begun["content"])}]
            return self.grown(posed, rest + reply[1:])
        asked = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
        first = next(n for n, message in enumerate(messages) if n > asked and is_taught(message))
        alone = posed.stands_alone and len(posed.messages) == 1
        posed = posed._replace(messages=messages[:first], stands_alone=alone)
        if not self.is_templated(posed):
            return self.grown(posed, messages[first:])
        messages, tools = self.for_template(posed, self.as_rest(messages[first:]))
        text, spans = self.template.conversation(messages, tools)
        parts, done = [], 0
        for place, message in enumerate(messages):
            if place > asked and is_taught(message):
                start, end = spans[place]
                parts.append(Part(text[done:start], text[start:end], place))
                done = end
        if not self.template.end:
            parts[-1] = parts[-1]._replace(taught=self.ended(parts[-1].taught, ""))
        return parts, messages

    def as_rest(self, messages: Messages) -> Messages:
        """As RL would have them: results stay text, and a turn is ended only once."""
        rest = Messages()
        for message in messages:
            text = message["content"]
            if message["role"] == "tool":
                text = self.spelled_out(text)
            elif message["role"] == "assistant":
                if rest and rest[-1]["role"] == "assistant":
                    raise Lost("two of its assistant's turns follow one another")
                for end in filter(None, [self.template.end, self.tokenizer.eos_token]):
                    text = text.rstrip().removesuffix(end) if text.rstrip().endswith(end) else text
            rest.append(message | {"content": text})
        return rest

    def ended(self, text: str, prompt: str) -> str:
        end = self.template.end if self.has_turn_end(prompt) else ""
        return text + (end or self.tokenizer.eos_token or "")

    def grown(self, posed: Posed, rest: Messages) -> tuple[list[Part], Messages]:
        """Where no template writes the whole: the prompt, and turn after turn as RL adds them."""
        prompt = context = self.prompt_text(posed)
        messages, parts, told = self.written(posed, self.as_rest(rest)), [], Messages()
        for place, message in enumerate(messages):
            if message["role"] != "assistant":
                told.append(message)
                continue
            if told:
                context, told = context + self.between(posed, prompt, told)[1], []
            if "tool_calls" in message:
                raise Lost("its calls cannot be written after a reply that its prompt has begun")
            text = self.template.with_thought(message)
            if context.rstrip().endswith(mark := self.template.open_thought.strip()):
                text = re.sub(rf"\A\s*{re.escape(mark)}\s*", "", text)
            elif context.endswith("Assistant:") and not text[:1].isspace():
                text = f" {text}"
            if self.has_turn_end(prompt) or not text.endswith(CLOSE_CALL):  # at which RL stops
                text = self.ended(text, prompt)
            if is_taught(message):
                parts.append(Part(context, text, place))
            context = "" if is_taught(message) else context + text
        return parts, messages

    def lesson(self, posed: Posed, reply: Messages) -> Lesson:
        parts, messages = self.parts(posed, reply)
        ids, mask, turns = list[int](), list[bool](), Messages()
        for before, (context, taught, place) in zip([None, *parts], parts, strict=False):
            end = self.added.get(ids[-1], "") if ids else None
            seen, whole = self.encode(context, end), self.encode(context + taught, end)
            shared = common_length(seen, whole)
            if shared < len(seen) and not self.is_templated(posed):  # no sampled token spans it
                shared, whole = len(seen), seen + self.encode(taught)
            ids += whole
            mask += [False] * shared + [True] * (len(whole) - shared)
            turns += messages[before.place + 1 : place] if before else []
            last = self.added.get(ids[-1], "")
            turns.append(said(taught if last == CLOSE_CALL else taught.removesuffix(last)))
        first = mask.index(True)
        turns = [{"role": m["role"], "content": m["content"].replace(SEAM, "")} for m in turns]
        prompt_ids = self.with_bos(posed, ids[:first])
        return Lesson(parts[0].context, prompt_ids, ids[first:], mask[first:], turns)

    # --- Does a row arrive whole? -----------------------------------------------------------------
    def fits(self, posed: Posed, limit: int, reply: Sequence[Message] = ()) -> bool:
        """Whether it has `limit` tokens at most. Raises Lost unless all of it reaches the model.

        Of short rows that a template cannot tell apart, only the first is rendered.
        """
        messages = [*posed.messages, *reply]
        size = sum(most_tokens(m["content"]) + most_tokens(m.get(THOUGHT, "")) for m in messages)
        shape = hash((*posed[2:], *map(shape_of, messages)))
        has_tools = posed.tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)
        if has_tools or shape not in self.checked:
            self.check(posed, list(reply))
            parts = self.parts(posed, list(reply))[0] if reply else []
            text = "".join(p.context + p.taught for p in parts) or self.prompt_text(posed)
            self.checked[shape], size = most_tokens(text) + 1, 0
        if self.checked[shape] + size <= limit:
            return True
        if not reply:
            return len(self.prompt(posed)[1]) <= limit
        lesson = self.lesson(posed, list(reply))
        return len(lesson.prompt_ids) + len(lesson.ids) <= limit

    def check(self, posed: Posed, reply: Messages) -> None:
        """Each text and call gets a number of its own, so that none is found there by chance."""
        if not self.is_templated(posed):
            return
        messages = [numbered(message, n) for n, message in enumerate(posed.messages + reply)]
        posed = posed._replace(messages=messages[: len(posed.messages)])
        parts = self.parts(posed, messages[len(posed.messages) :])[0] if reply else []
        taught = "".join(part.taught for part in parts)
        text = "".join(part.context for part in parts) + taught or self.prompt_text(posed)
        text, taught = (" ".join(own.replace(SEAM, "").split()) for own in (text, taught))
        for number, message in enumerate(messages):
            is_reply = number >= len(posed.messages) and is_taught(message)
            names = [call["function"]["name"] for call in message.get("tool_calls", [])]
            words = with_thought_apart(message)["content"].split()
            words = words if message["role"] == "assistant" else words[-1:]  # which it may escape
            for what, part in [("text", " ".join(words)), *(("calls", name) for name in names)]:
                if part not in (taught if is_reply else text):
                    raise Lost(
                        f"the model's chat template drops the {what} of its {message['role']} turn"
                    )

    # --- Ids --------------------------------------------------------------------------------------
    def prompt(self, posed: Posed) -> tuple[str, list[int]]:
        text = self.prompt_text(posed)
        return text, self.with_bos(posed, self.tokenized(text))

    def with_bos(self, posed: Posed, ids: list[int]) -> list[int]:
        """Plain text gets a BOS if the tokenizer would add one, but never a second or an EOS."""
        bos = [self.tokenizer.bos_token_id]
        if self.is_templated(posed) or bos in ([None], ids[:1]):
            return ids
        return bos + ids if self.tokenizer.encode("a")[:1] == bos else ids

    def observation(
        self, posed: Posed, prompt: str, told: Messages, ending: int | None
    ) -> list[int]:
        """The ids between a turn and the model's next words. `ending` is its end token, if any.

        They come from a chat of which only this is kept, so no template rewrites the real one.
        """
        names, messages = {tool["function"]["name"] for tool in self.tools}, Messages()
        for message in told:
            text = self.spelled_out(message["content"])
            # An unknown name is the model's text, which the template would not keep as text.
            name = message["name"] if message.get("name") in names else ""
            result = {"role": "tool", "name": name, "content": text}
            messages.append(result if message["role"] == "tool" else user(text))
        end, text = self.between(posed, prompt, self.written(posed, messages))
        # Any end token closes a turn. But where that is the next role's, no other can stand for it.
        is_closed = ending is not None
        if self.template.ends_by_next_role:
            is_closed = self.added.get(ending) == end
        ids = self.encode(text, end) if is_closed else self.encode(end + text)
        if not self.has_warned and self.unknown in ids:
            self.has_warned = True
            say(f"warning: the tokenizer does not know all of the observation {text!r:.200}")
        return ids

    def spelled_out(self, content: str) -> str:
        """With a seam in whatever looks like a control token, so that it stays text."""
        return self.control.sub(rf"\g<0>{SEAM}", content)

    def encode(self, text: str, after: str | None = "") -> list[int]:
        """As in the midst of a text, `after` an added token; with None, as at its start."""
        first, *rest = text.split(SEAM)
        ids = self.tokenized(first) if after is None else self.encode_piece(after + first)
        return ids[bool(after) :] + [token for piece in rest for token in self.encode_piece(piece)]

    def encode_in_text(self, piece: str) -> list[int]:
        """At a text's start, some tokenizers add a space."""
        anchor, joint = self.tokenized("\n"), self.tokenized(f"\n{piece}")
        return joint[len(anchor) :] if joint[: len(anchor)] == anchor else self.tokenized(piece)

    def tokenized(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    # --- The model's turns ------------------------------------------------------------------------
    def before_turn(self, prompt: str, earlier: list[int]) -> str:
        """The text that a turn follows. `earlier` are the reply's ids up to it."""
        return self.tokenizer.decode(earlier[-OPENING_TOKENS:]) if earlier else prompt

    def calls(self, posed: Posed, before: str, text: str) -> list[Call]:
        """Of a finished turn."""
        template = self.template
        words = template.after_thought((template.turn_so_far(before) or "") + text)
        is_answered = template.open_answer and template.answer_mark.search(words)
        words = words[: is_answered.start()] if is_answered else words  # it may speak of a call
        if self.is_tagged(posed) or not template.call_form:
            # In the midst of a thought too: the turn has stopped for it.
            found = calls.read_calls(text, calls.TAGGED, self.tools)
        else:
            found = calls.read_calls(words, template.call_form, self.tools)
        is_astray = template.open_answer and not is_answered and words.strip()
        if is_astray and not found and self.is_templated(posed):
            return [Call(None, {}, "the turn is neither an answer nor a call in the right form")]
        return found


def shape_of(message: Message) -> tuple[Any, ...]:
    text = message["content"]
    tags = frozenset(TAG.findall(text)), text.lstrip().startswith("<")
    return message["role"], *message, len(text).bit_length(), tags


def numbered(message: Message, number: int) -> Message:
    text = message["content"]
    if with_thought_apart(message)["content"].strip():
        message = message | {"content": f"{text.rstrip()} zq{number}q"}
    if "tool_calls" in message:
        made = [call["function"] for call in message["tool_calls"]]
        named = [Call(f"zq{number}q{n}q", f["arguments"]) for n, f in enumerate(made)]
        message = message | {"tool_calls": calls.message(named)["tool_calls"]}
    return message
