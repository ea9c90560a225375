"""Find the answer in a reply, and how a prompt wants it marked. Linear time on any text."""

import re
import textwrap
from fractions import Fraction

OPEN, CLOSE = "<answer>", "</answer>"
OPEN_THOUGHT, CLOSE_THOUGHT = "<think>", "</think>"  # in text; a chat template may have others
MAX_LENGTH = 1000  # of a mathematical answer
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
BETWEEN_BOXES = re.compile(r"(?:[$ ]|\\[()])*+(?:,|,? ?(?:and|or) )(?:[$ ]|\\\(|\w ?=)*+")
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

Found = tuple[int, str]  # where an answer ends, and its text


def last_tags(reply: str) -> Found | None:
    before_close, _, _ = reply.rpartition(CLOSE)
    before_open, opened, answer = before_close.rpartition(OPEN)
    answer = answer.partition(CLOSE)[0]
    return (len(before_open + OPEN + answer + CLOSE), answer) if opened else None


def last_box(reply: str) -> Found | None:
    """The last closed \\boxed{}; of boxes within boxes, the outer one. Boxes in a list are one."""
    opened: list[re.Match[str] | None] = []  # for each open brace: its box
    listed, end = list[tuple[int, int]](), 0
    for part in BOX_PARTS.finditer(reply):
        if part[0] == "}":
            box = opened.pop() if opened else None
            if box and not BLANK.fullmatch(reply, box.end(), part.start()):  # skip an empty box
                is_near = 0 < box.start() - end < 20
                if not (is_near and BETWEEN_BOXES.fullmatch(reply, end, box.start())):
                    listed = []
                listed.append((box.end(), part.start()))
                end = part.end()
        elif part[0] != "\\{" and part[0].endswith("{"):
            opened.append(None if part[0] == "{" else part)
    if listed:
        return end, ", ".join(dict.fromkeys(reply[a:b] for a, b in listed))
    bare = BARE_BOX.search(reply)
    return (bare.end(), bare[1]) if bare else None


def last_hashes(reply: str) -> Found | None:
    """The rest of the line after ####, unless it is a Markdown heading: words, and text below."""
    end = len(reply.rstrip())
    for found in reversed(list(HASHES.finditer(reply))):
        text = found[1].partition(CLOSE)[0]
        if text.strip() and not (is_heading(text) and found.end() < end):
            return found.start(1) + len(text), text
    return None


def is_heading(text: str) -> bool:
    return bool(HEADING.match(text)) and not (len(text) <= MAX_LENGTH and SENTENCE.fullmatch(text))


def last_answer_line(reply: str) -> Found | None:
    """What follows `Answer:`, as DAPO's prompts ask, on that line or the next."""
    starts = [found.end() for found in ANSWER_LINE.finditer(reply)]
    if not starts:
        return None
    text = reply[starts[-1] :].partition("\n")[0].partition(CLOSE)[0]
    if any(map(str.isalnum, text)) and not any(mark in text for mark in (OPEN, "\\boxed")):
        return starts[-1] + len(text), text
    return None


def is_remark(text: str) -> bool:
    """Whether it has words, beyond the two that may follow a number as its unit."""
    unit_words = 2 if text.lstrip("*$ -")[:1].isdigit() else 0
    return len(PROSE.findall(text)) > unit_words


def final_answer(reply: str) -> str | None:
    """The last \\boxed{}, <answer>, #### or `Answer:`. Where one holds another, the inner one."""
    answer = None
    for _ in range(4):
        text = reply if answer is None else answer
        found = [item for item in (last_tags(text), last_box(text)) if item]
        # Words after #### or `Answer:` may be a heading or a remark, so any other mark wins.
        in_words: list[Found] = []
        for item, is_wordy in (
            (last_hashes(text), is_heading),
            (last_answer_line(text), is_remark),
        ):
            if item and is_wordy(item[1]):
                in_words.append(item)
            elif item:
                found.append(item)
        if not found and not in_words:
            break
        answer = max(found or in_words)[1].strip()
    return answer


def after_thinking(reply: str) -> str:
    """What a reply says once it has thought. If it never stops thinking, that is nothing."""
    said = reply.rpartition(CLOSE_THOUGHT)[2]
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
