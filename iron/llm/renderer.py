"""The process in which chat templates run. It is a script, and imports nothing of the library.

A template is a program that came with a download. Jinja's sandbox keeps it from reaching Python, but one
expression such as `9 ** 9 ** 9` can still run for hours, and only the system can stop that.

Each request on standard input is a pickle, and each reply is a line of JSON.
"""

import functools
import json
import pickle
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox
from jinja2.parser import Parser


class _RefusalError(Exception):
    """The template itself objects to the conversation."""


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: object) -> NoReturn:
    raise _RefusalError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Replace Jinja's own filter, which escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    """Compile a template with all that transformers gives one."""
    jinja = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(source)


def _reply(source: str, pickled_variables: bytes, most_characters: int) -> dict[str, str]:
    try:
        text = _compiled(source).render(pickle.loads(pickled_variables))
        if len(text) > most_characters:
            raise MemoryError
        return {"outcome": "rendered", "text": text}
    except jinja2.TemplateSyntaxError as error:
        return {"outcome": "damaged", "text": f"at line {error.lineno}: {error}"}
    except _RefusalError as error:
        return {"outcome": "refused", "text": str(error)[:1000]}
    except MemoryError:
        return {"outcome": "too large", "text": ""}
    except Exception as error:  # a template can fail in any way
        return {"outcome": "failed", "text": str(error)[:1000]}


def _serve(most_bytes: int) -> None:
    _, inherited = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or inherited > most_bytes:
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        # The timer counts CPU time, so a busy machine cannot set it off. Its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, request.pop("seconds"))
        reply = _reply(**request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
