"""The comparisons: which rows, which model, and TRL's fastest known setting for each."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8
MAX_LENGTH = 1024

UNPADDED = {"gradient_checkpointing": False, "pad_to_multiple_of": None}
PRECOMPUTED = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 1}
TRL_SETTINGS = {
    "kto": {**UNPADDED, **PRECOMPUTED, "per_device_train_batch_size": 2},  # its smallest for KTO
    "dpo": {**UNPADDED, **PRECOMPUTED, "per_device_train_batch_size": 1},
    "tpo": {**UNPADDED, "per_device_train_batch_size": 1},
    "sft": {**UNPADDED, "per_device_train_batch_size": 1},
}


def fitting(rows):
    """TRL's TPO computes rows whose prompt fills max_length instead of dropping them; spare it those."""
    return [row for row in rows if sum(len(turn["content"]) for turn in row["prompt"]) < 2500]


def ranked(rows, *columns):
    """One row per prompt of an unpaired file, its answers in `columns` with the desirable one first."""
    result = []
    for prompt, members in groupby(fitting(rows), key=lambda row: row["prompt"]):
        answers = [row["completion"] for row in sorted(members, key=lambda row: not row["label"])]
        result.append({"prompt": prompt, **dict(zip(columns, answers, strict=False))})
    return result


def with_gold(rows):
    """Another row's answer stands in for the gold one: only its length matters to a timing."""
    rows = fitting(rows)
    return [{**row, "reference": other["chosen"]} for row, other in zip(rows, rows[1:], strict=False)]


def unlabelled(rows):
    return [{"prompt": row["prompt"], "completion": row["completion"]} for row in rows]


@dataclass(frozen=True)
class Case:
    objective: str
    workload: str
    rows: int
    reshape: Callable = list
    lora_rank: int = 0
    hybrid: bool = False
    learning_rates: tuple = ()  # a sweep

    def write_data(self, workloads, path):
        """Take rows from the last third of the file; tuning uses the first rows."""
        rows = [json.loads(line) for line in (workloads / f"{self.workload}.jsonl").open(encoding="utf-8")]
        held_out = self.reshape(rows[len(rows) * 2 // 3 :])[: self.rows]
        path.write_text("".join(json.dumps(row) + "\n" for row in held_out))

    def model(self, folder):
        if not self.hybrid:
            return MODEL
        if not (folder / "config.json").exists():
            save_hybrid(folder)
        return str(folder)


def save_hybrid(folder):
    """LFM2 with random weights at about SmolLM2's size: its convolutions need the unshared path."""
    import torch
    from transformers import AutoTokenizer, Lfm2Config, Lfm2ForCausalLM

    torch.manual_seed(0)
    layers = ["conv", "conv", "full_attention"] * 6
    shape = {"hidden_size": 576, "intermediate_size": 2304, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = Lfm2Config(vocab_size=49152, num_hidden_layers=len(layers), layer_types=layers, **shape)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    Lfm2ForCausalLM(config).save_pretrained(folder)


CASES = {
    "kto-chat-unpaired": Case("kto", "chat-unpaired", 64),
    "kto-chat-paired": Case("kto", "chat-paired", 32),
    "kto-long-prompt": Case("kto", "long-prompt", 64),
    "kto-rated-turns": Case("kto", "rated-turns", 64),
    "kto-thumbs": Case("kto", "thumbs", 64),
    "kto-chat-short": Case("kto", "chat-unpaired", 16),
    "kto-lora": Case("kto", "chat-unpaired", 16, lora_rank=16),
    "kto-unshared": Case("kto", "chat-unpaired", 16, hybrid=True),
    "dpo-chat-paired": Case("dpo", "chat-paired", 8, fitting),
    "dpo-long-prompt": Case("dpo", "long-prompt", 8, lambda rows: ranked(rows, "chosen", "rejected")),
    "tpo-chat-paired": Case("tpo", "chat-paired", 8, with_gold),
    "tpo-long-prompt": Case("tpo", "long-prompt", 8, lambda rows: ranked(rows, "reference", "chosen", "rejected")),
    "sft-chat": Case("sft", "chat-unpaired", 16, unlabelled),
    "kto-sweep": Case("kto", "chat-unpaired", 32, learning_rates=(5e-7, 1e-6, 2e-6, 5e-6)),
}
