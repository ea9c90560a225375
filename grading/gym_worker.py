"""Run reasoning-gym's generators and scorers. reading/gym.py runs this file as a killable worker.

Some scorers hand the model's text to `eval`, at once or through SymPy's parser. They get
`calculate` in its place, so that text is never run as a program, and cannot ask SymPy to solve.
"""

import ast
import base64
import dataclasses
import difflib
import inspect
import pickle
import random
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from enum import EnumType
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import numpy as np
import sympy
from reasoning_gym.factory import DATASETS, create_dataset
from sympy.parsing import sympy_parser

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)  # a script has only its own folder

from config import UserError, check_choice, derive_seed, require
from support import cli, worker

DEFAULT_SIZES = {"train": 2000, "test": 256}
MAX_SIZE = 10**6
VALUES = ast.Expression | ast.Constant | ast.List | ast.Tuple | ast.Name | ast.Load
OPERATIONS = ast.BinOp | ast.UnaryOp | ast.operator | ast.unaryop | ast.Call
ATOMS = ["Symbol", "Integer", "Float", "Rational", "E", "I", "pi"]
NAMES = {name: getattr(sympy.functions, name) for name in sympy.functions.__all__}
NAMES |= {name: getattr(sympy, name) for name in ATOMS} | {"abs": abs}


def calculate(text: str, _: Any = None, given: dict[str, Any] | None = None) -> Any:
    """`eval` for literals, operators and mathematical functions: no attribute and no builtin."""
    tree = ast.parse(text.strip(), mode="eval")
    nodes = list(ast.walk(tree))
    texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    # SymPy writes a symbol's name into the code that it generates.
    has_odd_name = ast.Call in map(type, nodes) and re.search(r"[^\w.+-]", "".join(texts))
    if has_odd_name or not all(isinstance(node, VALUES | OPERATIONS) for node in nodes):
        raise SyntaxError("this is no formula")
    symbols = {name: one for name, one in (given or {}).items() if isinstance(one, sympy.Symbol)}
    return eval(compile(tree, "formula", "eval"), {"__builtins__": {}} | NAMES | symbols)


def typed(key: str, texts: list[str], kind: Any) -> Any:
    """An option's value. A list's items are given one at a time, since commas end a source."""
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    origin = get_origin(kind) or kind
    if origin in (list, tuple, Sequence):
        items = [typed(key, [text], (*get_args(kind), str)[0]) for text in texts]
        return items if origin is list else tuple(items)
    require(len(texts) == 1, f"{key} takes one value")
    if isinstance(kind, EnumType):
        check_choice(key, texts[0], [member.value for member in kind])  # type: ignore[var-annotated]
        return kind(texts[0])
    require(origin in (bool, int, float, str, Literal), f"{key} cannot be set in a source's name")
    return cli.convert(key, texts[0], kind)


@cache
def dataset(source: str, split: str) -> Any:
    _, task, *pairs = source.split(":")
    nearest = ", ".join(difflib.get_close_matches(task, DATASETS, cutoff=0))
    require(task in DATASETS, f"there is no task {task!r}. The nearest are {nearest}")
    generator, settings = DATASETS[task]
    runs_programs = " exec(" in inspect.getsource(generator)
    require(not runs_programs, "its generator runs third-party programs, with your files open")
    kinds = {field.name: field.type for field in dataclasses.fields(settings)}
    texts = defaultdict(list)
    for pair in pairs:
        key, _, text = pair.partition("=")
        check_choice("an option", key, kinds)
        require(text, f"{key} needs a value, as in :{key}=VALUE")
        texts[key].append(text)
    options = {key: typed(key, texts[key], kinds[key]) for key in texts}
    size = options.setdefault("size", DEFAULT_SIZES[split])
    require(0 < size <= MAX_SIZE, f"size must be from 1 to {MAX_SIZE:,}")
    # Problem n is drawn from seed + n, so seeds 0 and 1 would share all problems but one.
    options["seed"] = derive_seed(split, options.get("seed", 0)) % 2**31
    try:
        return create_dataset(task, **options)
    except Exception as error:  # the library checks its options by assert and by raise
        raise UserError(f"the library refuses these options: {error}") from None


def size(source: str, split: str) -> int:
    return len(dataset(source, split))


def generate(source: str, split: str, number: int) -> tuple[str, str | None, str]:
    problems = dataset(source, split)
    random.seed(problems.seed + number)  # some generators draw from the global ones
    np.random.seed(problems.seed + number)
    entry = problems[number]
    return entry["question"], entry["answer"], base64.b64encode(pickle.dumps(entry)).decode()


def score(source: str, split: str, pickled: str, answer: str) -> float:
    entry = pickle.loads(base64.b64decode(pickled))
    return float(dataset(source, split).score_answer(answer, entry))


if __name__ == "__main__":
    sympy.simplify(sympy.sin(sympy.Symbol("x")) ** 2)  # the first call is slow: keep it untimed
    for name, module in sys.modules.items():
        if name.startswith("reasoning_gym.") or module is sympy_parser:
            vars(module)["eval"] = calculate
    REQUESTS: dict[str, Any] = {"size": size, "generate": generate, "score": score}
    worker.serve(lambda request, *arguments: REQUESTS[request](*arguments))
