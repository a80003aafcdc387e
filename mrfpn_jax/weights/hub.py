"""Files from Hugging Face."""

from pathlib import Path

from mrfpn_jax.errors import UserError


def download(repository: str, file: str, advice: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the client raises its HTTP library's errors too
        raise UserError(
            f"Could not get {repository} from Hugging Face ({type(error).__name__}). {advice}"
        ) from error
