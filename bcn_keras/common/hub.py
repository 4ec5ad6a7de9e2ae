"""Downloads from Hugging Face's hub, and says in plain words why one has failed."""

from collections.abc import Iterator
from pathlib import Path

from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.files import NO_ROOM
from bcn_keras.common.runtime import set_environment

HUB = "hf://"


def download(handle: str, name: str, max_gigabytes: float) -> Path:
    """Returns one file of the repository `hf://owner/name`, or of `hf://owner/name@revision`.

    Without the hub, a copy that was downloaded before serves.

    Raises:
        UserError: If it cannot be had, or is larger than the limit.
    """
    set_environment()
    import huggingface_hub

    repository, _, revision = handle.removeprefix(HUB).rstrip("/").partition("@")
    try:
        url = huggingface_hub.hf_hub_url(repository, name, revision=revision or None)
        size = huggingface_hub.get_hf_file_metadata(url).size or 0
    except Exception as error:  # Hubs and networks each fail in their own ways.
        kept = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or None)
        if isinstance(kept, str) and http_status(error) != 404:
            return Path(kept)
        raise _download_error(handle, name, error) from None
    if size > max_gigabytes * 1e9:
        raise UserError(f"{handle} is over the limit of {max_gigabytes:g} GB.")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:
        raise _download_error(handle, name, error) from None


def http_status(error: BaseException) -> int | None:
    """Returns the status of the first HTTP response among an error's causes, if there is one."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def explain_failure(error: Exception) -> str:
    """Returns the cause of a failed download and its mend, with no full stop at the end."""
    from huggingface_hub import errors

    causes = list(_causes(error))
    status = http_status(error)

    def is_caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if any(getattr(cause, "errno", None) in NO_ROOM for cause in causes):
        return "the disk is full. Free some room, or set HF_HOME to a folder on another disk"
    if is_caused_by(errors.GatedRepoError):
        return "the model is gated. Accept its terms on its page, and run `hf auth login`"
    if is_caused_by(errors.OfflineModeIsEnabled) or _is_offline_by_choice(error):
        return "HF_HUB_OFFLINE is set, and it has not been downloaded yet. Unset that once"
    if status == 401:
        # The hub answers so for a name that does not exist too, unless one is logged in.
        return (
            "the hub wants a valid token for it (401). Run `hf auth login`, and unset any old "
            "HF_TOKEN. If that does not help, there is no such model"
        )
    if status == 403:
        return "access is forbidden (403). Check your token's rights, and any proxy or firewall"
    if status == 404:
        return "there is no such model, or it is private. Check the spelling"
    if status == 429:
        return "the hub has had too many requests (429). Wait some minutes, or run `hf auth login`"
    if status and status >= 500:
        return f"the hub has a fault ({status}). Try again later"
    is_cut_off = any("Connect" in type(cause).__name__ for cause in causes)
    if is_cut_off or is_caused_by(errors.LocalEntryNotFoundError, TimeoutError):
        return "the hub cannot be reached. Check the network"
    return first_line(error)


def _is_offline_by_choice(error: Exception) -> bool:
    from huggingface_hub import constants, errors

    return constants.HF_HUB_OFFLINE and isinstance(error, errors.LocalEntryNotFoundError)


def _download_error(handle: str, name: str, error: Exception) -> UserError:
    from huggingface_hub import errors

    if isinstance(error, errors.EntryNotFoundError) and http_status(error) == 404:
        return UserError(f"{handle} holds no {name}, the file that `export --format=run` writes.")
    return UserError(f"{handle} cannot be downloaded: {explain_failure(error)}.")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error, and then each one in the chain that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__
