"""Chat templates, and model folders that hold an adapter or a vision-language model."""

import json

import peft
import pytest
import torch
import transformers
from helpers import (
    SHAPE,
    byte_tokenizer,
    metrics_of,
    prompt_for,
    random_lm,
    run_training,
    save_lm,
    torchrun,
    word_tokenizer,
)

import data
import model
import rollout
from config import DataConfig, UserError
from harness import loading, preflight
from reading.chat import Chat

ROW = {"task": "math", "prompt": "Box it in \\boxed{}."}
# As Qwen3's does, this gives a last assistant turn a thought, if an empty one.
THINKING = (
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}"
    "<think>\n\n</think>\n\n{% endif %}{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
OPENING = THINKING.replace("{% if enable_thinking is false %}", "<think>\n{% if false %}")
ASKED = "<user>Box it in \\boxed{}.<end><assistant>"


def prompt_of(row, template=THINKING, **settings):
    return prompt_for(DataConfig(**settings), byte_tokenizer(template), row)[0]


def begun(words):
    turns = [{"role": "user", "content": ROW["prompt"]}, {"role": "assistant", "content": words}]
    return ROW | {"prompt": turns}


def test_a_system_prompt_takes_the_place_of_a_rows_own():
    turns = [{"role": "system", "content": "Old."}, {"role": "user", "content": ROW["prompt"]}]
    for row in (ROW, ROW | {"prompt": turns}):
        assert prompt_of(row, system="New.") == "<system>New.<end>" + ASKED
    assert prompt_of(ROW, None, system="New.").startswith("System: New.\n\nUser: Box it")
    with pytest.raises(UserError, match="chat markup of its own"):
        prompt_of(ROW | {"prompt": "<|im_start|>user"}, system="New.")


@pytest.mark.parametrize("spelling", ["false", "False", "no"])
def test_template_arguments(spelling):
    assert prompt_of(ROW) == ASKED
    args = [f"enable_thinking={spelling}"]
    assert prompt_of(ROW, template_args=args) == ASKED + "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(("template", "cause"), [(THINKING, "does not read"), (None, "no chat")])
def test_an_argument_without_effect_is_refused(template, cause):
    config = DataConfig(template_args=["enable_thinkin=false"])
    with pytest.raises(UserError, match=f"enable_thinkin, .*{cause}"):
        preflight.check_template_args(
            Chat(config, byte_tokenizer(template)), data.posed(config, ROW)
        )


@pytest.mark.parametrize(
    ("template", "words", "ending"),
    [
        (THINKING, "Step by step.\n<think>", "Step by step.\n<think>"),
        (THINKING, "<think>\nFirst,", "<think>\nFirst,"),
        (THINKING, "First,", "First,"),
        (OPENING, "<think>", "<think>"),
        (OPENING, "First,", "<think>\nFirst,"),
    ],
)
def test_a_continued_turn_has_one_thought_at_most(template, words, ending):
    assert prompt_of(begun(words), template) == ASKED + ending


def test_a_templates_clock_stands_still():
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}"
    assert prompt_of(ROW, template) == "26 Jul 2024"
    assert prompt_of(ROW, template, template_args=["today=2031-02-03"]) == "03 Feb 2031"
    with pytest.raises(UserError, match="today must be a date"):
        prompt_of(ROW, template, template_args=["today=now"])


def test_the_templates_end_of_turn_stops_a_reply_here_and_in_the_saved_model(tmp_path):
    tokenizer = word_tokenizer(["a"], chat_template=THINKING.replace("<end>", "<turn>\n"))
    tokenizer.add_tokens(["<turn>", "<user>"], special_tokens=True)
    ends = tokenizer.convert_tokens_to_ids(["<end>", "<turn>"])
    policy = model.Policy(random_lm(eos_token_id=ends[0]))
    assert rollout.stop_ids(policy, tokenizer) == set(ends)
    loading.save_pretrained(policy, tokenizer, tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_bytes())["eos_token_id"] == ends
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    assert rollout.stop_ids(policy, tokenizer) == {ends[0]}


def test_an_adapters_folder_is_its_base_with_the_adapter(job, warm_model, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(warm_model)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted, folder = peft.get_peft_model(base, settings).eval(), tmp_path / "adapter"
    adapted.save_pretrained(folder)
    ids = torch.tensor([[3, 4, 5, 6]])
    run = run_training(*job, f"model.path={folder}", "steps=1", "optim.lr=1e-12")
    trained = transformers.AutoModelForCausalLM.from_pretrained(run / "final")
    torch.testing.assert_close(trained(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    with adapted.disable_adapter():
        assert (trained(ids).logits - adapted(ids).logits).abs().max() > 1e-2

    written = json.loads((folder / "adapter_config.json").read_bytes())
    for change, message in [
        ({"base_model_name_or_path": None}, "names no base_model_name_or_path"),
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "the base of the adapter"),
        ({"target_modules": ["k_proj"]}, "cannot be merged"),
    ]:
        (folder / "adapter_config.json").write_text(json.dumps(written | change), "utf-8")
        with pytest.raises(UserError, match=message):
            run_training(*job, f"model.path={folder}", f"out={tmp_path / 'bad'}")


def vision_language_model(family, folder):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = dict(SHAPE)  # which transformers may write into
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    return save_lm(transformers.AutoModelForImageTextToText.from_config(config), folder)


def test_a_vision_language_models_text_part_is_trained(job, tmp_path, capsys):
    folder = vision_language_model("gemma3", tmp_path / "vlm")
    run = run_training(*job, f"model.path={folder}", "steps=1")
    assert "only the text part" in capsys.readouterr().out
    before, after = (
        transformers.AutoModelForImageTextToText.from_pretrained(path).state_dict()
        for path in (folder, run / "final")
    )
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == [name for name in before if "language_model" in name or "lm_head" in name]


@pytest.mark.slow
@pytest.mark.parametrize("args", [[], ["lora.rank=2", "algo/ppo"]])
def test_a_vision_language_model_on_two_ranks(args, job, tmp_path):
    job = [*job, *args, f"model.path={vision_language_model('gemma3', tmp_path / 'vlm')}"]
    alone = metrics_of(run_training(*job))[-1]
    for shard in ("none", "full"):
        done = torchrun(2, "train.py", *job, f"parallel.shard={shard}", f"out={tmp_path / shard}")
        assert done.returncode == 0, done.stderr
        assert metrics_of(tmp_path / shard)[-1] == pytest.approx(alone, rel=1e-3, abs=1e-5)


def test_another_is_refused_by_name(job, tmp_path):
    folder = vision_language_model("llava", tmp_path / "vlm")
    with pytest.raises(UserError, match=r"vision-language model \(llava\)"):
        run_training(*job, f"model.path={folder}")
