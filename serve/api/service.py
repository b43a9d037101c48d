"""The life of one request with a body: read, check, prepare, run, answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any, TypeVar

from prometheus_client import generate_latest
from starlette.types import Receive, Scope, Send

from specloom.engine.embed.pooling import Pooling
from specloom.engine.jobs import Generation
from specloom.engine.model import Model, engine_of, inputs_of
from specloom.engine.sampling.sampler import SamplingOptions
from specloom.engine.text.prompts import PromptTooLong, refuse_far_too_long
from specloom.errors import CheckpointError, ConfigError, RequestError
from specloom.serve.api.answer import Answer, Served
from specloom.serve.api.bodies import Bodies, parse
from specloom.serve.api.bridge import Bridge, Ticket
from specloom.serve.api.catalog import PARAMETERS
from specloom.serve.api.completions.answers import ChatAnswer, TextAnswer
from specloom.serve.api.completions.parameters import ChatParameters, TextParameters
from specloom.serve.api.completions.tokenizing import TokenizeParameters
from specloom.serve.api.embeddings import EmbeddingParameters
from specloom.serve.api.errors import ApiError, ContextOverflow, encode
from specloom.serve.api.exchange import Exchange
from specloom.serve.api.messages.answer import MessagesAnswer
from specloom.serve.api.messages.parameters import MessagesParameters
from specloom.serve.api.metrics import Metrics
from specloom.serve.api.parameters import Parameters
from specloom.serve.api.query import Query
from specloom.serve.api.responses.answer import ResponsesAnswer
from specloom.serve.api.responses.parameters import ResponsesParameters
from specloom.serve.api.routes import check_model, model_card, response_counter
from specloom.serve.api.vocabulary import Vocabulary
from specloom.serve.settings import MAX_CHOICES, MAX_COUNTED, MAX_ECHO, MAX_PROMPT_LOGPROBS, ServerSettings

_WORKERS = 4  # threads, so that one long prompt does not hold up the short ones
_EMBEDDED_AT_ONCE = 256  # texts of one request, so that other requests get their turns between

# The other routes only count tokens.
_ANSWERS: dict[type[Parameters], Callable[..., Answer]] = {
    ChatParameters: ChatAnswer,
    TextParameters: TextAnswer,
    MessagesParameters: MessagesAnswer,
    ResponsesParameters: ResponsesAnswer,
}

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
        self.workers = ThreadPoolExecutor(_WORKERS, "specloom-request")
        self._inputs = inputs_of(model)
        self._defaults = {"tool_format": settings.tool_format}
        self._inputs.options(self._defaults)  # a bad one is refused now
        self._served = Served(settings.name, self._inputs.context, Vocabulary(model.tokenizer))
        self.card = model_card(settings.name, self._inputs.context)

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
        exchange = Exchange(self.bridge, self.aside, scope, receive, send)
        await self.bodies.attend(scope, receive, lambda body, held: self._serve(route, body, held, exchange))

    async def aside(self, work: Callable[..., T], *arguments: Any) -> T:
        """Whatever takes longer with a larger request stays off the event loop and off the step thread."""
        return await asyncio.get_running_loop().run_in_executor(self.workers, work, *arguments)

    async def _serve(self, route: str, body: bytearray, holding: ExitStack, exchange: Exchange) -> None:
        arrived = time.monotonic()
        with self.bridge.reserving(1):
            if PARAMETERS[route] is EmbeddingParameters:
                return await self._embed(body, exchange)
            asked, query = await self.aside(self.understand, PARAMETERS[route], body)
            if type(asked) not in _ANSWERS:
                return await exchange.send_json(await self.aside(self.count, asked, query))
            with self.bridge.reserving(query.choices - 1):
                jobs, answer = await self.aside(self.prepare, asked, query)
                holding.close()
                ticket = Ticket(jobs, query.stream)
                with self.bridge.running(ticket), self._recorded(ticket, answer, arrived):
                    if query.stream:
                        return await exchange.send_stream(ticket, answer, self.settings.keep_alive)
                    return await exchange.send_whole(ticket, answer)

    async def _embed(self, body: bytearray, exchange: Exchange) -> None:
        asked, jobs, cut = await self.aside(self._prepare_embedding, body)
        for first in range(0, len(jobs), _EMBEDDED_AT_ONCE):
            ticket = Ticket(jobs[first : first + _EMBEDDED_AT_ONCE], streamed=False)
            with self.bridge.running(ticket):
                await ticket.changed.wait()
            if ticket.error:
                raise ticket.error

        def answer() -> str:
            vectors = self._inputs.embedder.vectors(jobs, asked.dimensions).numpy()
            return asked.answer(self.settings.name, vectors, sum(len(job.sequence.tokens) for job in jobs), cut)

        await exchange.send_json(await self.aside(answer))

    def _prepare_embedding(self, body: bytearray) -> tuple[EmbeddingParameters, list[Pooling], list[int]]:
        asked = EmbeddingParameters.of(parse(body))
        check_model(self.settings, asked.model)
        with _as_api_errors(asked, self._inputs.context):
            self._inputs.embedder.check_dimensions(asked.dimensions)
            return asked, *self._inputs.embedder.jobs(asked.texts(), asked.prompt, asked.input_type)

    def understand(self, kind: type[Parameters], body: bytearray) -> tuple[Parameters, Query]:
        asked = kind.of(parse(body))
        check_model(self.settings, asked.model)
        query = asked.query()
        limit = min(MAX_CHOICES, self.settings.max_queue)
        if query.choices > limit:
            message = f"the prompts times n come to {query.choices:,}, but a request may have {limit:,}. Send several."
            raise ApiError(400, message, "n" if query.n > 1 else asked.prompt_name)
        if query.echo:
            _check_echo(sum(map(len, query.prompts)) * query.n, MAX_ECHO, "characters or token ids")
        return asked, query

    def prepare(self, asked: Parameters, query: Query) -> tuple[list[Generation], Answer]:
        with _as_api_errors(asked, self._inputs.context):
            options = self._inputs.options(self._defaults | query.options)
            requests = self._inputs.requests(query.prompts, options)
            prompts = [request.ids for request in requests]
            if options.prompt_logprobs is not None:
                scores = sum(map(len, prompts)) * query.n * (1 + options.prompt_logprobs)
                _check_echo(scores, MAX_PROMPT_LOGPROBS, "log-probabilities")
            choices = [options.model_copy(update={"seed": seed}) for seed in query.seeds()]
            jobs = [self._inputs.job(request, choice) for request in requests for choice in choices]
        return jobs, _ANSWERS[type(asked)](self._served, asked, query, prompts)

    def count(self, asked: Parameters, query: Query) -> str:
        """A prompt need not fit the context, since a client counts in order to find that out."""
        (prompt,) = query.prompts
        tokenizer = self.model.tokenizer
        if tokenizer is None:
            raise ApiError(400, "this model has no tokenizer.")
        longest = max(self._inputs.context, MAX_COUNTED)
        with _as_api_errors(asked, self._inputs.context):
            if isinstance(asked, TokenizeParameters) and isinstance(prompt, str):
                refuse_far_too_long(prompt, tokenizer, longest)
                ids = tokenizer.encode(prompt, add_special_tokens=asked.adds_special_tokens, verbose=False)
            else:
                ids = self._inputs.tokens(prompt, self._inputs.options(self._defaults | query.options), longest)
        if not isinstance(asked, TokenizeParameters):
            return encode({"input_tokens": len(ids)})
        texts = [self._served.vocabulary.text(token) for token in ids] if asked.return_token_strs else None
        return encode({"count": len(ids), "max_model_len": self._inputs.context, "tokens": ids, "token_strs": texts})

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
            self.metrics.record(outcome, arrived, ticket.first_token, *counts)


@contextmanager
def _as_api_errors(asked: Parameters, context: int) -> Iterator[None]:
    try:
        yield
    except PromptTooLong as error:
        raise ContextOverflow(str(error), asked.prompt_name, error.tokens, context) from None
    except (CheckpointError, ConfigError) as error:  # of a part that loads at its first use
        raise ApiError(400, str(error)) from None
    except RequestError as error:
        place = str(error).partition(":")[0]  # the engine begins with the option at fault
        option = place.partition(".")[0]
        is_parameter = option in SamplingOptions.model_fields and option in type(asked).model_fields
        raise ApiError(400, str(error), option if is_parameter else None) from None


def _check_echo(count: int, limit: int, unit: str) -> None:
    if count > limit:
        message = f"echo would return {count:,} {unit} of the prompts, but a response may have {limit:,}. Send several."
        raise ApiError(400, message, "echo")
