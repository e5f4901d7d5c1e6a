"""A language model behind OpenAI's HTTP API. Its modules need the `serve` extra."""
