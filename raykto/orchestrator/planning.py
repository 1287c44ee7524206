"""Decides how prepared data will be scored and trained on, and refuses what cannot fit before anything is scored."""

from dataclasses import dataclass, replace

import numpy as np

from raykto.orchestrator.data import Data
from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.job_config import Request
from raykto.orchestrator.resources import Resources, Share
from raykto.orchestrator.stages.reference import Reference
from raykto.workers.errors import UsageError
from raykto.workers.model.loading.spec import Shape
from raykto.workers.model.sizing.memory import Fit, Footprint, choose_fit
from raykto.workers.plan import require_partners
from raykto.workers.prepare.tokenization import Tokenizer
from raykto.workers.records import Array
from raykto.workers.storage import Location
from raykto.workers.training.batches import Batches, longest_example
from raykto.workers.training.job import Job


def read_shapes(inputs: Inputs) -> tuple[Shape, Shape]:
    """Of the policy and of the reference."""
    from raykto.workers.config import Lora
    from raykto.workers.model.sizing.shape import read_shape

    config = inputs.request.config
    if config.mlflow.register_model and (config.lora.rank or inputs.model.adapter) and not config.lora.merge:
        raise UsageError("--mlflow.register_model needs whole weights: add --lora.merge.")
    policy = read_shape(inputs.model.spec, config.lora)
    return policy, policy if inputs.reference is inputs.model else read_shape(inputs.reference.spec, Lora())


@dataclass(frozen=True)
class Arrangement:
    inputs: Inputs
    footprint: Footprint
    share: Share  # of one trial
    side_by_side: int
    fit: Fit
    reference: Reference | None
    sample_prompts: tuple[Array, ...]

    def job(self, request: Request, output: Location, data: Data, scores_identity: str) -> Job:
        return Job(
            request.config,
            request.objective.fitted(data.train.desirable),
            self.inputs.model.spec,
            self.inputs.tokenizer,
            self.footprint.precision,
            self.fit,
            data.store,
            data.train,
            data.held_out,
            output,
            scores_identity,
            self.sample_prompts,
            threads=max(1, self.share.cpus),
            gpu=bool(self.share.gpus),
        )


def _sample_prompts(inputs: Inputs, data: Data) -> tuple[Array, ...]:
    config = inputs.request.config
    if config.sample_prompts:
        tokenizer = Tokenizer(inputs.tokenizer)
        return tuple(tokenizer.prompt_ids(prompt)[1 - config.max_length :] for prompt in config.sample_prompts)
    if not data.held_out:
        return ()
    slots = data.held_out.slots[:, 0]
    rows = slots["prompt_row"][np.unique(slots["prompt_hash"], return_index=True)[1][: config.samples]]
    return tuple(data.store.row(row).prompt for row in rows)


def _place_trials(
    inputs: Inputs, data: Data, resources: Resources, footprint: Footprint, trials: int
) -> tuple[Share, int, Fit]:
    """Run as many trials at a time as fit without being slowed by checkpointing."""
    config, longest = inputs.request.config, longest_example(data.train.slots[:, : data.train.trained])

    def place(side_by_side: int) -> tuple[Share, int, Fit]:
        share = resources.trainers(config, side_by_side)
        return share, side_by_side, choose_fit(footprint, config, share.count, share.memory, resources.gpu, longest)

    alone = place(1)
    for side_by_side in range(min(trials, resources.devices() // (config.workers or 1)), 1, -1):
        try:
            if (placed := place(side_by_side))[2] == replace(alone[2], budget=placed[2].budget):
                return placed
        except UsageError:
            continue
    return alone


def _require_comparable(data: Data, trials: list[Request]) -> None:
    """Without an AUC trials are ranked by loss, whose scale beta and the class weights set."""
    labels = data.held_out.desirable if data.held_out and trials[0].objective.needs == "labels" else None
    if labels is not None and len({trial.objective for trial in trials}) > 1 and labels.all() == labels.any():
        raise UsageError("The held-out data has one label, and comparing betas or weights takes both. Hold out more.")


def arrange(
    inputs: Inputs, shapes: tuple[Shape, Shape], data: Data, resources: Resources, trials: list[Request]
) -> Arrangement:
    request = inputs.request
    require_partners(data.train, request.objective)
    _require_comparable(data, trials)
    precision = resources.precision(request.config)
    recomputes = shapes[0].fits_cpu_kernels and precision == "fp32" and not (resources.gpu or request.config.compile)
    footprint = Footprint(shapes[0], precision, inputs.model.spec.quantize, recomputes)
    share, side_by_side, fit = _place_trials(inputs, data, resources, footprint, len(trials))
    reference = None
    if request.objective.needs_reference:
        used = np.unique(np.concatenate([Batches(len(data.train), trial.config).used() for trial in trials]))
        reference = Reference(
            inputs, data, used, resources, Footprint(shapes[1], precision, inputs.reference.spec.quantize)
        )
    return Arrangement(inputs, footprint, share, side_by_side, fit, reference, _sample_prompts(inputs, data))
