"""Input past a stated limit is refused or skipped in little memory. Below it, costs are linear."""

import json
import sys

import pytest
from helpers import TOKENIZER, metrics_of, python, run_training, write_jsonl

import environment
from config import RewardConfig, UserError
from grading import functions
from harness import log, records, startup
from reading import calls, readers
from support import cli

# Each cap is several times what its job needs, and a fraction of what it took without its limit.
CAPPED = """
import resource, runpy, sys
resource.setrlimit(resource.RLIMIT_DATA, [int(sys.argv.pop(1)) * 2**20] * 2)
resource.setrlimit(resource.RLIMIT_CPU, [120] * 2)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")


@linux
def test_a_row_of_16_mb_is_skipped_and_never_tokenised(job, tmp_path):
    rows = [{"question": f"{n} + 1", "answer": n + 1} for n in range(20)]
    rows += [{"question": "1 + " * 4_000_000, "answer": 1}]
    rows += [{"prompt": [{"role": "user", "content": "é " * 8_000_000}], "answer": 1}]
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "utf-8"
    )
    words = [*job, f"data.train={tmp_path / 'a.jsonl'}", "steps=1", "reward.check=false"]
    result = python("-c", CAPPED, 2000, "train.py", *words)
    assert result.returncode == 0, result.stderr
    assert "skipped 2 row(s), such as line 21" in result.stdout


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form", "unit", "message"),
    [
        ("a.jsonl", "{}", "{},", "bad JSON"),
        ("a.jsonl", "[{}{{}}]", "{},", "only 0 of the first 100,001 rows are usable"),
        ("a.json", '{{"data": [{}{{}}]}}', "{},", "only 0 of the first 100,001 rows are usable"),
        ("a.jsonl", '{{"question": "1", "more": [{}{{}}]}}', "{},", "over the limit"),
        ("a.jsonl", "[[{}[]]]", "[],", "over the limit"),
        ("a.csv", "question,answer\n{}", "{},", "over the limit"),
    ],
)
def test_a_line_of_200_mb_is_refused(name, form, unit, message, tmp_path):
    (tmp_path / name).write_text(form.format(unit * (200_000_000 // 3)), "utf-8")
    result = python("-c", CAPPED, 2000, "data.py", tmp_path / name)
    (tmp_path / name).unlink()
    assert result.stderr.startswith("error: ") and message in result.stderr


@pytest.mark.parametrize(
    "form", ["{}", '{{"about": {{"data": [1]}}, "rows": {}, "note": "a b"}}', "{0}\n{0}\n"]
)
@pytest.mark.parametrize("indent", [None, 1])
def test_a_table_that_is_larger_than_a_row_may_be_reads_the_same(form, indent, monkeypatch):
    rows = [{"question": "é\n" * n, "answer": [n, 1.5, None, True]} for n in range(900)]
    text, notices = form.format(json.dumps(rows, indent=indent)), []
    expected = list(readers.read_json(text, notices.append))
    monkeypatch.setattr(readers, "MAX_ROW_SIZE", 2**20 + 1)
    assert len(text) > 2 * readers.MAX_ROW_SIZE
    assert list(readers.read_json(text, notices.append)) == expected
    assert len(notices) == 2 * ("note" in form)
    for broken in (text.rstrip()[:-1], "} {".join(text.rsplit("},", 1))):
        with pytest.raises(UserError, match="bad JSON"):
            list(readers.read_json(broken, notices.append))


@pytest.mark.parametrize(
    "word",
    [
        "rollout.samples=100000000",
        "rollout.prompts=100000000",
        "eval.samples=100000000",
        "eval.size=100000000",
        "rollout.lag=100000000",
        "reward.weights=[1e200]",
    ],
)
def test_a_setting_past_its_limit_is_refused(word, job):
    with pytest.raises(UserError, match=f"{word.partition('=')[0]}.*(over the limit|at most)"):
        run_training(*job, word)


@pytest.mark.parametrize("result", [1e39, -1e200, 10**400, {"score": 2e9}])
def test_a_reward_that_fp32_cannot_square_is_refused(result):
    assert functions.as_score("f", -1e9, "", {}).reward == -1e9
    with pytest.raises(UserError, match="from -1e9 to 1e9"):
        functions.as_score("f", result, "", {})


@pytest.mark.parametrize("objective", ["algo/grpo", "algo/dr_grpo", "algo/ppo"])
def test_the_largest_rewards_still_train(objective, job, tmp_path):
    (tmp_path / "f.py").write_text("def f(reply, row): return 1e9 * ('+' in reply)", "utf-8")
    run = run_training(*job, objective, f"reward.function={tmp_path}/f.py:f", "eval.every=0")
    for step in metrics_of(run):
        assert (
            step["grad_norm"] > 0 == step["skipped_updates"] + step.get("critic/skipped_updates", 0)
        )


SOURCE = """
KEPT = []
def grade(reply, row): raise ValueError("x" * 10**7)
class Game:
    def __init__(self, row): raise ValueError("x" * 10**7)
    def step(self, text): ...
def leak(megabytes: int):
    "Keeps them."
    for _ in range(megabytes): KEPT.append(b"x" * 2**20)
    return len(KEPT)
"""


@pytest.mark.parametrize("word", ["reward.function={}:grade", "rollout.env={}:Game"])
def test_a_huge_exception_message_is_cut(word, job, tmp_path):
    (tmp_path / "f.py").write_text(SOURCE, "utf-8")
    with pytest.raises(UserError, match="raised ValueError: xxx") as refusal:
        run_training(*job, word.format(tmp_path / "f.py"), "reward.format=0")
    assert len(str(refusal.value)) < 5000


@linux
def test_a_tool_that_leaks_is_replaced_and_one_that_takes_too_much_is_ended(tmp_path):
    def leak(megabytes):
        return tuple(tools.outcome(calls.Call("leak", {"megabytes": megabytes}), None))

    (tmp_path / "f.py").write_text(SOURCE, "utf-8")
    config = cli.load_config([f"rollout.tools={tmp_path}/f.py:leak"])
    config.reward = RewardConfig(memory_mb=100)
    tools = environment.Tools(config, environment.chat_for(config, TOKENIZER))
    try:
        assert [leak(40) for _ in range(5)] == [(str(n), None) for n in (40, 80, 120, 40, 80)]
        assert leak(2000) == ("Error: the tool took over 100 MB of memory", "errors")
        assert leak(1) == ("1", None)
    finally:
        startup.forget_own_code()


@pytest.mark.parametrize(
    "body",
    [
        "f" + "<arg_key>a</arg_key><arg_value>b" * 30_000,
        "f" + "<arg_key>a" * 100_000,
        "<function=f>" + "<parameter=a>b" * 100_000 + "</function>",
    ],
    ids=["values", "keys", "parameters"],
)
def test_a_call_of_a_megabyte_with_unclosed_tags_is_read(body):
    """Tried from each tag anew, these would take hours."""
    frame = "<function=%s>%s</function>", "<parameter=%s>%s</parameter>"
    if "<arg_key>" in body:
        frame = "%s%s", "<arg_key>%s</arg_key><arg_value>%s</arg_value>"
    arguments = "".join(frame[1] % pair for pair in calls.PROBE.arguments.items())
    shown = f"<tool_call>{frame[0] % (calls.PROBE.name, arguments)}</tool_call>"
    form = calls.learned_form(shown, "", has_channels=False)
    (call,) = calls.read_calls(f"<tool_call>{body}</tool_call>", form, [])
    assert call.problem == "an argument's tags are incomplete"


def test_an_evaluation_touches_only_the_last_line_of_the_metrics(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "metrics.jsonl", [{"step": n, "loss": 0.1} for n in (1, 2)])
    run = log.Log(tmp_path, cli.load_config([]), start=2)
    path.write_bytes(path.read_bytes().replace(b"1,", b"1, ", 1))  # a rewrite would tidy that
    first = path.read_bytes().splitlines()[0]
    monkeypatch.setattr(log, "read_lines", None)
    assert not run.has_evaluation()
    run.add_evaluation(2, {"eval/accuracy": 0.5})
    assert path.read_bytes().splitlines()[0] == first
    assert records.read_lines(path)[1:] == [{"step": 2, "loss": 0.1, "eval/accuracy": 0.5}]
