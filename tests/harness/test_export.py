import shutil

import peft
import pytest
import torch
from helpers import (
    ROOT,
    SMALL_TINY,
    python,
    random_lm,
    run_training,
    save_lm,
    stock_logprobs,
    torchrun,
    uneven_pairs,
    weights_of,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import train
from config import UserError
from harness import export

PAIRS = uneven_pairs()


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """A run, and the trainer's own log-probs after its second step of three."""

    def run(family, *args):
        def watched(learner, groups, drawn, config, step):
            if step == 3:
                found.append(learner.policy(PAIRS)[0].detach())
            return update(learner, groups, drawn, config, step)

        found, update = [], train.update
        monkeypatch.setattr(train, "update", watched)
        where = [
            f"model.path={save_lm(random_lm(family), tmp_path / 'base')}",
            f"out={tmp_path}/run",
        ]
        folder = run_training(
            *SMALL_TINY, *where, "optim.lr=0.01", "save.every=2", "eval.every=0", *args
        )
        assert (found[0] - stock_logprobs(random_lm(family), PAIRS)).abs().mean() > 0.02
        return folder, found[0]

    return run


def assert_gives(lm, expected, tolerance=2e-5):
    torch.testing.assert_close(stock_logprobs(lm, PAIRS).float(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("lora", ["lora.rank=0", "lora.rank=2"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_stock_libraries_load_an_export_and_give_the_trainers_logprobs(
    family, lora, trained, tmp_path
):
    run, expected = trained(family, lora, *["algo/ppo"] * (family == "llama"))
    checkpoint = str(run / "checkpoints/step-2")
    export.main([checkpoint, f"out={tmp_path / 'model'}"])
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), expected)

    export.main([checkpoint, f"out={tmp_path / 'half'}", "dtype=bf16"])
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16
    assert torch.equal(weights_of(tmp_path / "half"), weights_of(tmp_path / "model").bfloat16())

    adapter = [checkpoint, f"out={tmp_path / 'adapter'}", "adapter=true"]
    if lora == "lora.rank=0":
        with pytest.raises(UserError, match=r"not trained with lora\.rank"):
            export.main(adapter)
        return
    export.main(adapter)
    assert not (tmp_path / "adapter/model.safetensors").exists()
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert_gives(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), expected)
    assert_gives(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), expected)


def test_a_sharded_runs_export_is_its_final_model(job, tmp_path):
    result = torchrun(2, "train.py", *job, "parallel.shard=full", "eval.every=0")
    assert result.returncode == 0, result.stderr
    shutil.move(tmp_path / "run/final", tmp_path / "final")
    result = python("launch.py", "export", tmp_path / "run", f"out={tmp_path / 'model'}")
    assert result.returncode == 0, result.stderr
    assert torch.equal(weights_of(tmp_path / "model"), weights_of(tmp_path / "final"))
    vocabularies = [AutoTokenizer.from_pretrained(tmp_path / n).vocab for n in ("model", "final")]
    assert vocabularies[0] == vocabularies[1]
    with pytest.raises(UserError, match="holds something already"):
        export.main([str(tmp_path / "run"), f"out={tmp_path / 'model'}"])
    with pytest.raises(UserError, match=r"is a checkpoint.*flatzero export"):
        run_training(*job, f"model.path={tmp_path}/run/checkpoints/step-3", f"out={tmp_path}/next")


@pytest.mark.parametrize(
    "name", ["grpo", "lora", "ppo", "two-ranks", "lora-gpt_oss", "lora-qwen3_moe"]
)
def test_released_checkpoints_export(name, tmp_path, monkeypatch):
    run = ROOT / "tests/released/format-1" / name
    monkeypatch.chdir(run.parent)  # where the first models have moved with the project
    export.main([str(run / "checkpoints/step-2"), f"out={tmp_path}"])
    assert torch.equal(weights_of(tmp_path), weights_of(run / "final"))


def test_adapters_are_refused_on_another_base(trained, tmp_path):
    run, _ = trained("llama", "lora.rank=2")
    save_lm(random_lm(initializer_range=0.1), tmp_path / "base")
    with pytest.raises(UserError, match="adapters for another model"):
        export.main([str(run), f"out={tmp_path / 'model'}"])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt2", "gemma3_text", "glm4_moe"])
def test_a_streamed_file_has_what_transformers_would_write(family, tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    lm = random_lm(family, **experts if family == "glm4_moe" else {})  # which has saved buffers
    export.main([save_lm(lm, tmp_path / "stock"), f"out={tmp_path / 'ours'}"])
    ours, stock = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "stock"))
    torch.testing.assert_close(ours, stock, atol=0, rtol=0)


@pytest.mark.parametrize("files", ["bf16", "mixed"])
def test_a_base_is_held_in_bf16_only_if_that_rounds_nothing(files, tmp_path, monkeypatch):
    lm = random_lm().bfloat16()
    if files == "mixed":
        lm.lm_head.weight.data = torch.randn(lm.lm_head.weight.shape)
    held, save = [], export.save_model
    monkeypatch.setattr(export, "save_model", lambda p, *a: held.append(p.dtype) or save(p, *a))
    export.main([save_lm(lm, tmp_path / "base"), f"out={tmp_path / 'model'}"])
    assert held == [torch.bfloat16 if files == "bf16" else torch.float32]
    assert torch.equal(weights_of(tmp_path / "model"), weights_of(tmp_path / "base").float())
