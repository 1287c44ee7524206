"""Decides how prepared data will be scored and trained on, and refuses what cannot fit before anything is scored."""

from dataclasses import dataclass, replace

import numpy as np

from raykto.orchestrator.cluster.placement import Share
from raykto.orchestrator.data.dataset import Data
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.planning.resources import Resources
from raykto.orchestrator.planning.scoring import ScoringPlan
from raykto.orchestrator.planning.sweeps import TrialSpec
from raykto.workers.config import Config, Lora
from raykto.workers.errors import UsageError
from raykto.workers.model.loading.spec import Shape
from raykto.workers.model.sizing.memory import Fit, Footprint, choose_fit
from raykto.workers.plan import require_partners
from raykto.workers.prepare.tokenization import Tokenizer
from raykto.workers.records import Array
from raykto.workers.storage import LeaseToken
from raykto.workers.training.batches import Batches, longest_example
from raykto.workers.training.job import Job


@dataclass(frozen=True)
class Shapes:
    policy: Shape
    reference: Shape


def read_shapes(inputs: Inputs) -> Shapes:
    from raykto.workers.model.sizing.shape import read_shape

    config = inputs.request.config
    if config.mlflow.register_model and (config.lora.rank or inputs.model.adapter) and not config.lora.merge:
        raise UsageError("--mlflow.register_model needs whole weights: add --lora.merge.")
    policy = read_shape(inputs.model.spec, config.lora)
    return Shapes(policy, policy if inputs.reference is inputs.model else read_shape(inputs.reference.spec, Lora()))


@dataclass(frozen=True)
class Placement:
    share: Share  # of one trial
    side_by_side: int  # trials
    fit: Fit


@dataclass(frozen=True)
class JobPlan:
    inputs: Inputs
    data: Data
    resources: Resources
    footprint: Footprint
    placement: Placement
    sample_prompts: tuple[Array, ...]
    scoring: ScoringPlan | None  # of the reference

    def sequences_to_score(self) -> Array:
        """Those that some trial's steps or evaluations use."""
        train, held_out = self.data.train, self.data.held_out
        used = np.concatenate([Batches(len(train), trial.request.config).used() for trial in self.inputs.trials])
        slots = train.slots[np.unique(used)].ravel()
        return np.concatenate([slots, held_out.slots.ravel()]) if held_out else slots

    def job(self, trial: TrialSpec, data: Data, scores_identity: str, lease: LeaseToken | None) -> Job:
        """`data` is the plan's own, with its reference scores."""
        share = self.placement.share
        return Job(
            trial.request.config,
            trial.request.objective.fitted(data.train.desirable),
            self.inputs.model.spec,
            self.inputs.tokenizer,
            self.footprint.precision,
            self.placement.fit,
            data.store,
            data.train,
            data.held_out,
            trial.folder,
            scores_identity,
            self.sample_prompts,
            threads=max(1, share.cpus),
            gpu=bool(share.gpus),
            lease=lease,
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


def _place_trials(config: Config, data: Data, resources: Resources, footprint: Footprint, trials: int) -> Placement:
    """Run as many trials at a time as fit without being slowed by checkpointing."""
    longest = longest_example(data.train.slots[:, : data.train.trained])

    def place(side_by_side: int) -> Placement:
        share = resources.trainers(config, side_by_side)
        fit = choose_fit(footprint, config, share.count, share.memory, resources.gpu, longest)
        return Placement(share, side_by_side, fit)

    alone = place(1)
    most = min(trials, resources.devices() // (config.workers or 1))
    for side_by_side in range(most, 1, -1):
        try:
            placement = place(side_by_side)
        except UsageError:
            continue
        if replace(placement.fit, budget=alone.fit.budget) == alone.fit:
            return placement
    return alone


def _require_comparable(inputs: Inputs, data: Data) -> None:
    """Without an AUC trials are ranked by loss, whose scale beta and the class weights set."""
    objectives = {trial.request.objective for trial in inputs.trials}
    has_labels = data.held_out and inputs.request.objective.needs == "labels"
    if len(objectives) > 1 and data.held_out and has_labels and len(np.unique(data.held_out.desirable)) == 1:
        raise UsageError("The held-out data has one label, and comparing betas or weights takes both. Hold out more.")


def plan_job(inputs: Inputs, shapes: Shapes, data: Data, resources: Resources) -> JobPlan:
    config, objective = inputs.request.config, inputs.request.objective
    require_partners(data.train, objective)
    _require_comparable(inputs, data)
    precision = resources.precision(config)
    recomputes = shapes.policy.fits_cpu_kernels and precision == "fp32" and not (resources.gpu or config.compile)
    footprint = Footprint(shapes.policy, precision, inputs.model.spec.quantize, recomputes)
    placement = _place_trials(config, data, resources, footprint, len(inputs.trials))
    scoring = None
    if objective.needs_reference:
        frozen = Footprint(shapes.reference, precision, inputs.reference.spec.quantize)
        scoring = ScoringPlan(inputs.reference, frozen, resources, config)
        scoring.share(scoring.engines()[0])  # refuse now, while the output is still unclaimed
    return JobPlan(inputs, data, resources, footprint, placement, _sample_prompts(inputs, data), scoring)
