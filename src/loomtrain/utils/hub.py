"""Files of a model, from a folder or from the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from loomtrain.errors import UserError
from loomtrain.utils.files import cached


def model_file(source: str, name: str) -> Path | None:
    """The file, or None where the model has none of that name. What the Hub's cache holds is not asked for again."""
    if Path(source).is_dir():
        path = Path(source) / name
        return path if path.is_file() else None

    import huggingface_hub as hub

    def list_files(folder: Path) -> None:
        names = [file.rfilename for file in hub.model_info(source).siblings or ()]
        (folder / "files.json").write_text(json.dumps(names))

    try:
        if isinstance(known := hub.try_to_load_from_cache(source, name), str):
            return Path(known)
        if hub.is_offline_mode() and name != "config.json":
            return None
        listed = json.loads((cached("hub", source, list_files) / "files.json").read_bytes())
        return Path(hub.hf_hub_download(source, name)) if name in listed else None
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{source} is not a folder, and the Hub did not give its {name} ({reason}). "
            "Check the name; a gated model needs `hf auth login`."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON ({error}). Name a model's config.json.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no JSON object. Name a model's config.json.")
    return content


def weight_files(source: str) -> list[Path]:
    if single := model_file(source, "model.safetensors"):
        return [single]
    index = model_file(source, "model.safetensors.index.json")
    if index is None:
        raise UserError(
            f"model.pretrained={source} has no safetensors weights. Save it again with transformers' "
            "save_pretrained, or start from random weights with model.model_config."
        )
    files = {name: model_file(source, name) for name in sorted(set(read_json(index)["weight_map"].values()))}
    if missing := [name for name, path in files.items() if path is None]:
        raise UserError(f"model.pretrained={source} lacks {missing[0]}, which its index names. Copy it again.")
    return [path for path in files.values() if path]
