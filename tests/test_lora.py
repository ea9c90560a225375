import pytest
import torch
from helpers import (
    assert_identical,
    metrics_of,
    prepared,
    random_lm,
    run_training,
    save_lm,
    stock_logprobs,
    uneven_pairs,
)
from transformers import AutoModelForCausalLM

import cli
from config import UserError
from lora import adapters_off

LORA = ["lora.rank=4", "algo.kl_coef=0.1", "optim.lr=0.01", "eval.every=0"]
PAIRS = uneven_pairs()


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # GPT-2 ties weights and transposes others
def test_final_is_the_merged_model_and_the_reference_the_first_one(family, job, tmp_path):
    args = [*job, *LORA, f"model.path={save_lm(random_lm(family), tmp_path / 'model')}"]
    run = run_training(*args)
    learner = prepared(cli.load_config(args)).learner
    assert learner.reference is learner.policy
    assert [step["kl"] > 1e-9 for step in metrics_of(run)] == [False, True, True]

    final, report = AutoModelForCausalLM.from_pretrained(run / "final", output_loading_info=True)
    assert not (
        report["missing_keys"]
        or report["unexpected_keys"]
        or (run / "final/adapter_config.json").exists()
    )
    first, trained = stock_logprobs(random_lm(family), PAIRS), stock_logprobs(final, PAIRS)
    assert (trained - first).abs().mean() > 0.01
    with adapters_off(learner.policy):
        torch.testing.assert_close(learner.policy(PAIRS)[0], first, atol=3e-5, rtol=0)
    torch.testing.assert_close(learner.policy(PAIRS)[0], trained, atol=3e-5, rtol=0)


def test_only_adapters_are_saved_and_they_resume_exactly(job, tmp_path):
    args = [*job, *LORA, "algo/ppo", "eval.every=1"]
    run_training(*args, "steps=2")
    run = run_training(*args)
    assert_identical(run, run_training(*args, f"out={tmp_path / 'whole'}"))
    header = (run / "checkpoints/step-3/rank-0.safetensors").read_bytes()
    assert (b"lora_B" in header, b"base_layer" in header) == (True, False)


def test_frozen_weights_take_half_the_memory_in_bf16_and_give_the_same_result(job):
    plain, adapted = (
        prepared(cli.load_config([*job, "model.dtype=bf16", *args])).learner.policy
        for args in ([], LORA)
    )
    assert adapted.layers()[0].mlp.up_proj.base_layer.weight.dtype == torch.bfloat16
    assert {parameter.dtype for parameter in adapted.trainable()} == {torch.float32}
    pairs = [([5, 6, 7], [8, 9])]
    assert torch.equal(adapted(pairs)[0], plain(pairs)[0])


@pytest.mark.parametrize("target", ["nowhere", "lm_head"])
def test_bad_targets(target, job):
    with pytest.raises(UserError, match=r"lora\.targets"):
        run_training(*job, *LORA, f"lora.targets={target}")
