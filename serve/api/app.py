"""The ASGI app of one engine."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI

from specloom.engine.loader import load
from specloom.engine.model import Model
from specloom.engine.sampling.sampler import SamplingOptions
from specloom.serve.api.routes import routed
from specloom.serve.api.service import Service
from specloom.serve.settings import ServerSettings
from specloom.tools.warming import warm_up


def create_app(model: Model, settings: ServerSettings) -> FastAPI:
    """Its lifespan runs once. At its end, the requests that are still open fail."""
    service = Service(model, settings)
    app = routed(service)
    app.state.service = service
    app.state.bridge = service.bridge
    return app


@contextmanager
def loaded_app(source: str, loading: Mapping[str, Any], settings: ServerSettings) -> Iterator[FastAPI]:
    SamplingOptions().updated({"tool_format": settings.tool_format})  # a bad option need not wait for the weights
    with load(source, **loading) as model:
        if model.tokenizer is None:
            logging.getLogger("specloom.serve").warning("%s has no tokenizer: it takes ids, and gives no text.", source)
        warm_up(model)
        yield create_app(model, settings)
