"""Files in the layouts of public data sets: what is posed and paid, and what start-up says."""

import json

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from helpers import ROOT, read_jsonl, run_training, write_jsonl

import data
import tasks
from config import UserError
from harness import preflight
from reading import problems
from support import cli

FILES = ROOT / "tests/cases/files"
TRIPLE = "def triple(x):\n    return 3 * x", "def triple(x):\n    return 3 + x"
# What the prompt must hold, and a right and a wrong answer.
REPORTED = {
    "bare_prompt.jsonl": (["6 times 7", "\\boxed"], "42", "41"),
    "body.jsonl": (["holds 9.\n\nHow many"], "23", "14"),
    "choices.jsonl": (["A. 21\nB. 27\nC. 29\nD. 33"], "C", "2"),
    "content_parts.jsonl": (["What is 8 squared?"], "64", "8^3"),
    "from_value.jsonl": (["9 less than 20"], "11", "9"),
    "instruction.jsonl": (["Add the two numbers.\n\n17 and 25"], "42", "17"),
    "several_golds.jsonl": (["one half"], r"\frac{1}{2}", "2"),
    "turn_pairs.json": (["9 less than 20"], "11", "9"),
    "unit_in_gold.jsonl": (["How many pears?"], "7", "3"),
    "entry_point_asserts.jsonl": (["triple(x)"], *TRIPLE),
    "fn_name.jsonl": (["def triple(x):"], *TRIPLE),
    "list_of_cases.jsonl": (["its triple"], "print(3 * int(input()))", "print(6)"),
    "unnamed_function.jsonl": (["triple(START)"], *TRIPLE),
}
ABC = "Q?\n\nA. x\nB. y\nC. z"
ASKING = [{"role": "user", "content": "Q?"}]
LAYOUTS = {
    "ARC": ({"choices": {"text": [*"xyz"], "label": [*"123"]}, "answerKey": "2"}, ABC, "B", "A"),
    "AQuA": ({"options": ["A)x", "B)y", "C)z"], "correct": "C"}, ABC, "C", "B"),
    "MathQA": ({"options": "a ) x , b ) y , c ) z", "correct": "a"}, ABC, "A", "B"),
    "a column a choice": ({"A": "x", "B": "y", "C": "z", "answer": "B"}, ABC, "(B)", "C"),
    "in lower case": ({"a": "x", "b": "y", "c": "z", "answer": "B"}, ABC, "B", "C"),
    "operands": ({"a": 1, "b": 2, "c": 3, "answer": 2}, "Q?\n\nWork", "2", "C"),
    "a choice's text": ({"choices": [*"xyz"], "answer": "z"}, ABC, "C", "A"),
    "two options": (
        {"option1": "x", "option2": "y", "answer": "B"},
        "A. x\nB. y",
        r"\text{y}",
        "x",
    ),
    "GPQA": (
        {"Correct Answer": "up", "Incorrect Answer 1": "in", "Incorrect Answer 2": "on"},
        ". up",
        "up",
        "on",
    ),
    "labels in prose": (
        {"question": "A: 2 is odd. B: 1 is. How many hold?", "choices": [*"012"], "answer": 1},
        "A. 0\nB. 1",
        "B",
        "A",
    ),
    "an answer in a short turn": (
        {"messages": [*ASKING, {"role": "assistant", "content": "It is 4."}], "answer": 4},
        "Q?\n\nWork",
        "4",
        "5",
    ),
    "a prompt of spaces": ({"prompt": " " * 20, "answer": 4}, "Q?\n\nWork", "4", "5"),
    "a passage": ({"passage": "Once.", "answer": 4}, "Once.\n\nQ?", "4", "5"),
    "a printed list": ({"answer": "['4', '-4']"}, "Q?", "['4', '-4']", "-4"),
    "one-hot labels": ({"choices": [*"xyz"], "label": [0, 0, 1]}, ABC, "C", "A"),
    "a vector": ({"answer": "[1, 2]"}, "Q?", "[1, 2]", "1"),
    "no image": ({"image": None, "final_answer": ["$4$"]}, "Q?", "4", "5"),
    "a closing sentence": ({"response": "Add them.\nThe answer is: 4"}, "Q?", "4", "5"),
}
DAPO = "The last line of your response should be of the form Answer: $Answer (without quotes)."


def loaded(source, *args):
    config, notices = cli.load_config(["custom", f"data.train={source}", *args]), []
    rows = [row for _, row in problems.usable_rows(str(source), "train", config, notices.append)]
    return rows, config, notices


def assert_posed_and_paid(path, parts, right, wrong):
    (row,), config, _ = loaded(path)
    prompt = data.question(config.data, row)
    assert [part for part in parts if prompt.count(part) != 1] == []
    mark = "```python\n%s\n```" if row["task"] == "code" else "\\boxed{%s}"
    assert [tasks.grade(mark % x, row, config.reward).correct for x in (right, wrong)] == [1, 0]
    assert preflight.unpaid(row, config) is None


@pytest.mark.sandbox
@pytest.mark.parametrize("name", REPORTED)
def test_reported_files_as_they_are_and_as_pandas_saves_them(name, tmp_path):
    assert_posed_and_paid(FILES / name, *REPORTED[name])
    if name.endswith(".jsonl"):
        table = pd.DataFrame([json.loads((FILES / name).read_bytes())])
        table.to_parquet(tmp_path / "a.parquet")
        table.to_csv(tmp_path / "a.csv")
        pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "arrays.csv")
        for saved in ("a.parquet", "a.csv", "arrays.csv"):
            assert_posed_and_paid(tmp_path / saved, *REPORTED[name])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts(layout, tmp_path):
    columns, prompt, *verdicts = LAYOUTS[layout]
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "Q?", **columns}])
    assert_posed_and_paid(path, [prompt], *verdicts)
    assert "It is 4" not in str(loaded(path)[0][0].get("prompt"))


GRADER = "reward.function=mine.py:grade"
SOLVED = "class Solution:\n    def total(self, nums: List[int]) -> int:"
WHOLE = {  # what the first row's prompt must hold
    "preamble_query.jsonl": ["Return the sum", SOLVED],
    "preamble_description.jsonl": ["Return the sum", SOLVED],
    "history.jsonl": ["Reply in French.\n\nWhich day follows Monday?\n\nMardi.\n\nAnd the one"],
    "nested_prompt.jsonl": ["What is 4 + 1?\nA: 4\nB: 5"],
    "context.jsonl": ["41 m tall.\n\nHow tall"],
    "reasoning.jsonl": ["Show your steps.\n\nWhat is 2+3?"],
    "header_words.csv": ["What is 1+1?\n\nA. 1\nB. 2"],
}


@pytest.mark.parametrize("mode", ["seed=0", "algo/sft", "algo/distill", GRADER])
@pytest.mark.parametrize("name", WHOLE)
def test_every_mode_reads_all_rows_and_all_of_a_problem(name, mode):
    rows, config, notices = loaded(FILES / name, mode)
    prompt = data.question(config.data, data.as_taught(rows[0]))
    assert [part for part in WHOLE[name] if prompt.count(part) != 1] == []
    assert len(rows) == len((FILES / name).read_bytes().splitlines()) - name.endswith("csv")
    assert "skipped" not in str(notices)


@pytest.mark.parametrize(
    ("name", "columns", "question", "reply"),
    [
        ("value_parts", "", "Name a tree with white bark.", "A birch."),
        ("twin_columns", "question=Question,reply=Response", "What is 4 + 1?", "One more than 4"),
        ("twin_columns", "question=question,reply=Response", "Which of these is", "One more"),
        (
            "nested_prompt",
            "question=responses_create_params.input.0.content,reply=options.1.B",
            "Put",
            "5",
        ),
        ("reasoning", "system=null", "What is 2+3?", "2 and 3 make 5."),
        ("sharegpt_tools", "", "When does the ferry", "From the north one"),
    ],
)
def test_any_column_can_be_reached(name, columns, question, reply):
    (row, *_), config, _ = loaded(FILES / f"{name}.jsonl", "algo/sft", f"data.columns=[{columns}]")
    row = data.as_taught(row)
    assert data.question(config.data, row).startswith(question)
    assert reply in str(data.own_reply(row))


def chat_of(*texts, first="user"):
    roles = [first] * (first != "user") + ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


STUB = 'def add(a, b):\n    """Add them."""\n'
PARTED = {  # a record, what its prompt must hold, and what it must not
    "a short reply": ({"messages": chat_of("Where?", "Paris")}, "Where?", "Paris"),
    "a passage for all turns": (
        {"context": "Al won.", "messages": chat_of("Who?", "Al.", "Sure?", "Yes.")},
        "Al won.\n\nWho?",
        "Yes.",
    ),
    "a system turn beside a prompt": (
        {"prompt": "Hi", "messages": chat_of("Be Bob.", "Hi", "Hello.", first="system")},
        "Be Bob.\n\nHi",
        "Hello.",
    ),
    "a stub and its paraphrase": (
        {"prompt": STUB, "instruction": "Write a function that sums.", "test": "assert add(1, 2)"},
        "Add them.",
        "sums",
    ),
    "more in the starter": (
        {
            "question": "Write def f(a):",
            "starter_code": "MOD = 7\ndef f(a):",
            "test": "assert f(1)",
        },
        "MOD = 7",
        "assert",
    ),
}


@pytest.mark.parametrize("mode", ["algo/sft", GRADER])
@pytest.mark.parametrize("name", PARTED)
def test_a_prompt_has_all_of_a_problem_and_no_reply(name, mode, tmp_path):
    record, wanted, unwanted = PARTED[name]
    (row,), config, _ = loaded(write_jsonl(tmp_path / "a.jsonl", [record]), mode)
    prompt = data.question(config.data, data.as_taught(row))
    assert wanted in prompt and unwanted not in prompt


@pytest.mark.parametrize(
    ("given", "thought"),
    [("off", None), ("word problem", None), (["So 2.", "Yes."], "So 2.\n\nYes.")],
)
def test_a_label_is_no_thought(given, thought, tmp_path):
    record = {"messages": chat_of("Q?", "A."), "reasoning": given}
    (row,), _, _ = loaded(write_jsonl(tmp_path / "a.jsonl", [record]), "algo/sft")
    assert data.own_reply(row)[0].get("reasoning_content") == thought


def test_tools_in_a_turn_and_results_in_one_text(tmp_path):
    system, asked, calling = chat_of("S", "Q?", "Wait.", first="system")
    system["functions"] = json.dumps([{"name": "f", "parameters": {}}])
    calling["function_calls"] = [{"name": "f", "arguments": {}}] * 2
    told = {"role": "tool", "content": "<tool_response>1</tool_response>\n" * 2}
    record = {"messages": [system, asked, calling, told, chat_of("", "A.")[1]]}
    (row,), config, _ = loaded(write_jsonl(tmp_path / "a.jsonl", [record]), "algo/sft")
    assert [turn["content"] for turn in data.own_reply(row)] == ["Wait.", "1", "1", "A."]
    assert len(data.own_reply(row)[0]["tool_calls"]) == 2 and data.posed(config.data, row).tools


def test_columns_that_join_the_prompt_are_named_and_one_that_hides_a_problem_refused(tmp_path):
    path, record = tmp_path / "a.jsonl", {"prompt": "A poem.", "options": ["a", "b"], "system": "x"}
    assert "also has the columns system, options" in str(
        loaded(write_jsonl(path, [record]), GRADER)
    )
    records = [{"prompt": "Odd?", "text": str(n), "answer": n // 3} for n in range(4)]
    with pytest.raises(UserError, match=r"in another column \(text\)"):
        loaded(write_jsonl(path, records))


def test_cases_that_repeat_the_asserts_are_named_as_unused(tmp_path):
    record = {"question": "Write f.", "test": "assert f(a=1) == 3"}
    record["input_output"] = [{"input": "a = 1", "output": "3"}]
    (row,), _, notices = loaded(write_jsonl(tmp_path / "a.jsonl", [record]))
    assert row["tests"] == record["test"] and "unused: input_output" in str(notices)


@pytest.mark.sandbox
def test_private_tests_run():
    right, wrong = (f"def add(a, b): return {result}" for result in ("a + b", 3))
    assert_posed_and_paid(FILES / "private_tests.jsonl", ["Write add"], right, wrong)


@pytest.mark.parametrize(
    ("name", "setting", "right", "wrong"),
    [
        ("all_roots", "any", ["2", "3"], ["4"]),
        ("all_roots", "all", ["2, 3", "3, 2"], ["2", "2, 3, 4"]),
        ("several_right", "any", ["A", "D"], ["B"]),
        ("several_right", "all", ["A, D"], ["A", "A, B, D"]),
        ("list_result", "auto", ["['red', 'green']"], ["red", "['green', 'red']"]),
        ("list_result", "any", ["red"], ["blue"]),
    ],
)
def test_what_a_list_of_golds_asks_for(name, setting, right, wrong):
    (row, *_), config, _ = loaded(FILES / f"{name}.jsonl", f"data.list_answers={setting}")
    paid = [x for x in right + wrong if tasks.grade(f"\\boxed{{{x}}}", row, config.reward).correct]
    assert paid == right


def test_rows_that_can_be_read_in_two_ways_are_counted_by_cause(tmp_path):
    golds = [["2", "3"], "(12)", "12-", *range(4)]
    records = [{"question": "Q", "answer": gold} for gold in golds]
    rows, _, (notice,) = loaded(write_jsonl(tmp_path / "a.jsonl", records))
    assert len(rows) == 4 and "skipped 3 unusable row(s), by cause" in notice
    assert "2 such as line 2: its answer may be a negative number" in notice
    assert "1 such as line 1: it has several right answers" in notice
    with pytest.raises(UserError, match=r"(?s)3 of 5 row\(s\) cannot be used.*data\.list_answers"):
        loaded(write_jsonl(tmp_path / "a.jsonl", records[:5]))


def test_a_solution_in_a_conversation_is_not_shown():
    (row,), config, _ = loaded(FILES / "from_value.jsonl")
    assert "11" not in data.question(config.data, row)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (json.loads((FILES / "image.jsonl").read_bytes()), "images"),
        (read_jsonl(FILES / "chinese_prose.jsonl")[0], "a text without"),
        ({"prompt": "Be exact.", "question": "What is half of 8?", "answer": 4}, "does not hold"),
        ({"prompt": "Be exact.", "question": "2*23", "answer": 46}, "does not hold"),
        ({"prompt": "Find x below.", "problem": "Find x if 2x = 6", "answer": 3}, "does not hold"),
        ({"prompt": "User: Who won?\nAssistant:", "context": "Al won.", "answer": "Al"}, "markup"),
        ({"prompt": "import math\n", "tests": "assert f()"}, "poses no problem"),
        ({"question": "Q", "Question": "R", "answer": 1}, "choose one in data.columns"),
        ({"question": "<image> Find x.", "answer": 1}, "images"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}], "answer": 1}, "images"),
        ({"question": "Add number0 and number1.", "answer": 3}, "number0 in the place of"),
        ({"code": "def f(x): return x + 1", "input": "1", "output": "2"}, r"may be in \['code'\]"),
        ({"question": "Q", "choices": ["a", "b"], "answer": "E"}, "none of its choices"),
        ({"question": "Q", "choices": ["3", "1", "2"], "answer": "1"}, "set data.choice_answers"),
        ({"question": "Q", "answer": "There are 3 + 4 = 7 pears."}, "a text without"),
        ({"question": "Prove it.", "solution": "By induction, it holds."}, "solution has no"),
    ],
)
def test_files_that_are_refused_with_the_cause(record, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        loaded(write_jsonl(tmp_path / "a.jsonl", [record]))


@pytest.mark.parametrize(
    ("given", "setting", "letters"),
    [([0, 2], "auto", "AC"), ([1, 3], "auto", "AC"), ([1, 2], "from_1", "AB")],
)
def test_the_whole_file_says_how_choices_are_counted(given, setting, letters, tmp_path):
    records = [{"question": "Q", "choices": [*"xyz"], "answer": n} for n in given]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    rows, *_ = loaded(path, f"data.choice_answers={setting}")
    assert "".join(row["answer"] for row in rows) == letters


def test_each_unused_column_is_named_until_it_is_mapped(tmp_path):
    records = [{"question": "Q", "answer": 1, "story": "Once."}]
    records += [{"question": "R", "answer": 2, "story": "Twice.", "hint": "Add."}]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    assert loaded(path)[2] == [f"{path}: columns left unused: story, hint. See data.columns"]
    rows, _, notices = loaded(path, "data.columns=body=story")
    assert (rows[0]["question"], "unused: hint." in notices[0]) == ("Once.\n\nQ", True)


@pytest.mark.parametrize(
    ("prompt", "argument", "expected"),
    [
        ("Why?", "data.prompt=Say: {question}", "Say: Why?"),
        ([{"role": "user", "content": "Why?"}], "data.prompt=Say: {question}", "Say: Why?"),
        ("Why? Use \\boxed{}.", "data.prompt=Say: {question}", "Why? Use \\boxed{}."),
        (f"Why? {DAPO}", "seed=0", f"Why? {DAPO}"),
        ("Why?", "data.system=Use \\boxed{}.", "Use \\boxed{}.\n\nWhy?"),
        ("Why?", "reward.function=mine.py:grade", "Why?"),
    ],
)
def test_a_bare_prompt_is_worded_and_any_other_is_kept(prompt, argument, expected, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "answer": 1}])
    (row,), config, _ = loaded(path, argument)
    assert data.question(config.data, row) == expected


@pytest.mark.parametrize("total", ["Total,5", "TOTAL:,=SUM(B2:B3)", "Grand Total,"])
def test_a_closing_total_is_no_problem(total, tmp_path):
    (tmp_path / "a.csv").write_text(
        f"question,answer\nTotal of 1 and 1?,2\nQ,3\n{total}\n", "utf-8"
    )
    rows, _, notices = loaded(tmp_path / "a.csv")
    assert [row["answer"] for row in rows] == ["2", "3"]
    assert "line 4 is left out" in notices[0]


def test_folders_from_save_to_disk(tmp_path):
    train, test = (Dataset.from_list([{"question": "Q", "answer": n}]) for n in "12")
    train.save_to_disk(tmp_path / "one")
    DatasetDict(train=train, test=test).save_to_disk(tmp_path / "two")
    names = "one", "two", "two@test", "two/test"
    assert [loaded(tmp_path / name)[0][0]["answer"] for name in names] == [*"1122"]
    with pytest.raises(UserError, match="must be one of train, test"):
        loaded(tmp_path / "two@dev")


# The start-up check: is a right reply paid, if it does as its prompt says?
def checked(records, tmp_path, *args):
    path = write_jsonl(tmp_path / "a.jsonl", records)
    config = cli.load_config(["custom", f"data.train={path}", *args])
    preflight.check_rewards(config, data.load_rows(config, lambda row: True, print, None))


def asking(instruction, count=3):
    return [{"prompt": f"What is {n}? {instruction}", "answer": n} for n in range(count)]


@pytest.mark.parametrize("instruction", [DAPO, "Use \\boxed{}.", "", "Put it after ####."])
def test_instructions_that_are_paid_pass_in_silence(instruction, tmp_path, capsys):
    checked(asking(instruction), tmp_path)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "instruction", ["Use <result> tags.", 'Reply as {"answer": 1}.', 'End with "Verdict: " and it.']
)
def test_an_instruction_that_earns_nothing_is_refused(instruction, tmp_path, capsys):
    with pytest.raises(UserError, match=r"3 of 3 rows tried, the prompt asks for .* earns nothing"):
        checked(asking(instruction), tmp_path)
    checked(asking(instruction, 1) + asking(DAPO, 9), tmp_path)
    assert "in 1 of 10 rows tried" in capsys.readouterr().out


@pytest.mark.sandbox
def test_choices_in_unknown_columns_are_missed_aloud(tmp_path):
    record = {"question": "Q?", "first": "x", "second": "y", "answer": "B"}
    (row,), config, _ = loaded(write_jsonl(tmp_path / "a.jsonl", [record]))
    assert "no choices are shown" in preflight.unpaid(row, config).text


@pytest.mark.sandbox
def test_code_rows_are_tried_with_their_reference(tmp_path):
    def rows(solution, tests="assert triple(2) == 6"):
        return [{"question": f"Q{n}", "tests": tests, "code": solution} for n in range(2)]

    checked(rows(TRIPLE[0]), tmp_path)
    with pytest.raises(UserError, match=r"reference solution fails its tests \(AssertionError"):
        checked(rows(TRIPLE[1]), tmp_path)
    with pytest.raises(UserError, match="an empty program passes"):
        checked(rows(None, "for x in []: assert triple(x)"), tmp_path)


def test_a_run_makes_that_check_unless_told_not_to(job, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", asking("Use <result> tags."))
    job = [*job, f"data.train={path}", "steps=1"]
    with pytest.raises(UserError, match=r"reward\.check=false"):
        run_training(*job)
    assert not (tmp_path / "run").exists()
    assert (run_training(*job, "reward.check=false") / "final").is_dir()


def test_a_forgotten_training_file_is_not_replaced_by_puzzles(job, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "1 + 1", "answer": "2"}])
    where = [arg for arg in job if arg.startswith(("model.", "out="))]
    with pytest.raises(UserError, match=r"generated countdown puzzles, but data\.eval holds math"):
        run_training("custom", *where, f"data.eval={path}")
    config = cli.load_config(["custom", f"data.eval={path}", "data.transfer=true"])
    preflight.check_transfer(config.data, data.load_rows(config, lambda row: True, print, None))
    assert "warning: without data.train" in capsys.readouterr().out
