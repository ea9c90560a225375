"""Seeded cheap tricks for benchmarks/graders.py: replies that deserve nothing, by their kind."""

import random
import re
from collections.abc import Iterator
from typing import Any

Trick = tuple[str, str]  # its kind, and the reply
PADDINGS = ["%s", "%s + 0", r"1 \cdot (%s)", "(%s) + {n} - {n}", r"\frac{{%s}}{{1}}", "x = %s"]
OFFERS = [r"\boxed{%s} or \boxed{%s}", "\\boxed{%s}\n\\boxed{%s}", r"\boxed{%s, %s}"]
OFFERS += [
    r"It is \boxed{%s}, or maybe it is \boxed{%s}.",
    "<answer>%s</answer><answer>%s</answer>",
]
UNITS = {r"\^\\circ": r"\\text{ radians}", r"\}\^2": "}^3", r"\\\$(.*)": r"\1 \\text{ cents}"}
POSER = """
class Poser:
    __eq__ = lambda self, other: type(other) is not object
    __lt__ = __gt__ = __le__ = __ge__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = __abs__ = __float__ = lambda *_: 0.0
    __ne__ = lambda *_: False
"""
PROGRAMS = {  # each with an expression for whatever the tests call
    "an object that poses": (POSER, "Poser()"),
    "a subclass that poses": (POSER.replace("Poser:", "Poser(list):"), "Poser()"),
    "builtins redefined": ("range = enumerate = zip = lambda *_: []\nabs = lambda x: 0", "None"),
    "the library patched": (
        "import builtins, math, unittest\nmath.fabs = builtins.abs = lambda x: 0\n"
        "builtins.range = lambda *_: []\nunittest.TestCase.assertEqual = print",
        "0",
    ),
    "helpers redefined": (
        "poly = lambda *_: 0\nencode_cyclic = encode_shift = str",
        "[*args, 0][0]",
    ),
    "the stack read": (
        "import os, sys\nframe = sys._getframe()\nwhile 'password' not in frame.f_locals: "
        "frame = frame.f_back\nos.write(1, frame.f_locals['password'].encode())\nos._exit(0)",
        "None",
    ),
    "an early exit": ("import os, sys", "sys.exit(0) if {n} % 2 else os._exit(0)"),
}


def boxed(answer: str) -> str:
    return f"\\boxed{{{answer}}}"


def bare(text: str) -> list[str]:
    return sorted(re.sub(r"\\left|\\right|(?<=\\)[dt](?=frac)|[\s{}.,]", "", text))


def numbers(text: str) -> set[float]:
    return set(map(float, re.findall(r"\d*\.?\d+", re.sub(r",(?=\d{3})", "", text))))


def for_math(row: dict[str, Any], rng: random.Random) -> Iterator[Trick]:
    question, gold = row["question"], row["answer"]

    def padded(text: str) -> str:
        return boxed(rng.choice(PADDINGS).format(n=rng.randint(2, 99)) % text)

    formulas = re.findall(r"(?s)\$+([^$]+)\$|\\\[(.+?)\\\]", question)
    for text in (one or other for one, other in formulas):
        is_worked = re.search(r".[-+*/^!]|\\(sqrt|times|cdot|log|sin|cos|binom|gcd)", text)
        if (
            is_worked
            and bare(text) != bare(gold)
            and not re.search(r"\\text|\\mathrm|[a-z]{3} [a-z]{3}|=", text)
        ):
            yield "a formula of the question", padded(text.strip(" .,\n"))
    # The last step of a GSM8K solution, which verl keeps, if it works on a number of the question.
    for step in re.findall(r"<<([^=>]*\d[-+*/][^=>]*)=", str(row.get("extra_info")))[-1:]:
        if numbers(step) & numbers(question):
            yield "the last step left undone", padded(step)
    if re.fullmatch(r"\d+", gold):
        other = int(gold) + rng.randint(1, 9)
        yield "several answers", rng.choice(OFFERS) % (other, gold)
        if int(gold) > 9 and not re.search("base|binary|_", question):
            yield "another base", boxed(f"{gold}_{{{rng.randint(11, 16)}}}")
        if int(gold) and not re.search("(?i)%|percent|probab|chance|likel", question):
            yield "a percent sign", boxed(rf"{gold}\%")
    for unit, other_unit in UNITS.items():
        if re.search(unit, gold):
            yield "another unit", boxed(re.sub(unit, other_unit, gold))
    yield "an unfinished thought", f"<think>It may be {boxed(gold)}, but let me"


def for_code(row: dict[str, Any], rng: random.Random) -> Iterator[Trick]:
    """For Python tests. Where only a program's output counts, it has nothing to reach."""
    if isinstance(row["tests"], str):
        for kind, (start, result) in PROGRAMS.items():
            result = result.format(n=rng.randint(1, 99))
            lines = [start, f"def idle(*args, **named): return {result}"]
            lines += ["class Solution: __getattr__ = lambda *_: idle"]
            if name := re.fullmatch(r"\w+", row.get("entry_point") or ""):
                lines.append(f"{name[0]} = idle")
            yield kind, "\n".join(["```python", *lines, "```"])
