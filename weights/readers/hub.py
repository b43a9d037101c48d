"""Fetching a model's files from the hub into its cache, and finding them there with no connection."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specloom.errors import CheckpointError


def download(name: str, revision: str | None, patterns: list[str], quiet: bool, nested: bool = False) -> Path:
    """Fetch the files that match, and return the commit's folder. Patterns reach into folders only with `nested`."""
    from huggingface_hub import snapshot_download

    ignored = None if nested else "*/*"
    with hub_errors(name), _progress_bars(hidden=quiet or not os.isatty(2)):
        return Path(str(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored)))


def download_or_cached(name: str, revision: str | None, patterns: list[str], nested: bool = False) -> Path:
    """Like `download`, but with no connection it returns the cached folder, which may lack some of the files."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return download(name, revision, patterns, quiet=True, nested=nested)
    except CheckpointError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError) and (folder := cached_snapshot(name, revision)):
            return folder
        raise


def commit_serving(name: str, revision: str | None, file: str) -> str | None:
    """The commit that a file comes from, as transformers finds it. `revision` if the file cannot be had.

    A mirror's summary of a model may name a commit whose files it cannot list.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with hub_errors(name), _progress_bars(hidden=True):
        try:
            return Path(str(hf_hub_download(name, file, revision=revision))).parent.name
        except EntryNotFoundError:
            return revision


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(str(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True)))
    except LocalEntryNotFoundError:
        return None


def listed_files(name: str, commit: str) -> set[str]:
    """The commit's files, as the last download recorded them. Empty if there is no record. This makes no request."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return {file.path for file in get_cached_repo_tree(name, revision=commit)}
    except CachedRepoTreeNotFoundError:
        return set()


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise CheckpointError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no such revision on the hub.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(
            f"{name} is neither a folder nor a model on the hub. If it is private, run `hf auth login`."
        ) from None
    except Exception as cause:  # the client's transport raises errors of many kinds
        reason = str(cause).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name} is not a folder, and cannot be fetched from the hub: {reason}\n"
            "Check the connection, or give a folder that holds the model."
        ) from cause


@contextmanager
def _progress_bars(hidden: bool) -> Iterator[None]:
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    hide = hidden and not are_progress_bars_disabled()
    try:
        if hide:
            disable_progress_bars()
        yield
    finally:
        if hide:
            enable_progress_bars()
