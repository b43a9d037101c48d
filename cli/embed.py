"""specloom embed"""

import json as json_text
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from specloom.cli import options
from specloom.cli.chat_input import piped_messages
from specloom.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor


@options.loads_a_model
def embed(
    model: options.ModelArgument,
    texts: Annotated[
        list[str] | None,
        Argument(metavar="TEXT", help="Give the texts. With none, or with -, each line of standard input is one."),
    ] = None,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Put this before each text.")] = None,
    prompt_name: Annotated[
        str | None, Option(metavar="NAME", help="Put one of the checkpoint's own prompts there, such as query.")
    ] = None,
    dimensions: Annotated[int | None, Option(metavar="N", min=1, help="Keep the first N values of each.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write the vectors to this new .npy file.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print one JSON list of all the vectors.")] = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Turn texts into vectors.

    Each vector is printed on a line of its own, as a JSON list.
    """
    from specloom.engine.loader import prepare
    from specloom.engine.model import engine_of, inputs_of

    if output and (os.path.lexists(output) or not os.access(output.parent, os.W_OK)):
        raise RequestError(f"{output} cannot be written. Give --output a new file in a folder that exists.")
    if not texts or texts == ["-"]:
        texts = list(piped_messages())
    if not texts:
        raise RequestError("there is no text to embed.")
    loaded, read_weights = prepare(model, **loading)
    embedder = inputs_of(loaded).embedder
    embedder.check_dimensions(dimensions)
    jobs, _ = embedder.jobs(texts, prompt, prompt_name)
    read_weights()
    engine_of(loaded).run(jobs)
    vectors = embedder.vectors(jobs, dimensions)
    if output:
        _save(vectors, output)
    elif json:
        print(json_text.dumps(vectors.tolist()))
    else:
        for vector in vectors:
            print(json_text.dumps(vector.tolist()))


def _save(vectors: "Tensor", path: Path) -> None:
    import numpy as np

    try:
        with TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
            np.save(partial := Path(folder, "vectors.npy"), vectors.numpy())
            partial.rename(path)
    except OSError as error:
        raise RequestError(f"{path} cannot be written: {error.strerror}.") from None
