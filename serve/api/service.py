"""The life of one request to generate: read, check, prepare, run, answer."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any, TypeVar

from prometheus_client import generate_latest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specloom.engine.jobs import Generation
from specloom.engine.model import Model, engine_of, inputs_of
from specloom.engine.text.prompts import PromptTooLong
from specloom.errors import RequestError
from specloom.serve.api.answers import Answer, ChatAnswer, Prompt, TextAnswer
from specloom.serve.api.bodies import Bodies, parse
from specloom.serve.api.bridge import Bridge, Ticket
from specloom.serve.api.errors import ApiError, failure
from specloom.serve.api.metrics import Metrics
from specloom.serve.api.routes import CHAT, check_model, response_counter
from specloom.serve.api.schemas import ChatParameters, Parameters, TextParameters
from specloom.serve.api.vocabulary import Vocabulary
from specloom.serve.settings import MAX_CHOICES, MAX_ECHO, MAX_PROMPT_LOGPROBS, ServerSettings

_WORKERS = 4  # threads, so that one long prompt does not hold up the short ones
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]

_log = logging.getLogger("specloom.serve")

T = TypeVar("T")


class Service:
    """What the requests of one app share."""

    def __init__(self, model: Model, settings: ServerSettings) -> None:
        self.model = model
        self.settings = settings
        self.bridge = Bridge(engine_of(model), settings)
        self.metrics = Metrics(self.bridge)
        self.bodies = Bodies(settings)
        self.responses = response_counter(self.metrics.registry)
        self.card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "specloom"}
        self.card["max_model_len"] = inputs_of(model).context
        self.workers = ThreadPoolExecutor(_WORKERS, "specloom-request")
        self._defaults = inputs_of(model).options({"tool_format": settings.tool_format})
        self._vocabulary = Vocabulary(model.tokenizer)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.bridge.start()
        try:
            yield
        finally:
            self.bridge.close()
            self.workers.shutdown(wait=False, cancel_futures=True)

    def check(self) -> None:
        self.bridge.check()

    async def figures(self) -> bytes:
        return generate_latest(self.metrics.registry)

    async def generate(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        self.bridge.check(1)
        exchange = _Exchange(self, ChatParameters if route == CHAT else TextParameters)
        await self.bodies.attend(scope, receive, lambda body, held: exchange.serve(body, held, scope, receive, send))

    async def aside(self, work: Callable[..., T], *arguments: Any) -> T:
        """Whatever takes longer with a larger request stays off the event loop and off the step thread."""
        return await asyncio.get_running_loop().run_in_executor(self.workers, work, *arguments)

    def understand(self, kind: type[Parameters], body: bytearray) -> tuple[Parameters, int]:
        """The parameters, and the number of sequences that they ask for."""
        asked = kind.of(parse(body))
        check_model(self.settings, asked.model)
        choices = len(asked.prompts()) * (asked.n or 1)
        limit = min(MAX_CHOICES, self.settings.max_queue)
        if choices > limit:
            message = f"the prompts times n come to {choices:,}, but a request may have {limit:,}. Send several."
            raise ApiError(400, message, "n" if (asked.n or 1) > 1 else asked.prompt_name)
        if isinstance(asked, TextParameters) and asked.echo:
            _check_echo(sum(map(len, asked.prompt)) * (asked.n or 1), MAX_ECHO, "characters or token ids")
        return asked, choices

    def prepare(self, asked: Parameters) -> tuple[list[Generation], Answer]:
        try:
            options = self._defaults.updated(asked.options())
            requests = inputs_of(self.model).requests(asked.prompts(), options)
        except PromptTooLong as error:
            raise ApiError(400, str(error), asked.prompt_name, "context_length_exceeded") from None
        except RequestError as error:
            raise ApiError(400, str(error)) from None
        if options.prompt_logprobs is not None:
            tokens = sum(len(request.ids) for request in requests) * (asked.n or 1)
            _check_echo(tokens * (1 + options.prompt_logprobs), MAX_PROMPT_LOGPROBS, "log-probabilities")
        choices = [options.model_copy(update={"seed": seed}) for seed in asked.seeds()]
        jobs = [inputs_of(self.model).job(request, choice) for request in requests for choice in choices]
        prompts = [Prompt(given, request.ids) for given, request in zip(asked.prompts(), requests, strict=True)]
        if isinstance(asked, TextParameters):
            return jobs, TextAnswer(self.settings.name, asked, prompts, self._vocabulary)
        return jobs, ChatAnswer(self.settings.name, asked, prompts, self._vocabulary)


def _check_echo(count: int, limit: int, unit: str) -> None:
    if count > limit:
        message = f"echo would return {count:,} {unit} of the prompts, but a response may have {limit:,}. Send several."
        raise ApiError(400, message, "echo")


class _Exchange:
    def __init__(self, service: Service, kind: type[Parameters]) -> None:
        self._service = service
        self._kind = kind

    async def serve(self, body: bytearray, holding: ExitStack, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        bridge = self._service.bridge
        arrived = time.monotonic()
        with bridge.reserving(1):
            asked, choices = await service.aside(service.understand, self._kind, body)
            with bridge.reserving(choices - 1):
                jobs, answer = await service.aside(service.prepare, asked)
                holding.close()
                ticket = Ticket(jobs, bool(asked.stream))
                with bridge.running(ticket), self._recorded(ticket, answer, arrived):
                    if asked.stream:
                        return await self._stream(ticket, answer, send)
                    await ticket.changed.wait()
                    if ticket.error:
                        return await ticket.error.response()(scope, receive, send)
                    whole = await service.aside(answer.whole, bridge.take(ticket))
                    return await Response(whole, media_type="application/json")(scope, receive, send)

    async def _stream(self, ticket: Ticket, answer: Answer, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(answer.opening())
        interval = self._service.settings.keep_alive
        written = time.monotonic()
        ticking = asyncio.create_task(_tick(ticket.changed, interval / 4))
        try:
            while True:
                await ticket.changed.wait()
                ticket.changed.clear()
                ended = ticket.ended
                pieces = self._service.bridge.take(ticket)
                if any(new[0].prompt_logprobs for new in pieces.values()):
                    events = await self._service.aside(answer.events, pieces)
                else:
                    events = answer.events(pieces)
                if ended:
                    break
                if events or time.monotonic() - written >= interval * 3 / 4:
                    await write(events or ": keep-alive\n\n")
                    written = time.monotonic()
        except Exception as error:  # it is too late for a status
            _log.exception("A request failed.")
            events = ""
            ticket.error = failure(error)
        finally:
            ticking.cancel()
        last = ticket.error.event() if ticket.error else answer.closing()
        await write(f"{events}{last}data: [DONE]\n\n", more=False)

    @contextmanager
    def _recorded(self, ticket: Ticket, answer: Answer, arrived: float) -> Iterator[None]:
        outcome = "failed"
        try:
            yield
            outcome = "failed" if ticket.error else "completed"
        except asyncio.CancelledError:
            outcome = "disconnected"
            raise
        finally:
            counts = answer.prompt_tokens, answer.cached_tokens, max(answer.lengths)
            self._service.metrics.record(outcome, arrived, ticket.first_token, *counts)


async def _tick(event: asyncio.Event, seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        event.set()
