"""Which engines may score a model, and on which devices."""

import math
from dataclasses import dataclass

from raykto.orchestrator.cluster.placement import Share
from raykto.orchestrator.data.cache import key_of
from raykto.orchestrator.planning.models import Model
from raykto.orchestrator.planning.resources import Resources
from raykto.workers.config import Config
from raykto.workers.errors import UsageError
from raykto.workers.model.sizing.memory import GB, USABLE, Footprint
from raykto.workers.reference.scorer import Engine, ScorerSpec

WEIGHT_SHARE = 0.7  # of a GPU under vLLM; the rest is for logits and keys


@dataclass(frozen=True)
class ScoringPlan:
    model: Model
    footprint: Footprint
    resources: Resources
    config: Config

    @property
    def memory(self) -> float:
        return self.footprint.scoring(self.config.max_length)

    @property
    def torch_fits(self) -> bool:
        return self.memory <= USABLE * self.share("torch").memory

    def _vllm_obstacle(self) -> str | None:
        model, switch = self.model.spec, self.footprint.shape.rotary_switch
        if model.quantize:
            return "vLLM would not score with the policy's 4-bit weights"
        if model.adapter and self.footprint.precision == "bf16":
            return "vLLM would merge the adapter into bf16 weights, which rounds most of it away"
        if switch is not None and self.config.max_length >= switch:
            return f"With --max_length above {switch - 1}, vLLM would give short sequences the long rotary frequencies"
        return None if self.resources.device.vllm else "vLLM is not installed on the cluster (raykto[vllm])"

    def engines(self) -> list[Engine]:
        """In the order to try them. Refuses a model that none can score."""
        asked, obstacle = self.config.reference.engine, self._vllm_obstacle()
        if asked == "vllm":
            if obstacle:
                raise UsageError(f"{obstacle}. Give --reference.engine torch.")
            return ["vllm"]
        if asked == "auto" and self.resources.gpu and not obstacle:
            return ["vllm", "torch"] if self.torch_fits else ["vllm"]
        if not self.torch_fits:
            raise UsageError(
                f"The torch scorer needs about {self.memory / GB:.0f} GB on one device, and has "
                f"{self.share('torch').memory / GB:.0f} GB. Use --lora.quantize, or --reference.engine vllm, which "
                f"spreads a model over GPUs.{f' {obstacle}.' if obstacle else ''}"
            )
        return ["torch"]

    def share(self, engine: Engine) -> Share:
        gpus = 1
        if engine == "vllm" and self.resources.gpu:
            needed = self.footprint.frozen_weights() / (WEIGHT_SHARE * self.resources.device.memory)
            gpus = self.config.reference.tensor_parallel or 1 << max(0, math.ceil(math.log2(needed)))
        return self.resources.scorers(self.config, gpus)

    def identity(self, engine: Engine) -> str:
        """What scores are cached under."""
        return key_of(self.model.digest, self.footprint.precision, engine)

    def scorer(self, engine: Engine) -> ScorerSpec:
        share = self.share(engine)
        return ScorerSpec(
            engine,
            self.model.spec,
            self.footprint.precision,
            self.config.max_length,
            threads=max(1, share.cpus),
            gpus=share.gpus,
            unshared=self.config.unshared,
            compile=self.config.compile,
        )
