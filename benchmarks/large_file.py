"""Time to the end of the first step, and peak memory, for countdown files of growing size.

    python benchmarks/large_file.py [ROWS ...]

The files are written here in TinyZero's layout, with prompts of its length and random puzzles.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import data
import tasks
from config import DataConfig
from harness import tiny
from reading.chat import Chat
from reading.rows import Row

JOB = ["countdown", "model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "steps=1", "eval.every=0"]
JOB += ["save.every=0", "rollout.prompts=1", "rollout.samples=2", "rollout.max_tokens=4"]
CHAT = Chat(DataConfig(), tiny.build_tokenizer(DataConfig()))  # without a template


def record(rng: random.Random, index: int) -> Row:
    nums, target = rng.sample(range(1, 100), rng.choice([3, 4])), rng.randint(10, 100)
    text = CHAT.prompt_text(data.posed(CHAT.config, tasks.countdown_row(nums, target))).rjust(600)
    return {
        "target": target,
        "nums": nums,
        "data_source": "countdown",
        "prompt": [{"role": "user", "content": text}],
        "ability": "math",
        "reward_model": {"ground_truth": {"numbers": nums, "target": target}, "style": "rule"},
        "extra_info": {"index": index, "split": "train"},
    }


def write(path: Path, count: int) -> None:
    rng = random.Random(0)
    with pq.ParquetWriter(path, pa.Table.from_pylist([record(rng, 0)]).schema) as writer:
        for start in range(0, count, 50_000):
            rows = [record(rng, index) for index in range(start, min(start + 50_000, count))]
            writer.write_table(pa.Table.from_pylist(rows))


def main() -> None:
    print("| Rows | One step, from launch to exit | Peak memory |\n|---|---|---|")
    for count in map(int, sys.argv[1:] or ["1000", "330000", "3300000"]):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "train.parquet"), count)
            job = [
                sys.executable,
                str(ROOT / "train.py"),
                *JOB,
                f"data.train={path}",
                f"out={folder}",
            ]
            began = time.monotonic()
            shown = subprocess.run(job, stdout=subprocess.PIPE, text=True, check=True).stdout
            peak = shown.partition("peak memory")[2].partition("a rank")[0].strip()
            print(f"| {count:,} | {time.monotonic() - began:.0f} s | {peak} |", flush=True)


if __name__ == "__main__":
    main()
