"""What a written answer means, where math-verify would misread it: words, units, times and bases.

`compare` settles what it can, and leaves two tidy LaTeX expressions for the rest. docs/tasks.md has
the rules. Answers are at most answers.MAX_LENGTH long here.
"""

import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from support import answers

COMMANDS = {"×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "π": "pi", "∞": "infty", "±": "pm"}
COMMANDS |= {"≤": "le", "≥": "ge", "≠": "ne", "≈": "approx", "∪": "cup", "∈": "in", "θ": "theta"}
SIGNS = {sign: f"\\{name} " for sign, name in COMMANDS.items()}
SIGNS |= {"−": "-", "–": "-", "°": r"^\circ ", "º": r"^\circ ", "℃": r"^\circ C", "⁄": "/"}
SIGNS |= dict.fromkeys("€£¥₹。✅✓", "")
SIGNS |= {
    sign: "\\frac{" + unicodedata.normalize("NFKC", sign).replace("⁄", "}{") + "}"
    for sign in "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅐⅛⅜⅝⅞⅑⅒"
}
RESPELLINGS = [  # before Unicode's own normalisation, which would make 52 of 5²
    ("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}"),
    ("[₀-₉]+", r"_{\g<0>}"),
    (r"√\s*(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|\w))", r"\\sqrt{\1\2\3}"),
    (r"∛\s*(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|\w))", r"\\sqrt[3]{\1\2\3}"),
]
DECORATIONS = [
    (r"(?<!\\)\\[!()[\]$]|\$|\\displaystyle|`|^(Rs\.?|USD) ?(?=\d)", ""),
    (r"(?<!\\)\\[,;: ]|~|\\q?quad", " "),
    (r"\{,\}", ","),
    (r"\\varnothing", r"\\emptyset"),
    (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
    (r"\\math(?:bf|it)\{([a-zA-Z])\}", r" \1"),  # a vector, and no unit
    (r"(?i)^[* ]*the (?:final |correct )?answer is:? |^\\approx", ""),
    (r"\\(?:text(?:bf|it|rm|sf|normal)?|math(?:rm|bf|it|sf)|mbox)\s*\{", r"\\text{"),
    (r"\s+", " "),
    (r"^(\*{1,3}|__)(.+?)\1(?= |\.|$)", r"\2"),  # Markdown's emphasis
    (r"^[* ]+|(?<![\^_])[* ]+$|(?<!\.)\.$", ""),
]
GROUPED = re.compile(r"(?<![\d.^_])[1-9]\d{0,2}(?:[ '’]\d{3})+(?!\d)")
SCIENTIFIC = re.compile(
    r"(?:(-?[\d.]+) ?(?:\\times|\\cdot|[*x]) ?)?10\^(?:\{ ?(-?\d{1,3}) ?\}|(\d))"
)
E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)")
MIXED = re.compile(r"(-?)(\d+)(?: (\d+/\d+)| ?(\\[dt]?frac\{\d+\}\{\d+\}))")
REPEATING = re.compile(r"(\d*\.(\d*))\\(?:overline|bar)\{(\d+)\}")
CLOCK = re.compile(r"([01]?\d|2[0-4]) ?: ?([0-5]\d(?::[0-5]\d)?)(?: ?([ap])\.? ?m\.?)?", re.I)
RATIO = re.compile(r"\b(ratios?|odds|scale|proportion)\b", re.I)
BASE = re.compile(r"\(?(-?\d[\dA-Fa-f.]*)\)?_\{?\(?(\w+)\)?\}?")
CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:\(([A-Za-z])\)|([A-Z])(?:$|\)|[.:](?= )|(?= \d)))(.*)"
)
WORDS = re.compile(r"(?![xyz]+$)(?=.*[^\W\d_]{3}|[A-Z]{2}$|[Nn]o$).*")

# Almost any word can be a unit. Listed are the few that cannot, as they change or hedge a value.
HEDGES = {"or", "not", "no", "maybe", "perhaps", "possibly", "probably", "either", "but", "wait"}
HEDGES |= {"actually", "alternatively", "unless", "except", "least", "most", "otherwise", "if"}
NOT_UNITS = HEDGES | {"plus", "minus", "half", "halve", "quarter", "squared", "cubed", "factorial"}
NOT_UNITS |= {"third", "fourth", "fifth", "sixth", "eighth", "tenth", "hundredth", "thousandth"}
NOT_UNITS |= {"pi", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"}
NOT_UNITS |= {"i", "e", "x", "y", "z", "abc", "root", "negative", "sin", "cos", "tan", "log", "mod"}
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6}
SCALES |= {"crore": 10**7, "billion": 10**9, "trillion": 10**12}
SHORT_SCALES = {"k": "thousand", "M": "million", "B": "billion", "bn": "billion"}  # as in 14k
SPELLINGS = """
mm millimeter, cm centimeter, m meter, km kilometer, in inch inche, ft foot feet, yd yard, mi mile,
mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter, l liter, dollar usd, cent,
s sec second, min minute, h hr hour, day, week, month, yr year, am, pm, deg degree circ, rad radian,
mph, kph kmph, kwh, kw, hz, kj, mol, gb, mb, sq, th st nd rd, north, south, east, west,
increase profit gain, decrease loss los
"""  # between commas, the spellings of one unit, each without a final s
MEASURES = {word: words.split()[0] for words in SPELLINGS.split(",") for word in words.split()}
RATES = {"mph": {"mi", "h"}, "kph": {"km", "h"}}
POWER = r"(?:\^\d|\^\{-?\d\}|\{\^\d\})?"
LAST_WORDS = re.compile(  # in \text{}, a degree sign, in brackets, or bare
    rf"(?:\^?\{{\\text\{{([^{{}}]*)\}}\}}|\^?\\text\{{([^{{}}]*)\}}{POWER}"
    r"|(?<=\d) (?P<symbol>N|V|J|W|\\Omega|Ω)"
    r"|\^? ?\{?\\(circ|degree)\}?(?: ?[CF])?| \(([^\W\d_]{2}[^()\d]*)\)"
    rf"|(?<![^\W\d])(?<!\\)(?P<bare>[^\W\d_]+)\.?{POWER})$"
)

OPERATORS = {"times": "*", "cdot": "*", "multiplied": "*", "div": "/", "divided": "/", "plus": "+"}
OPERATORS |= {"minus": "-", "dfrac": "/", "tfrac": "/", "frac": "/", "choose": "binom"}
OPERATORS |= {"dbinom": "binom", "tbinom": "binom"}
OPERATORS |= {"left": "", "right": "", "by": "", "gcd": "", "lcm": ""}
# Where a question's expression may end, although signs or digits follow.
EDGES = re.compile(r"""[$\n"]|\\[()[\]]|\*\*|'s\b| \((?=\d+ [a-z]{3})""")
TOKEN = re.compile(r"\\?[^\W\d_]+|\d+(?:\.\d+)?|\S")


class Quantity(NamedTuple):
    value: str
    unit: list[str]  # its words


def tidy(text: str) -> str:
    """LaTeX without decoration, whether it was written so or in Unicode or Markdown."""
    if not text.isascii():
        for pattern, spelled in RESPELLINGS:
            text = re.sub(pattern, spelled, text)
        signs = str.maketrans(SIGNS)
        text = unicodedata.normalize("NFKC", text.translate(signs)).translate(signs)
    for pattern, plain in DECORATIONS:
        text = re.sub(pattern, plain, text).strip()
    text = GROUPED.sub(lambda digits: re.sub(r"\D", "", digits[0]), text)
    return REPEATING.sub(as_fraction, text) if len(text) <= answers.MAX_LENGTH else text


def as_fraction(decimal: re.Match[str]) -> str:
    start, places, period = decimal.groups()
    tail = Fraction(int(period), 10 ** len(period) - 1) / 10 ** len(places)
    value = Fraction(f"0{start}0") + tail
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def as_words(text: str) -> str:
    return " ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", text).split())


def plain(text: str) -> str:
    return as_words(tidy(text[: answers.MAX_LENGTH]))


def stems(words: Iterable[str]) -> set[str]:
    singular = (word.removesuffix("s") if len(word) > 2 else word for word in words)
    return {word.replace("tre", "ter") for word in singular}


def words_in(text: str) -> list[str]:
    return re.findall(r"(?<![\\\w])[^\W\d_]+", text.lower())


def first_sentence(text: str) -> str:
    """The first sentence, or the whole text if what follows has a hedge such as "but"."""
    first, *rest = re.split(r"(?<=[\d})%a-z])[.!]\s+(?=[A-Z][a-z ])", text, maxsplit=1)
    return first if rest and not HEDGES.intersection(words_in(rest[0])) else text


def split_unit(text: str, asked: set[str], bare: bool = True) -> Quantity:
    """`asked`: what the question counts. `bare`: whether letters outside \\text{} may be a unit."""
    value, unit = text, list[str]()
    while found := LAST_WORDS.search(value):
        before, piece = value[: found.start()], next(filter(None, found.groups()), "")
        is_scale = piece in SHORT_SCALES and before[-1:].isdigit()
        words = [SHORT_SCALES[piece]] if is_scale else words_in(piece.replace(".", ""))
        is_word = before.endswith((" ", "/")) and len(piece) > 2 and re.search("[aeiou]", piece)
        is_link = unit and piece in ("a", "an", "of", "to")  # as in 5 miles an hour
        may_be_unit = is_word or is_link or is_scale or stems(words) <= MEASURES.keys()
        is_letters = found["bare"] or found["symbol"]
        if re.search(r"(?<!\^)\d", piece) or (is_letters and not bare):
            break
        if found["bare"] and not may_be_unit:
            break
        value, unit = re.sub(r"\s*(/|\\cdot)?\s*$", "", before), words + unit
        if not is_letters:  # as in a list of lengths
            value = value.replace(found[0], "")
    powers = {"squared", "cubed"} if stems(unit) & MEASURES.keys() else set()  # as in cm squared
    is_unit = re.search(r"\d|\\pi", value) and not (stems(unit) - powers - asked) & NOT_UNITS
    is_whole = not re.search(r"[-+*^_=<>,(]$|\\(?!pi|infty)[a-z]+$", value)
    return Quantity(value, unit) if is_unit and is_whole else Quantity(text, [])


def has_variable(text: str) -> bool:
    return bool(re.search("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+|^\w+ ?=|(?<=\d)[eE](?=-?\d)", "", text)))


def scaled(quantity: Quantity, asked: set[str]) -> str:
    """14 million is not 14, unless the question asks how many million."""
    text = quantity.value
    for word in sorted(stems(quantity.unit).difference(asked).intersection(SCALES)):
        value = number(text)
        text = rf"({text}) \cdot {SCALES[word]}" if value is None else str(value * SCALES[word])
    if {"percent", "pct", "percentage"} & set(quantity.unit):
        text += r"\%"
    return text


def number(text: str) -> Fraction | None:
    """The value of a plain number, a fraction, a mixed number or scientific notation."""
    if parts := SCIENTIFIC.fullmatch(text):
        factor = answers.exact_value(parts[1] or "1")
        return None if factor is None else factor * Fraction(10) ** int(parts[2] or parts[3])
    if parts := MIXED.fullmatch(text):
        part = answers.exact_value(parts[3] or parts[4])
        return None if part is None else int(parts[1] + "1") * (int(parts[2]) + part)
    return answers.exact_value(text)


def same_number(gold: str, answer: str) -> bool | None:
    """None unless both are numbers. 10% stands for 0.1 and for 10."""
    digits = [re.sub(r" ?\\?%$", "", text) for text in (gold, answer)]
    expected, found = map(number, digits)
    if expected is None or found is None:
        return None
    is_percent = digits[0] != gold, digits[1] != answer
    scale = Fraction(100) ** (is_percent[0] - is_percent[1])
    # A gold answer that a program printed, such as 0.30000000000000004, is not meant exactly.
    is_float = re.fullmatch(r"-?\d+\.\d+", gold) and len(gold.lstrip("-0.")) >= 15
    slack = abs(expected) / 10**12 if is_float else 0
    return any(abs(expected - value) <= slack for value in (found, found * scale))


def same_time(gold: re.Match[str], answer: re.Match[str] | None) -> bool:
    if answer is None or gold[2] != answer[2]:
        return False
    hours = []  # on a 24-hour clock
    for time in (gold, answer):
        hour, half = int(time[1]), (time[3] or "").lower()
        if half:
            hour = hour % 12 + (12 if half == "p" else 0)
        hours.append(hour)
    # 3:00 without am or pm matches both 3:00 am and 3:00 pm.
    is_open = any(not time[3] and 0 < int(time[1]) <= 12 for time in (gold, answer))
    return (hours[0] - hours[1]) % (12 if is_open and (gold[3] or answer[3]) else 24) == 0


def same_ratio(gold: str, answer: str) -> bool:
    """For ratios of three parts or more: math-verify would read 1:2:3 as two divisions."""
    parts = [list(map(number, map(str.strip, text.split(":")))) for text in (gold, answer)]
    factors = {a / b if a and b else None for a, b in zip(*parts, strict=False)}
    return len(parts[0]) == len(parts[1]) and len(factors) == 1 and None not in factors


def same_choice(gold: re.Match[str], answer: str) -> bool | tuple[str, str]:
    found = CHOICE.fullmatch(re.sub(r"^([A-J]) [-(](?= ?\w)", r"\1) ", answer))
    if found is None:
        is_letter = answer == (gold[1] or gold[2]).lower()
        return is_letter or (bool(gold[3].strip()) and compare(gold[3], answer))
    is_hedged = re.search(
        r"\b[A-J]\)|[,;] [A-J][.:] |^\W*(or|and)\b|^[ ,/&]*[A-J]\)?$|\bor [A-J]\b", found[3]
    )
    return (found[1] or found[2]).upper() == (gold[1] or gold[2]).upper() and not is_hedged


def expressions(text: str) -> list[list[str]]:
    """The text's runs of mathematics, each as its sorted tokens, whatever their spelling."""
    text = re.sub(r"(?<=\d) ?x ?(?=\d)", "*", tidy(text)).replace("**", "^")
    text = re.sub(r"(?<=gcd|lcm) ?\([^()]*\)", lambda call: call[0].replace(",", "&"), text)
    runs: list[list[str]] = [[]]
    for token in TOKEN.findall(re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)):
        name = token.removeprefix("\\")
        if name in OPERATORS:
            runs[-1].append(OPERATORS[name])
        elif token in ",.:;?=" or name == "text" or (token.isalpha() and len(token) > 1):
            runs.append([])
        elif token not in "(){}[]\\":
            runs[-1].append(name)
    return [sorted(filter(None, run)) for run in runs if run]


def restates(question: str, gold: str, answer: str) -> bool:
    """Whether the answer ends in one of the question's expressions, and the gold does not."""
    posed, given = question_expressions(question), expressions(answer)[-1:]
    if not given or given[0] not in posed or given == expressions(gold)[-1:]:
        return False
    value, terms = answers.exact_value(answer), [token for token in given[0] if token != "-"]
    if value is None:
        return len(terms) > 1
    if "/" in terms and sorted(["/", *map(str, abs(value).as_integer_ratio())]) != terms:
        return True  # a division to carry out, or a fraction to reduce
    # A question may hold its answer by chance. So a plain number counts as restated only if the
    # task was to convert it between a fraction and a decimal.
    is_alone = len(words_in(question)) <= 6
    is_other_form = ("/" in terms) != any("/" in run for run in expressions(gold))
    return is_other_form and (
        is_alone or bool(re.search(r"\ban? (decimal|\w* ?fraction)", question))
    )


@lru_cache(maxsize=64)  # a group shares its question
def question_expressions(question: str) -> list[list[str]]:
    return [run for text in {question, *EDGES.split(question)} for run in expressions(text)]


def measures(unit: list[str]) -> set[str]:
    known = {MEASURES[word] for word in stems(unit) if word in MEASURES}
    return {part for measure in known for part in RATES.get(measure, {measure})}


def is_product(quantity: Quantity, question: str) -> bool:
    """Whether 2mg is algebra, since the question speaks of an m and a g."""
    letters = re.findall(r"(?<![\w\\'’/.{~])(?<!\d )(?<!in )[b-z](?![\w'/])", question)
    return len(quantity.unit) == 1 and set(quantity.unit[0]) <= set(letters)


def compare(gold: str, answer: str, question: str = "") -> bool | tuple[str, str]:
    """The verdict, or else the two expressions for math-verify."""
    gold, answer = tidy(gold), tidy(answer)
    if not re.search(r"[.!] [A-Z]", gold):
        answer = tidy(first_sentence(answer))
    spoken = as_words(gold), as_words(answer)
    if len({re.sub(r"(?<=\d) (?=[a-z])|(?<=,) ", "", text) for text in spoken}) == 1:
        return True
    choice = CHOICE.fullmatch(spoken[0])
    if choice and (choice[1] or choice[2]) in "ABCDEFGHIJ":
        return same_choice(choice, spoken[1])
    if any(map(WORDS.fullmatch, spoken)) and "".join(spoken).replace(" ", "").isalpha():
        return spoken[0].casefold() == spoken[1].casefold()
    times = [CLOCK.fullmatch(text.replace("{:}", ":").removesuffix(" o'clock")) for text in spoken]
    if times[0] and not RATIO.search(question):
        return same_time(times[0], times[1])
    if re.fullmatch(r"[\d.]+( ?: ?[\d.]+){2,}", gold):
        return same_ratio(gold, answer)
    in_bases = [BASE.fullmatch(text.replace(" ", "")) for text in spoken]
    if in_bases[0] and in_bases[1]:
        return in_bases[0][1].upper() == in_bases[1][1].upper() and in_bases[0][2] == in_bases[1][2]
    if (HEDGES - {"or"}).intersection(words_in(spoken[1])).difference(words_in(spoken[0])):
        return False

    answer = re.sub(r"^(\\text\{ ?\([A-J]\) ?\}|\([A-J]\) ) ?(?=[\d\\])", "", answer)  # (C) 12
    asked = stems(re.findall(r"(?:\bin |\bmany |\((?=[a-z]{4}))([a-z]+)", question.lower()))
    expected, found = split_unit(gold, asked), split_unit(answer, asked)
    if any(has_variable(q.value) or is_product(q, question) for q in (expected, found)):
        expected, found = (split_unit(text, asked, bare=False) for text in (gold, answer))
    units = measures(expected.unit), measures(found.unit)
    if not (units[0] <= units[1] or units[1] <= units[0]):
        return False
    gold, answer = scaled(expected, asked), scaled(found, asked)
    if restates(question, gold, answer):
        return False
    verdict = same_number(gold, answer)
    if verdict is not None:
        return verdict
    if any(re.fullmatch(r"-?[\d.]+( -?[\d.]+)+", text) for text in (gold, answer)):  # not a sum
        return re.split("[, ]+", gold) == re.split("[, ]+", answer)
    return for_library(gold, answer), for_library(answer, gold)


def for_library(text: str, other: str) -> str:
    """Respell what math-verify would misread in `text`, which it is to compare with `other`."""
    has_eulers = re.search(r"(?<![\\a-z])e(?![a-z]|[-+]?\d)", f"{text} {other}")  # 2e-1
    letters = [set(re.sub(r"\\text\{[^{}]*\}|\\[a-zA-Z]+", "", each)) for each in (text, other)]
    # It ignores case, so where both R and r appear, a subscript keeps them apart.
    renamed = {x: x + "_{99}" for own in letters for x in own if x.isupper() and x.lower() in own}
    text = re.sub(r"\\[a-zA-Z]+|[A-Z](?!_)", lambda x: renamed.get(x[0], x[0]), text)
    text = re.sub(r"\\text\{,? ?(or|and) ?\}", r" \1 ", text)
    return text if has_eulers else E_NOTATION.sub(r"(\1 \\times 10^{\2})", text)
