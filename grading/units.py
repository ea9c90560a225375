"""The words around a value: split them off, and say whether two answers' units contradict."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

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
PERCENT = {"percent", "pct", "percentage"}
FILLERS = {"unit", "total", "all", "each", "the", "long", "tall", "wide", "old", "left", "more"}
SIGNS = {r"\\\$|^[^$]*\$ ?\d[^$]*$": "usd", "€": "eur", "£": "lb", "¥": "yen", "₹|Rs": "inr"}
SIGNS |= {"%": "pct"}


def spellings(table: str) -> dict[str, str]:
    """Between commas stand the spellings of one unit, each without a final s."""
    return {word: words.split()[0] for words in table.split(",") for word in words.split()}


COMMON = spellings("""
mm millimeter, cm centimeter, m meter, km kilometer, in inch inche, ft foot feet, yd yard, mi mile,
mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter, l liter, usd dollar, cent,
s sec second, min minute, h hr hour, day, week, month, yr year, deg degree circ, rad radian,
mph, kph kmph, kwh, kw kilowatt, hz hertz, kj kilojoule, mol mole, gb gigabyte, mb megabyte, cc,
eur euro, yen yuan, inr rupee, gal gallon, pct percent,
 am, pm, sq, th st nd rd""")  # these may touch a number
PHYSICAL = spellings("""
a amp ampere, v volt, w watt, j joule, n newton, pa pascal, ohm omega ω, cal calorie, ev, m meter,
g gram, s second, l liter, hz hertz, b byte""")
PREFIXES = spellings("k kilo, c centi, d deci, m milli mega, g giga, μ micro, n nano")
MEASURES = {p + word: PREFIXES[p] + PHYSICAL[word] for p in PREFIXES for word in PHYSICAL}
MEASURES |= PHYSICAL | COMMON
COMPOUNDS = {"mph": {"mi": 1, "h": -1}, "kph": {"km": 1, "h": -1}, "cc": {"cm": 3}}
COMPOUNDS |= {"ml": {"cm": 3}, "hz": {"s": -1}, "n": {"kg": 1, "m": 1, "s": -2}}
COMPOUNDS |= {"j": {"kg": 1, "m": 2, "s": -2}, "w": {"kg": 1, "m": 2, "s": -3}}
COMPOUNDS |= {"pa": {"kg": 1, "m": -1, "s": -2}}
CALENDAR, MONEY = {"day", "week", "month", "yr"}, {"usd", "cent", "eur", "yen", "inr"}
QUALIFIERS = [  # each says something else of a value, which an answer may leave unsaid
    spellings("c celsiu centigrade, f fahrenheit, k kelvin"),
    spellings("north, south, east, west"),
    spellings("increase profit gain, decrease loss los"),
    spellings("am, pm"),
]
POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3, "squared": 2, "cubed": 3}
POWER = r"(?:\^\d|\^\{-?\d\}|\{\^\d\})?"
LAST_WORDS = re.compile(  # in \text{}, a degree sign, in brackets, or bare
    rf"(?:\^?\{{\\text\{{([^{{}}]*)\}}\}}|\^?\\text\{{((?:\^\{{-?\d\}}|[^{{}}])*)\}}{POWER}"
    r"|(?<=\d) (?P<symbol>[NVJWAKCF]|\\Omega|Ω)"
    r"|\^? ?\{?\\(circ|degree)\}?(?: ?[CF])?| \(([^\W\d_]{2}[^()\d]*)\)"
    rf"|(?<![^\W\d])(?<!\\)(?P<bare>[^\W\d_]+)\.?{POWER})$"
)


class Quantity(NamedTuple):
    value: str
    unit: str


def stems(words: Iterable[str]) -> set[str]:
    singular = (word.removesuffix("s") if len(word) > 2 else word for word in words)
    return {word.replace("tre", "ter") for word in singular}


def words_in(text: str) -> list[str]:
    return re.findall(r"(?<![\\\w])[^\W\d_]+", text.lower())


def asked_for(question: str) -> set[str]:
    """What the question counts."""
    counted = re.findall(r"(?:\bin |\bmany |\((?=[a-z]{4}))([a-z]+)", question.lower())
    rates = re.findall(r"\b(?:how|what)\b[^.?,]{0,99}? (?:per|each) ([a-z]+)", question.lower())
    return stems(counted) | {f"/{MEASURES.get(word)}" for word in stems(rates)}


def split_unit(text: str, asked: set[str], bare: bool = True) -> Quantity:
    """`bare`: whether letters outside \\text{} may be a unit."""
    value, unit = text, ""
    while found := LAST_WORDS.search(value):
        before, piece = value[: found.start()], next(filter(None, found.groups()), "")
        is_scale = piece in SHORT_SCALES and before[-1:].isdigit()
        is_word = before.endswith((" ", "/")) and (
            (len(piece) > 2 and re.search("[aeiou]", piece))
            or (len(piece) > 1 and piece.lower() in MEASURES)
        )
        is_link = unit and piece in ("a", "an", "of", "to", "at", "on")  # as in 5 miles an hour
        may_be_unit = is_word or is_link or is_scale or stems([piece.lower()]) <= COMMON.keys()
        is_letters = found["bare"] or found["symbol"]
        if re.search(r"(?<!\^)(?<!\^\{)(?<!\^\{-)\d", piece) or (is_letters and not bare):
            break
        if found["bare"] and not may_be_unit:
            break
        value = re.sub(r"\s*(/|\\cdot)?\s*$", "", before)
        written = before[len(value) :] + (SHORT_SCALES[piece] if is_scale else found[0])
        unit = re.sub(r"\\text|\\cdot|[\\{}()]", " ", written).replace(".", "") + " " + unit
        if not is_letters:  # as in a list of lengths
            value = value.replace(found[0], "")
    words = stems(words_in(unit))
    powers = POWERS.keys() if words & MEASURES.keys() else set()  # as in cm squared
    is_unit = re.search(r"\d|\\pi", value) and not (words - powers - asked) & NOT_UNITS
    is_whole = not re.search(r"[-+*^_=<>,(]$|\\(?!pi|infty)[a-z]+$", value)
    return Quantity(value, unit) if is_unit and is_whole else Quantity(text, "")


def signs_in(text: str) -> str:
    """The units that an answer, as it was written, gives by a sign."""
    return " ".join(name for sign, name in SIGNS.items() if re.search(sign, text))


def dimensions(unit: str) -> dict[str, int]:
    """The known measures that it begins with, each with its power: m/s^2 has m and s^-2."""
    parts, sign, power = list[tuple[str, int]](), 1, 1
    unit = re.sub(r"\bin ++(?!per\b)(?=[a-z])", "", unit)  # as in "in total"
    unit = re.sub(r"\b(N(?=[ms]\b)|m(?=s ?\^ ?-))", r"\1 ", unit)  # Nm, and ms^-1
    for token in re.findall(r"[^\W\d_]+|/|-?\d", unit):
        (word,) = stems([token.lower()])
        if token in ("/", "per", "a", "an", "each", "every"):
            sign = -1
        elif token[-1].isdigit() or word in ("squared", "cubed"):
            parts[-1:] = [(name, n * (POWERS.get(word) or int(word))) for name, n in parts[-1:]]
        elif word in POWERS:
            power = POWERS[word]
        elif word in QUALIFIERS[0] or MEASURES.get(word) == "deg":
            parts = [("deg", 1)]
        elif word in MEASURES and MEASURES[word] not in ("am", "pm", "th"):
            parts, power = [*parts, (MEASURES[word], sign * power)], 1
        elif parts and word not in SCALES:
            break
    found = Counter[str]()
    for name, power in dict.fromkeys(parts):  # "$5 dollars" says it twice
        found.update({base: n * power for base, n in COMPOUNDS.get(name, {name: 1}).items()})
    return {name: power for name, power in found.items() if power}


def contradict(gold: str, answer: str, asked: set[str]) -> bool:
    """A unit that either leaves out contradicts nothing. Units are not converted."""
    words = [stems(words_in(unit)) for unit in (gold, answer)]
    for names in QUALIFIERS:
        first, second = ({names[word] for word in own if word in names} for own in words)
        if first and second and first != second:
            return True
    measures = sorted(map(dimensions, (gold, answer)), key=len)
    if all(measures):  # "$18 a day" is also $18, but 60 km/h is not 60 km
        fewer, more = measures
        extra = {name for name in more if name not in fewer and more[name] < 0}
        may_drop = all(x in CALENDAR or f"/{x}" in asked for x in extra) or MONEY & fewer.keys()
        return fewer != {name: more[name] for name in more if not (may_drop and name in extra)}
    silent = FILLERS | PERCENT | POWERS.keys() | SCALES.keys() | {"in", "th", "st", "nd", "rd"}
    silent |= {word for names in QUALIFIERS for word in names}
    nouns = [{word for word in own - silent if word.isascii()} for own in words]
    if not all(nouns) or (nouns[1] & asked and not dimensions(answer)):
        return False
    return not any(a.startswith(b[:4]) or b.startswith(a) for a in nouns[0] for b in nouns[1])
