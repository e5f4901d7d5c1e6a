"""The chat loop, on a scripted model."""

import os
import pty
import re
import select
import signal
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner
from support import decoders
from support.families import family_text, saying
from support.processes import TESTS, wait_until
from support.serving import TINY, Parrot, tiny_text, user

import iron.llm
from iron.cli import llm, main
from iron.cli.chat import converse
from iron.errors import DeviceError
from iron.llm.conversation import Conversation


def talk(lines, state=None, system=None, status=0, **options):
    conversation = Conversation(tiny_text(), state or Parrot(), system, **options)
    command = click.command("chat")(lambda: converse(conversation, llm.piped_lines()))
    result = CliRunner().invoke(command, input=lines, catch_exceptions=False)
    assert result.exit_code == status
    return result


def cached(state):
    return tiny_text().tokenizer.decode(state.ids)


def test_each_turn_feeds_only_what_is_new():
    state = Parrot()
    assert talk("one\n\n café €\nthree\n", state, "Be brief.").stdout == "one\ncafé €\nthree\n"
    turns = [("system", "Be brief.")]
    turns += [(role, words) for words in ("one", "café €", "three") for role in ("user", "assistant")]
    assert cached(state) == "<|im_end|>\n".join(f"<|im_start|>{role}\n{words}" for role, words in turns)
    assert [token for ids in state.fed for token in ids] == state.ids


@pytest.mark.parametrize(
    ("command", "start"),
    [("/clear", "system\nold<"), ("/system  be new", "system\nbe new<"), ("/system", "user\ntwo<")],
)
def test_starting_afresh(command, start):
    state = Parrot()
    assert talk(f"first\n{command}\ntwo\n/exit\nthree\n", state, "old").stdout == "first\ntwo\n"
    assert cached(state).startswith(f"<|im_start|>{start}") and "first" not in cached(state)


def test_a_mistyped_command_is_not_sent_but_a_path_is():
    result = talk("/claer\n/usr/bin\n", status=1)
    assert result.stdout == "/usr/bin\n"
    assert "/claer is not a command" in result.stderr and "/clear" in result.stderr


def test_input_as_files_have_it():
    assert talk(b"\xef\xbb\xbf/clear\r\none\r\ntwo").stdout.split() == ["one", "two"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_input_in_another_encoding_is_not_answered(encoding):
    result = talk("caf\xe9\r\ntwo".encode(encoding), status=2)
    assert not result.stdout and "not UTF-8" in result.stderr


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(llm, "MAX_PROMPT_CHARACTERS", 100)
    result = talk("one\n" + "a" * 101, status=2)
    assert result.stdout == "one\n" and "100 characters" in result.stderr


def test_the_conversation_outlives_a_fault_of_the_device():
    def fail(state):
        if "two" in cached(state):
            state.before = None
            raise DeviceError("the NPU timed out")

    state = Parrot(before=fail)
    result = talk("one\ntwo\nthree\n", state, status=1)
    assert "timed out" in result.stderr and result.stdout.endswith("three\n")
    assert "assistant\none<|im_end|>" in cached(state)


def test_thinking_is_shown_apart_and_not_remembered():
    text = family_text("hermes")
    conversation = Conversation(text, saying(text, "<think>Hm.</think>Yes."), None)
    command = click.command("chat")(lambda: converse(conversation, llm.piped_lines()))
    result = CliRunner().invoke(command, input="one\n", color=True)
    assert result.stdout == "Yes.\n" and conversation.turns == [("one", "Yes.")]
    assert result.stderr.startswith("\x1b[2m") and click.unstyle(result.stderr) == "Hm.\n\n"


def test_an_answer_cannot_command_the_terminal():
    assert talk("a\x1b]0;b\x07\tc\n").stdout == "a]0;b\tc\n"


@pytest.mark.parametrize("context", range(100, 112))  # it fills in prompts, in answers and within characters
def test_a_full_context_drops_the_oldest_turns(context):
    state, lines = Parrot(context), "".join(f"{n} €€€ €€\n" for n in range(5))
    result = talk(lines, state, "Hi")
    assert result.stdout == lines
    assert "The context is full, so the oldest" in result.stderr and "Error" not in result.stderr
    assert cached(state).startswith("<|im_start|>system\nHi<") and "0 €" not in cached(state)


def test_only_as_many_turns_are_dropped_as_free_a_quarter():
    state = Parrot(256)
    result = talk("".join(f"turn {n}\n" for n in "abcdefghijkl"), state)
    assert "dropped" in result.stderr and len(state.ids) > 160


def test_a_message_that_cannot_fit_loses_nothing():
    state = Parrot(100)
    result = talk(f"one\n{'€' * 40}\ntwo\n", state, status=1)
    assert result.stdout.split() == ["one", "two"]
    assert "--context" in result.stderr and "dropped" not in result.stderr and "one" in cached(state)


def test_an_endless_answer_ends_with_the_context_or_the_limit():
    result = talk("one\ncount\ntwo\n", Parrot(100), status=1)
    _, digits, two = result.stdout.split()
    assert len(digits) > 70 and ("0123456789" * 10).startswith(digits) and two == "two"
    assert "--context" in result.stderr
    assert talk("one\ncount\n", Parrot(100), max_tokens=70).stdout.split() == ["one", "0123456789" * 7]


def test_a_stopped_answer_is_remembered_as_far_as_it_came():
    def interrupt(state):
        if len(state.fed) == 3:
            state.before = None
            raise KeyboardInterrupt

    state = Parrot(before=interrupt)
    assert talk("count\ntwo\n", state).stdout == "012\ntwo\n"
    assert "assistant\n012<|im_end|>" in cached(state)


def test_at_a_terminal():
    code = (
        "from iron.cli.chat import _typed_lines, converse, Conversation; from support.serving import *;"
        "converse(Conversation(tiny_text(), Parrot(8192, slowly), None), _typed_lines())"
    )
    ours, theirs = pty.openpty()
    env = os.environ | {"PYTHONPATH": f"{TESTS}:{TESTS.parent}", "TERM": "xterm", "INPUTRC": os.devnull}
    process = subprocess.Popen(
        [sys.executable, "-c", code], stdin=theirs, stdout=theirs, stderr=theirs, env=env
    )

    def expect(*texts):
        seen = bytearray()

        def arrived():
            if select.select([ours], [], [], 0)[0]:
                seen.extend(os.read(ours, 4096))
            return texts[0] in seen and texts[-1] in seen[seen.index(texts[0]) :]

        wait_until(arrived)

    try:
        expect(b">>> ")
        os.write(ours, b"bc\x01a\r")  # Ctrl-A goes to the start of the line
        expect(b"abc\r\n", b">>> ")
        os.write(ours, b"\x1b[Ad\r")  # the up arrow
        expect(b"\rabcd\r\n", b">>> ")
        os.write(ours, b"count\r")
        expect(b"0123")
        process.send_signal(signal.SIGINT)
        expect(b"Stopped.", b">>> ")
        os.write(ours, b"\x1b[200~x\ry\x1b[201~\r")  # a paste
        expect(b"\rx\r\ny\r\n", b">>> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def chat(lines, *words):
    return CliRunner().invoke(main, ["chat", *map(str, words)], input=lines, catch_exceptions=False)


def test_the_command_answers_as_the_library_does():
    path = decoders.locate(TINY)
    messages = [{"role": "system", "content": "b"}, *user("a")]
    expected = "".join(iron.llm.load(path).generate(messages, max_tokens=6, temperature=0.7, seed=3))
    result = chat("a\n", path, "--system", "b", "-n", 6, "--temperature", 0.7, "--seed", 3)
    shown = "".join(filter(str.isprintable, expected))  # No control character reaches a terminal.
    assert (result.exit_code, result.stdout) == (0, f"{shown}\n")


def test_a_template_can_be_given_in_a_file(tmp_path):
    path = decoders.rewrite_gguf(TINY, tmp_path / "base.gguf", {"tokenizer.chat_template": None})
    (tmp_path / "mine.jinja").write_text("Q: {{ messages[0].content }} A:", encoding="utf-8-sig")
    expected = "".join(iron.llm.load(path).generate("Q: a A:", max_tokens=4))
    result = chat("a\n", path, "-n", 4, "--chat-template", tmp_path / "mine.jinja")
    assert result.exit_code == 0 and result.stdout.strip() == expected.strip()


def test_mistakes(tmp_path):
    path = decoders.rewrite_gguf(TINY, tmp_path / "base.gguf", {"tokenizer.chat_template": None})
    result = chat("a\n", path)
    assert result.exit_code == 1 and "no chat template" in result.stderr and "iron generate" in result.stderr
    result = chat("a\n", path, "--temperature", "nan")
    assert result.exit_code == 1 and "temperature" in result.stderr


@pytest.mark.extensive
def test_the_readmes_chat(smollm):
    (command,) = re.findall(r"^iron chat (\S+)", (TESTS.parent / "README.md").read_text(), re.M)
    questions = "What is the capital of France?\nWhat is the capital of Germany?\n"
    assert re.search(r"Paris.*\n.*Berlin", chat(questions, command, "-n", 12).stdout, re.S)
