"""Compare two LaTeX answers with math-verify. reward.py runs this file as a killable worker.

The library's own timeouts are off: they use SIGALRM, which Windows and threads lack, and which
cannot stop a power tower. Two of its habits are changed here; see the two functions below.
"""

import importlib
import re
import sys
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, grader, parse, verify
from sympy.core.evalf import PrecisionExhausted
from sympy.parsing import sympy_parser

MAX_MEMORY = 2**31
library_numeric_eq = grader.sympy_numeric_eq


def number_only(text: str, *_: Any, **__: Any) -> Any:
    """Stands in for SymPy's parser of strings, which calls eval. LaTeX needs it only for digits."""
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        raise SyntaxError(f"{text!r} is no number")
    return sympy.Float(text) if re.search("[.eE]", text) else sympy.Integer(text)


def numeric_eq(a: Any, b: Any, *precision: int) -> bool:
    """The library's tolerance is absolute, so to it all tiny numbers are equal."""
    if not library_numeric_eq(a, b, *precision):
        return False
    if not all(isinstance(x, sympy.Expr) and x.is_number for x in (a, b)):
        return True
    if a.has(sympy.UnevaluatedExpr) or b.has(sympy.UnevaluatedExpr):  # 9% may stand for 9
        return True
    try:
        difference = abs((a - b).evalf(strict=True))
    except PrecisionExhausted:  # at no precision does it differ from 0
        return True
    rounded = a.has(sympy.Float) or b.has(sympy.Float)
    return bool(difference == 0 or (rounded and difference <= 1e-4 * abs(a.evalf())))


def equivalent(gold: str, answer: str) -> bool:
    latex = [LatexExtractionConfig(boxed_match_priority=0)]
    parsed = [parse(f"\\boxed{{{text}}}", latex, parsing_timeout=None) for text in (gold, answer)]
    return verify(*parsed, timeout_seconds=None, raise_on_error=True)


def prepare() -> None:
    # simplify would import this later, and it needs the parser that is about to go.
    importlib.import_module("sympy.physics.units")
    sympy_parser.parse_expr = number_only
    grader.sympy_numeric_eq = numeric_eq
    equivalent(r"\sqrt{8}x", r"\frac{4x}{\sqrt{2}}")  # the first call is slow: keep it untimed


if __name__ == "__main__":
    import worker  # type: ignore[import-not-found]  # as a script, it has only its own folder

    prepare()
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    worker.serve(equivalent)
