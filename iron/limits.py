"""The largest inputs that we take. Anything beyond is refused before memory is allocated."""

from iron.errors import IronValueError

MAX_ELEMENTS = 1 << 33  # Llama 3.1 405B's lm_head has 2^31
MAX_K = 1 << 20  # its down_proj has 53,248
MAX_K_INT8 = (1 << 17) - 1  # K * 128 * 128 must fit an int32
MAX_HEAD = 512  # values of a head; Gemma has 256
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit; also for GGUF headers, configs and shard indexes
MAX_GGUF_ENTRIES = 1 << 16  # keys, or tensors, of one file; Llama 3.1 405B has about 1,100 tensors
MAX_GGUF_ITEMS = 1 << 22  # in all arrays together; a vocabulary of 262,144 tokens needs under 1.5 million
MAX_PATTERN_SECONDS = 10  # of CPU time, to match all the regular expressions of a config
MAX_PATTERN_REPEATS = 10_000  # the product of the counts, as in a{3}, of one expression
MAX_PROMPT_CHARACTERS = 1 << 23  # of standard input; a million tokens of English are about half of it
MAX_TEMPLATE_SECONDS = 3  # of CPU time, for a chat template to render one conversation
MAX_TEMPLATE_BYTES = 256 << 20  # of memory, for the same
MAX_TEMPLATE_CHARACTERS = 1 << 24  # of its result; a million tokens of English are about 4 million
MAX_BODY_BYTES = 2 << 20  # of a request to the server; 131,072 tokens of English are about 0.6 MB
MAX_BODY_SECONDS = 30  # for that body to arrive
MAX_REQUESTS = 64  # in the server at once, with the one that it is answering
MAX_IDLE_SECONDS = 10  # for a connection to send a request's headers, or to take some of its response
MAX_CONNECTIONS = 512  # or half of the files that the process may open, if that is less
MAX_MESSAGES = 4096  # in a request
MAX_CHOICES = 128  # in a request: its prompts times its n
MAX_EMBEDDING_INPUTS = 2048  # in a request, as OpenAI's
MAX_TOOLS = 512  # OpenAI takes 128
MAX_PARALLEL_CALLS = 16  # of tools, in a constrained answer
MAX_SCHEMA_BYTES = 1 << 16  # of one JSON schema that constrains an answer
MAX_SCHEMA_DEPTH = 800  # the depths of its references, added up; about 1,600 overflow llguidance's stack
MAX_GRAMMAR_BYTES = 1 << 20  # that the schemas of all tools make together
MAX_TOP_LOGPROBS = 20  # as OpenAI's
MAX_STOPS = 16  # stop strings in a request; OpenAI takes 4
MAX_STOP_LENGTH = 256  # characters


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise IronValueError(f"{what} is {value:,}, but the most we take is {limit:,}")
