"""algo/sft and algo/distill: the same loop, with other tokens or other advantages."""

from dataclasses import replace

import pytest
import torch
from helpers import (
    CPU,
    assert_close_in_norm,
    assert_identical,
    assert_same_gradients,
    assert_same_run,
    byte_tokenizer,
    metrics_of,
    momenta,
    prompt_for,
    random_lm,
    read_jsonl,
    run_training,
    save_lm,
    torchrun,
    weights_of,
    word_tokenizer,
    write_jsonl,
)
from test_chat import OPENING, THINKING
from transformers import AutoModelForCausalLM, AutoTokenizer

import data
import reward
import tasks
import train
from config import DataConfig, EvalConfig, UserError
from harness import memory
from harness.loading import Source
from reading import problems
from reading.chat import Chat
from support import cli

CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
MARKED = CHAT.replace(
    "{{ m.content }}<end>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}{{ '' }}",
)
WORKED = "Add them up, and get \\boxed{5}."


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def chat_tokenizer(template=CHAT):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_special_tokens({"eos_token": "<eos>", "extra_special_tokens": ["<end>"]})
    return tokenizer


CHATS = [
    [
        *[user("Hi"), assistant("Hello")] * (n % 2),
        user(f"Say é {n}"),
        assistant("é! " * n + "So it is said."),
    ]
    for n in range(7)
]


@pytest.fixture
def chat_job(tmp_path):
    tokenizer, folder = chat_tokenizer(), tmp_path / "model"
    lm = random_lm(vocab_size=len(tokenizer), max_position_embeddings=200)
    lm.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rows = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    files = [f"model.path={folder}", f"data.train={rows}", f"data.eval={rows}"]
    files.append("data.train_on_eval=true")
    sizes = ["steps=3", "rollout.prompts=7", "rollout.max_tokens=8", "rollout.temperature=0.7"]
    optim = ["optim.lr=1e-3", "optim.max_grad_norm=1e9", "save.every=1", "save.keep=3"]
    return ["custom", "algo/sft", "model.device=cpu", *files, *sizes, *optim, f"out={tmp_path}/run"]


def test_the_loss_and_gradient_are_stock_transformers_on_one_rank_and_three(chat_job, tmp_path):
    run = run_training(*chat_job, "optim.micro_batch_tokens=90")
    lm = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    tokenizer.pad_token = "<eos>"
    texts = [tokenizer.apply_chat_template(chat, tokenize=False).rstrip("\n") for chat in CHATS]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    marked = tokenizer.apply_chat_template(
        CHATS, chat_template=MARKED, padding=True, return_assistant_tokens_mask=True
    )
    labels[torch.tensor(marked["assistant_masks"])[:, :-1] == 0] = -100
    loss = lm(input_ids=batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss
    loss.backward()
    before, first, *_, last = metrics_of(run)
    assert [before["eval/loss"], first["sft/loss"]] == pytest.approx([loss.item()] * 2, rel=1e-6)
    gradient = torch.cat([p.grad.flatten() for _, p in sorted(lm.named_parameters())])
    assert_close_in_norm(momenta(run)[0], 0.1 * gradient)
    assert last["eval/loss"] < last["sft/loss"] < first["sft/loss"]
    assert not any("accuracy" in key or "reward" in key for key in last)

    result = torchrun(3, "train.py", *chat_job, "parallel.shard=full", f"out={tmp_path / '3'}")
    assert result.returncode == 0, result.stderr
    assert_same_gradients(tmp_path / "3", run)
    assert_same_run(tmp_path / "3", run)


@pytest.mark.parametrize("lora", ["lora.rank=0", "lora.rank=2"])
def test_supervised_steps_resume_exactly(lora, chat_job, tmp_path):
    args = [*chat_job, lora, "rollout.prompts=3", "eval.every=1"]
    run_training(*args, "steps=1")
    assert_identical(run_training(*args), run_training(*args, f"out={tmp_path / 'whole'}"))


def parsed(tmp_path, record, *args, notify=print):
    path = write_jsonl(tmp_path / "rows.jsonl", [record])
    config = cli.load_config(["custom", *args])
    ((_, row),) = problems.usable_rows(str(path), "train", config, notify)
    return row, config


@pytest.mark.parametrize(
    ("record", "task"),
    [
        ({"messages": [user("2 + 3?"), assistant(WORKED)]}, "math"),
        (
            {
                "conversations": [
                    {"from": "human", "value": "2 + 3?"},
                    {"from": "gpt", "value": WORKED},
                ]
            },
            "math",
        ),
        ({"prompt": "2 + 3?", "completion": WORKED}, "ungraded"),
        ({"prompt": [user("2 + 3?")], "completion": [assistant(WORKED)]}, "ungraded"),
        ({"question": "2 + 3?", "response": WORKED}, "math"),
        ({"instruction": "2 + 3?", "input": "", "output": WORKED}, "math"),
        ({"problem": "2 + 3?", "solution": WORKED, "answer": "5"}, "math"),
        ({"question": "2 + 3?", "answer": WORKED}, "math"),
        (
            {"messages": [user("2 + 3?") | {"role": " USER"}, {"from": "GPT", "value": WORKED}]},
            "math",
        ),
    ],
)
def test_where_a_rows_own_reply_is_found(record, task, tmp_path):
    row, config = parsed(tmp_path, record, "algo/sft")
    prompt = data.question(config.data, row)
    assert (row["task"], row["own_reply"]) == (task, WORKED)
    assert prompt.startswith("2 + 3?")
    assert "Add them" not in prompt
    if task == "math":
        notices = []
        as_for_rl, config = parsed(tmp_path, record, notify=notices.append)
        assert data.question(config.data, as_for_rl) == prompt
        assert "does not train on the replies" in "".join(notices)


def test_a_bare_answer_is_no_reply_unless_it_is_named(tmp_path, chat_job):
    record = {"problem": "2 + 3?", "solution": "5", "mine": "Five"}
    assert "own_reply" not in parsed(tmp_path, record, "algo/sft")[0]
    row, _ = parsed(tmp_path, record, "algo/sft", "data.columns=[reply=mine]")
    assert row["own_reply"] == "Five"
    with pytest.raises(UserError, match=r"1 row\(s\), such as .*no reply of its own.*reply=A"):
        run_training(*chat_job, f"data.train={tmp_path / 'rows.jsonl'}")


SYSTEM = {"role": "system", "content": "Be brief."}
LAYOUTS = {  # each gives row n
    "prompt and chat": lambda n: {
        "prompt": f"{n} + 1?",
        "answer": n + 1,
        "messages": [SYSTEM, user(f"Add 1 to {n}"), assistant(f"\\boxed{{{n + 1}}}")],
    },
    "choices": lambda n: {
        "question": f"{n}?",
        "choices": ["x", "y"],
        "answer": "B",
        "response": "B",
    },
    "alpaca": lambda n: {
        "instruction": f"Do {n // 2}",
        "output": "It is done now, sir." if n % 3 else "4",
    },
    "chat": lambda n: {"messages": [user(f"Q{n}"), assistant("Hm, well." if n % 2 else WORKED)]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("overlay", ["algo/sft", "algo/distill"])
def test_what_rl_holds_out_is_held_out_and_posed_alike(layout, overlay, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", map(LAYOUTS[layout], range(300)))
    posed = []
    for args in ([], [overlay]):
        config = cli.load_config(["custom", *args, f"data.train={path}"])
        rows = data.load_rows(config, lambda row: True, print, None).held_out
        posed.append({(row["task"], data.question(config.data, row)) for row in rows})
    assert len(posed[0]) > 5
    assert posed[0] <= posed[1]


@pytest.mark.parametrize(
    ("record", "args", "whole"),
    [
        (LAYOUTS["prompt and chat"](1), [], "<system>Be brief.<end>\n<user>Add 1 to 1|\\boxed{2}"),
        (LAYOUTS["choices"](1), [], "<user>1?\n\nA. x\nB. y|B"),
        (
            {"question": "1?", "choices": ["x", "y"], "response": "It is y, I think."},
            [],
            "<user>1?\n\nA. x\nB. y|It is y, I think.",
        ),
        ({"question": "2 + 2?", "output": "4"}, [], "<user>2 + 2?|4"),
        (
            {"messages": [user("Blue?"), assistant("The answer is yes.")]},
            [],
            "<user>Blue?|The answer is yes.",
        ),
        (
            {"instruction": "A 1 or a 7?", "input": "1", "output": "One"},
            [],
            "<user>A 1 or a 7?\n\n1|One",
        ),
        (
            {"messages": [user("Q"), assistant("A")], "b": "B"},
            ["data.columns=[reply=b]"],
            "<user>Q|B",
        ),
        (
            {"messages": [user("Q"), assistant("A") | {"reasoning": "R"}]},
            [],
            "<user>Q|<think>\nR\n</think>\n\nA",
        ),
        (
            {"prompt": [user("Q")], "completion": [assistant("A"), user("B"), assistant("C")]},
            [],
            "<user>Q|A<end>\n<user>B<end>\n<assistant>C",
        ),
        ({"messages": [user("Q"), assistant("A") | {"weight": 0}]}, [], None),
        ({"text": "Once upon a time"}, ["data.columns=[reply=text]"], None),
    ],
)
def test_a_reply_is_taught_after_the_words_that_it_answers(record, args, whole, tmp_path):
    row, config = parsed(tmp_path, record, "algo/sft", *args)
    row, tokenizer, taught = data.as_taught(row), chat_tokenizer(), None
    if "own_reply" in row:
        lesson = data.build_lesson(Chat(config.data, tokenizer), row)
        asked = lesson.prompt.removesuffix("<end>\n<assistant>")
        taught = f"{asked}|{tokenizer.decode(lesson.ids[:-1])}"
    assert taught == whole


def test_a_base_model_gets_a_chat_as_a_dialogue(tmp_path):
    row, config = parsed(tmp_path, {"messages": [user("Q"), assistant("Hm, so.")]}, "algo/sft")
    prompt, _ = prompt_for(config.data, chat_tokenizer(None), data.as_taught(row))
    assert prompt.endswith("User: Q\n\nAssistant:")


def test_a_reply_is_never_cut_short(chat_job, tmp_path, capsys):
    rows = [{"prompt": "Count", "completion": "1 " * length} for length in (3, 80, 100)]
    run = run_training(*chat_job, f"data.train={write_jsonl(tmp_path / 'long.jsonl', rows)}")
    assert {line["length"] for line in read_jsonl(run / "samples.jsonl")} == {7, 161}
    shown = capsys.readouterr().out
    assert "skips 1 row(s) of data.train, such as 'Count': it has over the model's 200" in shown
    assert "1 of 2 replies tried are longer than rollout.max_tokens" in shown


@pytest.mark.parametrize(
    ("template", "reply", "whole"),
    [
        (CHAT, "A", "<user>Q<end>\n<assistant>A<end>"),
        (CHAT, "A<end>", "<user>Q<end>\n<assistant>A<end>"),
        (None, " A", "Q A<eos>"),
        (THINKING, "A", "<user>Q<end><assistant><think>\n\n</think>\n\nA<end>"),
        (THINKING, "<think>B</think>A", "<user>Q<end><assistant><think>B</think>A<end>"),
        (OPENING, "<think>\nB</think>A", "<user>Q<end><assistant><think>\nB</think>A<end>"),
    ],
)
def test_a_reply_follows_its_prompt_as_the_template_has_it(template, reply, whole):
    tokenizer, row = chat_tokenizer(template), {"task": "custom", "prompt": "Q", "own_reply": reply}
    lesson = data.build_lesson(Chat(DataConfig(), tokenizer), row)
    assert tokenizer.decode(lesson.prompt_ids + lesson.ids) == whole


@pytest.mark.parametrize("args", [["countdown"], ["multiply"], ["tiny"]])
def test_generated_rows_come_with_right_replies(args):
    config = cli.load_config([*args, "algo/sft"])
    dataset = data.load_rows(
        replace(config, eval=EvalConfig(every=0)), lambda row: True, print, None
    )
    for row in (dataset.training_row(1, index) for index in range(200)):
        assert tasks.grade(row["own_reply"], row, config.reward).correct


def test_rl_goes_on_from_a_cold_start_that_has_not_seen_its_held_out_rows(job, tmp_path):
    puzzles = [[a, b, c] for a in range(1, 10) for b in range(a, 10) for c in range(b, 10)]
    rows = [
        {"nums": n, "target": sum(n), "response": f"<answer>{n[0]} + {n[1]} + {n[2]}</answer>"}
        for n in puzzles
    ]
    args = [*job, f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "log.samples=8"]
    cold = run_training(*args, "algo/sft", "algo.entropy_coef=0", "steps=25")
    hot = run_training(*args, f"model.path={cold / 'final'}", "steps=1", f"out={tmp_path / 'rl'}")
    assert metrics_of(hot)[0]["eval/accuracy"] == metrics_of(cold)[-1]["eval/accuracy"] > 0.9
    assert metrics_of(cold)[0]["eval/accuracy"] < 0.9
    taught = {line["prompt"] for line in read_jsonl(cold / "samples.jsonl")}
    assert taught.isdisjoint(line["prompt"] for line in read_jsonl(hot / "eval/step-0.jsonl"))


@pytest.fixture
def teacher(job, tmp_path):
    """RL has taught it to add."""
    args = ["data.operators=+", "rollout.prompts=16", "steps=30", "eval.every=0"]
    run = run_training(*job, *args, f"out={tmp_path / 'teacher'}")
    return run / "final"


def test_a_student_learns_from_its_teacher_alone_whatever_the_reward(job, teacher, tmp_path):
    args = [*job, "algo/distill", f"teacher.path={teacher}", "algo.entropy_coef=0", "steps=30"]
    args += ["data.operators=+", "rollout.prompts=16"]
    first, *_, last = metrics_of(run := run_training(*args))[1:]
    assert 0 < last["teacher/kl"] < first["teacher/kl"] / 3
    teachers = metrics_of(teacher.parent)[-1]["reward/accuracy"]
    assert last["reward/accuracy"] > teachers - 0.15 > first["reward/accuracy"] + 0.15
    unpaid = [*args, f"out={tmp_path / 'unpaid'}"]
    train.train([*unpaid, "steps=4"], lambda reply, row: reward.NO_ANSWER)
    resumed = train.train(unpaid, lambda reply, row: reward.NO_ANSWER).folder
    assert torch.equal(weights_of(resumed / "final"), weights_of(run / "final"))

    save_lm(random_lm(), teacher)
    with pytest.raises(UserError, match="another vocabulary"):
        run_training(*args, "steps=31")
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (teacher / name).write_bytes((run / "final" / name).read_bytes())
    with pytest.raises(UserError, match=r"These differ: teacher\.path weights"):
        run_training(*args, "steps=31")


def test_a_teacher_is_added_to_a_reward_on_any_number_of_ranks(job, teacher, tmp_path):
    args = [*job, "algo/grpo", f"teacher.path={teacher}", "teacher.coef=0.5", "lora.rank=2"]
    args += ["save.every=1", "save.keep=3"]
    run = run_training(*args)
    result = torchrun(2, "train.py", *args, "parallel.shard=full", f"out={tmp_path / '2'}")
    assert result.returncode == 0, result.stderr
    assert_same_gradients(tmp_path / "2", run)
    assert metrics_of(tmp_path / "2") == [pytest.approx(m, 1e-3, 1e-5) for m in metrics_of(run)]


def test_stopping_costs_nothing_where_the_teacher_ends_with_another_token(chat_job, tmp_path):
    """The teacher is the student, with the roles of the two end tokens swapped."""
    tokenizer = chat_tokenizer(None)
    ends = tokenizer.convert_tokens_to_ids(["<eos>", "<end>"])
    lm = random_lm(vocab_size=len(tokenizer), tie_word_embeddings=False)
    lm.lm_head.weight.data[ends[0]] *= 8  # so that many replies stop
    for name, order in ("model", ends), ("teacher", ends[::-1]):
        lm.lm_head.weight.data[ends] = lm.lm_head.weight.data[order]
        lm.config.eos_token_id = lm.generation_config.eos_token_id = order[0]
        lm.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    args = ["algo/distill", f"teacher.path={tmp_path / 'teacher'}", "data.chat_template=off"]
    first = metrics_of(run := run_training(*chat_job, *args, "steps=1"))[1]
    assert first["reply/cut_off"] < 0.7
    assert [first["teacher/kl"], first["grad_norm"]] == pytest.approx([0, 0], abs=1e-4)
    assert set(
        AutoModelForCausalLM.from_pretrained(run / "final").generation_config.eos_token_id
    ) == set(ends)


def test_prompts_alone_are_enough_to_distil_on(chat_job, tmp_path):
    path = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Say {n}"} for n in range(9)])
    args = [f"data.train={path}", "data.eval=null", f"teacher.path={tmp_path / 'model'}"]
    first = metrics_of(run_training(*chat_job, "algo/distill", *args, "rollout.samples=1"))[1]
    assert first["teacher/kl"] == pytest.approx(0, abs=1e-5)  # the student is the teacher
    assert "reward/accuracy" not in first


def test_a_teacher_must_be_there_and_read_the_same_ids(chat_job, tmp_path):
    args, folder = [*chat_job, "algo/distill"], tmp_path / "teacher"
    with pytest.raises(UserError, match=r"set teacher\.path"):
        run_training(*args)
    with pytest.raises(UserError, match=r"teacher\.path: there is no folder"):
        run_training(*args, f"teacher.path={folder}")
    random_lm(vocab_size=258).save_pretrained(folder)
    swapped = byte_tokenizer()
    swapped.add_special_tokens({"eos_token": "<end>", "extra_special_tokens": ["<eos>"]})
    for tokenizer in (swapped, word_tokenizer(["1"])):
        tokenizer.save_pretrained(folder)
        with pytest.raises(UserError, match="another vocabulary"):
            run_training(*args, f"teacher.path={folder}")


def test_the_memory_forecast_counts_the_teacher(job, warm_model):
    def weights(*args):
        config = cli.load_config([*job, *args])
        described = memory.describe(config, Source(str(warm_model)), 9, CPU, torch.float32)
        return memory.forecast(config, described).parts["weights"]

    assert weights(f"teacher.path={warm_model}") == 2 * weights()


@pytest.mark.parametrize("key", ["algo.kl_coef=0.1", "teacher.path=t", "algo.entropy_coef=0.1"])
def test_what_supervised_steps_would_pass_over_is_refused(key):
    with pytest.raises(UserError, match=f"no use for {key.partition('=')[0]}"):
        cli.load_config(["algo/sft", key])
