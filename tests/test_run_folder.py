import pytest

import cli
import run_folder
from config import UserError


def configured(folder, *args):
    return cli.load_config([*args, f"out={folder}"])


def test_the_saved_config_reads_back_the_same_without_out(tmp_path):
    prompt = 'data.prompt= ${a} ??? {numbers}\r\n\t× "{target}" \x1b\x85 \n\n'
    config = configured(
        tmp_path, prompt, 'rollout.stop=["null", "007", "\\n", "~"]', "optim.lr=1e-7"
    )
    run_folder.create(config)
    config.out = None
    assert cli.load_config([str(tmp_path / "config.yaml")]) == config


def test_another_config_is_refused_with_the_keys_that_differ(tmp_path):
    run_folder.create(configured(tmp_path))
    run_folder.check(configured(tmp_path, "steps=9", "optim.micro_batch_tokens=9", "eval.every=9"))
    with pytest.raises(UserError, match=r"\(seed was 0, is now 1; optim.lr was .*, is now 0.5\)"):
        run_folder.check(configured(tmp_path, "seed=1", "optim.lr=0.5", "steps=9"))


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "final"])
def test_a_users_files_are_not_overwritten(name, tmp_path):
    (tmp_path / "notes.txt").touch()
    run_folder.check(configured(tmp_path))
    (tmp_path / name).write_text("steps: 5\n", "utf-8")
    with pytest.raises(UserError, match=f"holds {name} but no run"):
        run_folder.check(configured(tmp_path))


def test_out_must_be_able_to_be_a_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="is a file"):
        run_folder.check(configured(tmp_path / "file"))
    with pytest.raises(UserError, match="cannot write"):
        run_folder.create(configured(tmp_path / "file" / "run"))


def test_runs_without_out_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {run_folder.create(cli.load_config([])) for _ in range(3)}
    assert len(folders) == 3
    assert {folder.parent.name for folder in folders} == {"runs"}
