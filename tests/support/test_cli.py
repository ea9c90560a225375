import re

import pytest
import yaml
from helpers import ROOT, python

from config import Config, UserError, settings
from harness.checkpoint import write_config
from harness.identity import check_settings
from support import cli
from tasks import TASKS


def from_file(tmp_path, content, *args):
    path = tmp_path / "my config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return cli.load_config([str(path), *args])


@pytest.mark.parametrize("recipe", cli.recipes())
def test_every_recipe_loads(recipe):
    assert cli.load_config([recipe]) != Config()


@pytest.mark.parametrize("overlay", [name for name in cli.recipes() if name.startswith("algo/")])
def test_an_overlay_sets_every_algo_key_and_nothing_else(overlay):
    keys = [
        key for key, _ in cli.flatten(cli.parse_yaml(cli.find_config(overlay).read_text("utf-8")))
    ]
    assert sorted(keys) == sorted(key for key in cli.SPECS if key.startswith("algo."))
    alone = cli.load_config([overlay])
    assert alone == cli.load_config(["tiny", overlay])
    assert alone.algo == cli.load_config(["smollm2", "algo/ppo", "algo/dapo", overlay]).algo


def test_tinyzeros_recipe_is_the_ppo_overlay_and_refuses_a_group_baseline():
    assert cli.load_config(["tinyzero"]).algo == cli.load_config(["algo/ppo"]).algo
    with pytest.raises(
        UserError, match=r"rollout\.samples must be at least 2: algo\.advantage=rloo"
    ):
        cli.load_config(["tinyzero", "algo/rloo"])
    with pytest.raises(UserError, match="dynamic_sampling"):
        cli.load_config(["tinyzero", "algo.dynamic_sampling=true"])


def test_tiny_is_the_default_and_later_arguments_win(tmp_path):
    assert cli.load_config([]) == cli.load_config(["tiny"])
    path = tmp_path / "lr=1.yaml"
    path.write_text("steps: 7\nseed: 1\noptim:\n  lr: 1e-5\n", "utf-8")
    config = cli.load_config(["seed=2", "tiny", str(path)])
    assert (config.steps, config.seed, config.optim.lr, config.data.numbers) == (7, 2, 1e-5, [3])


@pytest.mark.parametrize("text", ["007", "no", "1e3", "${seed}", "???", "a=b", "größe", "1:30"])
def test_text_stays_text(text, tmp_path):
    config = cli.load_config([f"out={text}", f"rollout.stop={text}"])
    assert (config.out, config.rollout.stop) == (text, [text])
    assert from_file(tmp_path, f"out: {text}\n").out == text


def test_lists_booleans_and_null(tmp_path):
    args = ['rollout.stop=["\\n", </answer>, "null"]', "data.numbers=4", "reward.shuffle=True"]
    config = cli.load_config(["smollm2", *args, "model.path=null"])
    assert config.rollout.stop == ["\n", "</answer>", "null"]
    assert (config.data.numbers, config.reward.shuffle, config.model.path) == ([4], True, None)
    assert cli.load_config(["rollout.stop=[]"]).rollout.stop == []
    assert from_file(tmp_path, "data:\n  chat_template: off\nalgo:\n").data.chat_template == "off"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding, tmp_path):
    text = "data:\r\n  prompt: |\r\n    {numbers} ×\r\n    {target}\r\n"
    assert from_file(tmp_path, text.encode(encoding)).data.prompt == "{numbers} ×\n{target}\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps: 1\nsteps: 2\n", "line 2 repeats the key steps"),
        ("optim:\n\tlr: 1\n", "bad YAML on line 2"),
        ("- steps\n", "key: value"),
        ("", "holds no settings"),
        ("optim:\n  lrr: 1\n", "Did you mean optim.lr?"),
        ("steps: [1, 2]\n", "takes one value"),
        (b"seed: 1\nout: gr\xf6\xdfe\n", "line 2 is not UTF-8"),
    ],
)
def test_bad_files_are_explained(content, message, tmp_path):
    with pytest.raises(UserError, match=r"my config\.yaml: .*" + re.escape(message)):
        from_file(tmp_path, content)


@pytest.mark.parametrize(
    "argument", ["stpes=3", "data.task=chess", "model.path=./nowhere", "nothing.yaml"]
)
def test_bad_input_is_one_line_before_torch_and_leaves_nothing(argument, tmp_path):
    result = python("-X", "importtime", ROOT / "train.py", argument, cwd=tmp_path)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("import time")]
    assert (result.returncode, len(lines)) == (1, 1)
    assert lines[0].startswith("error: ")
    assert not re.search(r"\| +torch\b", result.stderr)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("script", ["train.py", "launch.py"])
def test_help_lists_every_setting_without_torch(script):
    result = python("-X", "importtime", script, "--help")
    assert result.returncode == 0
    assert re.search(r"\| +yaml\b", result.stderr)
    assert not re.search(r"\| +torch\b", result.stderr)
    assert "One of: countdown, multiply, code, math, custom" in " ".join(result.stdout.split())
    assert "rollout.max_tokens=1024   (tiny: 8)" in result.stdout
    for key, spec, _ in settings(Config()):
        assert f"  {key}=" in result.stdout
        assert spec.metadata["text"][:30] in result.stdout


def test_only_a_file_that_says_so_resets_its_section(tmp_path):
    for content, kl_coef in [
        ("algo:\n  epochs: 2\n", 0.04),
        ("algo:\n  epochs: 2\n  reset: true\n", 0),
    ]:
        (tmp_path / "mine.yaml").write_text(content, "utf-8")
        config = cli.load_config(["smollm2", "algo/grpo", str(tmp_path / "mine.yaml")])
        assert (config.algo.epochs, config.algo.kl_coef, config.optim.lr) == (2, kl_coef, 3e-5)
    for path in cli.RECIPES.glob("algo/*"):
        assert len(yaml.safe_load(path.read_text("utf-8"))["algo"]) < 15


@pytest.mark.parametrize("recipe", cli.recipes())
def test_a_good_config_is_checked_into_an_equal_copy(recipe):
    config = cli.load_config(
        [recipe, "optim.lr=1.2345678901234567e-7", 'rollout.stop=["null", " "]']
    )
    assert cli.checked_config(config, TASKS) == config
    assert cli.checked_config(config, TASKS).algo is not config.algo


def test_a_recipe_fits_itself_to_the_last_overlay_and_later_settings_win(tmp_path):
    recipe = "optim: {lr: 1}\nunder:\n  algo/ppo algo/dapo:\n    optim: {lr: 2}\n"
    (tmp_path / "later.yaml").write_text("optim: {lr: 3}", "utf-8")
    for args, lr in [
        ([], 1),
        (["algo/dapo"], 2),
        ([str(cli.RECIPES / "algo/ppo.yaml")], 2),
        (["algo/dapo", "algo/grpo"], 1),
        (["algo/dapo", str(tmp_path / "later.yaml")], 3),
        (["algo/dapo", "optim.lr=4"], 4),
    ]:
        assert from_file(tmp_path, recipe, *args).optim.lr == lr
    with pytest.raises(UserError, match="no overlay is algo/poo"):
        from_file(tmp_path, recipe.replace("ppo", "poo"))
    with pytest.raises(UserError, match=r"yaml: unknown setting 'optim\.rl'"):
        from_file(tmp_path, recipe.replace("lr: 2", "rl: 2"))
    recipe = "under: {algo/ppo: {algo.minibatches: 2}}"  # the overlay has its own
    assert from_file(tmp_path, recipe, "algo/ppo").algo.minibatches == 2


def test_tiny_names_real_overlays_and_outlives_them(tmp_path, monkeypatch):
    text = (cli.RECIPES / "tiny.yaml").read_text("utf-8")
    assert from_file(tmp_path, text) == (expected := cli.load_config(["tiny"]))
    (tmp_path / "tiny.yaml").write_text(text, "utf-8")
    monkeypatch.setattr(cli, "RECIPES", tmp_path)
    assert cli.load_config(["tiny"]) == expected


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("rollout.temperature=0.9", (32, 32, 5e-4)),
        ("optim.lr=0.1", (32, 32, 0.1)),
        ("rollout.prompts=4", (4, 8, 5e-4)),
        ("rollout.samples=4", (64, 4, 5e-4)),
    ],
)
def test_a_fitted_section_yields_as_a_whole(word, expected):
    config = cli.load_config(["tiny", "algo/ppo", word])
    assert (config.rollout.prompts, config.rollout.samples, config.optim.lr) == expected


def test_a_run_with_another_learning_rate_than_its_recipe_has_resumes_from_its_config(tmp_path):
    words = ["tiny", "algo/dr_grpo", f"out={tmp_path}"]
    begun = cli.load_config([*words, "optim.lr=1e-3", "rollout.samples=8"])
    write_config(begun, tmp_path / "config.yaml")
    with pytest.raises(UserError, match=r"optim\.lr was 0\.001, is now 0\.0003.* as CONFIG"):
        check_settings(cli.checked_config(words, TASKS), tmp_path)
    assert cli.checked_config([str(tmp_path / "config.yaml"), f"out={tmp_path}"], TASKS) == begun
