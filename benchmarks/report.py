"""Seconds, memory and megabytes of `flatzero report` on a made-up long run. For Linux.

python benchmarks/report.py                # 10,000 steps; writes 2.4 GB of temporary files
python benchmarks/report.py sources=60     # about 500 metrics
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from support import cli

PLAIN = ["reward/mean", "reward/accuracy", "reward/format", "reward/tied_groups", "reply/length"]
PLAIN += ["entropy", "reward/term/task", "reward/term/judge", *(f"other/{n}" for n in range(24))]
BY_SOURCE = ["reward", "accuracy", "length", "term/task", "term/judge"]


@dataclass
class Options:
    steps: int = 10_000  # each logs 4 groups of 8 replies
    words: int = 1000  # of a reply
    evaluations: int = 400
    problems: int = 500
    sources: int = 3


def build(run: Path, options: Options) -> None:
    rng = random.Random(0)
    words = ["so", "then", "the", "sum", "x < y", "is", "12", "wait,", "=", "3/4", "check.\n"]
    texts = [" ".join(rng.choices(words, k=options.words)) for _ in range(100)]
    sources = [f"file{n}" for n in range(options.sources)]

    def reply(problem: int, **more: int) -> str:
        question, is_right = f"{problem}: {texts[problem % 100][:300]}", rng.random() < 0.5
        text = f"{rng.choice(texts)} {rng.randbytes(8).hex()} \\boxed{{{rng.randrange(99)}}}"
        record = {"row": {"question": question}, "prompt": question, "reply": text}
        terms = {"task": float(is_right), "judge": rng.random()}
        verdict = {"reward": sum(terms.values()), "correct": is_right, "terms": terms}
        source = {"source": sources[problem % len(sources)]}
        return json.dumps(more | record | verdict | source) + "\n"

    (run / "eval").mkdir(parents=True)
    (run / "config.yaml").write_text(f"steps: {options.steps}\n", "utf-8")
    with (
        (run / "metrics.jsonl").open("w", encoding="utf-8") as metrics,
        (run / "samples.jsonl").open("w", encoding="utf-8") as samples,
    ):
        for step in range(1, options.steps + 1):
            keys = [*PLAIN, *(f"source/{name}/{key}" for name in sources for key in BY_SOURCE)]
            if step % (options.steps // options.evaluations) == 0:
                keys += ["eval/accuracy", "eval/reward"]
                keys += [f"eval/{name}/{key}" for name in sources for key in BY_SOURCE[:2]]
                replies = "".join(map(reply, range(options.problems)))
                (run / f"eval/step-{step}.jsonl").write_text(replies, "utf-8")
            line = {key: 0.7 * step / options.steps + 0.3 * rng.random() for key in keys}
            line |= {f"source/{name}/share": 1 / len(sources) for name in sources}
            metrics.write(json.dumps({"step": step} | line) + "\n")
            samples.writelines(reply(step + n // 8, step=step, group=n // 8) for n in range(32))


def main() -> None:
    options = Options()
    if sys.argv[1:]:
        cli.read_options(sys.argv[1:], __doc__, options)
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        build(run, options)
        logs = sum(path.stat().st_size for path in run.rglob("*.jsonl"))
        began = time.perf_counter()
        subprocess.run([sys.executable, ROOT / "launch.py", "report", run], check=True)
        seconds, usage = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{options}, with {logs / 1e9:.2f} GB of logs")
        print(f"{seconds:.1f} s, of which {usage.ru_utime + usage.ru_stime:.1f} s on the CPU")
        print(f"{usage.ru_maxrss / 1e3:.0f} MB of memory")
        print(f"a page of {(run / 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    with cli.plain_errors():
        main()
