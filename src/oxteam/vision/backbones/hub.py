"""Files from the Hugging Face hub. What is in its cache is used without asking the network."""

import logging
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from oxteam.errors import UserError, in_brief

_LONGEST_WAIT_S = 30  # for the hub's first answer


class NotOnHub(UserError):
    """The hub answered that it has no such file, or none that this user may read."""


def cached(repository: str, names: Sequence[str]) -> Path | None:
    repository, _, revision = repository.partition("@")
    for name in names:
        if isinstance(
            found := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or None), str
        ):
            return Path(found)
    return None


def fetch(repository: str, names: Sequence[str]) -> Path:
    """The first of the files `names` that the repository has."""
    if found := cached(repository, names):
        return found
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    identifier, _, revision = repository.partition("@")
    for name in names:
        try:
            # Asked once first, because a download retries for a long time when there is no network.
            url = huggingface_hub.hf_hub_url(identifier, name, revision=revision or None)
            huggingface_hub.get_hf_file_metadata(url, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT_S))
            return Path(huggingface_hub.hf_hub_download(identifier, name, revision=revision or None))
        except Exception as error:  # its HTTP library, and so the kinds of error, differ between releases
            if getattr(getattr(error, "response", None), "status_code", None) not in (401, 403, 404):
                raise cannot_download(repository, error) from error
    raise NotOnHub(
        f"The Hugging Face hub has no {' or '.join(names)} for {repository} that you may read. Check the name; "
        "for a private or gated model, run `hf auth login`."
    )


def cannot_download(name: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot download pretrained weights for {name}: {in_brief(error)}. Connect to the internet, give --model "
        "the folder of a downloaded model, or train a timm model with --weights FILE or --no-pretrained."
    )
