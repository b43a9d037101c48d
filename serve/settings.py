"""What a server is told, and the limits that it keeps."""

import re
from dataclasses import dataclass, field

from specloom.errors import RequestError

KEY_VARIABLE = "SPECLOOM_API_KEY"
MAX_REPLICAS = 256
MAX_DEPTH = 64  # of a body's arrays and objects
MAX_VALUES = 250_000  # of a body's keys and values, but for a prompt's token ids
MAX_N = 128
MAX_CHOICES = 256  # of one request: its prompts times n
MAX_TOP_LOGPROBS = 20
MAX_ECHO = 2**25  # characters or token ids of its prompts that a response repeats
MAX_PROMPT_LOGPROBS = 2**22  # in one response, alternatives included
MAX_MESSAGE = 1000  # characters of an error's message
SMALL_BODY = 1 / 128  # of the largest size. These are always read, so that large ones that stall shut no one out
BODIES_AT_ONCE = 32  # of the largest size, which bounds the memory of requests that are not yet tokens


@dataclass(frozen=True)
class ServerSettings:
    name: str  # the model's id
    api_key: str | None = field(default=None, repr=False)
    tool_format: str | None = None  # None follows the spec
    max_queue: int = 1024  # sequences, running or waiting
    max_body: int = 8 * 2**20  # bytes
    client_timeout: float = 30  # seconds to send the headers, then the body; and to go without reading
    keep_alive: float = 5  # seconds between the comments of a silent stream
    origins: frozenset[str] = frozenset()  # of the web pages that get CORS answers
    hosts: frozenset[str] = frozenset()  # its own names, besides loopback's and the address that a request came to

    def __post_init__(self) -> None:
        if not (self.name and self.name.isprintable()):
            raise RequestError(f"the served name must be printable text, not {self.name!r:.60}. Give --served-name.")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise RequestError("the API key must be ASCII letters, digits and punctuation, and not empty.")
        for name in ("max_queue", "max_body", "client_timeout", "keep_alive"):
            if not 0 < (value := getattr(self, name)) < 2**63:
                raise RequestError(f"{name} must be above 0 and finite, not {value}.")
