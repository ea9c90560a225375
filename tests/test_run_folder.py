import pytest

import cli
import run_folder
from config import UserError


def test_the_saved_config_reads_back_the_same_without_out(tmp_path):
    prompt = 'data.prompt= ${a} ??? {numbers}\r\n\t× "{target}" \x1b\x85 \n\n'
    stops = 'rollout.stop=["null", "007", "\\n", "~"]'
    config = cli.load_config([prompt, stops, "optim.lr=1e-7", "out=here"])
    run_folder.record(config, tmp_path / "config.yaml")
    config.out = None
    assert cli.load_config([str(tmp_path / "config.yaml")]) == config


def test_another_config_is_refused_with_the_keys_that_differ(tmp_path):
    run_folder.record(cli.load_config([]), tmp_path / "config.yaml")
    safe = ["steps=9", "optim.micro_batch_tokens=9", "eval.every=9", "parallel.shard=full"]
    run_folder.check(cli.load_config(safe), tmp_path)
    with pytest.raises(UserError, match=r"\(seed was 0, is now 1; optim.lr was .*, is now 0.5\)"):
        run_folder.check(cli.load_config(["seed=1", "optim.lr=0.5", *safe]), tmp_path)


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "final"])
def test_a_users_files_are_not_overwritten(name, tmp_path):
    (tmp_path / "notes.txt").touch()
    run_folder.check(cli.load_config([]), tmp_path)
    (tmp_path / name).write_text("steps: 5\n", "utf-8")
    with pytest.raises(UserError, match=f"holds {name} but no run"):
        run_folder.check(cli.load_config([]), tmp_path)


@pytest.mark.parametrize(("out", "message"), [("file", "is a file"), ("file/run", "cannot write")])
def test_out_must_be_able_to_be_a_folder(out, message, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=message), run_folder.claimed(str(tmp_path / out)):
        pass


def test_runs_without_out_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with run_folder.claimed(None) as first, run_folder.claimed(None) as second:
        assert first != second
        assert first.parent.name == second.parent.name == "runs"


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (target := tmp_path / "log").write_text("old", "utf-8")
    with pytest.raises(OSError, match="full"), run_folder.replacing(target) as path:
        path.write_text("ne", "utf-8")
        raise OSError("full")
    assert (list(tmp_path.iterdir()), target.read_text("utf-8")) == ([target], "old")
