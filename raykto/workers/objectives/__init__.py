"""Objectives: pure functions of log-probs. They import no torch, so that options parse at once."""

from raykto.workers.objectives.base import Objective
from raykto.workers.objectives.dpo import DPO
from raykto.workers.objectives.kto import KTO
from raykto.workers.objectives.sft import SFT
from raykto.workers.objectives.tpo import TPO

OBJECTIVES: dict[str, type[Objective]] = {objective.name: objective for objective in (KTO, DPO, TPO, SFT)}
