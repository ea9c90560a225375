"""Turns and tools: a reply can act, see a result and go on. A single-turn run uses nothing here.

A reply is one list of ids that only grows: each turn as it was sampled, and after it an observation
that `Reply.mask` marks as context. Nothing is decoded and tokenised again, so the trainer scores
what the sampler saw, even where a chat template would rewrite the past. See docs/turns.md.
"""

import inspect
import math
import random
import re
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

import data
import reward
from config import Config, UserError, derive_seed, require
from grading import conventions, functions, sandbox, tool_worker
from grading.tool_worker import as_text
from reading.calls import Call
from reading.chat import Chat, most_tokens
from reading.conversation import Message
from reading.rows import Row
from reward import Score
from rollout import Reply, Request, Sampler
from support import answers, worker
from support.console import Clock

TOOL_WORKER = Path(tool_worker.__file__)
FEWEST_WORKERS = 8  # tools often only wait, for a server say
FAULTS = ("malformed", "unknown", "errors", "timeouts")  # each a metric under tool/
CUT = "\n[cut]\n"
MOST_CHARACTERS = 64  # of a token, so that a huge result is not tokenised whole


@dataclass
class Dialogue:
    """A reply while it is being written."""

    index: int  # its prompt's place in the step
    row: Row
    prompt: str
    reply: Reply
    text: str = ""  # of its last turn
    turns: list[Message] = field(default_factory=list)
    game: "Game | None" = None  # from its first turn to its last, with rollout.env
    score: Score = reward.NO_ANSWER  # what that has paid
    is_out_of_turns: bool = False

    @property
    def turns_taken(self) -> int:
        return sum(turn["role"] == "assistant" for turn in self.turns)


# --- Environments ---------------------------------------------------------------------------------
class Guess:
    """rollout.env=guess, and all that an environment needs to be."""

    def __init__(self, row: Row) -> None:
        self.secret = int(row["answer"])

    def step(self, text: str) -> tuple[str, float, bool]:
        numbers = re.findall(r"-?\d+(?:\.\d+)?", answers.marked(text))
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

    def __init__(self, spec: str, dialogue: Dialogue, seed: int) -> None:
        self.spec, self.dialogue, self.paid = spec, dialogue, list[Score]()
        self.has_verdict = False  # whether its last step said what is correct
        kind = load("rollout.env", spec)
        random.seed(seed)  # what it draws now is the same for its whole group, and on any rank
        np.random.seed(seed % 2**32)
        with self.blamed("before turn 1"):
            self.env = kind(conventions.users_copy(dialogue.row))

    def answer(self) -> list[Message] | None:
        """What follows the reply's last turn; None once the game is over."""
        with self.blamed(f"in turn {len(self.paid) + 1}"):
            result = conventions.awaited(self.env.step(self.dialogue.text))
            observation, score, done = self.read(result)
            self.paid.append(score)
            self.dialogue.turns[-1]["reward"] = score.reward
            return None if done else [{"role": "environment", "content": as_text(observation)}]

    def read(self, result: Any) -> tuple[Any, Score, bool]:
        with suppress(TypeError, ValueError, UserError):
            observation, paid, done = result
            score = functions.as_score(self.spec, paid, "", {})
            self.has_verdict = hasattr(paid, "correct") or "acc" in score.terms
            if done in (True, False) and (done or observation is not None):
                return observation, score, done
        form = f"(observation, a reward {functions.IN_RANGE}, done as a bool)"
        raise UserError(f"returned {result!r:.200}, not {form},")

    def score(self) -> Score:
        total, last = math.fsum(score.reward for score in self.paid), self.paid[-1]
        figures = Counter[str]()
        for score in self.paid:
            figures.update(score.terms)
        is_right = last.correct or (total >= 1 and not self.has_verdict)
        name = self.spec.rpartition(":")[2]
        terms = {f"{name}/{key}": float(value) for key, value in figures.items()}
        return replace(last, reward=total, correct=is_right, terms=terms)

    @contextmanager
    def blamed(self, when: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            is_told = isinstance(error, UserError)
            problem = error if is_told else functions.describe(error, functions.file_of(self.spec))
            notice = f"rollout.env {self.spec} {problem!s:.1200} {when}, on the row "
            notice += f"{self.dialogue.row!r:.1000} and the text {self.dialogue.text!r:.2000}"
            if hasattr(worker.THREAD, "seat"):
                notice += ". It ran on a thread, which rollout.workers=1 avoids"
            raise UserError(notice) from None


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
    return BUILT_IN.get(spec) or functions.load_function(spec, key, kind)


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


def chat_for(config: Config, tokenizer: Any) -> Chat:
    return Chat(config.data, tokenizer, list(map(schema_of, config.rollout.tools)))


class Tools:
    """Runs calls. Whatever goes wrong becomes the result, for the model to see."""

    def __init__(self, config: Config) -> None:
        self.specs = {spec.rpartition(":")[2]: spec for spec in config.rollout.tools}
        self.files = {
            n: str(functions.file_of(spec)) for n, spec in self.specs.items() if ":" in spec
        }
        self.limits = replace(config.reward, timeout=config.rollout.tool_timeout)
        # With more programs than cores at once, waiting would count as a timeout.
        self.cores = threading.Semaphore(config.reward.workers or worker.cores())

    def answer(self, call: Call) -> Message:
        content, fault = self.outcome(call)
        return {"role": "tool", "name": call.name, "content": content, "fault": fault}

    def outcome(self, call: Call) -> tuple[str, str | None]:
        """The result, and which of FAULTS it is."""
        if call.name is not None and call.name not in self.specs:
            return f"Error: there is no tool {call.name}, only {', '.join(self.specs)}", "unknown"
        if call.name is None or call.problem:
            return f"Error: the call is malformed: {call.problem}", "malformed"
        try:
            return self.run(self.specs[call.name], call.arguments)
        except TimeoutError:
            return f"Error: no result within {self.limits.timeout:g} seconds", "timeouts"
        except MemoryError:
            return f"Error: the tool took over {self.limits.memory_mb} MB of memory", "errors"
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
        name, limits = spec.rpartition(":")[2], self.limits
        return helper.ask([self.files, name, arguments], limits.timeout, limits.memory_mb * 2**20)


# --- Turns ----------------------------------------------------------------------------------------
def cut(message: Message, chat: Chat, limit: int) -> Message:
    """Within rollout.max_observation. Both ends stay, since an error comes last."""
    text = message["content"].encode("utf-8", "replace").decode()  # no lone surrogates
    if most_tokens(text) < limit:
        return message | {"content": text}
    reach = limit * MOST_CHARACTERS
    text, is_huge = text[:reach] + text[reach:][-reach:], len(text) > 2 * reach

    def is_short(part: str) -> bool:
        return len(chat.encode(chat.spelled_out(part))) <= limit

    def ends(each: int) -> str:
        return text[:each] + CUT + text[len(text) - each :]

    if is_short(text) and not is_huge:
        return message | {"content": text}
    each = bisect_left(range(1, len(text) // 2), True, key=lambda n: not is_short(ends(n)))
    return message | {"content": ends(each), "cut": True}


class Turns:
    """Answers the turns of one batch of replies, for `Sampler.sample`."""

    def __init__(
        self,
        chat: Chat,
        config: Config,
        sampler: Sampler,
        clock: Clock,
        rows: dict[int, Row],
        prompts: list[tuple[str, list[int]]],
        step: int,
    ) -> None:
        self.chat, self.config, self.sampler, self.clock = chat, config, sampler, clock
        self.tools = Tools(config)
        self.rows, self.prompts, self.step = list(rows.items()), prompts, step
        self.workers = config.rollout.workers or max(FEWEST_WORKERS, worker.cores())
        self.dialogues: dict[tuple[int, int], Dialogue] = {}  # by Request.place

    def respond(self, requests: list[Request]) -> None:
        ended = [self.dialogue_of(request) for request in requests]
        for dialogue in ended:
            dialogue.text = self.sampler.text(dialogue.reply)
            dialogue.turns.append({"role": "assistant", "content": dialogue.text})
        with self.clock("act"):
            env = self.config.rollout.env
            told = self.step_games(ended, env) if env else self.call_tools(ended)
            for dialogue, messages in zip(ended, told, strict=True):
                goes_on = messages is not None and self.tell(dialogue, messages)
                if dialogue.game and not goes_on:
                    dialogue.score, dialogue.game = dialogue.game.score(), None

    def dialogue_of(self, request: Request) -> Dialogue:
        if request.place not in self.dialogues:
            number, _ = request.place
            begun = Dialogue(*self.rows[number], self.prompts[number][0], request.reply)
            self.dialogues[request.place] = begun
        return self.dialogues[request.place]

    def step_games(self, dialogues: list[Dialogue], env: str) -> list[list[Message] | None]:
        games = []
        is_first_turn = any(dialogue.game is None for dialogue in dialogues)
        with random_state_kept() if is_first_turn else nullcontext():
            for dialogue in dialogues:
                if dialogue.game is None:
                    seed = derive_seed("environment", self.config.seed, self.step, dialogue.index)
                    dialogue.game = Game(env, dialogue, seed)
                answer = self.chat.template.answer(self.before(dialogue), dialogue.text)
                dialogue.text = answers.turn(dialogue.text, answer)
                games.append(dialogue.game)
        if self.workers == 1:
            return [game.answer() for game in games]
        told = worker.while_quick(Game.answer, games)
        return told + worker.side_by_side(Game.answer, games[len(told) :], self.workers)

    def call_tools(self, dialogues: list[Dialogue]) -> list[list[Message] | None]:
        """None for a turn without a call. No call runs whose result could not be used."""
        calls = [self.calls_in(d) if d.reply.stopped else [] for d in dialogues]
        due = []
        for dialogue, own in zip(dialogues, calls, strict=True):
            for name, arguments, _ in own:
                listed = {"type": "function", "function": {"name": name, "arguments": arguments}}
                dialogue.turns[-1].setdefault("tool_calls", []).append(listed)
            if own:
                due.append(own if self.may_go_on(dialogue) else [])

        def answer(own: list[Call]) -> list[Message]:
            return [self.tools.answer(call) for call in own]

        results = iter(worker.side_by_side(answer, due, self.workers))
        return [next(results) if own else None for own in calls]

    def before(self, dialogue: Dialogue) -> str:
        return self.chat.before_turn(
            dialogue.prompt, dialogue.reply.ids[: dialogue.reply.last_turn]
        )

    def calls_in(self, dialogue: Dialogue) -> list[Call]:
        posed = data.posed(self.config.data, dialogue.row)
        return self.chat.calls(posed, self.before(dialogue), dialogue.text)

    def may_go_on(self, dialogue: Dialogue) -> bool:
        limits, tokens = self.config.rollout, len(dialogue.reply.ids)
        return dialogue.turns_taken < limits.max_turns and tokens < limits.max_tokens

    def tell(self, dialogue: Dialogue, messages: list[Message]) -> bool:
        """Add an observation if there is room for another turn, and say whether there was."""
        reply = dialogue.reply
        if not self.may_go_on(dialogue):  # to run out of tokens is to be cut off; of turns, is not
            reply.stopped &= dialogue.turns_taken == self.config.rollout.max_turns
            dialogue.is_out_of_turns = reply.stopped
            return False
        messages = [cut(m, self.chat, self.config.rollout.max_observation) for m in messages]
        ending = reply.ids[-1] if reply.ids[-1] in self.sampler.stop_ids else None
        posed = data.posed(self.config.data, dialogue.row)
        ids = self.chat.observation(posed, dialogue.prompt, messages, ending)
        if len(reply.ids) + len(ids) >= self.config.rollout.max_tokens:
            dialogue.turns += [message | {"unseen": True} for message in messages]
            reply.stopped = False
            return False
        dialogue.turns += messages
        reply.observe(ids)
        return True

    def outcome(self, number: int, sample: int) -> dict[str, Any]:
        """The fields of an Episode that its turns decide."""
        dialogue = self.dialogues[number, sample]
        turns, reply = dialogue.turns, dialogue.reply
        counts: dict[str, float] = {
            "reply/turns": dialogue.turns_taken,
            "reply/out_of_turns": dialogue.is_out_of_turns,
            "reply/observed": len(reply.ids) - reply.length,
            "reply/cut_observations": sum("cut" in turn for turn in turns),
        }
        if self.config.rollout.tools:
            counts["tool/calls"] = sum(turn["role"] == "tool" for turn in turns)
            counts |= {f"tool/{f}": sum(turn.get("fault") == f for turn in turns) for f in FAULTS}
        return {"score": dialogue.score, "turns": turns, "counts": counts}
