"""specloom eval"""

import json
import sys
from importlib.util import find_spec
from typing import Any

from typer import Context

from specloom.cli import options
from specloom.errors import RequestError, ResourceError

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}  # of the command, for the harness's flags


@options.loads_a_model
def evaluate(context: Context, model: options.ModelArgument, *, loading: dict[str, Any]) -> None:
    """Score a model with lm-evaluation-harness.

    Other flags, such as --tasks and --limit, go to `lm-eval run`.
    """
    if model.startswith("-"):
        raise RequestError("the model comes first, as in: specloom eval MODEL --tasks hellaswag")
    if find_spec("lm_eval") is None:
        raise ResourceError("specloom eval needs lm-evaluation-harness. Install the extra: specloom[eval].")
    from lm_eval.__main__ import cli_evaluate

    import specloom.tools.evaluate  # noqa: F401  (it registers the model)

    device = loading.pop("device")
    given = {name: value for name, value in loading.items() if value is not None}
    model_args = json.dumps({"pretrained": model} | given)
    own = sys.argv
    sys.argv = ["lm-eval", "run", "--model", "specloom", "--device", device, "--model_args", model_args]
    sys.argv += context.args
    try:
        cli_evaluate()
    except (ValueError, OSError) as error:  # an unknown task, or data that cannot be fetched
        raise RequestError(f"lm-evaluation-harness stopped: {error}") from error
    finally:
        sys.argv = own
