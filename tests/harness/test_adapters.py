"""Adapters that peft wrote, as a run's first model; and ours, as peft loads them."""

import json

import peft
import pytest
import torch
from helpers import SHAPE, SMALL_TINY, VOCAB, random_lm, run_training, save_lm
from safetensors.torch import load_file, save_file
from test_lora import DELTA, SIZES, mixture, nudged, slow_but
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

import vllm_sampler
from config import Config, RolloutConfig, UserError
from harness import export, loading
from model import Policy

pytestmark = pytest.mark.filterwarnings("ignore:::peft")  # the tests' own use of it

TEXT, WHOLE = AutoModelForCausalLM, AutoModelForImageTextToText
ENDS = ["embed_tokens", "lm_head"]
TOWER = {"hidden_size": 16, "intermediate_size": 16}
LAYERED = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
QWEN = SHAPE | SIZES | DELTA, TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
SEEING = {
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "gemma3": (SHAPE, LAYERED | {"image_size": 28, "patch_size": 14}),
    "gemma4": (
        SHAPE
        | {
            "vocab_size_per_layer_input": VOCAB,
            "hidden_size_per_layer_input": 8,
            "pad_token_id": 0,
        },
        LAYERED | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "llama4": (SHAPE | {"num_local_experts": 2, "intermediate_size_mlp": 48}, LAYERED),
}


def base_model(family, folder):
    if family in SEEING:
        text, vision = SEEING[family]
        torch.manual_seed(0)
        lm = WHOLE.from_config(AutoConfig.for_model(family, text_config=text, vision_config=vision))
    elif family in ("tied", "untied"):
        lm = random_lm(tie_word_embeddings=family == "tied", vocab_size=VOCAB + 8)  # padded
    else:
        lm = mixture(family)
    return save_lm(lm, folder / "base")


@torch.no_grad()
def logits(lm):
    ids = torch.arange(lm.config.get_text_config().vocab_size).flip(0)
    return lm.eval()(input_ids=ids[None], use_cache=False).logits


def assert_same(found, expected):
    torch.testing.assert_close(logits(found), expected, atol=3e-4, rtol=0)


def outside_adapter(family, settings, folder, rows=None, kind=None, **saving):
    """Its folder, and peft's logits with it."""
    lm = (kind or (WHOLE if family in SEEING else TEXT)).from_pretrained(base_model(family, folder))
    if rows:
        lm.resize_token_embeddings(rows, mean_resizing=False)
    if isinstance(settings, dict):
        settings = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | settings)
    adapted = nudged(peft.get_peft_model(lm, settings))
    adapted.save_pretrained(folder / "outside", **saving)
    return str(folder / "outside"), None if settings.is_prompt_learning else logits(adapted)


def loaded(path):
    return loading.read_weights(
        TEXT, loading.Source.of(Config(), "model.path", path), torch.float32
    )


EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
OUTSIDE = {  # the base, peft's settings, and the embeddings' new size
    "head": ("tied", {"target_modules": ["lm_head"]}, None),
    "embeddings": ("tied", {"target_modules": ["embed_tokens"]}, None),
    "both ends": ("tied", {"target_modules": ENDS}, None),
    "both alike": ("tied", {"target_modules": ENDS, "ensure_weight_tying": True}, None),
    "saved head": ("tied", {"modules_to_save": ["lm_head", "norm"]}, None),
    "saved embeddings": ("tied", {"modules_to_save": ["embed_tokens"]}, None),
    "tokens": ("tied", {"trainable_token_indices": [3, 5]}, None),
    "dora": ("tied", {"target_modules": ["q_proj", "lm_head"], "use_dora": True}, None),
    "ranks": ("untied", {"use_rslora": True, "rank_pattern": {"1.self_attn.q_proj": 5}}, None),
    "pissa": ("untied", {"init_lora_weights": "pissa"}, None),
    "biases": ("gpt_oss", {"lora_bias": True}, None),
    "experts": ("gpt_oss", {"target_parameters": EXPERTS}, None),
    "router": ("qwen3_moe", {"target_modules": "all-linear"}, None),
    "ia3": ("untied", peft.IA3Config(), None),
    "grown": ("untied", {}, VOCAB + 11),
    "grown and saved": ("tied", {"modules_to_save": ENDS}, VOCAB + 11),
    "grown and adapted": ("tied", {"target_modules": ENDS}, VOCAB + 11),
    "grown by tokens": ("tied", {"trainable_token_indices": [VOCAB + 8]}, VOCAB + 9),
    "padding cut": ("tied", {}, VOCAB + 2),
    "by pattern": ("qwen3_5", {"target_modules": r".*language_model.*\.up_proj|lm_head"}, None),
    "seeing and grown": ("qwen3_5", {"modules_to_save": ENDS}, VOCAB + 3),
    "seeing experts": ("qwen3_5_moe", {"target_parameters": EXPERTS}, None),
    **{name: (name, {"target_modules": "all-linear"}, None) for name in ("qwen3_5", "gemma3")},
    "gemma4": ("gemma4", {"target_modules": "all-linear"}, None),
    "llama4": ("llama4", {}, None),
}
STAY_TIED = {"both alike", "tokens", "grown by tokens", "padding cut", "gemma3", "gemma4"}


@pytest.mark.parametrize("name", slow_but(OUTSIDE, "head", "tokens", "grown and saved", "qwen3_5"))
def test_a_merged_adapter_is_saved_as_the_model_that_peft_computes(name, tmp_path):
    family, settings, rows = OUTSIDE[name]
    path, expected = outside_adapter(family, settings, tmp_path, rows)
    export.main([path, f"out={tmp_path / 'model'}"])
    lm, report = TEXT.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    assert_same(lm, expected)
    assert (lm.lm_head.weight is lm.get_input_embeddings().weight) == (name in STAY_TIED)


def test_an_adapter_may_be_for_the_text_part_alone(tmp_path):
    path, expected = outside_adapter("qwen3_5", {"target_modules": ENDS}, tmp_path, kind=TEXT)
    assert_same(loaded(path), expected)


def test_added_tokens_need_their_rows_only(tmp_path):
    bare = {"rows": VOCAB + 10, "save_embedding_layers": False}
    both = {"trainable_token_indices": [VOCAB + 8, VOCAB + 9]}
    path, expected = outside_adapter("tied", both, tmp_path, **bare)
    assert_same(loaded(path), expected)
    path, _ = outside_adapter("untied", both, tmp_path, **bare)
    with pytest.raises(UserError, match=r"lacks the added tokens' rows of lm_head\.weight"):
        loaded(path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING is"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING is"),
        ({"lora_bias": True}, "bias"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "off those that peft computes"),
    ],
)
def test_what_cannot_be_merged_is_refused_with_the_cause(settings, cause, tmp_path):
    path, _ = outside_adapter("untied", settings, tmp_path)
    with pytest.raises(UserError, match=f"cannot be merged into .*{cause}"):
        loaded(path)


def test_no_weight_of_an_adapter_is_left_unused(tmp_path):
    path, _ = outside_adapter("untied", {"target_modules": ["q_proj", "v_proj"]}, tmp_path)
    file = tmp_path / "outside/adapter_config.json"
    settings = json.loads(file.read_bytes()) | {"target_modules": ["q_proj"]}
    file.write_text(json.dumps(settings), "utf-8")
    with pytest.raises(UserError, match=r"a place for .*v_proj"):
        loaded(path)


def test_a_gemma_3_adapter_may_have_the_names_of_transformers_4(tmp_path):
    path, expected = outside_adapter("gemma3", {}, tmp_path)
    file = tmp_path / "outside/adapter_model.safetensors"
    old = {
        name.replace("model.model.language_model", "model.language_model.model").replace(
            "model.model.vision_tower", "model.vision_tower.vision_model"
        ): weight
        for name, weight in load_file(file).items()
    }
    save_file(old, file)
    assert_same(loaded(path), expected)


PLAIN = [
    "gpt_oss",
    "deepseek_v3",
    "mixtral",
    "lfm2_moe",
    *SEEING,
]  # runs that begin from no adapter


@pytest.mark.parametrize(
    "first", slow_but(dict.fromkeys([*PLAIN, *OUTSIDE]), "seeing experts", "head")
)
def test_peft_loads_our_adapter_on_the_model_that_the_user_began_from(first, tmp_path):
    family, settings, rows = (first, None, None) if first in PLAIN else OUTSIDE[first]
    path = base_model(family, tmp_path)
    start = outside_adapter(family, settings, tmp_path, rows)[0] if settings is not None else path
    job = ["lora.rank=3", "optim.lr=0.03", "steps=1", "rollout.prompts=1", "eval.every=0"]
    run = run_training(*SMALL_TINY, *job, f"model.path={start}", f"out={tmp_path / 'run'}")
    expected = logits(TEXT.from_pretrained(run / "final"))
    assert (expected - logits(loaded(start))).abs().mean() > 0.01

    export.main([str(run), f"out={tmp_path / 'ours'}", "adapter=true"])
    for kind in [TEXT, WHOLE] if family in SEEING else [TEXT]:
        lm = kind.from_pretrained(path)
        if rows:
            lm.resize_token_embeddings(rows, mean_resizing=False)
        assert_same(peft.PeftModel.from_pretrained(lm, tmp_path / "ours"), expected)
    assert_same(loaded(str(tmp_path / "ours")), expected)
    if first in ("router", "ranks", "seeing experts"):  # plain adapters join into a plain one
        assert all(".lora_" in n for n in load_file(tmp_path / "ours/adapter_model.safetensors"))


def test_an_adapted_router_keeps_its_bias_in_the_final_model(tmp_path):
    job = ["lora.rank=2", "lora.targets=[gate]", "steps=1", "rollout.prompts=1", "eval.every=0"]
    path = base_model("deepseek_v3", tmp_path)
    run = run_training(*SMALL_TINY, *job, f"model.path={path}", f"out={tmp_path / 'run'}")
    files = run / "final/model.safetensors", tmp_path / "base/model.safetensors"
    assert load_file(files[0]).keys() == load_file(files[1]).keys()


def test_a_reward_models_adapter_is_merged_with_its_head(tmp_path):
    kind = AutoModelForSequenceClassification
    path = save_lm(kind.from_config(random_lm(num_labels=1, pad_token_id=0).config), tmp_path / "a")
    adapted = peft.get_peft_model(kind.from_pretrained(path), peft.LoraConfig(task_type="SEQ_CLS"))
    nudged(adapted).save_pretrained(tmp_path / "b")
    source = loading.Source.of(Config(), "reward.model", str(tmp_path / "b"))
    assert_same(loading.read_weights(kind, source, torch.float32), logits(adapted))


def test_vllm_is_told_of_added_tokens_and_untied_ends(tmp_path):
    lm = loaded(outside_adapter("tied", {"modules_to_save": ENDS}, tmp_path, VOCAB + 11)[0])
    options = vllm_sampler.engine_options(Policy(lm), RolloutConfig())
    told = options["hf_overrides"](AutoConfig.from_pretrained(options["model"]))
    assert (told.vocab_size, told.tie_word_embeddings) == (VOCAB + 11, False)
