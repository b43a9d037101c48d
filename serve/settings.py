"""The settings of a server, and its fixed limits."""

import re
from dataclasses import dataclass, field

from specloom.errors import RequestError

KEY_VARIABLE = "SPECLOOM_API_KEY"
MAX_REPLICAS = 256
MAX_DEPTH = 64  # of a body's arrays and objects
MAX_VALUES = 250_000  # keys and values in a body, not counting a prompt's token ids
MAX_N = 128
MAX_CHOICES = 256  # of one request: its prompts times n
MAX_EMBEDDED = 2048  # texts of one request
MAX_TOP_LOGPROBS = 20
MAX_ECHO = 2**25  # characters or token ids of its prompts that a response repeats
MAX_PROMPT_LOGPROBS = 2**22  # in one response, alternatives included
MAX_COUNTED = 2**18  # tokens of a prompt that is only counted, unless the context is longer
MAX_MESSAGE = 1000  # characters of an error's message
# A body up to this fraction of max_body is always read, so that large bodies that stall cannot shut everyone out.
SMALL_BODY = 1 / 128
# All bodies together may take this many times max_body. That bounds the memory of requests that await tokenising.
BODIES_AT_ONCE = 32


@dataclass(frozen=True)
class ServerSettings:
    name: str  # the model's id
    api_key: str | None = field(default=None, repr=False)
    tool_format: str | None = None  # None follows the chat template
    max_queue: int = 1024  # sequences, running or waiting
    max_body: int = 8 * 2**20  # bytes
    client_timeout: float = 30  # seconds that a client may take to send its headers, to send its body, or to read
    step_timeout: float = 300  # seconds that a step may go without progress before /health fails
    keep_alive: float = 5  # seconds between the keep-alives of a silent stream
    origins: frozenset[str] = frozenset()  # of the web pages that get CORS answers
    hosts: frozenset[str] = frozenset()  # the server's own names, besides loopback and the address that was called

    def __post_init__(self) -> None:
        if not (self.name and self.name.isprintable()):
            raise RequestError(f"the served name must be printable text, not {self.name!r:.60}. Give --served-name.")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise RequestError("the API key must be ASCII letters, digits and punctuation, and not empty.")
        for name in ("max_queue", "max_body", "client_timeout", "step_timeout", "keep_alive"):
            value = getattr(self, name)
            if not 0 < value < 2**63:
                raise RequestError(f"{name} must be above 0 and finite, not {value}.")
