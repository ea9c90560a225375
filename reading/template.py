"""What a model's chat template says of its format, learned by rendering small conversations.

No family's marks are written down here. The template is shown a reply, a thought, a call and a
result, each a word that occurs nowhere else, and what it puts around those words is the format.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from config import UserError
from reading import calls
from reading.calls import TAG, Schemas
from reading.conversation import (
    THOUGHT,
    THOUGHTS,
    Message,
    Messages,
    said,
    user,
    with_thought_apart,
)
from reading.rows import Lost
from support import cli
from support.answers import CLOSE_THOUGHT, OPEN_THOUGHT

ASKED, SAID, MUSED, TOLD = "zqAsked", "zqSaid", "zqMused", "zqTold"
RESULT = {"role": "tool", "name": calls.PROBE.name, "content": TOLD}
EDGE = "\ufdd0"  # a noncharacter, which no template has a use for
CLOCK_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
TODAY = "2024-07-26"  # for templates that print the date, as Llama 3's do without a clock

Span = tuple[int, int]


class Template:
    """Without a chat template, every mark is empty and nothing can be rendered."""

    def __init__(self, tokenizer: Any, args: Sequence[str] = ()) -> None:
        self.tokenizer, self.variables = tokenizer, variables_of(args)
        self.added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        self.openings = {"user": "", "tool": ""}  # of a turn, after a message of that role
        self.prefill = ""  # with which a prompt begins a turn, but a finished one may not
        # Around a thought. Without marks of its own, a model gets DeepSeek-R1's in its text.
        self.open_thought, self.close_thought = f"{OPEN_THOUGHT}\n", f"\n{CLOSE_THOUGHT}\n\n"
        self.thinks = False  # whether the template knows these marks
        self.has_thought_field = False  # whether it takes a thought apart from the text
        self.reads_inline_thought = True  # whether it may also be left in the text
        self.open_answer = ""  # where an answer has a channel of its own, as gpt-oss's has
        self.after_answer = ""  # before the token that ends it
        self.end = self.call_end = ""  # the tokens that end a reply, and a turn with calls
        self.past_end = ""  # of a reply that the conversation has gone on from
        self.ends_by_next_role = False  # as GLM's turns, which no token of their own closes
        self.call_form: calls.Form | None = None  # if it describes tools and shows their results
        self.writes_calls = False  # SmolLM3's only tells the model how to
        if tokenizer.chat_template:
            # By whether there are tools: a model may have two.
            self.sources = {False: self.dated(None), True: self.dated([])}
            self.learn_replies()
            self.learn_tools()

    # --- Learning ---------------------------------------------------------------------------------
    def probe(self, *turns: Message, opens: bool = False, tools: Schemas = ()) -> str:
        """What follows a question; nothing, if the template refuses these turns."""
        with suppress(Lost):
            return self.render([user(ASKED), *turns], tools, opens).rpartition(ASKED)[2]
        return ""

    def learn_replies(self) -> None:
        opening = self.openings["user"] = self.probe(opens=True)
        before, _, ending = self.probe(said(SAID)).rpartition(SAID)
        past, _, going_on = self.probe(said(SAID), user(TOLD), opens=True).rpartition(SAID)
        going_on = going_on.partition(TOLD)[0]
        self.prefill = opening[shared_length(opening, before) :] if before else ""
        self.learn_thoughts(opening, before, past)

        inside = self.tokens_in(self.close_thought + self.open_answer)
        last, later = self.tokens_in(ending), self.tokens_in(going_on)
        closing = [token for token in last or later if token not in inside]
        eos = self.tokenizer.eos_token
        self.end = eos if eos in last and eos in later else next(iter(closing), "")
        self.past_end = self.end if self.end in later else next(iter(later), "")
        self.ends_by_next_role = not last
        self.after_answer = ending.partition(self.end)[0].strip() if last and self.end else ""

    def learn_thoughts(self, opening: str, before: str, past: str) -> None:
        """`before` and `past` precede a plain answer, in the last turn and in an earlier one."""
        self.thinks = CLOSE_THOUGHT in self.sources[False] or OPEN_THOUGHT in opening
        self.has_thought_field = True  # until the probes show otherwise
        head, found, tail = self.probe(said(SAID) | {THOUGHT: MUSED}).partition(MUSED)
        if found:
            tail = tail.partition(SAID)[0]
        else:  # Gemma 4's may show a thought only before a call
            turn = calls.message([calls.PROBE]) | {THOUGHT: MUSED}
            head, found, tail = self.probe(turn, tools=[calls.PROBE_SCHEMA]).partition(MUSED)
            tail = "".join(re.findall(rf"\A\s*{TAG.pattern}", tail))
        opens = head[shared_length(head, opening, past) :]
        if not opens.strip():  # every turn has that mark, or the prompt has
            opens = "".join(re.findall(rf"{TAG.pattern}\s*\Z", head))
        self.has_thought_field = bool(found and opens and tail.strip())
        if not self.has_thought_field:
            return
        self.thinks, self.open_thought, self.close_thought = True, opens, tail
        channel = before[shared_length(before, opening) :]
        if channel.strip() and tail.removesuffix(channel).strip() not in ("", tail.strip()):
            self.open_answer, self.close_thought = channel, tail.removesuffix(channel)
        inline = self.probe(said(f"{OPEN_THOUGHT}{MUSED}{CLOSE_THOUGHT}{SAID}"))
        self.reads_inline_thought = CLOSE_THOUGHT in tail and inline.count(CLOSE_THOUGHT) == 1

    def learn_tools(self) -> None:
        tools, turn = [calls.PROBE_SCHEMA], calls.message([calls.PROBE])
        described = ""
        with suppress(Lost):
            described = self.render([user(ASKED)], tools, opens=True)
        whole = self.probe(turn, RESULT, opens=True, tools=tools)
        answered, is_shown, opening = whole.partition(TOLD)
        if not (is_shown and calls.PROBE_SCHEMA["function"]["name"] in described):
            return
        ended = self.probe(turn, tools=tools)
        head, found, ending = ended.partition(calls.LAST_VALUE)
        self.writes_calls = bool(found)
        if not self.writes_calls:
            self.call_form = calls.TAGGED if calls.OPEN_CALL in described else None
            self.openings["tool"] = opening
            return
        own = self.tokens_in(ending)
        ends = [token for token in own if token in (self.end, self.past_end)] or own[-1:]
        if self.ends_by_next_role:
            ends = self.tokens_in(answered.partition(calls.LAST_VALUE + ending)[2])
        end = next(iter(ends), "")
        written = head + calls.LAST_VALUE + (ending.partition(end)[0] if end else ending)
        text = self.after_thought(self.turn_so_far(written) or "")
        elsewhere = self.probe(said(SAID) | {THOUGHT: MUSED})
        self.call_form = calls.learned_form(text, elsewhere, bool(self.open_answer))
        if self.call_form:
            self.call_end, self.openings["tool"] = end, opening

    def tokens_in(self, text: str) -> list[str]:
        """The added tokens, in their order."""
        found = sorted((token for token in self.added if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, found)), text) if found else []

    @property
    def stop_tokens(self) -> list[str]:
        """gpt-oss's earlier turns end as its thoughts do, so that token stops nothing."""
        ends = dict.fromkeys([self.end, self.call_end, self.past_end])
        return [token for token in ends if token and token not in self.close_thought]

    # --- Writing ----------------------------------------------------------------------------------
    def dated(self, tools: Schemas | None) -> str:
        """The template's text with a fixed date, so that a resumed run has the same prompts."""
        # transformers accepts no function as a variable, so replace the calls in the text.
        text, today = self.tokenizer.get_chat_template(tools=tools), self.variables["today"]
        return CLOCK_CALL.sub(lambda call: json.dumps(today.strftime(call[2])), text)

    def render(self, messages: Messages, tools: Schemas, opens: bool, **options: Any) -> str:
        """`opens`: with the beginning of the model's next turn."""
        options |= {name: value for name, value in self.variables.items() if name != "today"}
        if tools:
            options["tools"] = list(tools)
        options |= {"chat_template": self.sources["tools" in options], "tokenize": False}
        turns = list(map(self.as_it_takes, with_call_ids(messages)))
        try:
            return self.tokenizer.apply_chat_template(turns, add_generation_prompt=opens, **options)
        except Exception as error:  # a template raises whatever it likes, as for a system turn
            roles = ", ".join(message["role"] for message in messages)
            raise Lost(f"the model's chat template refuses its turns: {roles}: {error}") from None

    def as_it_takes(self, message: Message) -> Message:
        """The thought where the template looks for it: under any usual name, or in the text."""
        if message["role"] != "assistant":
            return message
        if not self.reads_inline_thought:
            message = with_thought_apart(message)
        if THOUGHT not in message:
            return message
        if self.has_thought_field:
            return message | dict.fromkeys(THOUGHTS, message[THOUGHT])
        rest = {key: value for key, value in message.items() if key != THOUGHT}
        return rest | {"content": self.with_thought(message)}

    def with_thought(self, message: Message) -> str:
        if THOUGHT not in message:
            return message["content"]
        return self.open_thought + message[THOUGHT] + self.close_thought + message["content"]

    def prompt(self, messages: Messages, tools: Schemas) -> str:
        if messages[-1]["role"] != "assistant":
            return self.render(messages, tools, opens=True)
        if not self.thinks:  # the row has written the reply's first words
            return self.render(messages, tools, opens=False, continue_final_message=True)
        # Qwen3's would put an empty thought before them, and DeepSeek's would drop their own.
        text, mark = self.render(messages[:-1], tools, opens=True), self.open_thought.strip()
        words = self.with_thought(messages[-1]).replace(OPEN_THOUGHT, mark)
        if mark in words:
            return text.removesuffix(self.turn_so_far(text) or "") + words
        return text + self.open_answer + words

    def conversation(self, messages: Messages, tools: Schemas) -> tuple[str, dict[int, Span]]:
        """The text, and by their places the assistant's turns in it, each with its end token.

        A template may rewrite earlier turns, so no shorter rendering says where they are. Instead
        the other messages' edges are marked: a turn lies in the gap between two of them.
        """
        places = [n for n, m in enumerate(messages) if m["role"] != "assistant"]
        places = places[messages[0]["role"] == "system" :]  # which a template may move
        marked = [with_edges(m) if n in places else m for n, m in enumerate(messages)]
        pieces = self.render(marked, tools, opens=False).split(EDGE)
        text, spans, offset = self.render(messages, tools, opens=False), {}, 0
        if text != "".join(pieces) or len(pieces) != 2 * len(places) + 1:
            roles = ", ".join(message["role"] for message in messages)
            raise Lost(f"the model's chat template drops or rewrites some of its turns: {roles}")
        for number, before in enumerate(places):
            offset += len(pieces[2 * number]) + len(pieces[2 * number + 1])
            if before + 1 < len(messages) and messages[before + 1]["role"] == "assistant":
                gap, is_last = pieces[2 * number + 2], before + 2 == len(messages)
                start = self.start_in(gap, "tool" if messages[before]["role"] == "tool" else "user")
                if is_last:
                    start, gap = self.as_last_turn(gap, start, messages[-1])
                    text = text[:offset] + gap
                end = len(gap) if is_last else self.end_in(gap, start, messages[before + 1])
                spans[before + 1] = offset + start, offset + end
        return text, spans

    def header(self, role: str) -> str:
        """What opens every turn after a message of that role, whether it has a thought or not."""
        opening = self.openings[role].removesuffix(self.prefill)
        # Where a thought is a message of its own, a header is what closes it.
        for mark in () if self.open_answer else (self.open_thought, self.close_thought):
            opening = opening.partition(mark.strip())[0]
        return opening

    def start_in(self, gap: str, role: str) -> int:
        """Where the model would take over from the prompt, or the template departs from that."""
        at = gap.find(self.header(role).rstrip())
        if at < 0:
            raise Lost("the model's chat template begins a reply otherwise than its prompts end")
        return at + shared_length(gap[at:], self.openings[role])

    def end_in(self, gap: str, start: int, turn: Message) -> int:
        ends = filter(None, [self.end, self.past_end, self.call_end])
        found = [gap.rfind(end) + len(end) for end in ends if end in gap[start:]]
        words = with_thought_apart(turn)["content"].strip()
        return max(found) if found else max(gap.rfind(words) + len(words), start)

    def as_last_turn(self, gap: str, start: int, turn: Message) -> tuple[int, str]:
        """Up to a token that ends it. DeepSeek's, made for prompts, cuts even its thought out."""
        end = self.call_end if "tool_calls" in turn and self.call_end else self.end
        if self.ends_by_next_role:
            gap = gap + end if end else gap.rstrip() + (self.tokenizer.eos_token or "")
        else:
            gap = gap[: self.end_in(gap, start, turn)]
        thought = with_thought_apart(turn).get(THOUGHT, "")
        opening = self.openings["user"][len(self.header("user")) :]
        is_cut_out = thought.strip() not in gap[start:] and not self.has_thought_field
        if is_cut_out and self.close_thought.strip() not in opening:
            before = gap[:start].removesuffix(self.open_thought)
            gap = before + self.with_thought(said(gap[start:].lstrip()) | {THOUGHT: thought})
            start = len(before) + shared_length(self.open_thought, opening)
        return start, gap

    def between(self, told: Messages, tools: Schemas) -> tuple[str, str]:
        """The token that ends a turn, and what follows it up to the model's next words."""
        turn = said(SAID)
        if told[0]["role"] == "tool" and self.writes_calls:
            turn = calls.message([calls.PROBE._replace(name=told[0]["name"] or "unknown")])
        text = self.render([user(ASKED), turn, *map(with_edges, told)], tools, opens=True)
        gap, is_shown, rest = text.rpartition(ASKED)[2].partition(EDGE)
        if not is_shown:
            raise Lost("the model's chat template drops the turns that follow a reply")
        cut = self.end_in(gap, self.start_in(gap, "user"), turn)
        ends = [end for end in (self.end, self.past_end, self.call_end) if gap[:cut].endswith(end)]
        return max(ends, key=len, default=""), gap[cut:] + rest.replace(EDGE, "")

    # --- Reading ----------------------------------------------------------------------------------
    def turn_so_far(self, prompt: str) -> str | None:
        """What a prompt has written of the model's turn. None: it is not in this format."""
        headers = [header for role in self.openings if (header := self.header(role)).strip()]
        starts = [prompt.rfind(header) + len(header) for header in headers if header in prompt]
        return prompt[max(starts) :] if starts else None

    def after_thought(self, turn: str) -> str:
        """Without the thoughts that it begins with. A later mark may be in a call's argument."""
        opening, closing = self.open_thought.strip(), self.close_thought.strip()
        thoughts = rf"(?s)(?:\s*+(?:{re.escape(opening)}.*?)?(?:{re.escape(closing)}|\Z))*+"
        return re.sub(thoughts, "", turn, count=1)

    @property
    def answer_mark(self) -> re.Pattern[str]:
        """A channel's name may have more after it, such as the type of its text."""
        head, bracket, rest = self.open_answer.rpartition("<")
        mark = f"{re.escape(head)}(?: .{{0,40}}?)?{re.escape(bracket + rest)}"
        return re.compile(mark if self.open_answer else re.escape(self.close_thought.strip()))

    def answer(self, prompt: str, text: str) -> str:
        """What the format marks as a turn's answer. An unfinished thought has none."""
        begun = self.turn_so_far(prompt)
        if begun is None:
            return text
        *found, answer = self.answer_mark.split(begun + text) if self.thinks else [text]
        if self.thinks and not found and (self.open_answer or self.open_thought.strip() in answer):
            return ""
        answer = answer[max(len(answer) - len(text), 0) :].removesuffix(self.after_answer)
        return answer.partition(self.open_thought.strip())[0] if self.thinks else answer


def variables_of(entries: Sequence[str]) -> dict[str, Any]:
    """data.template_args."""
    variables: dict[str, Any] = {}
    for name, _, text in (entry.partition("=") for entry in entries):
        variables[name] = cli.BOOLEANS.get(text.lower(), text)
        with suppress(ValueError):
            variables[name] = json.loads(text)
    try:
        return variables | {"today": datetime.fromisoformat(str(variables.get("today", TODAY)))}
    except ValueError:
        raise UserError(f"data.template_args: today must be a date like {TODAY}") from None


def common_length(*items: Sequence[Any]) -> int:
    differing = (n for n, own in enumerate(zip(*items, strict=False)) if len(set(own)) > 1)
    return next(differing, min(map(len, items)))


def shared_length(*texts: str) -> int:
    """Of the beginning that they share, which does not end inside a tag."""
    return len(re.sub(r"[<\[][^<>\[\]\s]*\Z", "", texts[0][: common_length(*texts)]))


def with_edges(message: Message) -> Message:
    """Inside any space and tag around it, which templates trim and look for."""
    text = message["content"]
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    first, last = TAG.match(text, start), TAG.fullmatch(text, max(text.rfind("<"), 0), end)
    if first and last and first.end() <= last.start():
        start, end = first.end(), last.start()
    end = max(start, end)
    return message | {"content": EDGE.join([text[:start], text[start:end], text[end:]])}


def with_call_ids(messages: Messages) -> Messages:
    """Some templates pair a result with its call by an id, or name it after that call."""
    paired, waiting = [], list[Message]()
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            made = enumerate(message["tool_calls"])
            waiting = [{"id": f"{number:06}{n:03}"} | call for n, call in made]  # Mistral's have 9
            message = message | {"tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            call = next((c for c in waiting if c["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        paired.append(message)
    return paired
