"""Find the answer in a reply, and how a prompt wants it marked. Linear time on any text."""

import itertools
import re
import textwrap
from fractions import Fraction
from typing import Literal, NamedTuple

OPEN, CLOSE = "<answer>", "</answer>"
OPEN_THOUGHT, CLOSE_THOUGHT = "<think>", "</think>"  # in text; a chat template may have others
MAX_LENGTH = 1000  # of a mathematical answer
TAGS = re.compile(rf"(?s){OPEN}((?:(?!{OPEN}|{CLOSE}).)*+){CLOSE}")
BOX_PARTS = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]", re.DOTALL)
BARE_BOX = re.compile(r"\\boxed (\w+)(?=\$)")  # a few of MATH's solutions leave the braces out
BLANK = re.compile(r"\s*+")
HASHES = re.compile(r"(?<!#)####(?!#)((?:(?!####).)*)")
HEADING = re.compile(r"[^\w$\\([{-]*+_*+(\d++[.)]\s++[*_]*+)?[^\W\d_]{3}")
SENTENCE = re.compile(r"\s*+\d++\.\s.*[.!]\s*+")  # 26. That is the sum.
ANSWER_LINE = re.compile(  # but not "let us check the answer:"
    r"(?:\bAnswer|\bANSWER|(?i:\b(?:final|correct) answer)|^[*_# ]{0,6}answer)[*_ ]{0,3}+[:：]"
    r"(?:\*\*|__| ?\})?+\s*+(?:(?:\\\[|\$\$)\s*+)?+",
    re.MULTILINE,
)
# Between two marked answers that are offered together: no words at all, or one of choice.
BARE_LINK = re.compile(
    r"(?:[\s$,;*&-]|\\[()[\],;\\ ]|\\q?quad|\\text\{|\}|\band\b|\w(?:_\{?\w\}?)? ?=|\d[.)] )*+"
)
CHOOSING = re.compile(r"(?i)\b(or|may ?be|perhaps|possib\w+|alternativ\w+|option \d|could|might)\b")
CONCLUDING = re.compile(r"(?i)\b(so|thus|therefore|hence)\b")
RETRACTING = re.compile(r"(?i)\b(no|not|wait|actually|rather|sorry|wrong|mistake|only)\b")
# A number that is offered beside a marked one, and is no part of a formula.
OR_BEFORE = re.compile(r"(?:^|(?<![\\\w])[a-zA-Z]{2,} )\$?(\d+)[$,]{0,2} or [$\\( ]{0,4}$")
OR_AFTER = re.compile(r"[$\\)(, ]{0,6}or (?:maybe )?\$?(\d+)(?:[$)\n]|[.,](?!\d)|$)")
LETTER = re.compile(r"(\\text\w*)?\W*[A-J]\W*")
MAX_LINK = 80
PROSE = re.compile(r"(?<![\\\w{])[^\W\d_]{3}")
FENCE = re.compile(r"[^`]*+(`{3,})[ \t]*+([\w+#-]*+)[^`]*+")
DECORATION = re.compile(r"\\[$!,; ]|\\[()[\]]|\$|^\*+|\*+$")
NUMBER = r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
QUOTIENTS = [
    re.compile(rf"(?P<sign>)(?P<top>{NUMBER})(?:\s*/\s*(?P<bottom>{NUMBER}))?", re.ASCII),
    re.compile(
        rf"(?P<sign>-?)\s*\\[dt]?frac\{{(?P<top>{NUMBER})\}}\{{(?P<bottom>{NUMBER})\}}", re.ASCII
    ),
]
SLOT = "\0"  # the answer's place in a mark
BLANK_TO_FILL = r"\$\w+|<[\w ]{1,30}>|\[[\w ]{1,30}\]|\{[\w ]{0,30}\}|\b[XN]\b|\.\.\.|_{2,9}"
BLANK_TO_FILL += r"|\(X\)|\([\w ]{0,15}answer[\w ]{0,15}\)"
ASKED_TAG = r"(?i)<((?:final_?)?(?:ans|answer|result|solution|final|output|response|code|number))>"
ASKED = {  # what a prompt says, and the reply that obeys it
    r"(?i)boxed|in a box\b(?<=answer in a box)": "\\\\boxed{\0}",
    ASKED_TAG: "<\\1>\0</\\1>",
    r"(?i)(?<!#)####(?!#| *(?!answer|final|your|number)[a-z]{3})": "#### \0",
    r"(?i)\{\s?\\?[\"'](\w{0,9}(?:answer|result))\\?[\"']\s?:": '{"\\1": \0}',
    r"(?i)\[\[ ?(?:\w{0,9} ?answer|\.\.\.|x)? ?\]\]": "[[\0]]",
    r"(?i)\b((?:final )?(?:answer|result|final|solution):|the (?:final |correct )?answer is:?)"
    r"[* ]{0,3}"
    rf"(?:{BLANK_TO_FILL}|(?<=[: ])[\"'`”]|-?\d{{1,20}}\.?\n|(?<=is)[\"'`”])": "\\1 \0",
    r"(?i)\b(?:end|finish|conclude|prefix|mark|start|begin|after|form)\b[^.\n\"'`“]{0,50}"
    r"[\"'`“]([A-Z][\w ]{0,20}:)": "\\1 \0",
}
ASKED_BARE = re.compile(
    r"(?i)\b(?:only|just) (?:the|a) (?:final )?(?:number|letter|answer)|answer:\s?\Z"
)
ASKED_FENCE = re.compile(r"(?i)```|code ?block|markdown|backticks")

Joins = Literal["listed", "offered", "all"]


class Mark(NamedTuple):
    start: int
    end: int
    text: str


class Turn(str):
    """A model's whole text, which knows what its chat template marks as the answer."""

    answer: str


def turn(text: str, answer: str) -> str:
    if answer != text:
        text = Turn(text)
        text.answer = answer
    return text


def marked(reply: str) -> str:
    return getattr(reply, "answer", reply)


def all_tags(reply: str) -> list[Mark]:
    return [Mark(*found.span(), found[1]) for found in TAGS.finditer(reply)]


def all_boxes(reply: str) -> list[Mark]:
    """The closed ones that are not empty; of boxes within boxes, the outer one."""
    opened: list[re.Match[str] | None] = []  # for each open brace: its box
    spans = list[tuple[re.Match[str], int]]()
    for part in BOX_PARTS.finditer(reply):
        if part[0] == "}":
            box = opened.pop() if opened else None
            if box and not BLANK.fullmatch(reply, box.end(), part.start()):
                while spans and spans[-1][0].start() > box.start():
                    spans.pop()
                spans.append((box, part.start()))
        elif part[0] != "\\{" and part[0].endswith("{"):
            opened.append(None if part[0] == "{" else part)
    boxes = [Mark(box.start(), end + 1, reply[box.end() : end]) for box, end in spans]
    return boxes or [Mark(*bare.span(), bare[1]) for bare in BARE_BOX.finditer(reply)]


def all_hashes(reply: str) -> list[Mark]:
    """The rest of a line after ####, unless it is a Markdown heading: words, and text below."""
    end, marks = len(reply.rstrip()), []
    for found in HASHES.finditer(reply):
        text = found[1].partition(CLOSE)[0]
        if text.strip() and not (is_heading(text) and found.end() < end):
            marks.append(Mark(found.start(), found.start(1) + len(text), text))
    return marks


def is_heading(text: str) -> bool:
    return bool(HEADING.match(text)) and not (len(text) <= MAX_LENGTH and SENTENCE.fullmatch(text))


def all_answer_lines(reply: str) -> list[Mark]:
    """What follows `Answer:`, as DAPO's prompts ask, on that line or the next."""
    labels, marks = list(ANSWER_LINE.finditer(reply)), []
    for label, limit in zip(labels, [*(x.start() for x in labels[1:]), None], strict=False):
        text = reply[label.end() : limit].partition("\n")[0].partition(CLOSE)[0]
        if any(map(str.isalnum, text)) and not any(mark in text for mark in (OPEN, "\\boxed")):
            marks.append(Mark(label.start(), label.end() + len(text), text))
    return marks


def is_remark(text: str) -> bool:
    """Whether it has words, beyond the two that may follow a number as its unit."""
    unit_words = 2 if text.lstrip("*$ -")[:1].isdigit() else 0
    return len(PROSE.findall(text)) > unit_words


def are_listed(link: str, first: str, second: str) -> bool:
    return bool(re.search(r",|and|or", link) and BARE_LINK.fullmatch(link.replace("or", "")))


def are_offered(link: str, first: str, second: str) -> bool:
    """Together. A value and its letter are one answer told twice, as are a pair and its parts."""
    if len(link) > MAX_LINK or bool(LETTER.fullmatch(first)) != bool(LETTER.fullmatch(second)):
        return False
    if BARE_LINK.fullmatch(link):
        return len({"," in text and not exact_value(text) for text in (first, second)}) == 1
    return bool(CHOOSING.search(link)) and not (CONCLUDING.search(link) or RETRACTING.search(link))


def joined(reply: str, marks: list[Mark], joins: Joins) -> str:
    """The last mark's text, in a list with those that go with it."""
    last, texts = marks[-1], [marks[-1].text]
    for second, first in itertools.pairwise(reversed(marks)):
        link = reply[first.end : second.start]
        is_over = RETRACTING.search(link) or (CONCLUDING.search(link) and second is not last)
        are_together = are_listed if joins == "listed" else are_offered
        if not (are_together(link, first.text, second.text) or (joins == "all" and not is_over)):
            break
        texts.append(first.text)
    texts = [text.strip() for text in reversed(texts) if text.strip()]
    if joins != "listed" and last.text.strip().isdigit():
        before = OR_BEFORE.search(reply, max(last.start - 30, 0), last.start)
        texts += [found[1] for found in (before, OR_AFTER.match(reply, last.end)) if found]
    # Side by side, as in 2, 2, 3, a repeat is meant. Elsewhere it only says the same again.
    distinct = {text.replace(" ", ""): text for text in texts}
    return ", ".join(texts if len(distinct) > 1 and joins != "all" else distinct.values())


def final_answer(reply: str, joins: Joins = "listed") -> str | None:
    """The last \\boxed{}, <answer>, #### or `Answer:`. Where one holds another, the inner one.

    Earlier marks of its kind join it in a list: those listed with it, as in a worked solution; or
    any that a reply offers with it; or all that it has not taken back.
    """
    answer = None
    for _ in range(4):
        text = reply if answer is None else answer
        kinds = [marks for marks in (all_tags(text), all_boxes(text)) if marks]
        # Words after #### or `Answer:` may be a heading or a remark, so any other mark wins.
        in_words = []
        for marks, is_wordy in (
            (all_hashes(text), is_heading),
            (all_answer_lines(text), is_remark),
        ):
            if marks and is_wordy(marks[-1].text):
                in_words.append(marks[-1:])
            elif marks:
                kinds.append([mark for mark in marks if not is_wordy(mark.text)])
        if not kinds and not in_words:
            break
        answer = joined(text, max(kinds or in_words, key=lambda marks: marks[-1].end), joins)
    return answer


def after_thinking(reply: str) -> str:
    """What a reply says once it has thought. If it never stops thinking, that is nothing."""
    said = marked(reply).rpartition(CLOSE_THOUGHT)[2]
    return "" if said.lstrip().startswith(OPEN_THOUGHT) else said


def exact_value(answer: str) -> Fraction | None:
    """The value of a plain number or fraction, such as 1,250.50, 025, -3/4 or \\frac{3}{4}."""
    if len(answer) > MAX_LENGTH:
        return None
    text = DECORATION.sub("", answer.strip().removesuffix(".")).strip()
    text = text.replace("{,}", ",").replace("−", "-")
    for pattern in QUOTIENTS:
        if parts := pattern.fullmatch(text):
            top, bottom = (Fraction((parts[k] or "1").replace(",", "")) for k in ("top", "bottom"))
            return (-1 if parts["sign"] else 1) * top / bottom if bottom else None
    return None


def last_code(reply: str) -> str | None:
    """The last closed fenced block that is marked as Python; failing that, the last unmarked."""
    blocks: dict[bool, str] = {}  # by whether it is marked
    opening, lines = None, []
    for line in reply.replace("\r\n", "\n").split("\n"):
        if opening is None:
            opening, lines = FENCE.fullmatch(line), [line]
            if opening and line[: opening.start(1)].strip() and line[opening.end(2) :].strip():
                opening = None  # a sentence that speaks of a fence
        elif line.strip().removesuffix(CLOSE).strip() != opening[1]:
            lines.append(line)
        else:
            language = opening[2].lower()
            if language in ("python", "python3", "py", ""):
                # With the fence's own line, so that only the fence's indentation goes.
                blocks[bool(language)] = textwrap.dedent("\n".join(lines)).partition("\n")[2] + "\n"
            opening = None
    return blocks.get(True, blocks.get(False))


def marks_asked(prompt: str, is_code: bool = False) -> list[str]:
    """Replies that mark their answer as the prompt says, each with SLOT in the answer's place."""
    if is_code and ASKED_FENCE.search(prompt):
        return [f"```python\n{SLOT}\n```"]
    patterns = [ASKED_TAG] if is_code else ASKED
    found = (
        match.expand(ASKED[pattern])
        for pattern in patterns
        for match in re.finditer(pattern, prompt)
    )
    marks = list(dict.fromkeys(found))
    # A few-shot prompt may end in "Answer:" itself. Then the reply is the bare answer.
    return [
        SLOT if mark.lower() == f"answer: {SLOT}" and prompt.rstrip().endswith(mark[:7]) else mark
        for mark in marks
    ]
