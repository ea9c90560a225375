import json

import pytest
import torch
from helpers import (
    CPU,
    TOKENIZER,
    random_lm,
    run_training,
    save_lm,
    shared_policy,
    stock_logprobs,
    uneven_pairs,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import pretrained
from config import UserError
from pretrained import Source

PAIRS = uneven_pairs()


def test_a_bf16_checkpoint_gets_fp32_weights_and_bf16_compute(tmp_path):
    policy = pretrained.load_policy(
        Source(save_lm(random_lm().bfloat16(), tmp_path)), CPU, torch.bfloat16
    )
    assert {parameter.dtype for parameter in policy.parameters()} == {torch.float32}
    policy.use("sdpa")
    logprobs, _ = policy(PAIRS, 1.0)
    with policy.using(None, torch.float32):
        exact, _ = policy(PAIRS, 1.0)
    assert logprobs.dtype == torch.float32
    assert 1e-4 < (logprobs - exact).abs().mean() < 0.05


def test_a_soft_cap_on_attention_survives_loading(tmp_path):
    lm = random_lm("gemma2")
    policy = pretrained.load_policy(Source(save_lm(lm, tmp_path)), CPU, torch.float32)
    torch.testing.assert_close(policy(PAIRS, 1.0)[0], stock_logprobs(lm, PAIRS))


def test_a_saved_model_loads_in_stock_transformers_with_its_own_defaults(tmp_path):
    policy = shared_policy()
    policy.lm.generation_config.top_k = 1  # without do_sample, save_pretrained would refuse this
    pretrained.save_pretrained(policy, TOKENIZER, tmp_path)
    lm = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert lm.generation_config.top_k == 1
    assert "flatzero" not in (tmp_path / "config.json").read_text("utf-8")
    torch.testing.assert_close(stock_logprobs(lm, PAIRS), policy(PAIRS, 1.0)[0], atol=2e-5, rtol=0)
    text = "12, 3 <answer>(12+3) * 99</answer>"
    assert AutoTokenizer.from_pretrained(tmp_path).encode(text) == TOKENIZER.encode(text)


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    weights = {name: w.clone() for name, w in weights.items() if name != "lm_head.weight"}
    save_file(weights, folder / "model.safetensors")


def become_an_image_model(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "vit"}), "utf-8")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "holds no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "cannot load"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"torn"), "cannot load"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (drop_a_weight, "lacks weights, such as lm_head.weight"),
        (become_an_image_model, "cannot load"),
    ],
)
def test_a_damaged_model_is_explained(damage, message, tmp_path):
    path = save_lm(random_lm(), tmp_path)
    damage(tmp_path)
    with pytest.raises(UserError, match=f"^model.path: .*{message}"):
        pretrained.load_tokenizer(Source(path))
        pretrained.load_policy(Source(path), CPU, torch.float32)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_trusted(job, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    folder, ran = tmp_path / "model", tmp_path / "ran"
    save_lm(random_lm(), folder)
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w').close(){OWN_CODE}", "utf-8")
    settings = json.loads((folder / "config.json").read_text("utf-8")) | {"model_type": "own"}
    settings["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(settings), "utf-8")
    with pytest.raises(UserError, match=r"model\.trust_remote_code=true"):
        run_training(*job, f"model.path={folder}")
    assert not ran.exists()
    run = run_training(*job, f"model.path={folder}", "model.trust_remote_code=true", "steps=1")
    assert ran.exists()
    assert (run / "final/own.py").exists()
