"""Rows of random parts in random layouts: each arrives whole, or is counted with its cause."""

import json
import random
import re

import pandas as pd
import pytest
from helpers import write_jsonl
from test_environment import CHATML, THINKING, chat_tokenizer

import data
from config import UserError
from harness import preflight
from reading.chat import Chat
from support import cli

ROWS = 12
SHOWN = "{% for m in messages %}"
WHOLE = {"none": None, "plain": CHATML, "with tools": THINKING}
LOSSY = {
    "no system turn": CHATML.replace(SHOWN, "{% for m in messages if m.role != 'system' %}"),
    "last turns only": CHATML.replace(SHOWN, "{% for m in messages[-2:] %}"),
    "one call a turn": THINKING.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
    "cuts texts": CHATML.replace("m.content", "m.content[:40]"),
    "refuses": "{% if messages[2] %}{{ raise_exception('one turn') }}{% endif %}" + CHATML,
}
MODES = [[], ["algo/sft"], ["reward.function=mine.py:grade"], ["algo/distill"]]
SHAREGPT = {"user": "human", "assistant": "gpt", "system": "system", "tool": "observation"}


class Draft:
    """A record, and the words that must be in its prompt, its taught tokens and its tests."""

    def __init__(self, number, layout, rng):
        self.number, self.rng = number, rng
        self.choose = lambda *options: random.Random(f"{layout} {options}").choice(options)
        self.record, self.posed, self.taught, self.run = {}, [], [], []

    def text(self, kind, goal=None):
        word = f"{kind}{self.number}x{len(self.posed)}x{len(self.taught)}"
        (self.posed if goal is None else goal).append(word)
        return f"Of {self.rng.choice(['é', '<b>', 'a, b', '{x}'])} there is {word}, and more."

    def has(self, part):
        """The layout says which columns there are, and each row which of them it fills."""
        return self.choose(part, None) and self.rng.random() < 0.7

    def turn(self, role, content):
        if self.choose("sharegpt", "openai") == "sharegpt":
            return {"from": SHAREGPT[role], "value": content}
        if self.choose("parts", "text", "also text") == "parts":
            content = [{"type": "text", self.choose("text", "value"): content}]
        return {"role": role, "content": content}

    def exchange(self):
        turns = [self.turn("user", self.text("asked"))]
        if self.has("calls"):
            names = [f"tool{self.number}x{n}" for n in range(self.rng.randint(1, 2))]
            made = [{"name": name, "arguments": {"a": 1}} for name in names]
            self.posed += names
            if "from" in turns[0]:
                turns.append({"from": "function_call", "value": json.dumps(made)})
            else:
                calls = [{"type": "function", "function": call} for call in made]
                turns.append({"role": "assistant", "content": None, "tool_calls": calls})
            turns += [self.turn("tool", self.text("result")) for _ in names]
        return [*turns, self.turn("assistant", self.text("said"))]

    def add_question(self):
        """Returns the column, if it holds a conversation."""
        column = self.choose(
            "question", "Problem", "instruction", "prompt", "messages", "conversations"
        )
        is_chat = column in ("messages", "conversations") or (
            column == "prompt" and self.choose(0, 1)
        )
        turns = []
        if self.has("system"):
            if is_chat and self.choose("turn", "column") == "turn":
                turns.append(self.turn("system", self.text("system")))
            else:
                self.record[self.choose("system", "system_prompt")] = self.text("system")
        if self.has("history"):
            if is_chat:
                turns += self.exchange()
            elif self.choose("pairs", "turns") == "pairs":
                self.record["history"] = [[self.text("asked"), self.text("said")]]
            else:
                self.record["history"] = self.exchange()
        question = self.text("question")
        self.record[column] = [*turns, self.turn("user", question)] if is_chat else question
        if self.has("passage"):
            self.record[self.choose("context", "passage", "body")] = self.text("passage")
        if column == "instruction" and self.has("input"):
            self.record["input"] = self.text("input")
        return column if is_chat else None

    def add_gold(self):
        if self.choose("code", "math", "choices") == "math":
            self.record["answer"] = "7"
            return "\\boxed{7}"
        if self.choose("code", "math", "choices") == "choices":
            texts, form = [self.text("choice") for _ in "ABC"], self.choose("list", "table", "own")
            table = dict(zip("ABC", texts, strict=True))
            self.record |= {"list": {"choices": texts}, "table": {"options": table}}.get(
                form, table
            )
            self.record["answer"] = "B"
            return "\\boxed{B}"
        self.record[self.choose("tests", "public_tests")] = (
            f"assert f({self.text('t', self.run)!r})"
        )
        if self.has("hidden"):
            column = self.choose("private_tests", "challenge_test_list", "generated_tests")
            self.record[column] = [f"assert f({self.text(f'h{n}', self.run)!r})" for n in range(2)]
        return "```python\nf = len\n```"

    def finished(self):
        chat, answer = self.add_question(), self.add_gold()
        reply = f"{self.text('reply', self.taught)}\n{answer}"
        if chat in ("messages", "conversations"):
            self.record[chat].append(self.turn("assistant", reply))
        else:
            self.record[self.choose("completion", "response", "reply")] = reply
        if self.has("thought"):
            self.record["reasoning"] = self.text("thought", self.taught)
        return self


def saved(records, rng, folder):
    kind = rng.choice(["jsonl", "csv", "json"])
    if kind == "jsonl":
        return write_jsonl(folder / "rows.jsonl", records)
    table, path = pd.DataFrame(records), folder / f"rows.{kind}"
    table.to_csv(path, index=False) if kind == "csv" else table.to_json(path, orient="records")
    return path


def arrivals(path, mode, template, notices):
    """By its number, what each training row's model is shown and taught, and its tests."""
    files = [f"data.train={path}", f"data.eval={path}", "data.train_on_eval=true"]
    config, tokenizer = cli.load_config(["custom", *mode, *files]), chat_tokenizer(template)
    chat, found = Chat(config.data, tokenizer), {}
    dataset = data.load_rows(
        config, lambda row: chat.fits(data.posed(config.data, row), 10**5), notices.append, None
    )
    if config.algo.is_supervised:
        preflight.keep_own_replies(chat, dataset, 10**5)
    for position in range(len(dataset.training)):
        step, index = divmod(position, config.rollout.prompts)
        row = dataset.training_row(step + 1, index)
        shown, taught = tokenizer.decode(data.build_prompt(chat, row)[1]), ""
        if config.algo.is_supervised:
            _, prompt, ids, mask, _ = data.build_lesson(chat, row)
            shown = tokenizer.decode(prompt + ids)
            taught = tokenizer.decode([token for token, own in zip(ids, mask, strict=True) if own])
        number = int(re.search(r"question(\d+)x", shown)[1])
        found[number] = shown, taught, row["tests"] if row["task"] == "code" else None
    return found


@pytest.mark.parametrize("seed", range(300))
def test_a_row_arrives_whole_or_is_skipped_with_a_cause(seed, tmp_path, capsys):
    rng, notices = random.Random(seed), []
    drafts = [Draft(number, seed, rng).finished() for number in range(ROWS)]
    path = saved([draft.record for draft in drafts], rng, tmp_path)
    mode, template = rng.choice(MODES), rng.choice([*WHOLE, *WHOLE, *LOSSY])
    try:
        found = arrivals(path, mode, (WHOLE | LOSSY)[template], notices)
    except UserError as error:
        assert template in LOSSY
        assert re.search("cannot be used as they are meant.*chat template", str(error), re.S)
        return
    for number, (shown, taught, tests) in found.items():
        draft = drafts[number]
        assert [word for word in draft.posed if shown.count(word) != 1] == []
        assert tests is None or all(word in tests for word in draft.run)
        if mode == ["algo/sft"]:
            assert all(word in taught for word in draft.taught)
            assert not re.search("(question|asked|result|system|passage|choice)\\d", taught)
        else:
            assert not any(word in shown for word in draft.taught)
    told = "\n".join([*dict.fromkeys(notices), capsys.readouterr().out])
    skipped = re.findall(r"skip\w+ (\d+) row\(s\).*\n?.*chat template", told)
    assert len(found) + sum(map(int, skipped)) == ROWS
    assert template in LOSSY or len(found) == ROWS
