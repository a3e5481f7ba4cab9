"""Turn what the user named into a local folder, downloading from the Hugging Face hub if need be."""

from pathlib import Path

from candelabra.errors import CandelabraError
from candelabra.files import read_json

SMALL_FILES = ["*.json", "*.jinja"]


def local_folder(path: str) -> Path:
    folder = Path(path).expanduser().absolute()
    if folder.is_file():
        raise CandelabraError(
            f"{folder} is a file; give the folder that holds config.json and the safetensors"
        )
    if not folder.is_dir():
        raise CandelabraError(f"the folder {folder} does not exist")
    if not (folder / "config.json").is_file():
        raise CandelabraError(f"the folder {folder} holds no config.json")
    return folder


def is_hub_name(model: str) -> bool:
    return model.count("/") <= 1 and not model.startswith(("/", ".", "~")) and not Path(model).exists()


def download(name: str, weights: bool = True) -> Path:
    """The model's folder in the hub's cache. Of the weights, only those that its index names are fetched."""
    folder = _snapshot(name, SMALL_FILES)
    if weights:
        index = folder / "model.safetensors.index.json"
        shards = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"*.safetensors"}
        folder = _snapshot(name, sorted(shards))
    return local_folder(str(folder))


def _snapshot(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and a local folder does without

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        raise CandelabraError(f"{name} is gated: accept its terms on the hub, then set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CandelabraError(f"{name} is neither a folder nor a model that the hub shows you") from None
    except Exception as error:  # the HTTP client's errors differ between releases of huggingface_hub
        raise CandelabraError(f"cannot download {name}: {error}") from None
