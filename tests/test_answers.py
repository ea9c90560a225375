"""Finding a math answer in a reply, and what it means. The verdicts are model-labelled."""

import re
from fractions import Fraction

import pytest
from helpers import ROOT, read_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from grading import notation
from reward import Score, grade_countdown, grade_math, grade_multiply
from support import answers

CASES = [c for c in read_jsonl(ROOT / "tests/cases/graders.jsonl") if c["grader"] == "math"]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)

# The gold answer, answers that are right, and answers that are wrong.
NOTATION = {
    "hedges": (
        "12",
        ["x = 12", "3 + 9 = 12", r"\frac{24}{2} = 12"],
        ["12 or 14", r"12 \text{ or } 13", "12, 14", "not 12", "maybe 12", "at least 12", "7 = 12"],
    ),
    "a space command before a line break": ("\\\n9", ["\\\n9", "9"], ["8"]),
    "two roots": ("2, 3", ["3, 2", r"2 \text{ or } 3", "x = 2, x = 3"], ["2", "2, 3, 4"]),
    "scales": ("14", ["14 people"], ["14 thousand", r"14\text{ billion}", "14k", "14 dozen"]),
    "scaled gold": ("14000000", [r"14 \text{ million}", "0.014 billion"], ["14", "14 thousand"]),
    "other words": ("5", ["5 apples"], ["5 squared", "5 and a half", "negative 5", "5 factorial"]),
    "words": ("east", ["East", r"\text{east}", r"\textbf{EAST}"], ["seat", "eats", r"\text{teas}"]),
    "orders": ("BDCA", [r"\text{BDCA}"], ["ABCD", "DBCA"]),
    "letters in a list": ("A, B, C", ["A,B,C"], ["A, B", "A, B, D"]),
    "products": ("xy", ["yx"], ["x + y"]),
    "bases": ("204_5", ["204_{5}"], ["204_6", "204_{10}", "240_5"]),
    "hexadecimal": ("1A_{16}", ["1a_{16}"], ["1B_{16}"]),
    "times": ("3:15", ["03:15", r"3:15 \text{ pm}"], ["6:30", "1:05", "0.2"]),
    "halves of the day": ("3:15 PM", ["15:15", r"3:15\text{ p.m.}"], ["3:15 AM"]),
    "grouped digits": (
        "1 234 567",
        ["1234567", "1,234,567", r"1\,234\,567", "1\u202f234\u202f567", "1'234'567"],
        ["802", "1234"],
    ),
    "e-notation": ("6.02E23", [r"6.02 \times 10^{23}", r"602 \cdot 10^{21}"], ["6.02e22", "6.02"]),
    "small numbers": ("0.00025", ["2.5e-4", "2.5 × 10⁻⁴"], ["2.5e-5", "2.5e4"]),
    "units": (
        "18",
        [r"18\,\mathrm{m/s^2}", "18 kg", "18cm²", r"18^\circ", "18 °C", "€18", "18 square feet"],
        ["18x", r"18\pi", "18i", "18^2", "18!", "180 kg"],
    ),
    "units of physics": ("18", ["18 N", r"18\ \Omega", "18 V", "18 J", "Rs. 18"], ["18 x", "18N!"]),
    "units in the gold": ("7 (pears)", ["7", "7 pears"], ["8 pears"]),
    "other units": (r"5 \text{ cm}", ["5", "5 centimetres"], [r"5 \text{ km}", "5 hours"]),
    "Unicode": (r"\frac{\pi}{2}", ["π/2", "½π"], ["π/3", "2π"]),
    "Unicode roots": (r"\sqrt{5}-1", ["√5 − 1", "√(5) - 1"], ["√(5 - 1)", "∛5 - 1"]),
    "superscripts": ("25", ["5²"], ["5³", "2⁵"]),
    "percentages": (r"7.5\%", ["7.5", "0.075", "7.5 percent", "7.5%"], ["75", r"0.075\%"]),
    "choices": (
        "B",
        ["(B)", r"\text{(B)}", "B) 17", r"\textbf{(B) } 17", "b", "Option B"],
        ["C", r"\textbf{(C)}\ 17", "B or C", "(B) or (C)", "B, C", "(B), C, D", "(b), (c)", "17"],
    ),
    "Markdown": (r"\frac{2}{3}", ["**2/3**", r"*\frac{2}{3}*", "`2/3`", "__2/3__"], ["**3/2**"]),
    "intervals": (r"[1, 5)", [r"1 \le x < 5", "1 ≤ t < 5"], ["1 < x < 5", r"1 \le x \le 5"]),
    "unions": (
        r"(-\infty, 0) \cup (2, \infty)",
        [r"x < 0 \text{ or } x > 2"],
        [r"x < 0 \text{ or } x > 3", "x > 2"],
    ),
    "three parts": ("1:2:3", ["1 : 2 : 3", "2:4:6"], ["1:3:2", "1:6", "1:2:0"]),
    "letter case": ("R-r", ["-r + R"], ["r-R", "0"]),
    "vectors": (r"2\mathbf{a}", ["2a"], [r"2\mathbf{b}", "2"]),
    "directions": (r"20\% \text{ increase}", [r"20\%"], [r"20\% \text{ decrease}"]),
    "rates": ("60 mph", ["60 miles per hour", "60"], ["60 km/h"]),
    "repeating": (r"\frac{1}{6}", [r"0.1\overline{6}"], [r"0.\overline{16}", "0.16"]),
    "a repeating gold": (r"-0.\overline{3}", [r"-\frac13", r"\approx -1/3 ✅"], ["-0.3", "1/3"]),
    "a list like thousands": ("120,240", ["120, 240"], ["120"]),
    "a choice's words": (
        "B",
        ["B (Paris)", "B - Paris", "B. A city"],
        ["B. 17, C. 18", "B - C", "Paris"],
    ),
    "a choice's value": (r"\textbf{(B) }\frac{1}{2}", ["B", "0.5", r"\dfrac12"], ["A", "0.4"]),
    "powers of units": (
        r"12 \text{ cm}^2",
        [
            "12 sq cm",
            "12 square centimetres",
            "12 cm²",
            "12 cm squared",
            r"12 \text{ square units}",
        ],
        ["12 cm", r"12\text{ cm}^{3}", "12 cubic cm", "12 m^2"],
    ),
    "quotients of units": (
        "5 m/s^2",
        [r"5\,\mathrm{m\,s^{-2}}", "5 meters per second squared", r"5 \text{ m/s}^2"],
        ["5 m/s", "5 m", "5 seconds"],
    ),
    "temperatures": (
        "20°C",
        ["20°", "20 degrees Celsius", r"20^\circ\text{C}", "20℃"],
        ["20°F", "20 K", "20 degrees Fahrenheit", "20 radians"],
    ),
    "money": (
        r"\$5",
        ["$5", "$5$", "5 dollars a day", r"\$5.00 \text{ per pen}", "5 USD", "5 in total"],
        ["5 cents", "€5", "5 euros", "5¢", "5 hours"],
    ),
    "electricity": ("5 amperes", ["5 A", "5 amps"], ["5 V", "5 mA", "5 watts", r"5 \Omega"]),
    "units of no table": ("5 furlongs", ["5 furlong", "5 furlongs long"], ["5 fathoms", "5 km"]),
    "a percent sign too many": ("0.25", [r"25\%", "25 percent"], [r"0.25\%", "0.25 percent"]),
    "a base too many": ("13", ["13_{10}"], ["13_{16}", "13 (base 8)", "1101_2"]),
    "a base left out": ("52_8", ["52", r"52_{\text{eight}}", "52 base 8"], ["42", "52 base 9"]),
    "repeats": ("2, 2, 3", ["3, 2, 2", "2, 3 and 2"], ["2, 3", "2, 3, 3", "2, 2, 2, 3"]),
    "no solution": (r"\emptyset", ["∅", r"\text{No real solutions}", r"\{\}"], ["0", "1"]),
    "every solution": (r"\mathbb{R}", ["all real numbers", r"(-\infty, \infty)"], ["no solution"]),
    "thousands in a sum": ("14400", ["x = 14,400", r"1200 \times 12 = 14,400"], ["14400, 14"]),
    "derived units": ("5 J", [r"5 \text{ N·m}", "5 Nm", "5 kg m^2/s^2"], ["5 N", "5 W", "5 kJ"]),
    "a double root": ("2, 2, 3", ["2 (double root), 3"], ["2 (multiplicity 3), 3"]),
    "complex numbers": (r"\frac35 + \frac45 i", [r"\frac{3+4i}{5}"], [r"\frac{3-4i}{5}"]),
    "a bracket multiplies": ("20", ["5(4)"], ["16(4)"]),
    "a named value": (
        "36",
        [r"\text{lcm}(12,18) = 36", "lcm(12,18)=36", r"\text{LCM of 12 and 18} = 4 \cdot 9 = 36"],
        [r"\text{LCM of 36 and 72} = 72", r"\text{LCM} <= 36", "Either 12 or x = 36"],
    ),
    "a named equation": ("3x = 2y", [r"\text{Line: } 3x = 2y"], [r"\text{Line: } x = 2y"]),
    "plus-minus in a fraction": (
        r"\frac{-5 \pm \sqrt{13}}{2}",
        [r"-\frac52 ± \frac{\sqrt{13}}{2}", r"\frac{-5+\sqrt{13}}{2}, \frac{-5-\sqrt{13}}{2}"],
        [r"\frac{-5+\sqrt{13}}{2}", r"\frac{5 \pm \sqrt{13}}{2}"],
    ),
    "plus-minus in a pair": (r"(\pm 3, 0)", ["(3, 0), (-3, 0)"], ["(3, 0)", r"(0, \pm 3)"]),
    "no plus-minus": (r"3 \pmod{7}", [r"3 \pmod 7"], [r"4 \pmod{7}"]),
    "mixed numbers": ("2.5", [r"2\frac{1}{2}", "2 1/2", "2½"], ["21/2", "1"]),
}


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_reported_cases(case):
    score = grade_math(case["reply"], case["row"])
    assert (score.correct, score.failure) == (case["correct"], None)


@pytest.mark.parametrize("kind", NOTATION)
def test_notation(kind):
    gold, right, wrong = NOTATION[kind]
    paid = [x for x in right + wrong if grade_math(rf"\boxed{{{x}}}", {"answer": gold}).correct]
    assert paid == right


@pytest.mark.parametrize(
    ("question", "gold", "right", "wrong"),
    [
        ("Compute $2^{10}$.", "1024", ["1024", "1,024"], ["2^{10}", "2^10", "2**10", "(2^{10})"]),
        ("How many subsets has a set of ten?", "1024", ["2^{10}"], ["2^9"]),
        ("What is 37 * 41?", "1517", ["37 * 41 = 1517"], [r"41 \cdot 37", "37 × 41"]),
        ("Evaluate $7!$", "5040", ["5040"], ["7!"]),
        (r"Simplify $\sqrt{50}$.", r"5\sqrt{2}", [r"5\sqrt2"], [r"\sqrt{50}", "√50"]),
        (r"Reduce $\frac{6}{8}$.", r"\frac{3}{4}", ["3/4"], ["6/8", r"\dfrac{6}{8}"]),
        ("Expand $(x+1)^2$.", "x^2+2x+1", ["1 + 2x + x^2"], ["(x+1)^2", "(1+x)^{2}"]),
        ("Write 3/8 as a decimal.", "0.375", [".375"], [r"\frac{3}{8}"]),
        (r"Which is larger, $2^{10}$ or $10^3$?", "2^{10}", ["2^{10}", "1024"], ["10^3"]),
        ("Ann has 5 pens and loses 0. How many are left?", "5", ["5"], ["0"]),
        ("What is the ratio of cats to dogs?", "2:10", ["1:5"], ["1:4"]),
        ("What's 37*41?", "1517", ["1517"], [r"37 \times 41"]),
        ("Compute **37 * 41**.", "1517", ["1517"], ["37*41"]),
        ("Compute $37*41$ (3 points)\n\nA. 1517", "1517", ["1517"], ["37*41"]),
        (r"Find $\gcd(12,18)$.", "6", ["6"], [r"\gcd(12, 18)"]),
        (r"Heads has a chance of $\frac{1}{2}$. What is that of tails?", "0.5", ["1/2"], ["1"]),
        ("A mass $m$ hangs under gravity $g$. Find the force.", "2mg", ["2gm"], ["2"]),
        ("How much does the pill weigh, in mg?", "2mg", ["2"], ["3"]),
        ("Give the cost (billions of dollars).", "1.5", ["1.5 billion"], ["1.5 million"]),
        ("How many million live there?", "14", ["14", "14 million"], ["14 billion"]),
    ],
)
def test_the_question_has_a_say(question, gold, right, wrong):
    row = {"question": question, "answer": gold}
    assert [x for x in right + wrong if grade_math(rf"\boxed{{{x}}}", row).correct] == right


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [
        ("So:\n\n**Answer:** $42$", True),
        ("Answer:\n\\[\n42\n\\]", True),
        ("Final answer: 42.", True),
        ("Answer: 41\nNo, again.\nAnswer: 42", True),
        ("Answer: 42\nNo, again.\nAnswer: 41", False),
        ("\\boxed{42}\nAnswer: The shelf holds them all.", True),
        ("Answer: \\boxed{42}", True),
        ("\\boxed{42}\n\n#### Step 4: Check\nIt holds.", True),
        ("\\boxed{42}\n\n#### **Conclusion**", True),
        ("\\boxed{42}\n\nLet us verify this answer:\n\\[\n42/6 = 7\n\\]", True),
        ("\\boxed{42}\n\n#### ✅ Verification\nIt holds.", True),
        ("\\boxed{\\text{Answer: } 42}", True),
        ("Final Answer: The final answer is $42$. I hope it is correct.", True),
        ("\\boxed{42}\nWait, that is wrong.\nAnswer: 43 apples", False),
        ("It is $\\boxed{41}$ or $\\boxed{42}$.", False),
        ("Not \\boxed{41}, but \\boxed{42}.", True),
        ("\\boxed{41} \\boxed{42}", False),
        ("It could be \\boxed{41}. It might also be \\boxed{42}.", False),
        ("Option 1: \\boxed{41}\nOption 2: \\boxed{42}", False),
        ("<answer>41</answer>\n<answer>42</answer>", False),
        ("Answer: 41\nAnswer: 42", False),
        ("<answer></answer> <answer>42</answer>", True),
        ("\\boxed{42}, or as a fraction \\boxed{\\frac{84}{2}}", True),
        ("The width is \\boxed{6}. The area is \\boxed{42}.", True),
        ("It has \\boxed{6} or more rows, so there are \\boxed{42}.", True),
        ("\\boxed{6} \\times \\boxed{7} = \\boxed{42}", True),
        ("#### She earns $42 every day at the farmers' market.", True),
        ("\\boxed{\\text{There are 42 apples in total}}", True),
        ("Answer: It is more than 42.", False),
        ("Answer: It is not 42.", False),
        ("**Final Answer:** After 3 days, he has **42** apples.", True),
        ("Answer: It is 41, or else it is 42.", False),
        ("Answer: 41 and 42", False),
        ("It is $40+2$ or $\\boxed{42}$.", True),
        ("It is 41 or \\boxed{42}.", False),
        ("\\boxed{42} (or 43, if we round up)", False),
        ("\\boxed{41}, but it may be \\boxed{42}", False),
        ("\\boxed{42} or 3.5 dozen", True),
        ("\\boxed{8} apples, and Bob also has 34, for a total of \\boxed{42}", True),
        ("Answer: The square of 42", False),
        ("#### 42. That settles it!", True),
        ("#### 42. Or maybe 43.", False),
        ("<think>\\boxed{41}</think>\\boxed{42}", True),
        ("\\boxed{42}, I think.</think>It is hard to say.", False),  # the prompt opened the thought
        ("<think>It is \\boxed{42}, and now to check", False),
        ("<think>a</think>\\boxed{42}<think>b</think>", False),
    ],
)
def test_where_the_answer_is(reply, is_right):
    assert grade_math(reply, {"answer": "42"}).correct == is_right


def test_boxes_in_a_list_are_one_answer():
    assert answers.final_answer(r"So $x = \boxed{1}$, and $x = \boxed{2}$.") == "1, 2"
    assert answers.final_answer(r"So n is 0 or $\boxed{4}$.") == "4"  # as a solution's gold
    assert grade_math(r"\boxed{2} and \boxed{1}", {"answer": "1,2"}).correct


@pytest.mark.parametrize("gold", ["2, 3", r"\{2, 3\}", "(2, 3)", r"2.5 \pm 0.5"])
def test_each_of_several_answers_may_have_its_own_box(gold):
    said = "One is $\\boxed{%d}$, as we have seen by putting it in. " * 2
    assert grade_math(said % (2, 3), {"answer": gold}).correct
    assert not grade_math(said % (2, 4), {"answer": gold}).correct
    assert not grade_math(said % (1, 2) + said % (3, 3), {"answer": gold}).correct


def test_a_letter_or_a_pair_may_follow_its_value_and_a_retracted_box_is_no_part():
    assert grade_math(r"\boxed{7}, which is option \boxed{C}", {"answer": "C"}).correct
    assert not grade_math(r"\boxed{B} or \boxed{C}", {"answer": "C"}).correct
    assert grade_math("\\boxed{x=3}, \\boxed{y=2}\n\\boxed{(3,2)}", {"answer": "(3, 2)"}).correct
    retracted = r"Maybe \boxed{-2}. No, that is wrong. The root is \boxed{2}."
    assert not grade_math(retracted, {"answer": "2, -2"}).correct


def test_a_thought_is_no_answer_except_in_countdown():
    assert not grade_multiply("<think><answer>6</answer></think>", {"answer": "6"}).formatted
    row = {"nums": [2, 3], "target": 6}
    assert grade_countdown("<think><answer>2 * 3</answer></think>", row).correct


def test_a_timeout_is_not_waited_for_twice(monkeypatch):
    tower, row = r"\boxed{9^{9^{9^{9}}}}", {"answer": "12"}
    assert grade_math(tower, row, timeout=0.3).failure == "timeout"
    monkeypatch.setattr(notation.worker, "own", None)
    assert grade_math(tower, row, timeout=0.3) == Score(0.0, False, True, "timeout")


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        (r"Put it in \boxed{}.", r"\boxed{7}"),
        ("The last line should be of the form Answer: $Answer (without quotes).", "Answer: 7"),
        ('Output the final answer after "####".', "#### 7"),
        ("Use <answer> </answer> tags.", "<answer>7</answer>"),
        ("Write it inside <result></result>.", "<result>7</result>"),
        ('Reply in JSON, as {"answer": ...}.', '{"answer": 7}'),
        ('End with "The answer is X".', "The answer is 7"),
        ('Finish with "the answer is (X)".', "the answer is 7"),
        ("Give it as [[answer]].", "[[7]]"),
        ("#### Problem\nWhat is 3 + 4?", None),
        ("How many balls are in a box?", None),
    ],
)
def test_the_mark_that_a_prompt_asks_for(prompt, reply):
    marks = [mark.replace(answers.SLOT, "7") for mark in answers.marks_asked(prompt)]
    assert marks[:1] == ([reply] if reply else [])


# Properties, on seeded examples.
MARKS = st.sampled_from(["\\boxed{%s}", "<answer>%s</answer>", "\n#### %s\n", "\nAnswer: %s\n"])
PIECES = [*"{}$\\#*^_/.,:=()-+ \n019ex%√²°", "\\boxed{", "<answer>", "</answer>", "####", "Answer:"]
PIECES += ["<think>", "</think>", "\\text{", "\\frac{", " or ", " cm", " million", "```", "\ud800"]
NOISE = st.lists(st.sampled_from(PIECES) | st.characters(), max_size=30).map("".join)
PROSE = st.text("abc 123.,+=$\n", max_size=40)
VALUES = st.fractions(min_value=-(10**9), max_value=10**9, max_denominator=64)


@st.composite
def spelled(draw, value):
    top, bottom, sign = abs(value.numerator), value.denominator, "-" * (value < 0)
    forms = [f"{top}/{bottom}", rf"\frac{{{top}}}{{{bottom}}}", rf"\dfrac{{{top}}}{{{bottom}}}"]
    if bottom == 1:
        forms += [f"{top:,}".replace(",", between) for between in ("", ",", "{,}", " ", r"\,")]
        forms += [f"{top}.00", f"{top}0e-1", rf"{top} \times 10^{{0}}"]
    number = draw(st.sampled_from([sign, sign.replace("-", "−")])) + draw(st.sampled_from(forms))
    dressed = ["%s", "$%s$", "**%s**", " %s.", r"%s \text{ cm}", "%s centimetres", r"\(%s\)"]
    return draw(st.sampled_from(dressed)) % number


@seeded
@given(st.data(), VALUES | st.integers(-(10**9), 10**9).map(Fraction), MARKS, PROSE)
def test_a_number_in_any_spelling_and_mark_is_paid_and_no_other_is(data, value, mark, before):
    other = value + data.draw(st.sampled_from([1, -1, Fraction(1, 10**7), value * 9 + 1 or 1]))
    row = {"answer": data.draw(spelled(value))}
    assert grade_math(before + mark % data.draw(spelled(value)), row).correct
    assert not grade_math(before + mark % data.draw(spelled(other)), row).correct


@seeded
@given(st.lists(st.tuples(PROSE, MARKS, st.integers(0, 99)), min_size=1, max_size=5), PROSE)
def test_the_last_marked_answer_counts_whatever_its_mark(parts, after):
    reply = "".join(f"{prose} So {mark % number}" for prose, mark, number in parts) + after
    assert answers.final_answer(reply) == str(parts[-1][2])


@seeded
@given(NOISE, NOISE)
def test_nothing_in_a_thought_changes_the_answer(thought, said):
    found = answers.final_answer(answers.after_thinking(f"<think>{thought}</think>{said}"))
    assert found == answers.final_answer(answers.after_thinking(said))
    assert found is None or found in said


@seeded
@given(NOISE, NOISE, NOISE)
def test_no_text_makes_the_parser_raise_and_each_equals_itself(gold, answer, question):
    assert type(notation.compare(gold, answer, question)) in (bool, tuple)
    assert notation.compare(gold, gold, question) is True
    assert all(answers.SLOT in mark for mark in answers.marks_asked(question))


@seeded
@given(st.integers(2, 999), st.sampled_from(["+", "*", r"\times"]), st.integers(2, 999))
def test_a_restated_sum_or_product_earns_nothing(a, operator, b):
    row = {
        "question": f"What is ${a} {operator} {b}$?",
        "answer": a + b if operator == "+" else a * b,
    }
    for restated in (f"{a} {operator} {b}", f"({b}{operator} {a})"):
        assert not grade_math(rf"\boxed{{{restated}}}", row).correct


@seeded
@given(st.from_regex(re.compile("[a-w]{3,8}"), fullmatch=True), st.randoms(use_true_random=False))
def test_an_anagram_is_another_word(word, rng):
    other = "".join(rng.sample(word, len(word)))
    assert grade_math(rf"\boxed{{{other}}}", {"answer": word}).correct == (other == word)
