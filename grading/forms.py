"""Whether an answer of the right value is a result, or only hands the question back.

Two rules decide. Work that is left undone on the question's own numbers is no result: `is_undone`.
And if the question itself holds something of the gold's value, the task is about form, so the
answer needs the gold's: `rivals`. The texts here are tidy, and have no units.
"""

import math
import re
from collections import Counter
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from support import answers

MAX_BITS, MAX_DEPTH = 4096, 50  # of a power that is worked out, and of brackets
FEW_WORDS = 6  # a longer question is a story, which may hold its answer by chance
SPELLED = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
SPELLED += "fifteen sixteen seventeen eighteen nineteen twenty"
NUMBER_WORDS = {word: value for value, word in enumerate(SPELLED.split())}
SCIENTIFIC = re.compile(
    r"(?:(-?[\d.]+) ?(?:\\times|\\cdot|[*x]) ?)?10\^(?:\{ ?(-?\d{1,3}) ?\}|(\d))"
)
NORMALISED = re.compile(r"(?<![\d.^])[1-9](\.\d+)? ?(\\times|\\cdot) ?10\^(\{-?\d{1,2}\}|\d)")
MIXED = re.compile(r"(-?)(\d+)(?: (\d+/\d+)| ?(\\[dt]?frac\{\d+\}\{\d+\}))")
REPEATING = re.compile(r"(-?)(\d*\.(\d*))\\(?:overline|bar)\{(\d+)\}")
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|lg|gcd|lcm|max|min|det|abs|[pb]?mod|div"
FUNCTION = re.compile(
    rf"(?<![a-z])(?:{FUNCTIONS}|[dt]?binom|choose|lfloor|lceil|l?vert)(?![a-z])"
    r"|!|\||vmatrix|operatorname|Gamma"
)
CALCULUS = re.compile(r"\\(?:i*nt|sum|prod|lim)(?![a-z])|\{(?:d|\\partial)\b|\bd ?/ ?d[a-z]|'")
RELATION = re.compile(r"[=<>]|\\(?:[lg]eq?(?:slant)?|neq?|[lg]t|in)(?![a-z])")
PLUS_MINUS = re.compile(r"\\pm(?![a-z])")
COMPOUND = re.compile(r"[,<>]|\\(mp|cup|\\|[lgn]eq?\b)")
IN_BRACKETS = re.compile(r"(?:\\left)?\\?[([{]([^()[\]]*?)(?:\\right)?\\?[)\]}]")
ADDED = re.compile(  # an expression in brackets that is only added or subtracted
    r"(^|[-+]) ?(?:\\left)?\((?=[^()]*(?<![\\a-z])[a-z])([^(),]*?)(?:\\right)?\) ?(?=[-+]|$)"
)
LABEL = re.compile(r"^\\?[a-zA-Z]+(_\{?\w+\}?|\([a-z]\))? ?= ?")  # x =, x_1 = or f(x) =
ALIASES = {"times": "*", "cdot": "*", "div": "/", "dfrac": "frac", "tfrac": "frac", "**": "^"}
ALIASES |= dict.fromkeys(["left", "right", "%", "\\%", "circ", "big", "Big"], "")
TOKEN = re.compile(r"\\[a-zA-Z]+|sqrt|\d+\.?\d*|\.\d+|\*\*|\\[%{}\\]|\S")
OPENING, CLOSING = ("(", "[", "{", "\\{"), (")", "]", "}", "\\}")
IN_WORDS = {r"plus": "+", r"minus": "-", r"times|multiplied by|(?<=\d )x(?= \d)": "*"}
IN_WORDS |= {r"divided by": "/", r"square root of (\d+)": r"\\sqrt{\1}"}
PROSE = re.compile(  # a word, or the end of a clause or a formula
    rf"(?<![\\\w{{^])(?!(?:{FUNCTIONS}|sqrt|pi|d[a-z])\b)[^\W\d_]{{2,}}"
    r"(?![\w^(}]| ?[-+=] ?[\d(a-z]\b)"  # but not the xy of xy + 1
    r"|[^\x00-\x7f]+|[?;\"]|:(?!\d)"
    r"|\.(?!\d|\\[ob])|'s\b|\*\*(?!\d)|(?<![\d)])\*\*| \((?=\d+ [a-z]{3})"
)
ABOUT_FORM = re.compile(
    r"(?i)\b(decimal|fraction|percent|notation|mixed|convert|factor|rationali|expand"
    r"|(form|express|as an?)\b)"
)
ABOUT_ORDER = re.compile(r"(?i)\bsort|(creasing|numerical) order|scending|(est|least) to \w+st\b")
ABOUT_ROOTS = re.compile(r"(?is)^(?!.*multiplicit).*\b(solve|solutions?|roots?|zero|eigenvalue)")


def number(text: str) -> Fraction | None:
    """The value of a plain number, a fraction, a mixed number or scientific notation."""
    if parts := SCIENTIFIC.fullmatch(text):
        factor = answers.exact_value(parts[1] or "1")
        return None if factor is None else factor * Fraction(10) ** int(parts[2] or parts[3])
    if parts := MIXED.fullmatch(text):
        part = answers.exact_value(parts[3] or parts[4])
        return None if part is None else int(parts[1] + "1") * (int(parts[2]) + part)
    if parts := REPEATING.fullmatch(text):
        tail = Fraction(int(parts[4]), 10 ** len(parts[4]) - 1) / 10 ** len(parts[3])
        return int(parts[1] + "1") * (Fraction(f"0{parts[2]}0") + tail)
    return answers.exact_value(text)


def without_percent(text: str) -> str:
    return re.sub(r" ?\\?%$", "", text)


def tokens(text: str) -> list[str]:
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|\^ ?\{?\\circ\}?", "", text)
    text = re.sub(r"(?<=\d) ?x ?(?=\d)", "*", re.sub(r"(?<=\d)[eE]([-+]?\d+)", r"*10^{\1}", text))
    found = (t[1:] if t[1:].isalpha() and t[0] == "\\" else t for t in TOKEN.findall(text))
    return [name for token in found if (name := ALIASES.get(token, token))]


def split(text: str, between: str) -> list[str]:
    """Outside all brackets."""
    found, start, depth = [], 0, 0
    for mark in re.finditer(rf"(?P<link>{between})|\\[a-z]+|[()[\]{{}}]", text):
        depth += (mark[0] in OPENING) - (mark[0] in CLOSING)
        if mark["link"] and not depth:
            found.append(text[start : mark.start()])
            start = mark.end()
    return [part.strip() for part in [*found, text[start:]] if part.strip()] or [text]


def items(text: str) -> list[str]:
    """The parts of a list without brackets. A number's thousands are no list."""
    if number(without_percent(LABEL.sub("", text))) is not None:
        return [text]
    return split(text, r"[,;]|\\text\{,? ?(?:and|or) ?\}|\b(?:and|or) ")


def sides(text: str) -> list[str]:
    return split(text, RELATION.pattern)


def count(text: str) -> int:
    """How many answers it holds, or 2 for what may be written as several, such as a set."""
    parts = len(items(text)) + len(PLUS_MINUS.findall(text))
    is_compound = COMPOUND.search(text) and number(without_percent(text)) is None
    return max(parts, 2 if is_compound else 1)


def form(text: str) -> list[list[str]]:
    """Each item's symbols. Of two texts of one value, it differs only if more than order does."""
    return [symbols(LABEL.sub("", item)) for item in items(text)]


def symbols(text: str) -> list[str]:
    """With a mark for each bracket yet to be opened, and for a root below the line."""
    text = re.sub(r"\\[dt]?frac\{1\}|(?<![\d.])1/", "/", text)  # ½x is as x/2
    found = [token.replace("frac", "/") for token in tokens(text)]
    plain = [re.sub(r"^0+(?=[\d.])|(\.\d*?)0*$", r"\1", token).rstrip(".") for token in found]
    has_root_below = re.search(r"(\}\{|/[({]?)[^{}()]*\\sqrt|sqrt\{[^{}]*(frac|/)", text)
    marks = ["below"] if has_root_below else []
    if "/" not in plain:
        marks += ["sum" for _ in re.finditer(r"(?<![a-z]{2})\([^()]+?[-+][^()]+\)", text)]
    return sorted(marks + [token for token in plain if token not in (*OPENING, *CLOSING, *"+-*,")])


def factors(text: str) -> str:
    """With small powers written out, since 2·2·3 is as much a factorisation as 2^2·3."""
    power = r"(\([^()]*\)|(?<![\d.])\d+)\^(?:\{(\d)\}|(\d))"
    return re.sub(power, lambda found: "*".join([found[1]] * int(found[2] or found[3])), text)


def has_form(text: str, gold: str) -> bool:
    return form(text) == form(gold) or form(factors(text)) == form(factors(gold))


def is_numeral(text: str) -> bool:
    """Whether it is a number as results are written: 0.75, 3/4, 75% or 7.5e-1, but not 6/8."""
    text = without_percent(LABEL.sub("", text))
    value, scientific = number(text), SCIENTIFIC.fullmatch(text)
    if value is not None and scientific:
        return bool(scientific[1]) and 1 <= abs(Fraction(scientific[1])) < 10
    if value is not None and re.search("/|frac", text):
        return value.denominator > 1 and str(value.denominator) == re.findall(r"[\d.]+", text)[-1]
    return value is not None


def result(answer: str, gold: str) -> str:
    """What each of its equations comes to."""
    found, wrapped = [], IN_BRACKETS.fullmatch(answer)  # [1, 2] may stand for the list 1, 2
    for item in items(wrapped[1] if wrapped and items(gold)[1:] else answer):
        steps = split(split(item, r"\\approx")[0], "=")
        if split(LABEL.sub("", gold), "=")[1:] or len(sides(item)) > len(split(item, "=")):
            steps = [item]  # an equation or an inequality is the answer
        found.append(next((step for step in steps[::-1] if has_form(step, gold)), steps[-1]))
    return ", ".join(found)


# --- Work left undone -----------------------------------------------------------------------------
class Term(NamedTuple):
    value: Fraction | None  # if it is rational
    inner: frozenset[Fraction] = frozenset()  # the sizes of its parts, however they are spelled
    below: Fraction | None = None  # the denominator of such as pi/180

    @property
    def numbers(self) -> frozenset[Fraction]:
        return self.inner if self.value is None else self.inner | {abs(self.value)}


class Arithmetic:
    """Reads an answer for the steps that have yet to be carried out, such as 3 + 4 or sqrt(9)."""

    def __init__(self, text: str, own: set[Fraction]) -> None:
        for numeral in (NORMALISED, MIXED, REPEATING):
            text = numeral.sub(lambda found: f"({number(found[0])})", text)
        text = ADDED.sub(r"\1\2", text)  # so that like terms meet; their signs do not matter
        self.left, self.own, self.depth = ["", *reversed(tokens(text))], own, 0
        self.steps = self.own_steps = 0
        while self.left[-1]:
            self.group()

    def step(
        self, value: Fraction | None, operands: list[Term], is_own: bool | None = None
    ) -> Term:
        numbers = frozenset().union(*(operand.numbers for operand in operands))
        self.steps += 1
        self.own_steps += not self.own.isdisjoint(numbers) if is_own is None else is_own
        return Term(value, numbers)

    def group(self) -> Term:
        """Up to a closing bracket."""
        parts, self.depth = [], self.depth + 1
        if self.depth > MAX_DEPTH:
            raise OverflowError
        while self.left[-1] not in ("", *CLOSING):
            parts.append(self.sum())
            if ends_term(self.left[-1]) and self.left[-1] not in ("", *CLOSING):
                self.left.pop()
        self.take(*CLOSING)
        self.depth -= 1
        return parts[0] if len(parts) == 1 else Term(None)

    def take(self, *wanted: str) -> str:
        return self.left.pop() if self.left[-1] in wanted else ""

    def sum(self) -> Term:
        alike: dict[str, list[Term]] = {}  # by what follows the coefficient
        while not alike or self.left[-1] in ("+", "-"):
            minuses = 0
            while mark := self.take("+", "-"):
                minuses += mark == "-"
            before = self.left[:]
            term = self.product()
            if minuses + ((term.value or 0) < 0) > 1:  # signs that cancel, as in -(-5)
                self.step(None, [term])
            written = "".join(reversed(before[len(self.left) :])).lstrip("0123456789.*")
            signed = term._replace(value=-term.value) if minuses % 2 and term.value else term
            alike.setdefault(written if term.value is None else "", []).append(signed)
        totals = []
        for kind, terms in alike.items():
            total = None if kind else Fraction(sum(term.value or 0 for term in terms))
            totals.append(self.step(total, terms) if terms[1:] else terms[0])
        return totals[0] if len(totals) == 1 else Term(None)

    def product(self) -> Term:
        above, below = list[Term](), list[Term]()
        while not ends_term(self.left[-1]) and self.left[-1] not in ("+", "-"):
            side = below if self.take("*", "/") == "/" else above
            side.append(self.power())
        top = self.multiplied(above)
        return self.divided(top, self.multiplied(below)) if below else top

    def multiplied(self, terms: list[Term]) -> Term:
        known = [term for term in terms if term.value is not None]
        total = math.prod((term.value or Fraction(0) for term in known), start=Fraction(1))
        found = self.step(total, known) if known[1:] else known[0] if known else Term(None)
        if any(cancels(found, term.below) for term in terms):
            self.step(None, [found])
        inner = frozenset().union(*(term.numbers for term in terms))
        return found if len(known) == len(terms) else Term(None, inner)

    def divided(self, top: Term, bottom: Term) -> Term:
        """A fraction of whole numbers is a result, unless it is a whole number itself."""
        if top.value is None or not bottom.value:
            found = (
                self.step(None, [top]) if cancels(top, bottom.value) else Term(None, top.numbers)
            )
            return found._replace(below=bottom.value)
        value = top.value / bottom.value
        if value.denominator > 1 and top.value.denominator == bottom.value.denominator == 1:
            return Term(value, top.numbers | bottom.numbers)
        return self.step(value, [top, bottom])

    def power(self) -> Term:
        base = self.atom()
        while mark := self.take("^", "_"):
            exponent = self.atom()
            base = self.raised(base, exponent.value) if mark == "^" else Term(None)
        return base

    def raised(self, base: Term, exponent: Fraction | None) -> Term:
        if base.value is None or exponent is None:
            return Term(None)
        value = rational_power(base.value, exponent)
        if value is None and exponent.denominator > 1:  # an irrational root is a result
            return Term(None)
        # Words such as "square" and "cube root" give an exponent too. 2^10 alone spells 1024.
        is_given = abs(exponent) <= 3 or abs(exponent) in self.own
        return self.step(value, [base], is_given and not self.own.isdisjoint(base.numbers))

    def atom(self) -> Term:
        is_negative = self.take("-", "+") == "-"
        token = "" if ends_term(self.left[-1]) else self.left.pop()
        if token in OPENING:
            found = self.group()
        elif token == "frac":
            found = self.divided(self.argument(), self.argument())
        elif token == "sqrt":
            degree = self.group().value if self.take("[") else Fraction(2)
            found = self.raised(self.argument(), 1 / degree if degree else None)
        else:
            found = Term(Fraction(token) if re.fullmatch("[0-9.]*[0-9][0-9.]*", token) else None)
        return found._replace(value=-found.value) if is_negative and found.value else found

    def argument(self) -> Term:
        if self.left[-1] in ("frac", "sqrt"):  # no chain of them runs deeper than brackets may
            return Term(None)
        return self.atom()


def cancels(top: Term, bottom: Fraction | None) -> bool:
    factors = top.inner if top.value is None else [top.value]
    return bottom is not None and any(math.gcd(n.numerator, bottom.numerator) > 1 for n in factors)


def ends_term(token: str) -> bool:
    names = ("pm", "mp", "cup", "cap", "text", "begin", "end", "to")
    return token in ("", *",;:&", "\\\\", *CLOSING, *names) or bool(
        RELATION.fullmatch(token) or RELATION.fullmatch(f"\\{token}")
    )


def rational_power(base: Fraction, exponent: Fraction) -> Fraction | None:
    size = max(base.numerator.bit_length(), base.denominator.bit_length())
    if size * max(abs(exponent.numerator), exponent.denominator) > MAX_BITS or (
        not base and exponent < 0
    ):
        return None
    if exponent.denominator > 1:
        if size > 100:
            return None
        top, bottom = (round(abs(n) ** (1 / exponent.denominator)) for n in base.as_integer_ratio())
        root = Fraction(top if base >= 0 else -top, bottom)
        return root**exponent.numerator if root**exponent.denominator == base else None
    return base**exponent.numerator


def numbers_in(text: str) -> set[Fraction]:
    written = [token for token in tokens(text) if re.fullmatch(r"[0-9.]{0,99}[0-9]\.?", token)]
    spelled = (NUMBER_WORDS.get(word) for word in re.findall("[a-z]+", text.lower()))
    least = 3 if written else 0  # "one" and "two" are seldom operands beside digits
    return {
        *map(Fraction, written),
        *(Fraction(n) for n in spelled if n is not None and n >= least),
    }


def has_variable(text: str) -> bool:
    return bool(re.search("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+|^\w+ ?=|(?<=\d)[eE](?=-?\d)", "", text)))


def is_undone(answer: str, gold: str, question: str) -> bool:
    """Whether more is left to do than in the gold, and on numbers of the question."""
    if not question or is_numeral(answer):
        return False
    own, functions = numbers_in(question), set(FUNCTION.findall(answer))
    if CALCULUS.search(answer) and not CALCULUS.search(gold):
        return True
    is_own = own & numbers_in(answer) or functions.intersection(FUNCTION.findall(question))
    if functions and is_own and not (FUNCTION.search(gold) or has_variable(gold)):
        return True
    try:
        return Arithmetic(answer, own).own_steps > Arithmetic(gold, own).steps
    except OverflowError:
        return True


# --- Questions about form -------------------------------------------------------------------------
@lru_cache(maxsize=64)  # a group shares its question
def expressions(question: str) -> list[str]:
    """The question's mathematics: each formula, its sides and items, and each list of formulas."""
    for words, sign in IN_WORDS.items():
        question = re.sub(rf"(?<!\\)\b(?:{words})\b", sign, question)
    joined = re.sub(r"(?<=\d),? +(?:[-*•] )?(?=\d)|,? +and |;", ", ", question.replace("\n", " "))
    pieces = [*question.split("\n"), re.sub(" *, *", ", ", joined)]
    runs = [run.strip(" ,") for piece in pieces for run in PROSE.split(piece)]
    runs += [piece.strip(" ,.") for piece in pieces if not re.search(r"(?<![\\\w{])\w{3}", piece)]
    parts = [side for run in runs for item in items(run) for side in split(item, "=")]
    found = (re.sub(r"^[aAI] (?=[\d\\])| [aAI]$", "", text) for text in runs + parts)
    return [text for text in dict.fromkeys(found) if text and len(text) <= answers.MAX_LENGTH]


def is_solved(text: str) -> bool:
    """Whether a variable stands only alone on a side, as in x < 2, or not at all."""
    parts = (side for item in items(text) for side in sides(item))
    return all(len(side) == 1 or not has_variable(side) for side in parts)


def is_given(answer: str, gold: str, question: str) -> bool:
    """Whether it is an equation of the question's, whose right side is the gold by chance."""
    is_equation = "=" not in gold and split(LABEL.sub("", answer), "=")[1:]
    return bool(is_equation) and tokens(answer) in map(tokens, expressions(question))


def rivals(answer: str, gold: str, question: str) -> list[str]:
    """The question's expressions of which any that has the gold's value makes the answer wrong."""
    if form(answer) == form(gold):
        return []
    rival = (x for x in expressions(question) if may_pose(x, gold))
    return [posed for posed in rival if not is_progress(answer, gold, posed, question)]


def may_pose(posed: str, gold: str) -> bool:
    """Whether to get from it to the gold could be the task."""
    if len(sides(posed)) > 1:
        return form(posed) != form(gold) and ("=" in gold or not split(posed, "=")[1:])
    if items(posed)[1:] or items(gold)[1:]:
        return bool(items(posed)[1:] and items(gold)[1:])
    return form(posed) != form(gold)


def is_progress(answer: str, gold: str, posed: str, question: str) -> bool:
    """Whether an answer that has not quite the gold's form does what `posed` asks all the same."""
    names_form = ABOUT_FORM.search(question)
    if all(map(is_numeral, (answer, gold, posed))):
        is_story = len(re.findall(r"[^\W\d]+", question)) > FEW_WORDS and not names_form
        return is_story or form(without_percent(answer)) == form(without_percent(gold))
    if form(answer) == form(posed):
        return False
    if items(gold)[1:] and len(sides(posed)) == 1:  # a list to put in order
        return list(map(identity, items(answer))) == list(map(identity, items(gold)))
    if is_numeral(posed) or has_form(answer, gold):
        return has_form(answer, gold)
    if len(sides(posed)) > 1:
        return is_solved(answer) and is_solved(gold)
    if is_numeral(answer) or is_numeral(gold) or has_steps(answer, gold):
        return is_numeral(answer)
    if operations(posed) and not operations(posed) & operations(answer + gold):
        return True  # sin 45° asks for a value, where sqrt(50) asks for a form
    own, golds, given = (symbols(text) for text in (answer, gold, posed))
    if set(own) <= set(golds) and list(filter(str.isalpha, own)) == list(
        filter(str.isalpha, golds)
    ):
        return True  # as a/2 + b/2 is to (a + b)/2
    is_simpler = len(own) <= len(golds) + 2 and len(own) < len(given) and not operations(answer)
    return is_simpler and has_variable(gold) and "simplif" in question.lower() and not names_form


def operations(text: str) -> set[str]:
    return {*FUNCTION.findall(text), *CALCULUS.findall(text)}


def has_steps(answer: str, gold: str) -> bool:
    return Arithmetic(answer, set()).steps > Arithmetic(gold, set()).steps


# --- Lists ----------------------------------------------------------------------------------------
def lists_differ(answer: str, gold: str, question: str) -> bool:
    """In what math-verify drops, as it takes a list for a set: repeats, and an order asked for."""
    if not items(gold)[1:]:
        return False
    lists = [list(map(identity, items(text))) for text in (answer, gold)]
    repeats = [{item: n for item, n in Counter(own).items() if n > 1} for own in lists]
    if repeats[0] != repeats[1] and (all(repeats) or not ABOUT_ROOTS.search(question)):
        return True
    is_reordered = lists[0] != lists[1] and Counter(lists[0]) == Counter(lists[1])
    return is_reordered and bool(ABOUT_ORDER.search(question))


def identity(item: str) -> object:
    item = LABEL.sub("", item)
    return number(item) or (*symbols(item), item.count("-"))
