"""Compare two LaTeX answers with math-verify. notation.py runs this file as a killable worker.

The library's own timeouts are off: they use SIGALRM, which Windows and threads lack, and which
cannot stop a power tower. Its dropping of units is off too, since notation.py does that with more
care. `number_only`, `numeric_eq` and `is_false_equation` each correct one more of its behaviours.
"""

import contextlib
import importlib
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, grader, parse, verify
from sympy.core.evalf import PrecisionExhausted
from sympy.parsing import sympy_parser

MAX_MEMORY = 2**31
library_numeric_eq = grader.sympy_numeric_eq
WITH_UNITS = replace(LatexExtractionConfig().normalization_config, units=False)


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


def is_false_equation(parsed: Any) -> bool:
    """The library reads 3 = 5 as the answer 5. Sides with decimals may differ by rounding."""
    links = parsed.args if isinstance(parsed, sympy.And) else [parsed]
    sides = [side for link in links if isinstance(link, sympy.Eq) for side in link.args]
    values = [side.doit() for side in sides if isinstance(side, sympy.Expr) and side.is_number]
    slack = 1e-2 if any(value.has(sympy.Float) for value in values) else 1e-12
    numbers = [complex(value) for value in values] if len(values) > 1 else []
    return any(abs(number - numbers[0]) > slack * abs(numbers[0]) for number in numbers)


def equivalent(gold: str, answer: str) -> bool:
    latex = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=WITH_UNITS)]
    parsed = [parse(f"\\boxed{{{text}}}", latex, parsing_timeout=None) for text in (gold, answer)]
    if all(parsed) and isinstance(parsed[0][0], sympy.Union) and " or " in answer:
        with contextlib.suppress(NotImplementedError, TypeError):  # to it, x < 1 or x > 2 is a list
            parsed[1] = [sympy.Or(*parsed[1][0].args).as_set()]
    is_same = verify(
        *parsed, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True
    )
    return is_same and not any(map(is_false_equation, parsed[1]))


def prepare() -> None:
    # simplify would import this later, and it needs the parser that is about to go.
    importlib.import_module("sympy.physics.units")
    sympy_parser.parse_expr = number_only
    grader.sympy_numeric_eq = numeric_eq
    equivalent(r"\sqrt{8}x", r"\frac{4x}{\sqrt{2}}")  # the first call is slow: keep it untimed


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)  # a script has only its own folder
    from support import worker

    prepare()
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    worker.serve(equivalent)
