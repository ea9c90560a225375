"""Turns and tools: a reply can act, see a result and go on. A single-turn run uses nothing here.

A reply is one list of ids that only grows: each turn as it was sampled, and after it an observation
that `Reply.mask` marks as context. Nothing is decoded and tokenised again, so the trainer scores
what the sampler saw, even where a chat template would rewrite the past. See docs/turns.md.
"""

import copy
import inspect
import math
import random
import re
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

import data
import reward
from config import Config, UserError, derive_seed, require
from grading import conventions, functions, sandbox, tool_worker
from grading.tool_worker import as_text
from reading import calls
from reading.calls import Call
from reading.chat import Chat, Posed, most_tokens
from reading.conversation import Message, said
from reading.rows import Row
from reward import Score
from rollout import Reply, Request, Respond, Sampler
from support import answers, worker
from support.console import Clock

TOOL_WORKER = Path(tool_worker.__file__)
FEWEST_WORKERS = 8  # tools often only wait, for a server say
FAULTS = ("malformed", "unknown", "errors", "timeouts")  # each a metric under tool/
NO_FORM = (
    "is no class with a step(text), nor one of TRL's, which needs no arguments and has reset(**row)"
)
CUT = "\n[cut]\n"
MOST_CHARACTERS = 64  # of a token, so that a huge result is not tokenised whole

Place = tuple[int, int, int]  # of a reply: its step, its prompt's index, and its sample


@dataclass
class Dialogue:
    """A reply while it is being written."""

    posed: Posed
    prompt: str
    game: "Game | None"  # with rollout.env
    reply: Reply = field(default_factory=Reply)
    text: str = ""  # of its last turn
    calls: list[Call] = field(default_factory=list)  # in that turn
    told: list[Message] | None = None  # the answer to that turn. None: it was the last
    turns: list[Message] = field(default_factory=list)
    score: Score = reward.NO_ANSWER  # what its game has paid
    turns_taken: int = 0
    is_out_of_turns: bool = False
    pending: Future[None] | None = None  # while a thread answers it
    recalled: list[Message] = field(default_factory=list)  # calls' results from before a resume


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
    """One reply's environment, and what it has paid. This form's `step` answers and pays turns."""

    def __init__(self, spec: str, row: Row, seed: Callable[[int], None]) -> None:
        self.spec, self.row, self.paid = spec, row, list[Score]()
        self.seed = seed  # sets the random numbers for a turn of this reply
        self.has_verdict = False  # whether its last reward decides what is correct
        kind = load("rollout.env", spec)
        with self.blamed("before turn 1"):
            self.env, self.opening = self.begin(kind)

    def begin(self, kind: Any) -> tuple[Any, str]:
        """The user's object, and the text that it adds to the prompt."""
        return kind(conventions.users_copy(self.row)), ""

    def answer(self, dialogue: Dialogue) -> list[Message] | None:
        """What follows a turn without a call; None once the game is over."""
        self.seed(dialogue.turns_taken)
        with self.blamed(f"in turn {dialogue.turns_taken}", dialogue.text):
            result = conventions.awaited(self.env.step(dialogue.text))
            observation, score, done = self.read(result)
            self.paid.append(score)
            dialogue.turns[-1]["reward"] = score.reward
            return None if done else [{"role": "environment", "content": as_text(observation)}]

    def read(self, result: Any) -> tuple[Any, Score, bool]:
        with suppress(TypeError, ValueError, UserError):
            observation, paid, done = result
            score = functions.as_score(self.spec, paid, "", {})
            is_said = hasattr(paid, "correct") or "acc" in score.terms
            self.has_verdict = is_said or score.correct is None
            if done in (True, False) and (done or observation is not None):
                return observation, score, done
        form = f"(observation, a reward {functions.IN_RANGE}, done as a bool)"
        raise UserError(f"returned {result!r:.200}, not {form},")

    def score(self) -> Score:
        if not self.paid:  # all its turns were calls
            return Score(0.0, correct=False, formatted=None)
        total, last = math.fsum(score.reward for score in self.paid), self.paid[-1]
        figures = Counter[str]()
        for score in self.paid:
            figures.update(score.terms)
        is_right = last.correct if self.has_verdict else last.correct or total >= 1
        name = self.spec.rpartition(":")[2]
        terms = {f"{name}/{key}": float(value) for key, value in figures.items()}
        return replace(last, reward=total, correct=is_right, terms=terms)

    @contextmanager
    def blamed(self, when: str, text: str | None = None) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            is_told = isinstance(error, UserError)
            problem = error if is_told else functions.describe(error, functions.file_of(self.spec))
            notice = f"rollout.env {self.spec} {problem!s:.1200} {when}, on the row "
            notice += f"{self.row!r:.1000}"
            if text is not None:
                notice += f" and the text {text!r:.2000}"
            if hasattr(worker.THREAD, "seat"):
                notice += ". It ran on a thread, which rollout.workers=1 avoids"
            raise UserError(notice) from None


class TrlGame(Game):
    """As TRL's environment_factory has it: `reset`, methods that are tools, and `get_reward`."""

    def begin(self, kind: Any) -> tuple[Any, str]:
        env, columns = kind(), conventions.as_in_file(self.row)
        if columns["task"] == "custom":  # no column of the file: `reset` may have its own default
            del columns["task"]
        text = conventions.awaited(conventions.by_keyword(env.reset, copy.deepcopy(columns)))
        require(isinstance(text, str | None), f"returned {text!r:.200} from reset, not text,")
        return env, text or ""

    def answer(self, dialogue: Dialogue) -> None:
        """A turn without a call is the last."""

    def score(self) -> Score:
        self.seed(0)  # not in the other form, whose steps may be on threads now
        with self.blamed("after the last turn"):
            paid = conventions.awaited(getattr(self.env, "get_reward", lambda: None)())
            if paid is None or paid != paid:
                return reward.DOES_NOT_APPLY
            with suppress(UserError):
                self.paid.append(functions.as_score(self.spec, paid, "", self.row))
            form = f"a reward {functions.IN_RANGE}"
            require(self.paid, f"returned {paid!r:.200} from get_reward, not {form},")
        self.has_verdict = True  # as a reward function's result would
        return super().score()


def form_of(spec: str) -> type[Game]:
    """By its constructor, since TRL's users may well call a tool `step`."""
    kind = load("rollout.env", spec)
    if hasattr(kind, "reset") or not hasattr(kind, "step"):
        with suppress(TypeError, ValueError):
            inspect.signature(kind).bind()
            if "row" not in conventions.parameters_of(kind):
                return TrlGame
    require(hasattr(kind, "step"), f"rollout.env: {spec} {NO_FORM}")
    return Game


def trl_instance(spec: str | None) -> Any:
    """One to look at, since a factory's class shows no other way. None for any other form."""
    if spec is None or form_of(spec) is Game:
        return None
    try:
        env = load("rollout.env", spec)()
    except (Exception, SystemExit) as error:
        problem = functions.describe(error, functions.file_of(spec))
        raise UserError(f"rollout.env {spec} {problem} when it was made") from None
    require(hasattr(env, "reset"), f"rollout.env: {spec} {NO_FORM}")
    return env


def pays_nothing(spec: str | None) -> bool:
    env = trl_instance(spec)
    return env is not None and not hasattr(env, "get_reward")


def method_schemas(spec: str | None) -> list[dict[str, Any]]:
    """Of an environment's tools, just as TRL makes them."""
    env, schemas = trl_instance(spec), []
    for name, _ in inspect.getmembers(type(env), inspect.isfunction):
        if name.startswith("_") or name in ("reset", "get_reward"):
            continue
        try:
            schemas.append(get_json_schema(getattr(env, name)))
        except Exception as error:  # transformers has types of its own
            raise UserError(
                f"rollout.env: {spec} has the public method {name}, which cannot be described as a "
                f"tool ({error!s:.200}). If it is none, begin its name with _"
            ) from None
    return schemas


def begin_group(
    config: Config, chat: Chat, row: Row, step: int, index: int, samples: int = 1
) -> tuple[Posed, list[Game]]:
    """A group's prompt, and with rollout.env a game for each of its replies."""
    posed, spec, games = data.posed(config.data, row), config.rollout.env, list[Game]()
    if spec is None:
        return posed, games
    form = form_of(spec)
    with random_state_kept():
        for sample in range(samples):
            seed_random(config, step, index)  # alike for the whole group
            games.append(form(spec, row, partial(seed_random, config, step, index, sample)))
    opening, *others = dict.fromkeys(game.opening for game in games)
    if others:
        raise UserError(
            f"rollout.env {spec}: a group shares its prompt, but reset gave both {opening!r:.200} "
            f"and {others[0]!r:.200} for the row {row!r:.1000}. Let it depend only on the row, and "
            "on the functions of `random` and `numpy.random`, which are seeded for it"
        )
    if not opening:
        return posed, games
    require(
        not posed.has_markup,
        f"rollout.env {spec}: the text from reset cannot follow a prompt that has chat markup of "
        "its own: give the prompt as messages",
    )
    *earlier, last = posed.messages
    posed = posed._replace(messages=[*earlier, last | {"content": last["content"] + opening}])
    require(
        most_tokens(opening) <= data.MAX_TEXT_BYTES and chat.fits(posed, chat.prompt_limit),
        f"rollout.env {spec}: with the text from reset, the prompt is over 1 MB or the "
        f"{chat.prompt_limit:,} tokens that data.max_prompt_tokens and rollout.max_tokens leave "
        f"it in this model, on the row {row!r:.1000}",
    )
    return posed, games


def seed_random(config: Config, *place: int) -> None:
    """So that an environment draws the same numbers on any rank, and after a resume."""
    seed = derive_seed("environment", config.seed, *place)
    random.seed(seed)
    np.random.seed(seed % 2**32)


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
    schemas = [*map(schema_of, config.rollout.tools), *method_schemas(config.rollout.env)]
    names = [schema["function"]["name"] for schema in schemas]
    require(
        len(set(names)) == len(names),
        f"two of rollout.tools and the methods of rollout.env have the same name: {names}",
    )
    return Chat(config.data, tokenizer, schemas)


class Tools:
    """Runs calls. Whatever goes wrong becomes the result, for the model to see."""

    def __init__(self, config: Config, chat: Chat) -> None:
        self.names = [schema["function"]["name"] for schema in chat.tools]
        self.specs = {spec.rpartition(":")[2]: spec for spec in config.rollout.tools}
        self.files = {
            n: str(functions.file_of(spec)) for n, spec in self.specs.items() if ":" in spec
        }
        self.limits = replace(config.reward, timeout=config.rollout.tool_timeout)
        # With more programs than cores at once, waiting would count as a timeout.
        self.cores = threading.Semaphore(config.reward.workers or worker.cores())

    def answer(self, call: Call, game: Game | None) -> Message:
        content, fault = self.outcome(call, game)
        return {"role": "tool", "name": call.name, "content": content, "fault": fault}

    def method(self, call: Call, game: Game | None) -> Any:
        """The environment's that it calls, if any. Its other attributes are out of reach."""
        is_method = call.name in self.names and call.name not in self.specs
        return getattr(game.env, str(call.name)) if game and is_method else None

    def may_wait(self, call: Call) -> bool:
        is_run = call.name in self.names and not call.problem
        return is_run and self.specs.get(str(call.name)) != "calculator"

    def outcome(self, call: Call, game: Game | None) -> tuple[str, str | None]:
        """The result, and which of FAULTS it is."""
        if call.name is not None and call.name not in self.names:
            return f"Error: there is no tool {call.name}, only {', '.join(self.names)}", "unknown"
        if call.name is None or call.problem:
            return f"Error: the call is malformed: {call.problem}", "malformed"
        if method := self.method(call, game):
            return tool_worker.outcome(method, call.arguments)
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
    """Holds the replies' dialogues until they are graded, and answers their turns."""

    def __init__(self, chat: Chat, config: Config, sampler: Sampler, clock: Clock) -> None:
        self.chat, self.config, self.sampler, self.clock = chat, config, sampler, clock
        self.tools = Tools(config, chat)
        self.workers = config.rollout.workers or max(FEWEST_WORKERS, worker.cores())
        self.dialogues: dict[Place, Dialogue] = {}
        self.replies = 0  # that take turns at once
        self.steps, self.step_seconds = 0, 0.0  # of the environments', on this thread

    def begin(self, row: Row, step: int, index: int, samples: int) -> tuple[str, list[int]]:
        """A group's dialogues. Returns their prompt."""
        with self.clock("act"):
            posed, games = begin_group(self.config, self.chat, row, step, index, samples)
        prompt, ids = self.chat.prompt(posed)
        for sample in range(samples):
            game = games[sample] if games else None
            self.dialogues[step, index, sample] = Dialogue(posed, prompt, game)
        return prompt, ids

    @contextmanager
    def answering(self, places: list[list[Place]]) -> Iterator[Respond]:
        """For one call of the sampler, with these groups."""
        groups = [[self.dialogues[place] for place in group] for group in places]
        by_step = Counter(step for group in places for step, _, _ in group)
        self.replies = min(max(by_step.values(), default=0), self.sampler.config.batch_limit)
        self.steps, self.step_seconds = 0, 0.0
        with closing(worker.Pool(self.workers)) as pool, random_state_kept():
            yield partial(self.respond, groups, pool)

    def respond(
        self,
        groups: list[list[Dialogue]],
        pool: worker.Pool,
        requests: list[Request],
        seconds: float,
    ) -> None:
        dialogues = [groups[number][sample] for number, sample in (r.place for r in requests)]
        with self.clock("act"):
            for dialogue, request in zip(dialogues, requests, strict=True):
                if not dialogue.pending:
                    self.read_turn(dialogue, request.reply)
                    self.ask(dialogue, pool)
            pending = [dialogue.pending for dialogue in dialogues if dialogue.pending]
            if len(pending) == len(dialogues):
                worker.wait_for_any(pending, seconds)
            for dialogue in dialogues:
                if dialogue.pending and dialogue.pending.done():
                    dialogue.pending = dialogue.pending.result()  # None, unless it raises
                    self.settle(dialogue)

    def read_turn(self, dialogue: Dialogue, reply: Reply) -> None:
        dialogue.reply, text = reply, self.sampler.text(reply)
        before = self.chat.before_turn(dialogue.prompt, reply.ids[: reply.last_turn])
        dialogue.text = answers.turn(text, self.chat.template.answer(before, text))
        may_call = self.chat.tools and reply.stopped
        dialogue.calls = self.chat.calls(dialogue.posed, before, text) if may_call else []
        turn = calls.message(dialogue.calls) if dialogue.calls else {}
        dialogue.turns.append(turn | said(text))
        dialogue.turns_taken += 1

    def ask(self, dialogue: Dialogue, pool: worker.Pool) -> None:
        if self.takes_a_thread(dialogue):
            dialogue.pending = pool.submit(self.answer, dialogue)
            return
        if dialogue.game and self.methods(dialogue):
            dialogue.game.seed(dialogue.turns_taken)  # not on a thread, to spare this one's draws
        began = time.monotonic()
        self.answer(dialogue)
        if not dialogue.calls:
            self.steps += 1
            self.step_seconds += time.monotonic() - began
        self.settle(dialogue)

    def takes_a_thread(self, dialogue: Dialogue) -> bool:
        """Calls that may wait do, and so do steps once they prove slow.

        But as in TRL, a method that is not `async` stays on this thread. One that needs to, as for
        sqlite, would elsewhere raise what passes for its result.
        """
        methods = (self.tools.method(call, dialogue.game) for call in self.methods(dialogue))
        if self.workers == 1 or not all(map(inspect.iscoroutinefunction, methods)):
            return False
        if dialogue.calls or type(dialogue.game) is not Game:
            return any(map(self.tools.may_wait, dialogue.calls))
        return worker.is_worth_sharing(self.step_seconds, self.steps, self.replies - 1)

    def methods(self, dialogue: Dialogue) -> list[Call]:
        return [call for call in dialogue.calls if self.tools.method(call, dialogue.game)]

    def answer(self, dialogue: Dialogue) -> None:
        """A tool is not run if its result could not be used. A method is, for what it changes."""
        game = dialogue.game
        if not dialogue.calls:
            dialogue.told = game.answer(dialogue) if game else None
            return
        dialogue.told = []
        for call in dialogue.calls if self.may_go_on(dialogue) else self.methods(dialogue):
            known = dialogue.recalled.pop(0) if dialogue.recalled else None
            if known is None or self.tools.method(call, game):
                known = self.tools.answer(call, game)
            dialogue.told.append(known)

    def settle(self, dialogue: Dialogue) -> None:
        """Once it has its answer, it takes another turn or is over."""
        if dialogue.told is None or not self.tell(dialogue, dialogue.told):
            dialogue.reply.is_over = True
            if dialogue.game:
                dialogue.score = dialogue.game.score()

    def may_go_on(self, dialogue: Dialogue) -> bool:
        limits, tokens = self.config.rollout, len(dialogue.reply.ids)
        return dialogue.turns_taken < limits.max_turns and tokens < limits.max_tokens

    def tell(self, dialogue: Dialogue, messages: list[Message]) -> bool:
        """Add an observation if there is room for another turn, and say whether there was."""
        reply, limit = dialogue.reply, self.config.rollout.max_observation
        messages = [cut(message, self.chat, limit) for message in messages]
        unseen = [message | {"unseen": True} for message in messages]
        if not self.may_go_on(dialogue):  # to run out of tokens is to be cut off; of turns, is not
            reply.stopped &= dialogue.turns_taken == self.config.rollout.max_turns
            dialogue.is_out_of_turns = reply.stopped
            dialogue.turns += unseen if dialogue.calls else []
            return False
        ending = reply.ids[-1] if reply.ids[-1] in self.sampler.stop_ids else None
        ids = self.chat.observation(dialogue.posed, dialogue.prompt, messages, ending)
        if len(reply.ids) + len(ids) >= self.config.rollout.max_tokens:
            dialogue.turns += unseen
            reply.stopped = False
            return False
        dialogue.turns += messages
        reply.observe(ids)
        return True

    def outcome(self, place: Place) -> dict[str, Any]:
        """The fields of an Episode that its turns decide."""
        dialogue = self.dialogues[place]
        turns, reply = list(dialogue.turns), dialogue.reply
        counts: dict[str, float] = {
            "reply/turns": dialogue.turns_taken,
            "reply/out_of_turns": dialogue.is_out_of_turns,
            "reply/observed": len(reply.ids) - reply.length,
            "reply/cut_observations": sum("cut" in turn for turn in turns),
        }
        if self.chat.tools:
            counts["tool/calls"] = sum(turn["role"] == "tool" for turn in turns)
            counts |= {f"tool/{f}": sum(turn.get("fault") == f for turn in turns) for f in FAULTS}
        return {"score": dialogue.score, "turns": turns, "counts": counts}

    def forget(self, places: Iterable[Place]) -> None:
        for place in places:
            self.dialogues.pop(place, None)
