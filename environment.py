"""Turns and tools: a reply can act, see a result and go on. A single-turn run uses nothing here.

A reply is one list of ids that only grows: each turn as it was sampled, and after it an observation
that `Reply.mask` marks as context. Nothing is decoded and tokenised again, so the trainer scores
what the sampler saw, even where a chat template would rewrite the past. See docs/turns.md.
"""

import copy
import inspect
import json
import math
import random
import re
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

import data
import reward
from config import Config, UserError, derive_seed, require
from episodes import Actor, Episode, Group, flatten
from grading import conventions, sandbox, tool_worker
from grading.tool_worker import as_text
from reading.calls import CALL_FORMATS, OPEN_CALL, TAGGED, Call, read_calls, type_name
from reading.chat import OPEN_THOUGHT, end_of_turn, templated
from reading.rows import Row
from reward import Score
from rollout import Reply
from support import answers, worker
from support.console import say

TOOL_WORKER = Path(tool_worker.__file__)
FEWEST_WORKERS = 8  # tools often only wait, for a server say
FAULTS = ("malformed", "unknown", "errors", "timeouts")  # each a metric under tool/

Message = dict[str, Any]  # a part of a reply: its `role`, its `content` and what else is known


# --- Environments ---------------------------------------------------------------------------------
class Guess:
    """rollout.env=guess, and all that an environment needs to be."""

    def __init__(self, row: Row) -> None:
        self.secret = int(row["answer"])

    def step(self, text: str) -> tuple[str, float, bool]:
        numbers = re.findall(r"-?\d+(?:\.\d+)?", text)
        if not numbers:
            return "wrong", 0.0, False
        if (guess := float(numbers[-1])) == self.secret:
            return "right", 1.0, True
        return "higher" if guess < self.secret else "lower", 0.0, False


class BlindGuess(Guess):
    """The control: the same game without the hints."""

    def step(self, text: str) -> tuple[str, float, bool]:
        return "wrong", *super().step(text)[1:]


class Game:
    """One reply's environment, and what it has paid."""

    def __init__(self, spec: str, episode: Episode, seed: int) -> None:
        self.spec, self.episode, self.paid = spec, episode, list[Score]()
        self.has_verdict = False  # whether its last step said what is correct
        kind = load("rollout.env", spec)
        random.seed(seed)  # what it draws now is the same for its whole group, and on any rank
        np.random.seed(seed % 2**32)
        with self.blamed("before turn 1"):
            self.env = kind(copy.deepcopy(episode.row))  # a group shares its row

    def answer(self) -> list[Message] | None:
        """What follows the reply's last turn; None once the game is over."""
        with self.blamed(f"in turn {len(self.paid) + 1}"):
            result = conventions.awaited(self.env.step(self.episode.text))
            observation, score, done = self.read(result)
            self.paid.append(score)
            self.episode.turns[-1]["reward"] = score.reward
            return None if done else [{"role": "environment", "content": as_text(observation)}]

    def read(self, result: Any) -> tuple[Any, Score, bool]:
        with suppress(TypeError, ValueError, UserError):
            observation, paid, done = result
            score = reward.as_score(self.spec, paid, "", {})
            self.has_verdict = hasattr(paid, "correct") or "acc" in score.terms
            if done in (True, False) and (done or observation is not None):
                return observation, score, done
        form = "(observation, a finite reward, done as a bool)"
        raise UserError(f"returned {result!r:.200}, not {form},")

    def score(self) -> Score:
        total, last = math.fsum(score.reward for score in self.paid), self.paid[-1]
        figures = Counter[str]()
        for score in self.paid:
            figures.update(score.terms)
        is_right = last.correct or (total >= 1 and not self.has_verdict)
        summed = replace(last, reward=total, correct=is_right, terms=dict(figures))
        return reward.named(summed, self.spec.rpartition(":")[2])

    @contextmanager
    def blamed(self, when: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            is_told = isinstance(error, UserError)
            problem = error if is_told else reward.describe(error, reward.file_of(self.spec))
            is_shared = hasattr(worker.THREAD, "seat")
            raise UserError(
                f"rollout.env {self.spec} {problem} {when}, on the row {self.episode.row!r:.1000} "
                f"and the text {self.episode.text!r:.2000}"
                + ". It ran on a thread, which rollout.workers=1 avoids"
                * is_shared
            ) from None


@contextmanager
def random_state_kept() -> Iterator[None]:
    before = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


# --- Tools ----------------------------------------------------------------------------------------
def python(code: str, **limits: Any) -> tuple[str, str | None]:  # ** is not shown to the model
    """Run a Python program and get what it prints.
    Only the standard library is installed. Nothing is kept between calls.

    Args:
        code: The program.
    """
    fenced = answers.last_code(code) if code.lstrip().startswith("```") else None
    output, problem = sandbox.run({"code": fenced or code, "shows_value": True}, **limits)
    if problem:
        return f"{output.rstrip()}\nError: {problem}".removeprefix("\n"), "errors"
    return output.rstrip() or "It printed nothing.", None


def calculator(expression: str) -> str:
    """Get an exact value.

    Args:
        expression: Whole numbers with + - * / and parentheses.
    """
    return str(reward.calculate(expression))


BUILT_IN = {"guess": Guess, "guess_blind": BlindGuess, "python": python, "calculator": calculator}


def load(key: str, spec: str) -> Any:
    kind = "class" if key == "rollout.env" else "function"
    return BUILT_IN.get(spec) or reward.load_function(spec, key, kind)


def schema_of(spec: str) -> dict[str, Any]:
    """As transformers makes it, except that an argument may go without a type or a description."""

    def stand_in() -> None: ...

    function = load("rollout.tools", spec)
    inner = getattr(function, "func", function)  # a partial's docstring is Python's own
    try:
        given = inspect.signature(function, eval_str=True).parameters.values()
        named = [p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        require(all(p.kind != p.POSITIONAL_ONLY for p in named), "it takes no keywords")
        typed = [p.replace(annotation=Any) if p.annotation is p.empty else p for p in named]
        text, notes, _ = parse_google_format_docstring(inspect.getdoc(inner) or "")
        require(text, "it needs a docstring, which tells the model what it is for")
        lines = [f"    {p.name}: {notes.get(p.name) or p.name}" for p in typed]
        stand_in.__name__ = spec.rpartition(":")[2]
        stand_in.__doc__ = "\n".join([f"{text}\n\nArgs:", *lines]) if lines else text
        stand_in.__annotations__ = {p.name: p.annotation for p in typed}
        vars(stand_in)["__signature__"] = inspect.Signature(typed)
        return get_json_schema(stand_in)
    except UserError as error:
        raise UserError(f"rollout.tools: {spec} cannot be described: {error}") from None
    except Exception as error:  # transformers has types of its own, and a hint can raise anything
        raise UserError(
            f"rollout.tools: {spec} cannot be described ({error!s:.150}). Hints may be str, int, "
            'float, bool, list, dict, Literal, Enum or unions; choices go as (choices: ["a", "b"])'
        ) from None


def in_a_line(schema: dict[str, Any]) -> str:
    """For a model whose template does not describe tools."""
    tool, inputs = schema["function"], schema["function"]["parameters"]["properties"]
    kinds = {k: type_name(v) for k, v in inputs.items()}
    named = (k if kind in ("", "string") else f"{k}: {kind}" for k, kind in kinds.items())
    notes = (f" {k}: {v['description']}" for k, v in inputs.items() if v["description"] != k)
    return f"{tool['name']}({', '.join(named)}): {tool['description']}{''.join(notes)}"


class Tools:
    """Runs calls. Whatever goes wrong becomes the result, for the model to see."""

    def __init__(self, config: Config) -> None:
        self.specs = {spec.rpartition(":")[2]: spec for spec in config.rollout.tools}
        self.schemas = {name: schema_of(spec) for name, spec in self.specs.items()}
        self.files = {n: str(reward.file_of(spec)) for n, spec in self.specs.items() if ":" in spec}
        self.limits = replace(config.reward, timeout=config.rollout.tool_timeout)
        # With more programs than cores at once, waiting would count as a timeout.
        self.cores = threading.Semaphore(config.reward.workers or worker.cores())

    def answer(self, call: "Call") -> Message:
        content, fault = self.outcome(call)
        return {"role": "tool", "name": call.name, "content": content, "fault": fault}

    def outcome(self, call: "Call") -> tuple[str, str | None]:
        """The result, and which of FAULTS it is."""
        if call.name is not None and call.name not in self.specs:
            return f"Error: there is no tool {call.name}, only {', '.join(self.specs)}", "unknown"
        if call.name is None or call.problem:
            return f"Error: the call is malformed: {call.problem}", "malformed"
        try:
            return self.run(self.specs[call.name], call.arguments)
        except TimeoutError:
            return f"Error: no result within {self.limits.timeout:g} seconds", "timeouts"
        except (worker.WorkerError, OSError):
            return "Error: the tool crashed", "errors"

    def run(self, spec: str, arguments: dict[str, Any]) -> tuple[str, str | None]:
        if spec == "python":
            with self.cores:
                return python(**arguments, config=self.limits)
        if spec == "calculator":
            return tool_worker.outcome(calculator, arguments)
        helper = worker.own(TOOL_WORKER)
        try:
            if not helper.is_ready:  # so that imports are not on the call's clock
                helper.ask([self.files], worker.SECONDS_TO_START)
        except (TimeoutError, worker.WorkerError) as error:
            raise UserError(f"rollout.tools do not load in a worker process: {error!r}") from None
        name = spec.rpartition(":")[2]
        return helper.ask([self.files, name, arguments], self.limits.timeout)


# --- Prompts and observations, as ids -------------------------------------------------------------
SAID = "\ufdd0said\ufdd0"  # noncharacters, which no template or tokenizer has a use for
SEAM = "\ufdd1"  # no token may reach across one
CUT = "\n[cut]\n"
MOST_CHARACTERS = 64  # of a token, so that a huge result is not tokenised whole
LESSON = (
    "To use a tool, write <tool_call>name: input</tool_call>, with several inputs as a JSON "
    "object. Its result follows in <tool_response> tags. The tools:\n{}\n\n"
)


class Markup:
    """What the model is shown besides its own words: by its chat template, or as plain text."""

    def __init__(self, config: Config, tokenizer: Any) -> None:
        self.tokenizer, self.data = tokenizer, config.data
        self.limit = config.rollout.max_observation
        self.tools, self.turn_end = Tools(config), tokenizer.decode(end_of_turn(tokenizer))
        self.with_tools = self.data  # the settings under which the template describes them
        self.own_format: str | None = None  # the template's, if it has one of CALL_FORMATS
        if self.tools.specs and tokenizer.chat_template and config.data.chat_template != "off":
            self.find_own_format()
        # Qwen's <tool_response> and <think> are not marked as special, but serve as such.
        added = tokenizer.added_tokens_decoder
        tags = [t.content for t in added.values() if t.special or t.content.startswith(("<", "["))]
        self.control = re.compile(f"(?=(?:{'|'.join(map(re.escape, tags)) or '(?!)'})).", re.S)
        self.anchor = tokenizer.encode("\n", add_special_tokens=False)
        self.closers = {index: token.content for index, token in added.items()}
        self.encode_piece = lru_cache(256)(self.encode_anew)  # observations often agree
        self.unknown, self.has_warned = tokenizer.unk_token_id, False

    def find_own_format(self) -> None:
        """Let the template describe the tools and write a call, and see which format reads that."""
        schemas = list(self.tools.schemas.values())
        options = [*self.data.template_args, f"tools={json.dumps(schemas)}"]
        call = Call("probe", {"text": "two words", "count": 7})
        types = {"text": {"type": "string"}, "count": {"type": "integer"}}
        function = {"name": call.name, "arguments": call.arguments}
        called = [{"type": "function", "id": "call00000", "function": function}]
        asked: Any = [{"role": "user", "content": "Hi"}]
        asked += [{"role": "assistant", "content": "", "tool_calls": called}]
        result = {"role": "tool", "name": "probe", "content": SAID}
        try:
            prompt = templated(self.tokenizer, asked[:1], options)
            whole = templated(self.tokenizer, [*asked, result], options)
        except UserError:  # it refuses such turns
            return
        turn = whole.removeprefix(OPEN_THOUGHT.sub("", prompt))
        turn = turn.partition(SAID)[0].partition(self.turn_end or SAID)[0]
        probe = {"probe": {"function": {"parameters": {"properties": types}}}}
        readable = [f for f in CALL_FORMATS if read_calls(turn, f, probe)[-1:] == [call]]
        if "probe" not in turn and OPEN_CALL in prompt:  # SmolLM3's only says how to write one
            readable = [TAGGED]
        if readable and SAID in whole and all(name in prompt for name in self.tools.specs):
            self.own_format = readable[0]
            self.with_tools = replace(self.data, template_args=options)

    def is_tagged(self, row: Row) -> bool:
        """Whether the row's tools are called in our format, and not the template's."""
        return not (self.own_format and data.uses_chat_template(self.data, self.tokenizer, row))

    def build_prompt(self, row: Row) -> tuple[str, list[int]]:
        if not self.is_tagged(row):
            return data.build_prompt(self.with_tools, self.tokenizer, row)
        own_words = f"{self.data.system} {self.data.prompt} {row.get('prompt')}"
        is_explained = all(word in own_words for word in (OPEN_CALL, *self.tools.specs))
        if is_explained or not self.tools.specs:
            return data.build_prompt(self.data, self.tokenizer, row)
        lesson = LESSON.format("\n".join(map(in_a_line, self.tools.schemas.values())))
        text, ids = data.build_prompt(self.data, self.tokenizer, row, lesson)
        require(
            not (text.startswith(lesson) and self.has_chat_markup(text)),
            "rollout.tools cannot be described in a prompt that has chat markup of its own. Give "
            f"the prompt as messages, or let it name each tool and {OPEN_CALL} itself",
        )
        return text, ids

    def calls(self, text: str, row: Row, prompt: str) -> list[Call]:
        if self.is_tagged(row):  # in the midst of a thought too: the turn has stopped for it
            return read_calls(text, TAGGED, self.tools.schemas)
        opened = "<think>" * prompt.rstrip().endswith("<think>")  # as the template does each time
        said = re.sub(r"(?s)\A\s*<think>.*?(</think>|\Z)", "", opened + text)
        return read_calls(said, str(self.own_format), self.tools.schemas)

    def observation(self, messages: list[Message], row: Row, prompt: str, last: int) -> list[int]:
        """The ids between a turn that ended in the id `last`, and the model's next words."""
        shown = [m | {"content": self.spelled_out(m["content"])} for m in messages]
        text = self.between_turns(shown, row, prompt)
        end = self.closers.get(last, "")
        is_closed = end.strip() and text.lstrip().startswith(end)  # the model has sampled that
        ids = self.encode(text)
        return ids[ids.index(last) + 1 :] if is_closed and last in ids else ids

    def between_turns(self, messages: list[Message], row: Row, prompt: str) -> str:
        """From a chat of which only this is kept, so a template cannot rewrite the real one."""
        config = self.data if self.is_tagged(row) else self.with_tools
        if self.is_tagged(row):
            told = [
                f"<tool_response>{m['content']}</tool_response>" if "name" in m else m["content"]
                for m in messages
            ]
            chat = [{"role": "user", "content": "\n".join(told)}]
        else:
            # An unknown name is the model's text, which the template would not keep as text.
            names = [m["name"] if m["name"] in self.tools.specs else "" for m in messages]
            pairs = zip(names, messages, strict=True)
            chat = [{"role": "tool", "name": name, "content": m["content"]} for name, m in pairs]
        if data.uses_chat_template(config, self.tokenizer, row) or self.has_chat_markup(prompt):
            before = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": SAID}]
            whole = templated(self.tokenizer, before + chat, config.template_args)
            require(SAID in whole, "the model's chat template drops earlier turns")
            return whole.partition(SAID)[2]
        if not self.tools.specs and re.search("^Assistant:", prompt, re.M):
            return f"\n\nUser: {chat[0]['content']}\n\nAssistant:"
        return f"\n{chat[0]['content']}\n"

    def has_chat_markup(self, prompt: str) -> bool:
        """A file's prompts may have had the template applied already."""
        return bool(self.turn_end and self.turn_end in prompt)

    def cut(self, message: Message) -> Message:
        """Within rollout.max_observation. Both ends stay, since an error comes last."""
        text = message["content"].encode("utf-8", "replace").decode()  # no lone surrogates
        if data.most_tokens(text) < self.limit:
            return message | {"content": text}
        reach = self.limit * MOST_CHARACTERS
        text, is_huge = text[:reach] + text[reach:][-reach:], len(text) > 2 * reach

        def is_short(part: str) -> bool:
            return len(self.encode(self.spelled_out(part))) <= self.limit

        def ends(each: int) -> str:
            return text[:each] + CUT + text[len(text) - each :]

        if is_short(text) and not is_huge:
            return message | {"content": text}
        each = bisect_left(range(1, len(text) // 2), True, key=lambda n: not is_short(ends(n)))
        return message | {"content": ends(each), "cut": True}

    def spelled_out(self, content: str) -> str:
        """With a seam in whatever looks like a control token, so that it stays text."""
        return self.control.sub(rf"\g<0>{SEAM}", content)

    def encode(self, text: str) -> list[int]:
        """As it would be in the midst of a text. At a start, some tokenizers add a space."""
        ids = []
        for piece in text.split(SEAM):
            ids += self.encode_piece(piece)
        if not self.has_warned and self.unknown in ids:
            self.has_warned = True
            say(f"warning: the tokenizer does not know all of the observation {text!r:.200}")
        return ids

    def encode_anew(self, piece: str) -> list[int]:
        options = {"add_special_tokens": False, "verbose": False}
        joint = self.tokenizer.encode(f"\n{piece}", **options)
        if joint[: len(self.anchor)] == self.anchor:
            return joint[len(self.anchor) :]
        return self.tokenizer.encode(piece, **options)


# --- The actor ------------------------------------------------------------------------------------
def turns_taken(episode: Episode) -> int:
    return sum(turn["role"] == "assistant" for turn in episode.turns)


@dataclass
class TurnActor(Actor):
    """The actor of a run with rollout.env or rollout.tools."""

    markup: Markup = field(kw_only=True)

    def generate(
        self, rows: dict[int, Row], step: int, samples: int, temperature: float
    ) -> list[Group]:
        built = [self.markup.build_prompt(row) for row in rows.values()]
        seeds = [derive_seed("reply", self.config.seed, step, index) for index in rows]
        requests = self.sampler.requests([ids for _, ids in built], seeds, samples)
        groups = [
            [Episode(index, n, row, *prompt, request.reply, "") for n, request in enumerate(own)]
            for (index, row), prompt, own in zip(rows.items(), built, requests, strict=True)
        ]
        episodes = {id(episode.reply): episode for episode in flatten(groups)}
        games: dict[int, Game] = {}

        def respond(replies: list[Reply]) -> None:
            ended = [episodes[id(reply)] for reply in replies]
            for episode in ended:
                episode.text = self.sampler.text(episode.reply)
                episode.turns.append({"role": "assistant", "content": episode.text})
            with self.clock("act"):
                env = self.config.rollout.env
                told = self.step_games(ended, games, env, step) if env else self.call_tools(ended)
                for episode, messages in zip(ended, told, strict=True):
                    goes_on = messages is not None and self.tell(episode, messages)
                    if env and not goes_on:
                        episode.score = games.pop(id(episode)).score()

        with self.clock("sample"):
            self.sampler.converse(requests, temperature, respond)
        for episode in episodes.values():
            episode.counts = self.counts(episode) | episode.counts
        return groups

    @property
    def workers(self) -> int:
        return self.config.rollout.workers or max(FEWEST_WORKERS, worker.cores())

    def step_games(
        self, episodes: list[Episode], games: dict[int, Game], env: str, step: int
    ) -> list[list[Message] | None]:
        new = [episode for episode in episodes if id(episode) not in games]
        with random_state_kept() if new else nullcontext():
            for episode in new:
                seed = derive_seed("environment", self.config.seed, step, episode.index)
                games[id(episode)] = Game(env, episode, seed)
        own = [games[id(episode)] for episode in episodes]
        if self.workers == 1:
            return [game.answer() for game in own]
        told = worker.while_quick(Game.answer, own)
        return told + worker.side_by_side(Game.answer, own[len(told) :], self.workers)

    def call_tools(self, episodes: list[Episode]) -> list[list[Message] | None]:
        """None for a turn without a call. No call runs whose result could not be used."""
        read = self.markup.calls
        calls = [read(e.text, e.row, e.prompt) if e.reply.stopped else [] for e in episodes]
        for episode, own in zip(episodes, calls, strict=True):
            for name, arguments, _ in own:
                listed = {"type": "function", "function": {"name": name, "arguments": arguments}}
                episode.turns[-1].setdefault("tool_calls", []).append(listed)

        def answer(own: list[Call]) -> list[Message]:
            return [self.markup.tools.answer(call) for call in own]

        due = [own * self.may_go_on(e) for e, own in zip(episodes, calls, strict=True) if own]
        results = iter(worker.side_by_side(answer, due, self.workers))
        return [next(results) if own else None for own in calls]

    def may_go_on(self, episode: Episode) -> bool:
        limits, tokens = self.config.rollout, len(episode.reply.ids)
        return turns_taken(episode) < limits.max_turns and tokens < limits.max_tokens

    def tell(self, episode: Episode, messages: list[Message]) -> bool:
        """Add an observation if there is room for another turn, and say whether there was."""
        if not self.may_go_on(episode):  # to run out of tokens is to be cut off; of turns, is not
            episode.reply.stopped &= turns_taken(episode) == self.config.rollout.max_turns
            episode.counts["reply/out_of_turns"] = episode.reply.stopped
            return False
        reply, messages = episode.reply, [self.markup.cut(message) for message in messages]
        ids = self.markup.observation(messages, episode.row, episode.prompt, reply.ids[-1])
        if len(reply.ids) + len(ids) >= self.config.rollout.max_tokens:
            episode.turns += [message | {"unseen": True} for message in messages]
            reply.stopped = False
            return False
        episode.turns += messages
        reply.observe(ids)
        return True

    def counts(self, episode: Episode) -> dict[str, float]:
        turns, reply = episode.turns, episode.reply
        counts: dict[str, float] = {
            "reply/turns": turns_taken(episode),
            "reply/out_of_turns": 0,
            "reply/observed": len(reply.ids) - reply.length,
            "reply/cut_observations": sum("cut" in turn for turn in turns),
        }
        if self.config.rollout.tools:
            counts["tool/calls"] = sum(turn["role"] == "tool" for turn in turns)
            counts |= {f"tool/{f}": sum(turn.get("fault") == f for turn in turns) for f in FAULTS}
        return counts

    def grade(self, episodes: list[Episode], step: int = 0) -> None:
        """The last turn. A user's grader finds the others in its row."""
        if self.config.rollout.env:
            return  # it has paid already
        graded = [replace(e, row=e.row | {conventions.TURNS: e.turns}) for e in episodes]
        super().grade(graded, step)
        for episode, twin in zip(episodes, graded, strict=True):
            episode.score = twin.score
