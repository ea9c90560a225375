"""SmolLM2 on two reasoning-gym tasks and a judged one, at set weights.

    python benchmarks/mixture.py runs/mixture [key=value ...]

The judge is the example of docs/rewards.md. Its server here is no LLM: it answers with a sentiment
classifier's chance that the reply is positive, as a digit.
"""

import itertools
import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from transformers import pipeline

import train
from harness.records import write_lines

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MOODS = "cold rainy crowded broken noisy empty late old dark muddy slow small lost long grey"
THINGS = "train kitchen Monday garden office beach letter bicycle market attic road queue"
SOURCES = ["reasoning_gym:chain_sum:min_terms=2:max_terms=2:max_digits=2"]
SOURCES += ["reasoning_gym:number_format:max_num_candidates=2:min_n=1:max_n=9"]
JOB = ["smollm2", "steps=40", "eval.size=300", "rollout.max_tokens=20", "algo.advantage=grpo"]
JOB += ["optim.lr=1e-5", "data.weights=[2,1,1]", "reward.sources=[judge=reviews]"]
JOB += ["data.prompt=Name the capital of Peru.\n<answer>Lima</answer>\n\n{question}\n"]


class Judge(BaseHTTPRequestHandler):
    classify: Any

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (found,) = Judge.classify(json.loads(request["messages"][-1]["content"])["reply"])
        positive = found["score"] if found["label"] == "POSITIVE" else 1 - found["score"]
        message = {"role": "assistant", "content": str(round(9 * positive))}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    def log_message(self, *_: Any) -> None:
        """The run's own lines are enough."""


def main(out: str, *settings: str) -> None:
    folder = Path(out)
    folder.mkdir(parents=True, exist_ok=True)
    manual = (ROOT / "docs/rewards.md").read_text("utf-8").partition("## An LLM judge")[2]
    (folder / "judge.py").write_text(re.findall(r"(?s)```python\n(.*?)```", manual)[0], "utf-8")
    topics = map(" ".join, itertools.product(MOODS.split(), THINGS.split()))
    asked = itertools.product(["Review", "Describe", "Sum up"], topics)
    rows = [{"question": f"{verb} the {topic} in one sentence."} for verb, topic in asked]
    write_lines(folder / "reviews.jsonl", rows)

    Judge.classify = pipeline("text-classification", CLASSIFIER)
    HTTPServer.request_queue_size = 64
    server = HTTPServer(("127.0.0.1", 0), Judge)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}/v1"
    os.environ.update(OPENAI_BASE_URL=address, OPENAI_API_KEY="none", JUDGE_MODEL=CLASSIFIER)

    job = [*JOB, f"data.train={json.dumps([*SOURCES, str(folder / 'reviews.jsonl')])}"]
    job += [f"reward.terms=[task,{folder / 'judge.py'}:judge]", f"out={folder / 'run'}"]
    train.train([*job, *settings])


if __name__ == "__main__":
    main(*sys.argv[1:])
