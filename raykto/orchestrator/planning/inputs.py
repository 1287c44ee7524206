"""What a job starts from, found and checked before any work."""

import os
from dataclasses import dataclass, replace
from functools import cached_property

from raykto.orchestrator.data.cache import Cache, key_of
from raykto.orchestrator.data.reading import Reader
from raykto.orchestrator.data.sources import Source, find_sources
from raykto.orchestrator.places import RAY_WORKING_DIR, data_home, default_cache
from raykto.orchestrator.planning.models import Model, read_template, tokenizer_libraries
from raykto.orchestrator.planning.sweeps import TrialSpec, trials_of
from raykto.orchestrator.request import Request
from raykto.workers.errors import UsageError
from raykto.workers.model.loading.config import context_length, load_config
from raykto.workers.prepare.tokenization import TokenizerSpec
from raykto.workers.storage import Location


def _refuse_temporary(option: str, place: str) -> None:
    if RAY_WORKING_DIR in str(Location.parse(place)):
        raise UsageError(
            f"{option} {place} would lie in Ray's temporary copy of --working-dir, which Ray deletes. "
            "Give an absolute path or a URI."
        )


@dataclass(frozen=True)
class Inputs:
    request: Request  # with max_length and learning_rate settled
    model: Model
    reference: Model
    tokenizer: TokenizerSpec
    sources: list[Source]

    @classmethod
    def find(cls, request: Request) -> "Inputs":
        config = request.config
        tracking = config.mlflow.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI", "")
        database = tracking.removeprefix("sqlite:///") if tracking.startswith("sqlite:///") else None
        for option, place in (("--output", config.output), ("--cache", config.cache), ("The MLflow store", database)):
            if place:
                _refuse_temporary(option, place)
        sources, model = find_sources(config), Model.policy(config)
        reference = model
        if config.reference.model and request.objective.needs_reference:
            reference = Model.find(config.reference.model, None, config.trust_remote_code)
        settings = [load_config(each.spec) for each in {each.spec: each for each in (model, reference)}.values()]
        contexts = [length - 1 for each in settings if (length := context_length(each))]
        rate = request.objective.default_learning_rate * (10 if config.lora.rank or model.adapter else 1)
        request = request.changed(
            max_length=min([config.max_length, *contexts]),
            learning_rate=float(f"{rate:.3g}") if config.learning_rate is None else config.learning_rate,
        )
        tokenizer = TokenizerSpec(
            model.tokenizer.name,
            model.tokenizer.commit,
            config.trust_remote_code,
            read_template(config.chat_template),
            config.template_args,
            config.plain_text,
            request.objective.scored_turns,
            settings[0].get_text_config().vocab_size,
        )
        if reference is not model:
            _require_same_tokens(tokenizer, reference)
        return cls(request, model, reference, tokenizer, sources)

    @property
    def cache(self) -> Cache:
        return Cache.at(self.request.config.cache or default_cache())

    @property
    def reader(self) -> Reader:
        return Reader(self.request.config, self.request.objective.needs)

    @cached_property
    def trials(self) -> list[TrialSpec]:
        return trials_of(self.request, self.output)

    @property
    def tokenizer_key(self) -> str:
        how = vars(replace(self.tokenizer, name="", revision=None, trust_remote_code=False))
        return key_of(self.model.tokenizer_digest, how, tokenizer_libraries())

    @cached_property
    def contents(self) -> dict[str, str]:
        """The files that decide the result, by content."""
        return {
            "model": self.model.digest,
            "tokenizer": self.model.tokenizer_digest,
            "chat_template": key_of(self.tokenizer.chat_template),
            "reference.model": self.reference.digest,
            "data": key_of(*(source.digest for source in self.sources if not source.held_out)),
            "eval_data": key_of(*(source.digest for source in self.sources if source.held_out)),
        }

    @property
    def output(self) -> Location:
        """By default named after the run's content, so that the same command finds it again."""
        name = f"{self.request.objective.name}-{key_of(self.contents, self.request.settings())[:10]}"
        return Location.parse(self.request.config.output or str(data_home() / "runs" / name))


def _require_same_tokens(policy: TokenizerSpec, reference: Model) -> None:
    theirs = replace(policy, name=reference.tokenizer.name, revision=reference.tokenizer.commit)
    if policy.load().get_vocab() != theirs.load().get_vocab():
        raise UsageError(f"The tokenizer of --reference.model {reference.tokenizer.name} differs from the policy's.")
