"""Write RUN/report.html: a run's curves and replies on one page that opens offline.

    flatzero report RUN    # or: python launch.py report RUN

    out=FOLDER    write it there instead

It works while the run goes on. Of a long run it shows a sample, and says what it left out.
"""

import bisect
import json
import math
import re
import sys
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import jinja2
import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from config import require
from harness import records, watch
from harness.records import Record, read_line
from support import answers, cli
from support.console import say

# The bytes that are parsed, which bound time and memory. report.html bounds the page's size.
METRICS_BYTES = SAMPLES_BYTES = 24 * 2**20
EVALUATION_BYTES = 4 * 2**20  # of each file
EVALUATIONS = 12
POINTS = 150  # of a curve
CURVES = 8  # in a chart: one for each colour
TICKS = MaxNLocator(5, steps=[1, 2, 5, 10])
# The first pattern that fits a metric gives its chart's title, and else that is its name.
CHARTS = {
    r"(?:reward|eval)/term/[^/]+": "terms",
    r"reward/mean|eval/reward": "reward",
    r"(?:sft|eval)/loss": "cross-entropy",
    r"(?:reward/|reply/|eval/|(?=tool/))((?:term|tool)/.+|[^/]+)": r"\1",
    r"source/.+?/(term/.+|[^/]+)": r"\1 by source",
    r"eval/.+?/(term/.+|[^/]+)": r"held-out \1 by source",
}
FIRST_CHARTS = ["accuracy", "reward", "terms", "cross-entropy", "teacher/kl", "length", "entropy"]
FIRST_CHARTS += [f"{where}{x} by source" for x in FIRST_CHARTS[:2] for where in ("", "held-out ")]

Curves = dict[str, np.ndarray]  # by metric, its steps and values: (2, N)


@dataclass
class Options:
    out: str | None = None


# --- Reading a sample of the logs -----------------------------------------------------------------
def coarse_to_fine(count: int) -> Iterator[int]:
    """The last place, the first, the middle, the quarters...: any beginning is spread evenly."""
    yield from dict.fromkeys([count - 1, 0] if count else [])
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield middle
            gaps += [(low, middle), (middle, high)]


def number(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and abs(value) < 1e300
    return float(value) if is_number else None


def read_metrics(path: Path) -> tuple[list[Record], int]:
    """Every n-th line, the last ones and those with an evaluation; and n."""
    size, history = path.stat().st_size, {}
    stride = 1 + size // METRICS_BYTES
    with path.open("rb") as file:
        for place, line in enumerate(file):
            if place % stride == 0 or file.tell() + 2 * len(line) > size or b'"eval/' in line:
                record = read_line(line) or {}
                if number(record.get("step")) is not None:
                    values = {sys.intern(key): number(value) for key, value in record.items()}
                    history[record["step"]] = values | {"step": record["step"]}
    return [history[step] for step in sorted(history)], stride


def as_reply(record: Record) -> Record:
    """With what the page computes on in one type, whichever release or editor wrote it."""
    texts = {key: as_text(record.get(key)) for key in ("prompt", "reply", "source")}
    correct = record.get("correct") if isinstance(record.get("correct"), bool) else None
    return record | texts | {"reward": number(record.get("reward")), "correct": correct}


def replies_from(file: BinaryIO, offset: int) -> Iterator[Record]:
    """The intact lines of samples.jsonl that begin at the offset or later."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    return (record for record in map(read_line, file) if record and "step" in record)


def read_samples(path: Path, steps: list[int]) -> dict[int, list[Record]]:
    """The replies of evenly spread steps. Each is found by bisection, so the file may be huge."""
    found: dict[int, list[Record]] = defaultdict(list)
    with suppress(FileNotFoundError), path.open("rb") as file:
        offsets, spent = range(path.stat().st_size), 0

        def step_at(offset: int) -> int:
            return next((reply["step"] for reply in replies_from(file, offset)), sys.maxsize)

        for tried, place in enumerate(coarse_to_fine(len(steps))):
            if spent > SAMPLES_BYTES or tried == 1000:
                break
            start = bisect.bisect_left(offsets, steps[place], key=step_at)
            for reply in replies_from(file, start):
                if reply["step"] != steps[place] or file.tell() - start > SAMPLES_BYTES / 2:
                    break
                found[reply["step"]].append(as_reply(reply))
            spent += file.tell() - start
    return dict(sorted(found.items()))


def read_evaluations(files: dict[int, Path]) -> tuple[dict[int, list[Record]], int]:
    """The greedy replies of evenly spread evaluations, to every n-th problem; and n."""
    steps, found, stride = sorted(files), {}, 1
    chosen = sorted(steps[place] for place in list(coarse_to_fine(len(steps)))[:EVALUATIONS])
    with suppress(FileNotFoundError):  # a resume deletes those after its checkpoint
        stride += max((files[s].stat().st_size for s in chosen), default=0) // EVALUATION_BYTES
        for step in chosen:
            with files[step].open("rb") as file:
                lines = (read_line(line) for n, line in enumerate(file) if n % stride == 0)
                found[step] = [as_reply(line) | {"step": step} for line in lines if line]
    return found, stride


# --- Curves ---------------------------------------------------------------------------------------
def title_of(metric: str) -> str:
    for pattern, title in CHARTS.items():
        if fits := re.fullmatch(pattern, metric, re.S):
            return fits.expand(title)
    return metric


def charts_of(history: list[Record]) -> dict[tuple[str, int], Curves]:
    """By title, and by their place among those of that title."""
    keys = {key for line in history for key in line if line[key] is not None} - {"step"}
    families = defaultdict(list)
    for key in sorted(keys, key=lambda key: (key.startswith("eval/"), key)):
        families[title_of(key)].append((key, records.series(history, key)))
    return {
        (title, place): dict(families[title][start : start + CURVES])
        for title in sorted(families, key=lambda title: ("by source" not in title, title))
        for place, start in enumerate(range(0, len(families[title]), CURVES))
    }


def plot(metrics: Curves, end: int) -> Record:
    """Ticks and lines, in thousandths of the chart's width and height from its top left.

    A long curve is the means of POINTS stretches, in a band from their least to their most.
    The browser draws them: matplotlib takes too long for hundreds, and lacks most scripts' fonts.
    """
    every = np.concatenate([[0], *(values for _, values in metrics.values())])
    ticks = TICKS.tick_values(every.min(), every.max() if np.ptp(every) > 1e-12 else 1)

    def height(values: Any) -> Any:
        return np.rint((ticks[-1] - values) / (ticks[-1] - ticks[0]) * 1000).astype(int)

    def points(steps: np.ndarray, values: np.ndarray) -> str:
        places = zip((steps / end * 1000).tolist(), height(values).tolist(), strict=True)
        return " ".join(f"{x:.0f},{y}" for x, y in places)

    curves = []
    for name, (steps, values) in metrics.items():
        starts = np.unique(np.linspace(0, len(steps), POINTS, endpoint=False, dtype=int))
        sizes = np.diff(starts, append=len(steps))
        x, y = np.add.reduceat([steps, values], starts, axis=1) / sizes
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        band = f"{points(x, high)} {points(x[::-1], low[::-1])}" if len(steps) > POINTS else ""
        curves.append({"name": name, "last": values[-1], "line": points(x, y), "band": band})
    marks = [x for x in TICKS.tick_values(0, end) if 0 <= x <= end and x % 1 == 0]
    x_ticks = [(int(x), round(x / end * 1000)) for x in marks]
    return {"curves": curves, "x_ticks": x_ticks, "y_ticks": [(y, height(y)) for y in ticks]}


# --- Replies --------------------------------------------------------------------------------------
def grouped(replies: list[Record], *keys: str) -> list[list[Record]]:
    """Those that agree in the keys, in the order in which they first come."""
    groups = defaultdict(list)
    for reply in replies:
        groups[repr([reply.get(key) for key in keys])].append(reply)
    return list(groups.values())


def form_of(text: str) -> str:
    """So that "3 + 14 - 5" and "7 + 2 - 10" count as one reply."""
    return re.sub(r"\d+(?:[.,]\d+)*", "N", " ".join(text.split()))


def ending_of(text: str) -> str:
    """Long replies that differ may still all end alike."""
    ending = text.strip()[-500:]
    return form_of(answers.final_answer(ending) or ending.rpartition("\n")[2])


def frequent(by_step: dict[int, list[Record]], where: str) -> list[Record]:
    """The first tenth of the steps against the last: for all replies, and for each source's."""
    steps, count = list(by_step), math.ceil(len(by_step) / 10)
    spans = [steps[:count], steps[-count:]]
    early, late = ([reply for step in span for reply in by_step[step]] for span in spans)
    sources = sorted({reply["source"] for reply in late})
    scopes = {"all sources": [early, late]} if late else {}
    for source in sources if len(sources) > 1 else []:
        scopes[source] = [[r for r in part if r["source"] == source] for part in (early, late)]
    kinds: dict[str, Callable[[str], str]] = {"Replies": str, "Forms": cache(form_of)}
    kinds["Forms of the answer or last line"] = cache(ending_of)
    return [
        {
            "label": label,
            "where": where,
            "spans": [watch.span(span[0], span[-1]) for span in spans],
            "sizes": list(map(len, parts)),
            "tables": {title: commonest(key, *parts) for title, key in kinds.items()},
        }
        for label, parts in scopes.items()
    ]


def commonest(key: Callable[[str], str], *parts: list[Record]) -> list[tuple[str, list[float]]]:
    """The late replies' commonest texts and the early ones', each with its early and late share."""
    early, late = (Counter(key(reply["reply"]) for reply in part) for part in parts)
    texts = list(dict(late.most_common(4) + early.most_common(6)))[:6]
    return [(text, [own[text] / max(own.total(), 1) for own in (early, late)]) for text in texts]


def best_paid_wrong(replies: list[Record]) -> list[list[Record]]:
    """For each source, since their rewards may differ in scale. No two have the same form."""
    wrong = [r for r in reversed(replies) if r["correct"] is False and r["reward"] is not None]
    found = []
    for own in grouped(sorted(wrong, key=lambda reply: -reply["reward"]), "source"):
        forms: dict[str, Record] = {}
        for reply in own:
            forms.setdefault(form_of(reply["reply"]), reply)
            if len(forms) == 8:
                break
        found.append(list(forms.values()))
    return found


# --- The page -------------------------------------------------------------------------------------
def as_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value + 0:,.0f}" if 1e4 <= abs(value) < 1e7 else f"{value + 0:.4g}"
    if value is None or isinstance(value, jinja2.Undefined):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@cache
def visible(char: str) -> str:
    """Spell out what is invisible, turns the text around or is no character. Joiners stay."""
    is_hidden = unicodedata.category(char) in ("Cc", "Cf", "Cs") and char not in "\u200c\u200d"
    return ascii(char)[1:-1] if is_hidden else char


def shown(value: Any, limit: int = 200) -> str:
    """All that the page prints passes through here, and is then escaped unless it is Markup."""
    if isinstance(value, Markup):
        return value
    text, half = as_text(value), limit // 2
    if len(text) > limit + 50:
        text = f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"
    return re.sub(r"[^\n\t -~]", lambda char: visible(char[0]), text)


def fit(items: Sequence[Any], kilobytes: int, noun: str, caller: Callable[[Any], str]) -> Markup:
    """The HTML of as many evenly spread items as fit, and a note on the rest."""
    parts, spent = {}, 0
    for place in coarse_to_fine(len(items)):
        if spent > 1000 * kilobytes:
            break
        parts[place] = caller(items[place])
        spent += len(parts[place].encode())
    html = Markup().join(parts[place] for place in sorted(parts))
    if len(parts) < len(items):
        note = Markup('<p class="note">{:,} of these {:,} {} are left out.</p>')
        html += note.format(len(items) - len(parts), len(items), noun)
    return html


def page(run: Path) -> str:
    config = records.config_as_trained(run)
    history, stride = read_metrics(run / "metrics.jsonl")
    steps = [line["step"] for line in history if line["step"]]
    samples = read_samples(run / "samples.jsonl", steps)
    names = (re.fullmatch(r"step-([0-9]+)\.jsonl", path.name) for path in run.glob("eval/*"))
    files = {int(name[1]): run / "eval" / name[0] for name in names if name}
    evaluations, problem_stride = read_evaluations(files)
    trained = [reply for replies in samples.values() for reply in replies]
    held_out = [reply for replies in evaluations.values() for reply in replies]
    charts = charts_of(history)
    drawn = set().union(*charts.values())

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.lstrip_blocks, templates.finalize = True, shown
    templates.filters |= {"grouped": grouped, "text": lambda *args: Markup.escape(shown(*args))}
    return templates.get_template("report.html").render(
        name=run.resolve().name,
        config=config,
        step=history[-1]["step"] if history else 0,
        warning=watch.hack(run, config, history),
        first_charts={
            title: charts.pop((title, 0)) for title in FIRST_CHARTS if (title, 0) in charts
        },
        other_charts=[(title, curves) for (title, _), curves in charts.items()],
        never_numbers=sorted(set().union(*history) - drawn - {"step"}),
        stride=stride,
        samples=samples,
        evaluations=evaluations,
        evaluation_count=len(files),
        problem_stride=problem_stride,
        frequent=frequent(samples, "Training") + frequent(evaluations, "Held-out"),
        wrong=best_paid_wrong(trained or held_out),
        problems=grouped(held_out, "source", "row", "prompt"),
        fit=fit,
        plot=plot,
    )


def main(args: list[str]) -> None:
    options = Options()
    paths = cli.read_options(args, __doc__, options)
    require(len(paths) == 1, "name one run's folder, as in: flatzero report runs/mine")
    run = Path(paths[0]).expanduser()
    for name in ("config.yaml", "metrics.jsonl"):
        require((run / name).is_file(), f"{run} has no {name}: name a run that has begun")
    html, out = page(run), Path(options.out or run).expanduser()
    with records.writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        with records.replacing(out / "report.html") as path:
            path.write_text(html, "utf-8")
    say(f"Written: {out / 'report.html'}")


if __name__ == "__main__":
    with cli.plain_errors():
        main(sys.argv[1:])
