"""Chat templates, which turn messages into the text of a prompt, within limits of time and memory."""

import atexit
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from iron.checkpoints.files import brief
from iron.checkpoints.named_templates import NAMED_TEMPLATES
from iron.checkpoints.side_files import Template
from iron.errors import CheckpointError, IronTypeError, IronValueError
from iron.formats.checks import either
from iron.limits import MAX_TEMPLATE_BYTES, MAX_TEMPLATE_CHARACTERS, MAX_TEMPLATE_SECONDS

Messages = Sequence[Mapping[str, Any]]


class _Renderer:
    """One child process runs renderer.py for all models. It starts on first use, and again if it dies."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh. A forked process must not share its parent's child."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = self._start()
            process = self._process
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    pickle.dump(request, process.stdin)
                    process.stdin.flush()
                line = process.stdout.readline()
            except BaseException:
                self.stop()  # its reply would otherwise go to the next request
                raise
            if line.endswith(b"\n"):
                return json.loads(line)
            if (code := process.wait()) == -signal.SIGPROF:
                return {"outcome": "too slow", "text": ""}
            return {"outcome": "failed", "text": f"the process that runs it ended with code {code}"}

    def stop(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None

    @staticmethod
    def _start() -> "subprocess.Popen[bytes]":
        script = Path(__file__).with_name("renderer.py")
        return subprocess.Popen(
            [sys.executable, "-P", "-S", script, str(MAX_TEMPLATE_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,  # Ctrl-C is for the parent
        )


_RENDERER = _Renderer()
os.register_at_fork(after_in_child=_RENDERER.forget)
atexit.register(_RENDERER.stop)


def render(template: Template, variables: Mapping[str, Any]) -> str:
    """Run the template, with the defaults that transformers gives one."""
    subject = f"{template.file}: the chat template"
    if "{{" not in template.text and "{%" not in template.text:
        raise CheckpointError(
            f"{subject} is only {brief(template.text)}, which is neither Jinja nor one of the names "
            f"{either(list(NAMED_TEMPLATES))}; give one with --chat-template (chat_template= in Python)"
        )
    given = {"tools": None, "documents": None, "add_generation_prompt": True, **variables}
    try:
        pickled = pickle.dumps(given)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise IronTypeError(f"messages and a template's variables must be plain data: {error}") from None
    reply = _RENDERER.ask(
        {
            "source": template.text,
            "pickled_variables": pickled,
            "seconds": MAX_TEMPLATE_SECONDS,
            "most_characters": MAX_TEMPLATE_CHARACTERS,
        }
    )
    match reply["outcome"]:
        case "rendered":
            return reply["text"]
        case "damaged":
            raise CheckpointError(f"{subject} is damaged, {reply['text']}")
        case "refused":
            raise IronValueError(f"the model's chat template refuses this conversation: {reply['text']}")
        case "too slow":
            raise IronValueError(f"{subject} ran for over {MAX_TEMPLATE_SECONDS} s, and was stopped")
        case "too large":
            raise IronValueError(
                f"{subject} needs over {MAX_TEMPLATE_BYTES >> 20} MB of memory, or makes over "
                f"{MAX_TEMPLATE_CHARACTERS:,} characters, and was stopped"
            )
    raise IronValueError(f"{subject} fails on this conversation: {reply['text']}")


def plain_messages(messages: Messages) -> list[dict[str, Any]]:
    """Return a checked copy, in which each content is one string, even if it came as parts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise IronTypeError(f"messages must be a list of at least one message, but are {brief(messages)}")
    return [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain(message: object, name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise IronTypeError(f"{name} must be a dict with a role and a content, but is {brief(message)}")
    content = message.get("content")
    texts = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        kind, text = (part.get("type"), part.get("text")) if isinstance(part, Mapping) else ("text", None)
        if kind != "text":
            raise IronValueError(f"{name} has a part of type {brief(kind)}, but only text is supported")
        if not isinstance(text, str):
            raise IronTypeError(f"{name}'s content must be text, or text parts, but is {brief(content)}")
        texts.append(text)
    return {**message, "content": "".join(texts)}
