"""Start-up checks of the rows, against the ways in which a run can be wrong and look well."""

import itertools
import pickle
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import data
import distributed
import environment
import tasks
from config import ENV_TERM, TASK_TERM, Config, DataConfig, require, term_names
from data import Data
from episodes import choose_row
from grading import sandbox
from grading.conventions import Context, Trial
from harness.records import read_line, read_lines
from reading.chat import Chat, Posed
from reading.conversation import THOUGHT, is_taught, with_thought_apart
from reading.problems import ROWS_TO_CHECK, Skipped
from reading.rows import Lost, Row, Unusable, has_answer, holds, source_of
from support import answers, cli, worker
from support.console import quoted, say
from tasks import NO_REPLY, OWN_REPLY, UNGRADED, task_named

PROGRAMS_TO_CHECK = 8  # of each file
MOST_NUMBERS = 4  # of a puzzle that is quick to solve


class Problem(NamedTuple):
    is_grave: bool  # it leaves the model no way to a right reward
    text: str


def check_settings(config: Config) -> None:
    """Those that only training needs."""
    require(
        config.data.train or task_named(config.data.task).generate,
        f"data.task={config.data.task} has no generator: set data.train to a file",
    )
    require(
        config.teacher.path or config.algo.advantage != "none",
        "algo/distill learns from a teacher: set teacher.path to a hub name or a folder",
    )
    cli.check_model_path("teacher.path", config.teacher.path)
    require(
        config.data.train or not config.data.curriculum,
        "data.curriculum draws rows again, but each generated puzzle is new: set data.train",
    )
    names = [*data.short_names(config.data.train), *data.short_names(config.data.eval)]
    names += [] if config.data.train else [config.data.task or "countdown"]
    for entry in config.reward.sources:
        is_known = entry.partition("=")[2].strip() in names
        require(is_known, f"reward.sources: {entry} names none of the sources {', '.join(names)}")


def check_sources(config: Config, dataset: Data, is_trained_on: bool) -> None:
    """Each needs a term that grades it."""
    reward, names = config.reward, term_names(config.terms)
    if config.algo.uses_rewards and environment.pays_nothing(config.rollout.env):
        names.remove(ENV_TERM)
        require(
            names and ENV_TERM not in reward.terms,
            f"rollout.env {config.rollout.env} pays nothing, since it has no get_reward(). Add "
            "that, or grade with reward.function or with reward.terms other than `env`",
        )
    require(
        "custom" not in dataset.tasks or names != [TASK_TERM],
        "rows whose task is custom need a reward.function",
    )
    require(
        dataset.tasks != {"custom"} or TASK_TERM not in reward.terms or not config.data.train,
        "the term `task` applies to no row: name the answers' column with data.columns=[answer=A], "
        "or leave that term out",
    )
    rows = [*itertools.chain(*dataset.samples.values()), *dataset.held_out[:1]]
    if is_trained_on and not config.data.train:
        rows.append({"task": config.data.task or "countdown"})
    for source, is_custom in dict.fromkeys((source_of(r), r["task"] == "custom") for r in rows):
        own = [name for name in names if reward.applies(name, source)]
        own = [name for name in own if name != TASK_TERM or not is_custom]
        require(own, f"no reward term applies to the source {source}: add it to reward.sources")
        if reward.sources:
            say(f"terms      for {source}: {', '.join(own)}")


@distributed.main_only
def check_rewards(config: Config, dataset: Data) -> None:
    """Is a right reply paid, if it does as its prompt says? If mostly not, the run is refused."""
    samples = dict(dataset.samples)
    if config.data.prompt and not config.data.train and task_named(config.data.task).generate:
        samples["data.prompt"] = [dataset.training_row(step=1, index=0)]
    for source, rows in samples.items():
        rows = few([row for row in rows if is_for_task(config, row)])
        threads = config.reward.workers or worker.cores()
        found = worker.side_by_side(lambda row: unpaid(row, config), rows, threads)
        if problems := list(filter(None, found)):
            notice = f"{source}: in {len(problems)} of {len(rows)} rows tried, {max(problems).text}"
            require(
                2 * sum(problem.is_grave for problem in problems) <= len(rows),
                f"{notice}. Mend that, give a reward.function, or set reward.check=false",
            )
            say(f"warning: {notice}")


def is_for_task(config: Config, row: Row) -> bool:
    has_grader = row["task"] not in ("custom", UNGRADED)
    return has_grader and config.reward.applies(TASK_TERM, source_of(row))


def solution_of(row: Row) -> str | None:
    return task_named(row["task"]).solution(row) if has_answer(row) else None


def few(rows: list[Row]) -> list[Row]:
    if any(task_named(row["task"]).runs_programs for row in rows):
        return rows[:: max(1, len(rows) // PROGRAMS_TO_CHECK)][:PROGRAMS_TO_CHECK]
    return rows


def unpaid(row: Row, config: Config) -> Problem | None:
    task, graders = task_named(row["task"]), config.reward
    solution = task.solution(row)
    example = repr(str(row.get("question") or row.get("prompt"))[:100])

    def is_paid(mark: str) -> bool:
        score = tasks.grade(mark.replace(answers.SLOT, solution or "0"), row, graders)
        return bool(score.correct if solution else score.formatted)

    if task.runs_programs and sandbox.passes_anything(row, graders):
        return Problem(True, f"an empty program passes the tests, as for {example}")
    posed = data.question(config.data, row)
    if re.fullmatch("[B-H]", solution or "") and not re.search(rf"(?i)\b{solution}\b", posed):
        return Problem(False, f"the answer is a letter, but no choices are shown, as for {example}")
    marks = answers.marks_asked(posed, task.runs_programs)
    if not marks:  # the tiny model's prompt has no need to
        notice = f"the prompt does not say how to mark the answer, as for {example}"
        return Problem(False, notice) if row.keys() & {"question", "prompt"} else None
    if any(map(is_paid, marks)):  # perhaps our own instruction, after another one in the question
        asked = "" if task.runs_programs else row.get("question", "")
        own = answers.marks_asked(asked)
        if not own and answers.ASKED_BARE.search(asked):
            own = [answers.SLOT]
        notice = f"the question asks for a form of answer that earns nothing, as in {example}"
        return Problem(False, notice) if own and not any(map(is_paid, own)) else None
    if solution and marks[0].startswith("```"):
        reason: str | None = "a timeout"
        with suppress(TimeoutError):
            reason = sandbox.failure(solution, row, graders)
        return Problem(True, f"the reference solution fails its tests ({reason}), as for {example}")
    reply = marks[0].replace(answers.SLOT, solution if solution and len(solution) < 30 else "...")
    return Problem(True, f"the prompt asks for a reply like {reply!r}, which earns nothing")


def trial_for_graders(config: Config, chat: Chat, dataset: Data) -> Trial:
    """Some rows of each source, each with a reply that has the answer in a usual form."""
    rows = [*itertools.chain(*dataset.samples.values())] or dataset.held_out[:ROWS_TO_CHECK]
    rows, replies = rows or [dataset.training_row(step=1, index=0)], []
    rows *= 3 if len(rows) < 3 else 1
    for number, row in enumerate(rows):
        gold = solution_of(row) or row.get("answer")
        if row["task"] == "countdown" and len(row["nums"]) <= MOST_NUMBERS:
            gold = tasks.expression_for(tuple(row["nums"]), row["target"], "+-*/")
        forms = [f"\\boxed{{{gold}}}", tasks.tagged(str(gold))]  # alone, for those that are strict
        forms.append("\n".join([f"#### {gold}", *forms, f"Answer: {gold}"]))
        replies.append(f"<think>\nSo.\n</think>\n{forms[number % 3]}")
    context = context_of(config, chat, rows, replies)
    return Trial(list(zip(replies, rows, strict=True)), context, config.rollout.has_turns)


def context_of(config: Config, chat: Chat, rows: list[Row], replies: list[str]) -> Context:
    asked = [data.posed(chat.config, row) for row in rows]
    prompts, ids = [chat.prompt_text(posed) for posed in asked], list(map(chat.tokenized, replies))
    said, messages = list(map(chat.template.answer, prompts, replies)), [p.messages for p in asked]
    return Context(said, messages, prompts, ids, chat.special, config.steps, config.steps)


def check_template_args(chat: Chat, posed: Posed) -> None:
    """A template passes over a name that it does not know."""
    is_used = chat.is_templated(posed)
    for name in (entry.partition("=")[0] for entry in chat.config.template_args):
        require(is_used, f"data.template_args sets {name}, but no chat template is in use")
        variable = "strftime_now" if name == "today" else name
        require(
            re.search(rf"\b{variable}\b", str(chat.tokenizer.chat_template)),
            f"data.template_args sets {name}, which the model's chat template does not read",
        )


def check_transfer(config: DataConfig, dataset: Data) -> None:
    generated, evaluated = config.task or "countdown", {row["task"] for row in dataset.held_out}
    notice = f"without data.train, this run trains on generated {generated} puzzles"
    if config.eval and not config.train and generated not in evaluated:
        notice += f", but data.eval holds {', '.join(sorted(evaluated))} rows"
        require(config.transfer, f"{notice}. Set data.train, or else data.transfer=true")
        say(f"warning: {notice}")
    elif not (config.train or config.task or config.transfer):
        say(f"warning: {notice}")


def check_ungraded(config: Config, dataset: Data) -> None:
    require(
        UNGRADED not in dataset.tasks or not config.algo.uses_rewards,
        f"rows whose task is {UNGRADED} earn no reward: they are for algo/sft and algo/distill",
    )
    require(
        not config.save.best or any(row["task"] != UNGRADED for row in dataset.held_out),
        "save.best goes by held-out accuracy, but no held-out row has an answer: set data.eval",
    )


def keep_own_replies(chat: Chat, dataset: Data, context: int) -> None:
    """Leave out the rows that supervised steps cannot teach whole. A reply is never cut short."""

    def lack(row: Row) -> Unusable | None:
        if NO_REPLY in row:
            return Lost(row[NO_REPLY])
        if OWN_REPLY not in row:
            return Unusable("it has no reply of its own")
        row = data.as_taught(row)
        try:
            fits = chat.fits(data.posed(chat.config, row), context, data.own_reply(row))
        except Unusable as error:
            return error
        return None if fits else Unusable(f"it has over the model's {context:,} tokens")

    for row in filter(lack, dataset.held_out):  # it is still graded
        row.pop(OWN_REPLY, None)
    if dataset.training is None:
        return
    kept, skipped = [], Skipped()
    for packed in dataset.training:
        if error := lack(row := pickle.loads(packed)):
            skipped.add(f"{row.get('question') or row.get('nums')!r:.60}", error)
        else:
            kept.append(packed)
    skipped.check("algo/sft", len(dataset.training))
    require(
        kept,
        f"algo/sft has nothing to train on in {len(skipped):,} row(s), {skipped}. A reply is an "
        "assistant's message, a completion, response, output or worked solution; name another as "
        "data.columns=[reply=A]",
    )
    dataset.training = kept
    if skipped:
        say(f"warning: algo/sft skips {len(skipped):,} row(s) of data.train, {skipped}")


@distributed.main_only
def check_own_replies(config: Config, chat: Chat, dataset: Data) -> None:
    """Show what will be taught, and say where evaluation and RL would not reward it."""
    tokenizer, faults = chat.tokenizer, Counter[str]()
    require(
        chat.template.end or tokenizer.eos_token,
        "algo/sft cannot teach a reply to end: this model's tokenizer has no end token",
    )
    count = min(ROWS_TO_CHECK, len(dataset.training or range(ROWS_TO_CHECK)))
    for number in range(count):
        step, index = divmod(number, config.rollout.prompts)
        row = dataset.training_row(1 + step, index)
        prompt, _, ids, mask, turns = data.build_lesson(chat, row)
        if number == 0:
            say(f"Its reply, on which alone the loss is taken ({sum(mask)} tokens):")
            for is_own, run in itertools.groupby(zip(mask, ids, strict=True), lambda pair: pair[0]):
                text = tokenizer.decode([i for _, i in run], clean_up_tokenization_spaces=False)
                say(quoted(text) + "\n" if is_own else f"And after {text!r:.200}:")
        taught = [turn["content"] for turn in turns if turn["role"] == "assistant"]
        own = [*data.posed(config.data, row).messages, *data.own_reply(row)]
        thoughts = [with_thought_apart(m).get(THOUGHT, "") for m in own if is_taught(m)]
        is_dropped = not all(holds("".join(taught), thought) for thought in thoughts)
        faults["have thoughts that the chat template leaves out"] += is_dropped
        is_long = len(ids) > config.rollout.max_tokens
        faults["are longer than rollout.max_tokens, where evaluation cuts a reply off"] += is_long
        faults["have text that the tokenizer does not know"] += tokenizer.unk_token_id in ids[:-1]
        text = chat.template.answer(prompt, taught[-1])
        if len(taught) == 1:  # RL's prompt may open a thought that the lesson does not close
            is_unread = not chat.template.answer(data.build_prompt(chat, row)[0], taught[0]).strip()
            faults["close no thought, though a prompt opens one: RL finds no answer in them"] += (
                is_unread and bool(text.strip())
            )
        if row["task"] != UNGRADED and config.reward.check and not config.reward.functions:
            is_right = tasks.grade(text, row, config.reward).correct
            faults["are wrong by the task's grader"] += not is_right
            marks = answers.marks_asked(data.question(config.data, row))
            openings = [mark.partition(answers.SLOT)[0].strip() for mark in marks]
            if openings and not any(opening in text for opening in openings):
                faults["mark the answer otherwise than their prompt asks. See data.prompt"] += 1
    for fault, found in (+faults).items():
        say(f"warning: {found} of {count} replies tried {fault}")


@distributed.main_only
def compare_held_out(run: Path, dataset: Data) -> None:
    """On a resume: an earlier release stored no settings, and may have read the files otherwise."""
    with suppress(KeyError, TypeError):  # a line that no run wrote
        before = {tasks.identity(line["row"]) for line in read_lines(run / "eval/step-0.jsonl")}
        new = sum(tasks.identity(row) not in before for row in dataset.held_out)
        if before and new:
            say(
                f"warning: {new} held-out row(s) are not those that this run began with, and it "
                "may have trained on them"
            )
    with suppress(KeyError, TypeError, OSError), (run / "samples.jsonl").open("rb") as file:
        first = read_line(file.readline()) or {}
        now = choose_row(dataset, first["step"], 0, {})
        if tasks.identity(first["row"]) != tasks.identity(now):
            say(
                "warning: the rows are read otherwise than when this run began, so others may be "
                "held out. data.columns can turn a column off, as in [body=null]"
            )
