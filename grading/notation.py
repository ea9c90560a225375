"""Whether a written answer is the gold: `equivalent`, at the end. docs/tasks.md has the rules.

`compare` settles what math-verify would misread, such as words, choices, times and bases, and
leaves it two tidy values for the rest. Answers are at most answers.MAX_LENGTH long there.
"""

import re
import unicodedata
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

from grading import forms, units
from grading.forms import FUNCTION, NUMBER_WORDS, REPEATING, has_variable, number, without_percent
from grading.units import HEDGES, Quantity, stems, words_in
from support import answers, worker

MATH_WORKER = Path(__file__).with_name("math_worker.py")
COMMANDS = {"×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "π": "pi", "∞": "infty", "±": "pm"}
COMMANDS |= {"≤": "le", "≥": "ge", "≠": "ne", "≈": "approx", "∪": "cup", "∈": "in", "θ": "theta"}
SIGNS = {sign: f"\\{name} " for sign, name in COMMANDS.items()}
SIGNS |= {"−": "-", "–": "-", "⁄": "/"}
SIGNS |= {"°": r"^\circ ", "º": r"^\circ ", "℃": r"^\circ C", "℉": r"^\circ F"}
SIGNS |= {"¢": " cents", "ℝ": r"\mathbb{R}"} | dict.fromkeys("€£¥₹。✅✓", "")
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
    (r"(?<=\d),\\! *(?=\d)", ","),
    (r"(?<!\\)\\[!()[\]$]|\$|\\displaystyle|`|^(Rs\.?|USD) ?(?=\d)", ""),
    (r"(?<!\\)\\[,;: ]|~|\\q?quad", " "),
    (r"\{,\}", ","),
    (r"(\\[dt]?frac) ?(?:(\d)|\{([^{}]*)\}) ?(?:(\d)|\{([^{}]*)\})", r"\1{\2\3}{\4\5}"),
    (r"\\varnothing|∅", r"\\emptyset"),
    (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
    (r"\\math(?:bf|it)\{([a-zA-Z])\}", r" \1"),  # a vector, and no unit
    (r"(?i)^[* ]*the (?:final |correct )?answer is:? |^\\approx", ""),
    (r"\\(?:text(?:bf|it|rm|sf|normal)?|math(?:rm|bf|it|sf)|mbox)\s*\{", r"\\text{"),
    (r"\s+", " "),
    (r"^(\*{1,3}|__)(.+?)\1(?= |\.|$)", r"\2"),  # Markdown's emphasis
    (r"^[* ]+|(?<![\^_])[* ]+$|(?<!\.)\.$", ""),
]
SETS = {  # in words
    r"(there (is|are) )?no (real )?(solution|root)s?( exists?)?": r"\emptyset",
    r"(the )?empty set|\\?\{ ?\\?\}": r"\emptyset",
    r"all real( number)?s|(x \\in )?\\mathbb ?\{?r\}?": r"(-\infty, \infty)",
}
MAX_QUESTION = 10_000  # characters, from its end, in which its expressions are looked for
DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[()[\]])|\n")
MULTIPLE = re.compile(
    r"(-?[\d./]+) ?(?:\\text\{ ?)?\(?(?:(double|triple) root|(?:with )?multiplicity (\d))\)?\}?"
)
THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d)")
GROUPED = re.compile(r"(?<![\d.^_])[1-9]\d{0,2}(?:[ '’]\d{3})+(?!\d)")
E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)")
CLOCK = re.compile(r"([01]?\d|2[0-4]) ?: ?([0-5]\d(?::[0-5]\d)?)(?: ?([ap])\.? ?m\.?)?", re.I)
RATIO = re.compile(r"\b(ratios?|odds|scale|proportion)\b", re.I)
BASE = re.compile(
    r"\(?(-?\d[\dA-Fa-f.]*|[A-F][\dA-F]*(?=_\{?16))\)?(?:_|\(?(?:in)?base)\{?\(?(\w+)\)?\}?"
)
BASES = NUMBER_WORDS | {"binary": 2, "ternary": 3, "octal": 8, "decimal": 10, "hexadecimal": 16}
NAMED_BASE = re.compile(
    r"(?i)(\bto |\binto |\bas an? )?(?:base[-\s$\\(]{1,3}(\w+)|\b(\w+(?:ary|al))\b)"
)
CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:\(([A-Za-z])\)|([A-Z])(?:$|\)|[.:](?= )|(?= \d)))(.*)"
)
LETTERED = re.compile(r"^(\\text\{ ?\(?[A-J][).:] ?\}|\(?[A-J][).:] ) ?(?=[\d\\])")  # (C) 12
WORDS = re.compile(r"(?![xyz]+$)(?=.*[^\W\d_]{3}|[A-Z]{2}$|[Nn]o$).*")

LEAD = re.compile(r"(?:[^\W\d_]++(?:'s)?[,:]? )++(?=-?\.?\d|-?\\(?!text)|[(\[])")  # before a value
NAMED = re.compile(r"^([^\W\d_]{3}[^=<>!]*)= ?")  # words that name the value: LCM of 4 and 6 = 12
LAST_VERB = re.compile(r".* (?=(is|are|was|were|be|equals|has|have|had) )")
# What such words may not say, beyond what a unit may not.
BOUNDS = {"than", "over", "under", "above", "below", "between", "near", "twice", "double", "times"}
BOUNDS |= {"square", "cube", "reciprocal", "factor", "multiple", "divisible"}
BOUNDS |= {"never", "isn", "from"}
ASKS_PERCENT = re.compile(
    r"(?i)(?<![\d -]) ?\bper ?cent|^percent|(\bin |\bwhat |\()\\?%|百分|\bpct"
)
MAY_BE_PERCENT = re.compile(  # also where there is no question to tell
    r"(?i)^$|\b(what|find|calculate|compute|determine|how) ([\w'’]+ ){0,4}?"
    r"(rate|probability|chances?|likel\w+|yield|efficiency)\b(?![^.?]* per )"
)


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
    return MULTIPLE.sub(repeated, text) if len(text) <= answers.MAX_LENGTH else text


def repeated(root: re.Match[str]) -> str:
    times = {"double": 2, "triple": 3}.get(root[2]) or int(root[3])
    return ", ".join([root[1]] * times)


def as_words(text: str) -> str:
    return " ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", text).split())


def plain(text: str) -> str:
    return as_words(tidy(text[: answers.MAX_LENGTH]))


def count(text: str) -> int:
    return forms.count(tidy(text[: answers.MAX_LENGTH]))


@lru_cache(maxsize=64)  # a group shares its question
def tidy_question(question: str) -> str:
    """With each formula on a line of its own."""
    return "\n".join(map(tidy, DELIMITER.split(question[-MAX_QUESTION:])))


def first_sentence(text: str) -> str:
    """The first sentence, or the whole text if what follows has a hedge such as "but"."""
    first, *rest = re.split(r"(?<=[\d})%a-z])[.!]\s+(?=[A-Z][a-z ])", text, maxsplit=1)
    return first if rest and not HEDGES.intersection(words_in(rest[0])) else text


def value_in(sentence: str, gold: str) -> str:
    """Without the words before it, as in "Janet makes 18", unless they change or hedge it."""
    spoken = sentence if "=" in gold else NAMED.sub(r"\1 equals ", sentence)
    verb = LAST_VERB.match(spoken)  # before it, anything may be spoken of
    rest = spoken[verb.end() if verb else 0 :].replace("**", "")
    lead = LEAD.match(rest)
    words = set(words_in(lead[0] if lead else "")) - {"i"}
    is_changed = (words | stems(words)) & (units.NOT_UNITS | BOUNDS) or FUNCTION.search(rest)
    is_hedged = verb and (HEDGES - {"least", "most"}).intersection(words_in(verb[0]))
    if lead and any(len(word) > 1 for word in words) and not (is_changed or is_hedged):
        return rest[lead.end() :].replace("'s ", " ").replace("' ", " ")
    return sentence


def scaled(quantity: Quantity, asked: set[str]) -> str:
    """14 million is not 14, unless the question asks how many million."""
    text, words = quantity.value, words_in(quantity.unit)
    for word in sorted(stems(words).difference(asked).intersection(units.SCALES)):
        value, scale = number(text), units.SCALES[word]
        text = rf"({text}) \cdot {scale}" if value is None else str(value * scale)
    return text + r"\%" if units.PERCENT.intersection(words) else text


def same_number(gold: str, answer: str, question: str) -> bool | None:
    """None unless both are numbers. 10% is 0.1, and also 10 where a percentage is meant."""
    expected, found = (number(without_percent(text)) for text in (gold, answer))
    if expected is None or found is None:
        return None
    is_percent = gold.endswith("%"), answer.endswith("%")
    readings = [found * Fraction(100) ** (is_percent[0] - is_percent[1])]
    may_be_meant = abs(expected) > 1 and MAY_BE_PERCENT.search(question)
    if is_percent[0] or may_be_meant or ASKS_PERCENT.search(question):
        readings.append(found)
    # A gold answer that a program printed, such as 0.30000000000000004, is not meant exactly.
    is_float = re.fullmatch(r"-?\d+\.\d+", gold) and len(gold.lstrip("-0.")) >= 15
    slack = abs(expected) / 10**12 if is_float else 0
    return any(abs(expected - value) <= slack for value in readings)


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


def same_base(gold: str, answer: str, question: str) -> bool | None:
    """None unless one has a base. A gold without one is in the base asked for, or in ten."""

    def base_named(name: str) -> str:
        return str(BASES.get(name.lower(), name))

    texts = [text.replace(" ", "") for text in (gold, answer)]
    expected, found = map(BASE.fullmatch, texts)
    if not (expected or found) or not all(re.fullmatch(r"[-\w.(){}]+", text) for text in texts):
        return None
    named = [(to, base_named(a or b)) for to, a, b in NAMED_BASE.findall(question)]
    named = [(to, base) for to, base in named if base.isdigit()]
    asked = [base for to, base in named if to] or [base for _, base in named] or ["10"]
    digits = [m[1] if m else text for m, text in zip((expected, found), texts, strict=True)]
    bases = [base_named(expected[2])] if expected else asked
    is_same = len({text.upper().lstrip("0") for text in digits}) == 1
    return is_same and (not found or base_named(found[2]) in bases)


def same_choice(gold: re.Match[str], answer: str, question: str) -> bool | tuple[str, str]:
    """What follows the letter may be that choice's text, but no other choice or its text."""
    letter = (gold[1] or gold[2]).upper()
    found = CHOICE.fullmatch(re.sub(r"^([A-J]) [-(](?= ?\w)", r"\1) ", answer))
    if found is None:
        return answer == letter.lower() or (bool(gold[3].strip()) and compare(gold[3], answer))
    parts = re.split(r"(?<![\w\\])\(?([A-J])[).:]", question)
    texts = {
        x: plain(text.strip().partition("\n")[0])
        for x, text in zip(parts[1::2], parts[2::2], strict=True)
    }
    own, rest = texts.get(letter, gold[3]), plain(found[3])
    named = (
        r"(?<![\w\\°])(?<!circ )(?:[A-J]|(?<=\()[a-j](?=\)))(?![\w'])(?<!^[AI](?= (?!or|and)[a-z]))"
    )
    others = set(re.findall(named, rest)) - set(re.findall(r"\w", own)) - {letter}
    is_hedged = others or HEDGES.intersection(words_in(rest)).difference(words_in(own))
    is_anothers = rest != own and rest in filter(None, texts.values())
    return (found[1] or found[2]).upper() == letter and not (is_hedged or is_anothers)


def is_product(quantity: Quantity, question: str) -> bool:
    """Whether 2mg is algebra, since the question speaks of an m and a g."""
    letters = re.findall(r"(?<![\w\\'’/.{~])(?<!\d )(?<!in )[b-z](?![\w'/])", question)
    words = words_in(quantity.unit)
    return len(words) == 1 and set(words[0]) <= set(letters)


def as_set(text: str) -> str:
    words = as_words(text).lower()
    return next((name for said, name in SETS.items() if re.fullmatch(said, words)), text)


def compare(gold: str, answer: str, question: str = "") -> bool | tuple[str, str]:
    """The verdict, or else the two values without their units."""
    signs = units.signs_in(gold), units.signs_in(answer)
    gold, answer = tidy(gold), tidy(answer)
    if not re.search(r"[.!] [A-Z]", gold):
        answer = first_sentence(answer)
    gold, answer = as_set(tidy(gold)), tidy(answer)  # both again: one decoration can hide another
    if not words_in(as_words(gold).partition(" ")[0]) and as_words(answer) not in question:
        answer = value_in(answer if "\\text" not in answer[:5] else as_words(answer), gold)
    answer = as_set(answer)
    if forms.items(gold)[1:] and "<" not in gold and not has_variable(answer):
        answer = answer.replace("<", ",")  # a sorted list
    if number(units.split_unit(gold, set()).value) is not None:  # so no comma is that of a list
        answer = THOUSANDS.sub(lambda digits: digits[0].replace(",", ""), answer)
    spoken = as_words(gold), as_words(answer)
    if all(signs) and len(set(signs)) > 1:
        return False
    if len({re.sub(r"(?<=\d) (?=[a-z])|(?<=,) ", "", text) for text in spoken}) == 1:
        return True
    choice = CHOICE.fullmatch(spoken[0])
    if choice and (choice[1] or choice[2]) in "ABCDEFGHIJ":
        return same_choice(choice, spoken[1], question)
    if any(map(WORDS.fullmatch, spoken)) and "".join(spoken).replace(" ", "").isalpha():
        return spoken[0].casefold() == spoken[1].casefold()
    times = [CLOCK.fullmatch(text.replace("{:}", ":").removesuffix(" o'clock")) for text in spoken]
    if times[0] and not RATIO.search(question):
        return same_time(times[0], times[1])
    if re.fullmatch(r"[\d.]+( ?: ?[\d.]+){2,}", gold):
        return same_ratio(gold, answer)
    if (verdict := same_base(*spoken, question)) is not None:
        return verdict
    if (HEDGES - {"or"}).intersection(words_in(spoken[1])).difference(words_in(spoken[0])):
        return False

    answer = LETTERED.sub("", answer)
    asked = units.asked_for(question)
    quantities = [units.split_unit(text, asked) for text in (gold, answer)]
    if any(has_variable(q.value) or is_product(q, question) for q in quantities):
        quantities = [units.split_unit(text, asked, bare=False) for text in (gold, answer)]
    expected, found = (f"{sign} {q.unit}" for sign, q in zip(signs, quantities, strict=True))
    if units.contradict(expected, found, asked):
        return False
    gold, answer = (scaled(quantity, asked) for quantity in quantities)
    if any(re.fullmatch(r"-?[\d.]+( -?[\d.]+)+", text) for text in (gold, answer)):  # not a sum
        return re.split("[, ]+", gold) == re.split("[, ]+", answer)
    return gold, answer


def both_signs(item: str) -> str:
    """math-verify reads a plus-minus sign only outside all brackets and fractions."""
    parts = forms.PLUS_MINUS.split(item)
    is_pair = len(parts) == 2 and "\\{" not in item
    return ", ".join(sign.join(parts) for sign in "+-") if is_pair else item


def for_library(text: str, other: str) -> str:
    """Respell what math-verify would misread in `text`, which it is to compare with `other`."""
    has_eulers = re.search(r"(?<![\\a-z])e(?![a-z]|[-+]?\d)", f"{text} {other}")  # 2e-1
    letters = [set(re.sub(r"\\text\{[^{}]*\}|\\[a-zA-Z]+", "", each)) for each in (text, other)]
    # It ignores case, so where both R and r appear, a subscript keeps them apart.
    renamed = {x: x + "_{99}" for own in letters for x in own if x.isupper() and x.lower() in own}
    text = re.sub(r"\\[a-zA-Z]+|[A-Z](?!_)", lambda x: renamed.get(x[0], x[0]), text)
    text = re.sub(r"\\text\{,? ?(or|and) ?\}", r" \1 ", text)
    if forms.PLUS_MINUS.search(text):
        text = ", ".join(map(both_signs, forms.items(text)))
    if "\\cup" in other and re.search(r"[<>]|\\[lg]e", text):
        text = " or ".join(forms.items(text))
    text = REPEATING.sub(lambda decimal: f"({number(decimal[0])})", text)
    text = re.sub(r"(?<=\d)i\b", " i", text)  # or 4i has an i that is real
    text = re.sub(r"(?<![\^_]\d)(?<=[\d)])(?=\(-?[\d./]+\))", r" \\cdot ", text)  # or 5(4) is 9
    return text if has_eulers else E_NOTATION.sub(r"(\1 \\times 10^{\2})", text)


def equivalent(expected: str, answer: str, timeout: float, question: str = "") -> bool:
    """Whether the answer has the gold's value, and does more than hand the question back."""
    if answer == expected or max(len(answer), len(expected)) > answers.MAX_LENGTH:
        return answer == expected
    outcome = compare(expected, answer, question)
    if isinstance(outcome, bool):
        return outcome
    gold, given = outcome

    def has_value(text: str) -> bool:
        verdict = same_number(gold, text, question)
        if verdict is None:
            verdict = ask_math_verify(for_library(gold, text), for_library(text, gold), timeout)
        if verdict is None:
            raise TimeoutError
        return verdict

    if forms.count(gold) == 1 and len(parts := forms.items(given)) > 1:  # as in 1/2 or 0.5
        return all(equivalent(gold, part, timeout, question) for part in dict.fromkeys(parts))
    if not has_value(given):
        return False
    posed, result = tidy_question(question), forms.result(given, gold)
    if forms.is_undone(result, gold, posed) or forms.is_given(given, gold, posed):
        return False
    if forms.lists_differ(result, gold, posed):
        return False
    with suppress(TimeoutError, worker.WorkerError):  # the question's fault, and not the reply's
        return not any(map(has_value, forms.rivals(result, gold, posed)))
    return True


@lru_cache(maxsize=4096)  # a group's replies often agree, in their timeouts too
def ask_math_verify(expected: str, answer: str, timeout: float) -> bool | None:
    with suppress(TimeoutError):
        return worker.own(MATH_WORKER).ask([expected, answer], timeout)
    return None
