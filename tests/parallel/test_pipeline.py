import functools
import itertools
import json
import shutil

import pytest
import torch
from helpers import (
    SMALL_TINY,
    assert_close_in_norm,
    assert_same_gradients,
    assert_same_run,
    metrics_of,
    momenta,
    python,
    random_ids,
    random_lm,
    run_training,
    save_lm,
    torchrun,
    weights_of,
)
from pipeline_worker import CASES, LAYOUTS, PLAIN_GEMMA4, RESUMED, run, save_models

from config import UserError, check_ranks
from harness import export, loading
from model import layers_of
from parallel import pipeline
from support import cli

slow = pytest.mark.slow
RUNS = [
    pytest.param(layout, name, marks=() if layout == "2" else slow)
    for layout, (ranks, _, cases) in LAYOUTS.items()
    for name in cases
    if ranks > 1
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_models(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


def launched(folder, layout, *simulator):
    result = launch(folder, layout, *simulator)
    assert result.returncode == 0 and "unwaited" not in result.stderr, result.stderr
    return folder / ("card" if simulator else "") / layout


@functools.cache
def launch(folder, layout, *simulator):
    if layout == "2" and not simulator:  # for the ranks to go on with
        run(folder, "2/moved", RESUMED, "steps=2")
    if layout == "3" and not simulator:
        shutil.copytree(launched(folder, "2-tensor") / "paused", folder / "3/moved")
    return torchrun(LAYOUTS[layout][0], *simulator, "tests/pipeline_worker.py", folder, layout)


def assert_same_step(found, alone, model):
    assert_same_gradients(found, alone)
    assert metrics_of(found) == [pytest.approx(m, rel=1e-3, abs=1e-5) for m in metrics_of(alone)]
    assert_close_in_norm(
        *(weights_of(x / "final") - weights_of(model) for x in (found, alone)), 1e-3
    )


@pytest.mark.parametrize(("layout", "name"), RUNS)
def test_stages_give_one_process_s_gradients_and_weights(layout, name, folder):
    case = LAYOUTS[layout][2][name]
    alone = run(folder, f"1/{name}-{case[0]}", case, "parallel.offload=false")
    assert len(momenta(alone)) == (2 if "ppo" in case[1] else 1)
    assert_same_step(launched(folder, layout) / name, alone, folder / case[0])


@slow
@pytest.mark.parametrize("layout", ["2", "3", "2-sharded", "2-tensor"])
def test_so_they_do_on_the_simulated_card(layout, folder, simulator):
    found, alone = launched(folder, layout, simulator), launched(folder, "1", simulator)
    assert "over nccl" in launch(folder, layout, simulator).stdout
    for name, (model, _) in CASES.items():
        assert_same_step(found / name, alone / name, folder / model)


def test_a_run_says_where_it_cuts(folder):
    assert "stages     2 + 2 layers" in launch(folder, "2").stdout


def test_in_bf16_the_sampler_agrees_with_the_stages(folder):
    (step,) = metrics_of(launched(folder, "2") / "bf16")
    assert step["logprob_gap"] < 0.05 and step["grad_norm"] > 0


@slow
def test_a_rank_holds_its_stage_and_keeps_one_pass_for_each_stage_from_its_own_on(folder):
    shares = sorted(launched(folder, "3").glob("share-*.json"))
    first, middle, last = (json.loads(path.read_text("utf-8")) for path in shares)
    assert first["held"] == ["embed_tokens.weight", "layers.0"]
    assert middle["held"] == ["layers.1", "layers.2"]
    assert last["held"] == ["embed_tokens.weight", "layers.3", "norm.weight"]
    orders = ["".join(share["order"]) for share in (first, middle, last)]
    assert orders == ["FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"]


@pytest.mark.parametrize(("first", "then"), [("2", "2"), pytest.param("2-tensor", "3", marks=slow)])
def test_a_checkpoint_resumes_under_another_layout(first, then, folder):
    """From one process to 2 stages and back; and from split stages to 3 stages or one process."""
    split = launched(folder, first)
    shutil.copytree(split / "paused", folder / f"1/from-{first}")
    moved, whole = (run(folder, f"1/{n}", RESUMED, "steps=3") for n in (f"from-{first}", "whole"))
    for found in moved, launched(folder, then) / "moved":
        assert_same_run(found, whole)
        for ours, theirs in zip(momenta(found, 3), momenta(whole, 3), strict=True):
            assert_close_in_norm(ours, theirs, 1e-3)
    assert torch.equal(weights_of(split / "resumed/final"), weights_of(split / "whole/final"))


def test_one_process_exports_and_evaluates_a_checkpoint_of_stages(folder):
    split = launched(folder, "2") / "grpo"
    checkpoint = split / "checkpoints/step-1"
    export.main([str(checkpoint), f"out={folder / 'exported'}"])
    assert torch.equal(weights_of(folder / "exported"), weights_of(split / "final"))
    words = split / "config.yaml", f"model.path={checkpoint}", f"out={folder / 'scores'}"
    result = python("evaluate.py", *words)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("tied", [False, True])
def test_the_embeddings_and_the_output_layer_count(tied):
    """Each is as large as two layers here."""
    lm = random_lm(num_hidden_layers=8, vocab_size=484, tie_word_embeddings=tied)
    weights = pipeline.weights_by_layer(lm, layers_of(lm), lm.get_input_embeddings())
    stages = pipeline.even_stages(list(map(pipeline.size_of, weights)), 3)
    assert list(map(len, stages)) == [2, 4, 2]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_no_other_cuts_are_more_even(count):
    sizes = random_ids(count, 7)

    def squares(ends):
        return sum(sum(sizes[start:stop]) ** 2 for start, stop in itertools.pairwise(ends))

    stages = pipeline.even_stages(sizes, count)
    assert all(stages) and [*itertools.chain(*stages)] == [*range(7)]
    others = ([0, *cuts, 7] for cuts in itertools.combinations(range(1, 7), count - 1))
    assert squares([0, *(stage.stop for stage in stages)]) == min(map(squares, others))


@pytest.mark.parametrize(
    ("key", "family", "changes", "message"),
    [
        ("model", "llama", {"num_hidden_layers": 1}, "it has only 1 layer"),
        ("teacher", "llama", {"num_hidden_layers": 1}, "it has only 1 layer"),
        ("model", "gpt2", {}, "no pipeline plan for gpt2"),
        ("critic", "gpt2", {}, "no pipeline plan for gpt2"),
        ("model", "gemma4_text", {}, "no stage for embed_tokens_per_layer"),
        ("model", "gemma4_text", PLAIN_GEMMA4 | {"num_kv_shared_layers": 2}, "share keys"),
        ("model", "glm_moe_dsa", {}, "its layers return more than states"),
    ],
)
def test_what_cannot_be_split_is_refused_before_loading(
    key, family, changes, message, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("harness.startup.check_ranks", lambda *_: None)
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("it began to load"))
    path = save_lm(random_lm(family, **changes), tmp_path / "model")
    job = [*SMALL_TINY, "algo/ppo", f"model.path={folder / 'tied'}", f"{key}.path={path}"]
    with pytest.raises(UserError, match=message):
        run_training(*job, "parallel.pipeline=2", f"out={tmp_path / 'run'}")


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ("", 1, "pipeline is 2, which does not divide the 1 rank"),
        ("parallel.sampler_ranks=1", 4, "does not divide the 3 rank"),
        (
            "parallel.tensor=2",
            6,
            "tensor is 2, which does not divide the 3 rank.s. that train in a",
        ),
        ("parallel.shard=full parallel.within_node=true", 12, "6 in a stage for nodes of 4"),
    ],
)
def test_the_ranks_must_make_whole_stages(settings, ranks, message):
    with pytest.raises(UserError, match=message):
        check_ranks(cli.load_config(["tiny", "parallel.pipeline=2", *settings.split()]), ranks, 4)
