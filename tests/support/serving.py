"""A scripted model, and a server for it on a loopback port."""

import contextlib
import functools
import socket
import threading
import time

import numpy as np
from support import decoders
from support.numpy_decoder import State

from iron import load_weights
from iron.llm.generation import Generator

TINY = "qwen2-q4_k_m-fallback"


@functools.cache
def tiny_text():
    return Generator(load_weights(decoders.locate(TINY)), 448)


def user(content):
    return [{"role": "user", "content": content}]


class Parrot(State):
    """Repeats the last user message in its cache. To "count", or to raw text, it answers 0123… for ever.

    `before(state)` runs before each feed, to wait or to fail.
    """

    def __init__(self, context=512, before=None):
        super().__init__(self._next, context)
        self.before = before

    def append(self, ids):
        for start in range(0, len(ids), 256):
            if start and self.progress:
                self.progress(start, len(ids))
            if self.before:
                self.before(self)
            super().append(ids[start : start + 256])

    def _next(self, ids):
        tokenizer = tiny_text().tokenizer
        start, end = tokenizer.token_id("<|im_start|>"), tokenizer.token_id("<|im_end|>")
        asked = tokenizer.decode(ids).rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        if start not in ids or asked == "count":
            last = tokenizer.decode(ids[-1:])
            return np.eye(1, 448, tokenizer.token_id(str((int(last) + 1) % 10 if last.isdigit() else 0)))
        said = ids[::-1].index(start) - len(tokenizer.encode("assistant\n"))
        unsaid = tokenizer.encode(asked)[max(said, 0) :]  # A wrong draft can run past the end.
        return np.eye(1, 448, unsaid[0] if unsaid else end)


def slowly(_):
    time.sleep(0.01)


def client_of(url, key="unused"):
    """The official one."""
    import openai

    return openai.OpenAI(
        base_url=url,
        api_key=key,
        max_retries=0,
        timeout=300,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


class Model:
    """Its states are copies of one, so they all add to that one's `fed`."""

    weights, backend = "scripted", "cpu"

    def __init__(self, state):
        self.state, self.context = state, state.context

    def new_state(self):
        return self.state.copy(0)


@contextlib.contextmanager
def serving(state, key=None, text=None, origins=(), budget=1 << 20, send_buffer=None, service=None):
    """Gives a client of a server that calls its model "tiny"."""
    from iron.serve.access import Access
    from iron.serve.server import Server, base_url, listen
    from iron.serve.service import TextService

    with listen("127.0.0.1", 0) as listener:
        if send_buffer:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer)
        service = service or TextService(text or tiny_text(), Model(state), budget, None)
        server = Server(service, ["tiny", "org/tiny"], Access("127.0.0.1", "127.0.0.1", key, origins))
        with client_of(base_url(listener), key or "unused") as client:
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield client
            finally:
                server.should_exit = True
                thread.join()


def connect(client):
    """For what the official client will not send."""
    import http.client

    return contextlib.closing(
        http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    )


def call(client, method, path, body=None, **headers):
    """The status, and the body as text."""
    with connect(client) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
