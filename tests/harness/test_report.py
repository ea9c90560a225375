import importlib.util
import itertools
import json
import os
import re
import shutil
import sys

import pytest
from conftest import skip_but_fail_in_ci
from helpers import ROOT, python, run_training, write_jsonl

from config import UserError
from harness import report

STORED = sorted(path.parent for path in ROOT.glob("tests/released/*/*/metrics.jsonl"))
MARKUP = "</script></div><img src=x onerror=alert(1)>\"'{{7*7}} $\\frac$ &amp; 漢字"
HIDDEN = "\ud800\u202e\x00\x1b"
SPELLED = r"\ud800\u202e\x00\x1b"


@pytest.fixture(scope="module")
def browser():
    if sys.platform != "linux":
        pytest.skip("the browser's tests are set up for Linux")
    driver = shutil.which("chromedriver")
    if not (driver and importlib.util.find_spec("selenium")):
        skip_but_fail_in_ci(
            "no browser: apt install chromium chromium-driver; pip install selenium"
        )
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    flags = ["headless", "no-first-run", "disable-gpu", "disable-quic", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def open_report(browser, run):
    """The page asks for nothing but itself, and the console stays empty."""
    report.main([str(run)])
    browser.get_log("performance")
    browser.get((run / "report.html").as_uri())
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    own = [one["request"]["url"] for one in sent if one["documentURL"] == browser.current_url]
    assert own == [browser.current_url]
    assert browser.get_log("browser") == []


def seen(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
    script += ".map(e => e.innerText.toWellFormed())"
    return browser.execute_script(script, selector)


def menu(browser, section):
    options = browser.find_elements("css selector", f"#{section} option")
    return {option.text: option for option in options}


def reply(step, text, reward=0.0, correct=False, **more):
    line = {"step": step, "row": {}, "prompt": "Sum?", "reply": text, "group": 0}
    return line | {"reward": reward, "correct": correct} | more


def made_up(run, metrics, samples=(), evaluations=()):
    (run / "eval").mkdir()
    (run / "config.yaml").write_text("steps: 100\n", "utf-8")
    write_jsonl(run / "metrics.jsonl", metrics)
    write_jsonl(run / "samples.jsonl", samples)
    for step, lines in dict(evaluations).items():
        write_jsonl(run / f"eval/step-{step}.jsonl", lines)
    return run


@pytest.mark.browser
def test_steps_and_problems_can_be_chosen_and_a_collapse_of_form_shows(browser, tmp_path):
    def text(step, n):  # late replies all differ, and have one form
        return f"{step} + {n} - 3" if step > 10 else f"{step} {'+-*/'[n]} 1"

    metrics = [{"step": step, "reward/mean": -step} for step in range(1, 21)]
    samples = [
        reply(step, text(step, n), step + n / 4, n == 3, advantage=n - 1.5)
        for step in range(1, 21)
        for n in range(4)
    ]
    held_out = {s: [reply(s, f"{p} at {s}", prompt=p) for p in "abc"] for s in (0, 5, 10)}
    open_report(browser, made_up(tmp_path, metrics, samples, held_out))

    assert seen(browser, "#groups .reply") == [text(20, n) for n in range(4)]
    menu(browser, "groups")["step 7"].click()
    assert seen(browser, "#groups .reply") == [text(7, n) for n in range(4)]
    header = " ".join(seen(browser, "#groups header")[3].split())
    assert header == "right reward 7.75 advantage 1.5"
    menu(browser, "problems")["✗✗✗ b"].click()
    assert seen(browser, "#problems .reply") == ["b at 0", "b at 5", "b at 10"]
    assert seen(browser, "#wrong .reply") == ["20 + 2 - 3", "10 * 1", "10 - 1", "10 + 1"]
    forms = seen(browser, "#frequent table:nth-child(2) td")
    assert forms[:6] == ["N + N - N", "0.0%", "100.0%", "N + N", "25.0%", "0.0%"]
    assert not seen(browser, ".warning")


@pytest.mark.browser
def test_text_stays_text_and_odd_values_are_borne(browser, tmp_path):
    odd, shown = MARKUP + HIDDEN, MARKUP + SPELLED
    values = [None, "text", [1], {"a": 1}, 10**400, 1e308, -1e200, float("nan"), True, 1e-320]
    keys = ["reward/mean", "reward/accuracy", f"source/{odd}/share", f"source/{odd}/accuracy"]
    metrics = [
        {"step": step, odd: step, "note": "words"} | dict.fromkeys(keys, value)
        for step, value in enumerate(values, 1)
    ]
    fields = ["row", "prompt", "reply", "reward", "correct", "group", "terms", "turns", "source"]
    samples = [reply(1, "") | {key: value} for key in [*fields, "advantage"] for value in values]
    turns = [{"role": odd, "content": odd, "tool_calls": [{"name": odd}]}, {odd: odd}]
    last = reply(10, odd, source=odd, prompt=odd, row={odd: odd}, terms={odd: 1})
    samples += [last, last | {"turns": turns}]
    run = made_up(tmp_path, metrics, samples, {0: samples, 10: [last]})
    for log in run.rglob("*.jsonl"):  # as while a line is being written
        log.write_bytes(b"[]\n\xff\n" + log.read_bytes() + b'{"step": 11, "rep')
    open_report(browser, run)

    assert len(browser.find_elements("css selector", "img, script")) == 1
    assert seen(browser, "#groups .reply") == seen(browser, "#groups .prompt") == [shown]
    assert seen(browser, "#groups .turn .text") == [shown, ""]
    assert shown in seen(browser, "#groups small bdi")
    assert {shown, f"source/{shown}/accuracy"} <= set(seen(browser, ".key bdi"))
    assert shown in menu(browser, "wrong")
    assert "never a finite number: note." in seen(browser, "#curves + p")[0]


@pytest.mark.browser
@pytest.mark.slow
def test_the_docs_brevity_bonus_is_caught_within_60_steps(browser, tmp_path, monkeypatch, capsys):
    docs = (ROOT / "docs/curves.md").read_text("utf-8")
    code, command = re.search(r"echo '(.*)' >brevity.py\npython train.py (.*)", docs).groups()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "brevity.py").write_text(code, "utf-8")
    run = run_training(*command.replace("'", "").split(), "model.device=cpu").resolve()
    told = capsys.readouterr().out
    assert "Finished: 60 steps" in told
    assert told.count("the reward rose while accuracy fell") == 1
    assert "What pays is the term brevity" in told
    assert not re.search("optim.lr|learning rate|collapsed", told)
    open_report(browser, run)
    assert "What pays is the term brevity" in seen(browser, ".warning")[0]
    form, early, late = seen(browser, "#frequent table:nth-child(2) td")[:3]
    assert len(form.split()) < 7
    assert float(early[:-1]) < 5 < 50 < float(late[:-1])


@pytest.mark.parametrize("run", STORED, ids=lambda run: run.name)
def test_a_stored_run_has_a_curve_for_each_metric(run):
    html = report.page(run)
    last = json.loads((run / "metrics.jsonl").read_bytes().splitlines()[-1])
    assert set(re.findall(r"</i><bdi>(.*?)</bdi>", html)) >= last.keys() - {"step"}
    assert 'data-label="step 1"' in html


def test_the_command_needs_no_torch_and_no_replies(tmp_path):
    run = made_up(tmp_path, [])
    (run / "samples.jsonl").unlink()
    result = python("-X", "importtime", "launch.py", "report", run, f"out={run / 'new'}")
    assert result.returncode == 0, result.stderr
    assert not re.search(r"\| +torch$", result.stderr, re.M)
    assert "Step 0 of 100" in (run / "new/report.html").read_text("utf-8")


def test_a_folder_without_a_run_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"has no config\.yaml"):
        report.main([str(tmp_path)])


def test_a_long_run_is_sampled_evenly_and_says_so(tmp_path, monkeypatch):
    for name, size in {"METRICS": 4000, "SAMPLES": 100_000, "EVALUATION": 3000}.items():
        monkeypatch.setattr(report, f"{name}_BYTES", size)
    metrics = [{"step": step, "loss": 1.0} for step in range(1, 501)]
    samples = [reply(step, "x" * 3000, group=n) for step in range(1, 501) for n in range(2)]
    held_out = {step: [reply(step, "y", prompt=str(n)) for n in range(50)] for step in range(30)}
    html = report.page(made_up(tmp_path, metrics, samples, held_out))
    steps = list(map(int, re.findall(r'data-label="step (\d+)"', html)))
    assert (steps[0], steps[-1]) == (500, 1)
    assert max(later - earlier for later, earlier in itertools.pairwise(steps)) < 70
    assert html.count("<h3>Group") == 2 * len(steps)
    assert f"read for {len(steps)} of 500 steps" in html
    assert "read for one step in 4" in html
    assert "read for 12 of 30 evaluations, and for one problem in 2" in html
    assert "1,000 characters left out" in html


def test_the_page_is_bounded_even_if_every_character_must_be_escaped(tmp_path):
    samples = [reply(s, '"' * 2000, group=n // 20) for s in range(1, 13) for n in range(100)]
    html = report.page(made_up(tmp_path, [{"step": step} for step in range(1, 13)], samples))
    assert len(html) < 3e6
    for noun in ("12 steps", "5 groups", "20 replies"):
        assert f"of these {noun} are left out" in html
