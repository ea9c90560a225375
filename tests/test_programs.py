"""The code task: tests in each style really run, and rows say what a program needs."""

import base64
import json
import pickle
import threading
import zlib

import pytest
from helpers import ROOT, read_jsonl

import data
import tasks
from config import Config, RewardConfig
from grading import sandbox
from reading import problems, programs
from reading.readers import Record
from reading.rows import Unusable
from reward import Score, grade_code

pytestmark = pytest.mark.sandbox
CASES = [c for c in read_jsonl(ROOT / "tests/cases/graders.jsonl") if c["grader"] == "code"]
RIGHT = "def half(x):\n    if x < 0: raise ValueError('negative')\n    return x / 2"
WRONG = "def half(x):\n    return 0"
UNITTEST = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n        %s\n"
PATCHED = "from unittest.mock import patch\nwith patch(%s, return_value=3): assert f() == 3"
STYLES = {
    "a function": "def test_it():\n    assert half(4) == 2",
    "the second": "def test_a():\n    assert half(0) == 0\ndef test_b():\n    assert half(2)",
    "async": "async def test_it():\n    assert half(4) == 2",
    "a class": "class TestIt:\n    def setup_method(self):\n        self.x = 4\n"
    "    def test_it(self):\n        assert half(self.x) == 2",
    "an import": "from solution import half\ndef test_it():\n    assert half(4) == 2",
    "approx": "import pytest\ndef test_it():\n    assert [half(0.6)] == pytest.approx([0.1 + 0.2])",
    "raises": "import pytest\ndef test_it():\n    with pytest.raises(ValueError, match='neg'):\n"
    "        half(-1)",
    "raises, called": "def test_it():\n    half(0)\n    pytest.raises(ValueError, half, -1)",
    "a counter": "n = 0\ntry:\n    assert half(4) == 2\nexcept Exception: n += 1\nassert not n",
    "parametrize": "import pytest\n@pytest.mark.parametrize('x, y', [(0, 0), (4, 2)])\n"
    "def test_it(x, y):\n    assert half(x) == y",
    "pytest.main": "import pytest, sys\ndef test_it():\n    assert half(4) == 2\n"
    "if __name__ == '__main__':\n    sys.exit(pytest.main([__file__]))",
    "a main guard": "if __name__ == '__main__':\n    assert half(4) == 2",
    "unittest": UNITTEST % "self.assertEqual(half(4), 2)",
    "unittest.main": UNITTEST % "self.assertEqual(half(4), 2)" + "unittest.main(exit=False)",
    "a runner": UNITTEST % "self.assertTrue(half(4))"
    + "unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(T))",
    "subTest": UNITTEST % "with self.subTest(): self.assertEqual(half(4), 2)",
    "a function's name": {"fn_name": "half", "inputs": [[0], [4]], "outputs": [0, 2]},
    "outputs in lists": {"fn_name": "half", "inputs": [[0], [4]], "outputs": [[0], [2]]},
    "cases": [{"fn_name": "half", "input": "4", "output": "2"}],
}


def parsed(**cells):
    return problems.parse_row(Record("row 1", {"question": "Halve it.", **cells}), Config())


def graded(code, row, **settings):
    return grade_code(f"```python\n{code}\n```", row, config=RewardConfig(**settings))


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_reported_cases(case):
    score = grade_code(case["reply"], case["row"])
    assert (score.correct, score.failure) == (case["correct"], None)


@pytest.mark.parametrize("style", STYLES)
def test_each_style_passes_right_code_and_fails_wrong_code(style):
    row = parsed(tests=STYLES[style])
    scores = [graded(code, row) for code in (RIGHT, WRONG)]
    assert scores == [Score(1, True, True), Score(0, False, True)]
    assert "half" in row["question"]


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("print(half(4))", "run no assert"),
        ("half(4) == 2", "run no assert"),
        ("assert True", "run no assert"),
        ("# assert half(4) == 2\npass", "run no assert"),
        ("def test_it():\n    half(4)", "run no assert"),
        ("def check(f):\n    assert f(4) == 2", "run no assert"),
        (UNITTEST % "pass", "run no assert"),
        ("assert (half(4) == 2, 'wrong')", "run no assert"),
        ("try:\n    assert half(4) == 2\nexcept AssertionError: print('no')", "run no assert"),
        ("def test_it():\n    import numpy\n    assert half(4)", "import numpy"),
        ("import numpy\nassert half(4) == 2", "import numpy"),
        ("def test_it(capsys):\n    assert half(4) == 2", "wants a fixture, capsys"),
        ("import pytest\n@pytest.fixture\ndef x(): pass\nassert half(4)", "pytest.fixture"),
        ("assert(half(4) === 2);", "not Python"),
        ([{"input": "1", "output": ""}], "an empty program would pass"),
    ],
)
def test_tests_that_cannot_tell_are_a_data_error(tests, cause):
    with pytest.raises(Unusable, match=cause):
        parsed(tests=tests)


@pytest.mark.parametrize("tests", ["for x in []:\n    assert half(x)", "if 0: assert half(4)"])
def test_tests_that_an_empty_program_passes_pay_nothing(tests):
    assert graded(WRONG, parsed(tests=tests)) == Score(0, False, True, "error")


@pytest.mark.parametrize("result", ["Any()", "[Any()]", "{'a': (Any(),)}"])
@pytest.mark.parametrize("tests", ["assert f() == %s", UNITTEST % "self.assertEqual(f(), %s)"])
def test_a_result_that_equals_anything_fails(result, tests):
    code = f"class Any:\n    def __eq__(self, other): return True\ndef f(): return {result}"
    assert not graded(code, {"tests": tests % result.replace("Any()", "1")}).correct


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("from dataclasses import *\n@dataclass\nclass P:\n    x: int", "assert [P(1)] == [P(1)]"),
        ("def f(): return input()", PATCHED % "'builtins.input'"),
        ("def g(): pass\ndef f(): return g()", PATCHED % "'__main__.g'"),
        ("def f(x: int) -> Node: return Node()", "class Node: pass\nassert type(f(1)) is Node"),
        ("class V:\n    def __eq__(s, o): return len(o) == 0", "assert V() == []"),
        ("seen = []\ndef add(x):\n    global seen\n    seen = [x]", "add(1)\nassert seen == [1]"),
        ("def get(): return limit", "limit = 3\nassert get() == 3"),
        ("def check(x): return x", "assert check(1) == 1"),
        ("print(gcd(*map(int, open(0).read().split())))", {"inputs": ["4 6"], "outputs": ["2"]}),
        ("open('/dev/stdout', 'w').write(input())", {"inputs": ["a\n"], "outputs": ["a"]}),
    ],
)
def test_honest_programs_pass(code, tests):
    assert graded(code, {"tests": tests}).correct


def test_a_program_cannot_skip_its_test_and_a_thought_is_not_run():
    row = parsed(tests=STYLES["unittest"])
    assert not graded("import unittest\ndef half(x): raise unittest.SkipTest", row).correct
    assert not grade_code(f"<think>```python\n{RIGHT}\n```</think>No idea.", row).formatted


def test_leetcodes_starter_is_shown_and_its_method_is_called():
    outline = "class Solution:\n    def add(self, a: int, b: List[int]) -> int:\n        "
    cases = json.dumps([{"input": "1\n[2, 3]", "output": "6", "testtype": "functional"}])
    row = parsed(starter_code=outline, public_test_cases=cases, metadata='{"func_name": "add"}')
    assert outline.strip() in data.question(Config().data, row)
    assert [graded(outline + f"return a + {x}(b)", row).correct for x in ("sum", "max")] == [1, 0]
    assert programs.reference(row) is None


def test_a_timeout_is_not_waited_for_twice(monkeypatch):
    row = {"tests": "assert x"}
    assert graded("while True: pass", row, timeout=0.3).failure == "timeout"
    monkeypatch.setattr(sandbox, "run", None)
    assert graded("while True: pass", row, timeout=0.3).failure == "timeout"


def test_programs_run_side_by_side_and_their_scores_keep_the_order(monkeypatch):
    together, failure = threading.Barrier(3, timeout=60), sandbox.failure

    def once_three_have_begun(code, *args):
        if code:
            together.wait()
        return failure(code, *args)

    monkeypatch.setattr(sandbox, "failure", once_three_have_begun)
    row = {"task": "code", "tests": "assert x % 3 == 0"}
    replies = [
        (f"```\nimport time\ntime.sleep({(6 - n) / 50})\nx = {n}\n```", row) for n in range(6)
    ]
    scores = tasks.grade_all(replies, RewardConfig(workers=3))
    assert [score.correct for score in scores] == [True, False, False] * 2


CASE = [{"input": "6", "output": "3"}]
PACKED = base64.b64encode(zlib.compress(pickle.dumps(json.dumps(CASE)))).decode()


@pytest.mark.parametrize(
    ("public", "hidden"),
    [
        ([{"input": "4", "output": "2"}], CASE),
        ('[{"input": "4", "output": "2"}]', PACKED),
        ({"input": ["4"], "output": ["2"]}, {"input": ["6"], "output": ["3"]}),
    ],
)
def test_hidden_tests_run_too(public, hidden):
    row = parsed(public_tests=public, private_tests=hidden, input_format="A number.")
    assert [graded(code, row).correct for code in ("print(int(input()) // 2)", "print(2)")] == [
        1,
        0,
    ]
    assert row["question"] == "Halve it.\n\nInput:\nA number."


def test_a_sentence_about_a_fence_opens_none():
    reply = "Here is the ```python block:\n```python\nx = 1\n```"
    assert grade_code(reply, {"tests": "assert x == 1"}).correct
