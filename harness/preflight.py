"""Start-up checks of the rows, against the ways in which a run can be wrong and look well."""

import pickle
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import data
import distributed
import tasks
from config import Config, DataConfig, require
from data import Data
from grading import sandbox
from harness.records import read_line, read_lines
from reading import columns
from reading.chat import end_of_turn
from reading.rows import Row
from support import answers, cli, worker
from support.console import quoted, say
from tasks import OWN_REPLY, UNGRADED, task_named

PROGRAMS_TO_CHECK = 8  # of each file
MARKUP_TOKENS = 64  # at most, that a template puts around a reply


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


@distributed.main_only
def check_rewards(config: Config, dataset: Data) -> None:
    """Is a right reply paid, if it does as its prompt says? If mostly not, the run is refused."""
    samples = dict(dataset.samples)
    if config.data.prompt and not config.data.train and task_named(config.data.task).generate:
        samples["data.prompt"] = [dataset.training_row(step=1, index=0)]
    for source, rows in samples.items():
        rows = [row for row in rows if row["task"] not in ("custom", UNGRADED)]
        if any(task_named(row["task"]).runs_programs for row in rows):
            rows = rows[:: 1 + (len(rows) - 1) // PROGRAMS_TO_CHECK]
        threads = config.reward.workers or worker.cores()
        found = worker.side_by_side(lambda row: unpaid(row, config), rows, threads)
        if problems := list(filter(None, found)):
            notice = f"{source}: in {len(problems)} of {len(rows)} rows tried, {max(problems).text}"
            require(
                2 * sum(problem.is_grave for problem in problems) <= len(rows),
                f"{notice}. Mend that, give a reward.function, or set reward.check=false",
            )
            say(f"warning: {notice}")


def unpaid(row: Row, config: Config) -> Problem | None:
    task, graders = task_named(row["task"]), config.reward
    solution = task.solution(row)
    example = repr(str(row.get("question") or row.get("prompt"))[:100])

    def is_paid(mark: str) -> bool:
        score = tasks.grade(mark.replace(answers.SLOT, solution or "0"), row, graders)
        return score.correct if solution else score.formatted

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


def check_template_args(config: DataConfig, tokenizer: Any, row: Row) -> None:
    """A template passes over a name that it does not know."""
    is_used = data.uses_chat_template(config, tokenizer, row)
    for name in (entry.partition("=")[0] for entry in config.template_args):
        require(is_used, f"data.template_args sets {name}, but no chat template is in use")
        variable = "strftime_now" if name == "today" else name
        require(
            re.search(rf"\b{variable}\b", str(tokenizer.chat_template)),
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


def keep_own_replies(config: Config, tokenizer: Any, dataset: Data, context: int) -> None:
    """Leave out the rows that supervised steps cannot use. A reply is never cut short."""
    is_short = data.length_check(config.data, tokenizer, context // 2)
    turn_end = end_of_turn(tokenizer)

    def lack(row: Row) -> str | None:
        if OWN_REPLY not in row:
            return "have no reply of their own, in text and in one turn"
        row = data.as_taught(row)
        if data.most_tokens(row[OWN_REPLY]) + MARKUP_TOKENS <= context // 2 and is_short(row):
            return None
        prompt, ids = data.build_prompt(config.data, tokenizer, row)
        ids += data.build_reply(config.data, tokenizer, row, prompt, turn_end)[1]
        return f"have over the model's {context:,} tokens" if len(ids) > context else None

    for row in filter(lack, dataset.held_out):  # it is still graded
        row.pop(OWN_REPLY, None)
    if dataset.training is None:
        return
    lacks = [lack(pickle.loads(packed)) for packed in dataset.training]
    counts = Counter(filter(None, lacks))
    notice = ", and ".join(f"{count:,} row(s) {what}" for what, count in counts.items())
    dataset.training = [row for row, what in zip(dataset.training, lacks, strict=True) if not what]
    require(
        dataset.training,
        f"algo/sft has nothing to train on: {notice}. A reply is a last assistant message, a "
        "completion, response, output or worked solution; name another as data.columns=[reply=A]",
    )
    if counts:
        say(f"warning: algo/sft skips some of data.train: {notice}")


@distributed.main_only
def check_own_replies(config: Config, tokenizer: Any, dataset: Data) -> None:
    """Show what will be taught, and say where evaluation and RL would not reward it."""
    turn_end, faults = end_of_turn(tokenizer), Counter[str]()
    require(
        turn_end or tokenizer.eos_token,
        "algo/sft cannot teach a reply to end: this model's tokenizer has no end token",
    )
    count = min(columns.ROWS_TO_CHECK, len(dataset.training or range(columns.ROWS_TO_CHECK)))
    for number in range(count):
        step, index = divmod(number, config.rollout.prompts)
        row = dataset.training_row(1 + step, index)
        prompt, _ = data.build_prompt(config.data, tokenizer, row)
        text, ids = data.build_reply(config.data, tokenizer, row, prompt, turn_end)
        if number == 0:
            say(f"Its reply, on which alone the loss is taken ({len(ids)} tokens):")
            say(quoted(tokenizer.decode(ids, clean_up_tokenization_spaces=False)) + "\n")
        is_long = len(ids) > config.rollout.max_tokens
        faults["are longer than rollout.max_tokens, where evaluation cuts a reply off"] += is_long
        faults["have text that the tokenizer does not know"] += tokenizer.unk_token_id in ids[:-1]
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
        if tasks.identity(first["row"]) != tasks.identity(dataset.training_row(first["step"], 0)):
            say(
                "warning: the rows are read otherwise than when this run began, so others may be "
                "held out. data.columns can turn a column off, as in [body=null]"
            )
