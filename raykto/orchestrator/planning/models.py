"""Finds a model, pins it, and identifies its weights and its tokenizer by content."""

import json
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from raykto.orchestrator.data.cache import digest_of, key_of
from raykto.workers.config import Config
from raykto.workers.errors import UsageError
from raykto.workers.model.loading.spec import ModelSpec
from raykto.workers.prepare.template import PLAIN_TEMPLATE
from raykto.workers.storage import Location

_TOKENIZER_FILES = (
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "*.model", "*.tiktoken",
    "tekken.json", "chat_template.*", "additional_chat_templates/*", "*.py",
)  # fmt: skip
_CONFIG_FILES = ("config.json", "adapter_config.json", "*.py")
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


@dataclass(frozen=True)
class Snapshot:
    """A folder, or a Hub repository at one commit with its small files downloaded."""

    name: str
    folder: Path
    commit: str | None

    @classmethod
    def find(cls, name: str, revision: str | None) -> "Snapshot":
        if (folder := Path(name).expanduser()).is_dir():
            return cls(str(folder.resolve()), folder, None)
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise UsageError(f"There is no model folder {name}.")
        from huggingface_hub import snapshot_download

        try:
            folder = Path(
                snapshot_download(name, revision=revision, allow_patterns=[*_TOKENIZER_FILES, *_CONFIG_FILES])
            )
        except Exception as error:  # the client has a dozen kinds, and they all mean this
            raise UsageError(
                f"{name} is no folder, and the Hub does not give it: {str(error).splitlines()[0]}"
            ) from None
        return cls(name, folder, folder.name)

    def digest(self, *patterns: str) -> str:
        paths = sorted([*self.folder.glob("*"), *self.folder.glob("additional_chat_templates/*")])
        names = [str(path.relative_to(self.folder)) for path in paths if path.is_file()]
        names = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
        return key_of(names, digest_of(Location(str(self.folder / name)) for name in names))

    def has(self, *patterns: str) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in patterns)

    def weights_digest(self) -> str:
        """A commit is itself a hash of content, so weights on the Hub need not come to the driver."""
        if self.commit is None and not self.has(*_WEIGHT_FILES):
            raise UsageError(f"{self.name} holds no weights.")
        return self.commit or self.digest(*_CONFIG_FILES, *_WEIGHT_FILES)


@dataclass(frozen=True)
class Model:
    base: Snapshot
    adapter: Snapshot | None
    spec: ModelSpec

    @classmethod
    def find(cls, name: str, revision: str | None, trust_remote_code: bool) -> "Model":
        base, adapter = Snapshot.find(name, revision), None
        if base.has("adapter_config.json"):
            settings = json.loads((base.folder / "adapter_config.json").read_bytes())
            if settings.get("peft_type") != "LORA":
                raise UsageError(f"{name} is a {settings.get('peft_type')} adapter; only LoRA is supported.")
            adapter, base = base, Snapshot.find(settings["base_model_name_or_path"], settings.get("revision"))
        if not base.has("config.json"):
            raise UsageError(f"{base.name} has no config.json, so it is not a transformers model.")
        spec = ModelSpec(base.name, base.commit, trust_remote_code=trust_remote_code)
        return cls(
            base, adapter, replace(spec, adapter=adapter.name, adapter_revision=adapter.commit) if adapter else spec
        )

    @classmethod
    def policy(cls, config: Config) -> "Model":
        model = cls.find(config.model, config.model_revision, config.trust_remote_code)
        lora = config.lora
        if model.adapter:
            rank = json.loads((model.adapter.folder / "adapter_config.json").read_bytes())["r"]
            if lora.rank not in (None, rank) or lora.alpha or lora.targets:
                raise UsageError(f"{config.model} is an adapter of rank {rank}, and trains on as it is. Drop --lora.*.")
        elif not lora.rank and (lora.quantize or lora.merge or lora.alpha or lora.targets):
            raise UsageError("The --lora options need --lora.rank.")
        return replace(model, spec=replace(model.spec, quantize=lora.quantize))

    @cached_property
    def digest(self) -> str:
        return key_of([part.weights_digest() for part in (self.base, self.adapter) if part], self.spec.quantize)

    @property
    def tokenizer(self) -> Snapshot:
        return self.adapter if self.adapter and self.adapter.has("tokenizer_config.json") else self.base

    @cached_property
    def tokenizer_digest(self) -> str:
        if not self.tokenizer.has("tokenizer*", "vocab*", "*.model", "tekken.json"):
            raise UsageError(f"{self.tokenizer.name} holds no tokenizer.")
        family = json.loads((self.base.folder / "config.json").read_bytes()).get("model_type")
        return key_of(self.tokenizer.digest(*_TOKENIZER_FILES), family)


def tokenizer_libraries() -> list[str]:
    return [version("transformers"), version("tokenizers")]


def read_template(given: str | None) -> str | None:
    if given is None or "{{" in given or "{%" in given:
        return given
    if given == "plain":
        return PLAIN_TEMPLATE
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read --chat_template: {error}") from None
