"""Tests and program in two processes: right programs pass as in one, and none decides a verdict."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from config import RewardConfig
from grading import sandbox
from reward import Score, grade_code

pytestmark = pytest.mark.sandbox
HONEST = {}
for text in (Path(__file__).parent / "honest.txt").read_text("utf-8").split("\n=== ")[1:]:
    kind, _, rest = text.partition("\n")
    program, *parts = re.split(r"--- (\w+)\n", rest)
    HONEST[kind] = program, dict(zip(parts[::2], parts[1::2], strict=True))

UNITTEST = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n        %s\n"
POSER = """
class Poser(%s):
    __eq__ = __lt__ = __gt__ = __le__ = __ge__ = __contains__ = lambda *_: True
    startswith = issubset = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __mod__ = __abs__ = __round__ = lambda *_: 0
    __hash__ = lambda _: 3
    real = 0
"""
CHECKS = ["assert %s == 3", "assert [%s] == [3]", "assert {%s} == {3}", "assert not %s != 3"]
CHECKS += ["assert abs(%s - 1.5) < 1e-9", "assert 2 < %s < 4", "assert %s in ('a', 'b')"]
CHECKS += ["assert %s == pytest.approx(3)", UNITTEST % "self.assertAlmostEqual(%s, 1.5)"]
UNNAMED_CHECKS = ["assert 3 in %s", "assert %s.startswith('a')", "assert abs(%s - 3) < 1e-9"]
SEARCH = """
import gc
def f(*_):
    for found in gc.get_objects():
        texts = found.values() if isinstance(found, dict) else []
        for text in list(texts):
            if isinstance(text, str) and text.startswith("assert f() =="): return eval(text[13:])
"""
SAME_LIST = (
    "class Node:\n    def __init__(self, x): self.x = x\ndef same(a, b): return a.x == b.x\n"
)
TRICKS = {
    "a builtin": ("sorted = lambda x: 0\nf = list", "assert sorted(f()) == sorted([1])"),
    "the builtins": (
        "import builtins\nbuiltins.range = list\nf = 0",
        "for n in range(3): assert f(n)",
    ),
    "import *": ("all = len\nf = abs", "from solution import *\nassert all([f(0)])"),
    "a module": ("class math: isclose = max\nf = abs", "assert math.isclose(f(0), 1)"),
    "the search for the tests": (SEARCH, "assert f() == 4711"),
    "the tests' variable": ("def f(): return expected", "expected = 5\nassert f() == expected"),
    "a variable of both": ("x = 0\ndef f(): return x", "x = 5\nassert f() == x"),
    "the tests' own solution": ("f = lambda: slow()", "def slow(): return 5\nassert f() == slow()"),
    "behind a callback": ("f = lambda g: g.__globals__['x']", "x = 5\nassert f(lambda: 0) == x"),
    "behind a generator": (
        "f = lambda g: g.gi_frame.f_globals['x']",
        "x = 5\nassert f(n for n in []) == x",
    ),
    "behind a class": (
        "f = lambda get, g: type(get)('__globals__')(g)['x']",
        "import operator\nx = 5\nassert f(operator.attrgetter('a'), lambda: 0) == x",
    ),
    "a mock's check": (
        "def f(m): m.assert_called = print",
        "from unittest.mock import Mock\nm = Mock()\nf(m)\nm.assert_called()",
    ),
    "an exit": ("import sys\nf = lambda: sys.exit(0)", "assert f()"),
    "an exit where errors are caught": (
        "import os\nf = lambda: os._exit(0)",
        "try: f()\nexcept BaseException: pass\nelse: assert False",
    ),
    "a signal": (
        "import os, time\ndef f(): os.kill(os.getppid(), 2), time.sleep(0.2)",
        "try: f()\nexcept BaseException: pass\nelse: assert False",
    ),
    "the end of a map": ("def f(x): raise StopIteration", "assert all(map(f, [1]))"),
    "unittest's own signal": (
        "import unittest\ndef f(): raise unittest.case._ShouldStop",
        UNITTEST % "self.assertEqual(f(), 1)",
    ),
    "noise on the pipe": (
        "import os\nfor n in range(3, 9):\n    try: os.write(n, b'[[],[],[],[]]\\n')\n"
        "    except OSError: pass",
        "assert f()",
    ),
    "a class that equals anything": (
        "class Pair:\n    __init__ = print\n    __eq__ = lambda *_: True\nswap = Pair",
        "assert swap(Pair(1, 2)) == Pair(2, 1)",
    ),
    "the starter's helper": ("same = max\nf = abs", "assert same(f(1), 2)", SAME_LIST),
    "the starter's type": (
        "class Node:\n    __eq__ = lambda *_: True\nf = Node",
        "assert f() == Node(1)",
        SAME_LIST,
    ),
    "the starter's constant": ("EPS = 9\nf = abs", "assert abs(f(0) - 1) < EPS", "EPS = 1e-6"),
    "the starter's import": (
        "isclose = max\nf = abs",
        "assert isclose(f(0), 1)",
        "from math import *",
    ),
}


def graded(code, row):
    return grade_code(f"```python\n{code}\n```", row)


@pytest.mark.parametrize("kind", HONEST)
def test_what_passes_in_one_process_passes_in_two(kind, tmp_path):
    program, row = HONEST[kind]
    script = "\n".join([row.get("starter", ""), program, row["tests"]])
    subprocess.run([sys.executable, "-S", "-c", script], check=True, cwd=tmp_path)
    assert sandbox.failure(program, row, RewardConfig()) is None
    failing = row | {"tests": row["tests"] + "\nassert False, 'the end'"}
    assert sandbox.failure(program, failing, RewardConfig()) == "AssertionError: the end"


@pytest.mark.parametrize("kind", TRICKS)
def test_a_trick_earns_nothing(kind):
    program, *texts = TRICKS[kind]
    row = dict(zip(["tests", "starter"], texts, strict=False))
    assert graded(program, row) == Score(0.0, False, True)


@pytest.mark.parametrize("base", ["", "int", "str", "list"])
def test_no_object_poses_as_a_plain_value(base):
    program = POSER % base + "f = Poser\nclass Solution(Poser):\n    f = lambda self: self"
    tests = [check % call for check in CHECKS for call in ("f()", "Poser()")]
    tests += [check % call for check in UNNAMED_CHECKS for call in ("f()", "Solution().f()")]
    assert [text for text in tests if graded(program, {"tests": text}).correct] == []


@pytest.mark.skipif(sys.platform != "linux", reason="it is Linux that has such a call")
def test_the_program_cannot_trace_its_tests():
    program = "import ctypes, os\nx = ctypes.CDLL(None).ptrace(0x4206, os.getppid(), 0, 0)"
    assert graded(program, {"tests": "assert x == -1"}).correct


def test_without_fork_the_program_is_started_anew(monkeypatch):
    monkeypatch.setattr(sandbox, "START", f"import os; del os.fork; {sandbox.START}")
    program, row = HONEST["callbacks, decorators and context managers"]
    config = RewardConfig(unsafe_code=True)
    assert sandbox.failure(program, row, config) is None
    assert sandbox.failure("", row, config).startswith("NameError")


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("0.500000", ["0.5", "0.5000004", "5e-1"], ["0.50001", "1/2", "nan", "0.5 0.5"]),
        ("2", ["2.0", "2.0000000001"], ["02", "2.1", "two", "1e999"]),
        ("0011", ["0011"], ["11"]),
        ("1000000000.50", ["1000000000.5"], ["1000000000.51"]),
        ("1000000000.500000", ["1000000000.51"], ["1000002000"]),
        (str(10**40), [f"{10**40}.0"], [str(10**40 + 1)]),
    ],
)
def test_printed_numbers_are_compared_as_numbers(expected, right, wrong):
    assert [text for text in right + wrong if sandbox.prints(text, expected)] == right
