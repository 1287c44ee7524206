"""Every option of a job, except those of its objective."""

import math
import operator
from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any, Literal

from raykto.workers.errors import UsageError

TruncationMode = Literal["keep_start", "keep_end", "keep_completion", "drop"]
_BOUNDS = {"least": ("at least", operator.ge), "above": ("above", operator.gt), "below": ("below", operator.lt)}


def option(default: Any, help: str, *, free: bool = False, **bounds: float) -> Any:
    """A `free` option may change between the attempts of one run; a change to any other is refused."""
    return field(default=default, metadata={"help": help, "free": free, "bounds": bounds})


def walk(options: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Yield the dotted name, field and value of each option."""
    for member in fields(options):
        value = getattr(options, member.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{member.name}.")
        else:
            yield prefix + member.name, member, value


def check_ranges(options: Any) -> None:
    for name, member, value in walk(options):
        if not isinstance(value, int | float):
            continue
        if not math.isfinite(value):
            raise UsageError(f"--{name} must be a finite number, not {value}.")
        for kind, bound in member.metadata["bounds"].items():
            words, holds = _BOUNDS[kind]
            if not holds(value, bound):
                raise UsageError(f"--{name} must be {words} {bound}, not {value}.")


@dataclass(frozen=True)
class Columns:
    prompt: str | None = option(None, "Column with the prompt, as text or messages.")
    completion: str | None = option(None, "Column with the answer.")
    label: str | None = option(None, "Column with the thumb or rating.")
    chosen: str | None = option(None, "Column with the preferred answer.")
    rejected: str | None = option(None, "Column with the other answer.")
    reference: str | None = option(None, "Column with the gold answer (TPO).")
    messages: str | None = option(None, "Column with a whole conversation.")
    text: str | None = option(None, "Column with plain text (SFT).")
    system: str | None = option(None, "Column with the system prompt.")
    tools: str | None = option(None, "Column with tool definitions.")
    id: str | None = option(None, "Column that names the row in rejects and reports.")
    group: str | None = option(None, "User or conversation column that --eval_fraction keeps on one side.")


@dataclass(frozen=True)
class Hub:
    config: str | None = option(None, "Configuration of a Hub dataset.")
    split: str = option("train", "Split of a Hub dataset or saved DatasetDict given as --data.")
    eval_split: str = option("test", "Split of one given as --eval_data.")
    revision: str | None = option(None, "Branch, tag or commit of a Hub dataset.", free=True)


@dataclass(frozen=True)
class Reference:
    engine: Literal["auto", "vllm", "torch"] = option("auto", "auto is vLLM on a GPU, torch otherwise.", free=True)
    model: str | None = option(None, "A reference other than the starting policy.", free=True)
    replicas: int | None = option(None, "Scorers. Default: as many as the cluster holds.", free=True, least=1)
    tensor_parallel: int | None = option(None, "GPUs per vLLM scorer. Default: what fits.", free=True, least=1)


@dataclass(frozen=True)
class Lora:
    rank: int | None = option(None, "Train a LoRA adapter of this rank.", least=1)
    alpha: float | None = option(None, "Default: twice the rank.", above=0)
    targets: tuple[str, ...] = option((), "Modules to adapt. Default: the language model's linear layers.")
    quantize: bool = option(False, "QLoRA: hold the frozen weights in 4-bit NF4.")
    merge: bool = option(False, "Save merged weights instead of the adapter.")


@dataclass(frozen=True)
class Mlflow:
    tracking_uri: str | None = option(None, "Default: MLFLOW_TRACKING_URI, else a local SQLite store.", free=True)
    experiment: str = option("raykto", "Experiment name.", free=True)
    run_name: str | None = option(None, "Default: the output folder's name.", free=True)
    log_text: bool | None = option(None, "Send prompts, answers and row ids. Default: to SQLite only.", free=True)
    register_model: str | None = option(None, "Register the trained model under this name.", free=True)


@dataclass(frozen=True)
class Sweep:
    learning_rate: tuple[float, ...] = option((), "Learning rates to try.", free=True)
    beta: tuple[float, ...] = option((), "Betas to try.", free=True)
    desirable_weight: tuple[float, ...] = option((), "Desirable weights to try.", free=True)
    undesirable_weight: tuple[float, ...] = option((), "Undesirable weights to try.", free=True)
    seed: tuple[int, ...] = option((), "Seeds to try.", free=True)

    @property
    def lists(self) -> dict[str, list[float]]:
        return {name: list(dict.fromkeys(values)) for name, values in vars(self).items() if values}


@dataclass(frozen=True)
class Config:
    # Models and data are compared by content, so where they lie is free to change.
    model: str = option("", "Hub id or folder of a causal language model, or of an adapter.", free=True)
    model_revision: str | None = option(None, "Branch, tag or commit of a Hub model.", free=True)
    trust_remote_code: bool = option(False, "Run the model's own Python code.", free=True)
    data: tuple[str, ...] = option((), "Files, folders, globs, URIs or Hub datasets.", free=True)
    eval_data: tuple[str, ...] = option((), "Held-out data, in the same forms.", free=True)
    eval_fraction: float = option(0.0, "Hold out this share of prompts, or of --columns.group.", least=0, below=1)
    output: str | None = option(None, "Folder or URI. Default: under ~/.local/share/raykto/runs.", free=True)
    cache: str | None = option(None, "Folder or URI. Default: ~/.cache/raykto.", free=True)

    columns: Columns = Columns()
    hub: Hub = Hub()
    encoding: str = option("utf-8", "Encoding of text files.")
    label_threshold: float | None = option(None, "Read labels as ratings: desirable from this value up.")
    skip_broken_rows: bool = option(False, "Write broken rows to rejects.jsonl instead of stopping.")
    chat_template: str | None = option(None, "A Jinja file, or its text, to use instead of the model's.", free=True)
    template_args: dict[str, Any] | None = option(None, "Arguments for the chat template, as JSON.")
    plain_text: Literal["auto", "chat", "raw"] = option("auto", "Whether plain strings become chat turns.")
    max_length: int = option(4096, "Tokens per sequence, capped at the model's context minus one.", least=2)
    truncation_mode: TruncationMode = option("keep_start", "What to do with longer sequences.")

    batch_size: int = option(16, "Examples per optimizer step, over all workers.", least=1)
    learning_rate: float | None = option(None, "Default: the objective's, and ten times that with LoRA.", least=0)
    lr_schedule: Literal["constant", "linear", "cosine"] = option("linear", "Decay after the warm-up.")
    warmup_steps: int = option(0, "Steps of linear warm-up.", least=0)
    weight_decay: float = option(0.0, "AdamW's decay, for matrices only.", least=0)
    max_grad_norm: float = option(1.0, "Clip gradients to this norm; 0 turns clipping off.", least=0)
    epochs: float = option(1.0, "Passes over the data.", above=0)
    max_steps: int | None = option(None, "Train exactly this many steps, whatever --epochs says.", least=1)
    seed: int = option(42, "Orders the batches and initialises adapters.", least=0, below=2**32)
    precision: Literal["auto", "fp32", "bf16"] = option("auto", "auto is bf16 on a GPU that has it, else fp32.")
    router_aux_weight: float | None = option(None, "Weight of an MoE's balance loss. Default: the model's.", least=0)
    lora: Lora = Lora()
    reference: Reference = Reference()

    workers: int | None = option(None, "Training workers. Default: one per GPU, or one on CPU.", free=True, least=1)
    sharding: Literal["auto", "ddp", "fsdp"] = option("auto", "auto shards what does not fit one device.", free=True)
    micro_batch_tokens: int | None = option(None, "Default: what fits in memory.", free=True, least=1)
    activation_checkpointing: bool | None = option(None, "Default: only when needed.", free=True)
    unshared: bool = option(False, "Never pack sequences or share their tokens.", free=True)
    compile: bool | None = option(None, "Compile the layers and the head. Default: on a GPU.", free=True)
    resource_timeout: float = option(900.0, "Seconds to wait for CPUs and GPUs.", free=True, above=0)
    max_failures: int = option(10, "Worker failures to recover from, per stage.", free=True, least=0)
    checkpoint_every: int = option(500, "Steps between checkpoints; 0 leaves only the timed ones.", free=True, least=0)
    checkpoint_minutes: float = option(15.0, "Most minutes between checkpoints.", free=True, above=0)
    keep_checkpoints: int = option(2, "Recent checkpoints to keep, besides the best.", free=True, least=1)

    eval_every: int | None = option(
        None,
        "Steps between evaluations. Default: a quarter of the run but at least 10; a twentieth with --early_stopping.",
        least=1,
    )
    early_stopping: int | None = option(None, "Stop after this many evaluations without a new best.", least=1)
    samples: int = option(4, "Held-out prompts to answer before and after training.", least=0)
    sample_prompts: tuple[str, ...] = option((), "Prompts to answer instead of held-out ones.")
    sample_tokens: int = option(64, "Longest sample answer.", least=1)
    sweep: Sweep = Sweep()
    mlflow: Mlflow = Mlflow()
    push_to_hub: str | None = option(None, "Upload the model to this Hub repository, private if new.", free=True)
    dry_run: bool = option(False, "Print the plan and train nothing.", free=True)
    verbose: bool = option(False, "Show Ray's and the workers' logs.", free=True)

    def check(self) -> None:
        check_ranges(self)
        rules = {
            "--model is missing: give a Hub id or a folder.": not self.model,
            "--data is missing: give a file, folder, glob, URI or Hub dataset.": not self.data,
            "Give --eval_data or --eval_fraction, not both.": self.eval_data and self.eval_fraction,
            "--early_stopping needs --eval_data or --eval_fraction.": self.early_stopping and not self.evaluates,
            "A sweep is judged on held-out data: give --eval_data or --eval_fraction.": (
                self.sweep.lists and not self.evaluates
            ),
            "--lora.quantize cannot be sharded; drop it or --sharding fsdp.": (
                self.lora.quantize and self.sharding == "fsdp"
            ),
        }
        for message, broken in rules.items():
            if broken:
                raise UsageError(message)

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_data or self.eval_fraction)
