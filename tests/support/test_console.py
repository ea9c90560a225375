import io
import sys

from support import console


def test_a_reply_cannot_steer_the_terminal(capsys):
    console.say("a\x1b[2Jb\r\x9b×\n\tc")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\r\\x9b×\n\tc\n"


def test_text_that_the_output_cannot_encode_is_spelled_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    console.say("é−")
    assert sys.stdout.buffer.getvalue().strip() == b"\xe9\\u2212"


def progress_output(capsys):
    progress = console.Progress(start=2, steps=4)
    for step in (3, 4):
        progress.advance(step, "accuracy 50%")
    progress.close()
    return capsys.readouterr().out


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_pipe(capsys, monkeypatch):
    assert progress_output(capsys).splitlines()[-1] == "step 4/4, ETA 00:00, accuracy 50%"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\r4/4 |" in progress_output(capsys)
