"""Where training leaves its checkpoints and models, and whether they are there. This needs no torch."""

import json

from raykto.workers.storage import Location

MANIFEST = "checkpoint.json"


def checkpoint_folder(output: Location, step: int) -> Location:
    return output / "checkpoints" / f"step-{step:08d}"


def has_checkpoint(output: Location, step: int) -> bool:
    """Whether its files are there. Workers check their content."""
    folder = checkpoint_folder(output, step)
    try:
        return json.loads((folder / MANIFEST).read())["files"].keys() <= folder.list().keys()
    except (FileNotFoundError, ValueError, KeyError):
        return False


def is_saved(model: Location) -> bool:
    """Whether a model's folder has its config, its tokenizer and all its weights."""
    names = model.list().keys()
    if "model.safetensors.index.json" in names:
        weights = set(json.loads((model / "model.safetensors.index.json").read())["weight_map"].values())
        return names >= {"config.json", "tokenizer_config.json", *weights}
    kinds = ({"config.json", "model.safetensors"}, {"adapter_config.json", "adapter_model.safetensors"})
    return "tokenizer_config.json" in names and any(names >= files for files in kinds)
