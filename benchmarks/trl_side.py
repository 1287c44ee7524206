"""One TRL run, described by a JSON argument. Writes its timings to the spec's `report` path."""

import json
import sys
import time
from pathlib import Path

import datasets
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.fingerprint import fingerprint


def trainer_classes(objective):
    if objective == "tpo":
        from trl.experimental.tpo import TPOConfig, TPOTrainer

        return TPOTrainer, TPOConfig
    return getattr(trl, f"{objective.upper()}Trainer"), getattr(trl, f"{objective.upper()}Config")


def trained_sequences(dataset, max_length):
    """The prepared rows, cut as TRL's collators cut them."""
    for row in dataset:
        if "labels" in row:
            start = next((at for at, label in enumerate(row["labels"]) if label != -100), max_length)
            prompt, answers = row["input_ids"][:start], [row["input_ids"][start:]]
        else:
            names = ("completion_ids", "chosen_ids", "rejected_ids", "reference_ids")
            prompt, answers = row["prompt_ids"], [row[name] for name in names if name in row]
        if len(prompt) < max_length:
            yield from ((prompt, answer[: max_length - len(prompt)]) for answer in answers)


def timed(function, seconds, name):
    def wrapper(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[name] += time.perf_counter() - started
        return result

    return wrapper


def build_trainer(spec, seconds):
    trainer_class, config_class = trainer_classes(spec["objective"])
    for method, name in (("_prepare_dataset", "prepare"), ("_precompute_ref_logps", "reference")):
        if hasattr(trainer_class, method):
            setattr(trainer_class, method, timed(getattr(trainer_class, method), seconds, name))
    settings = {
        "output_dir": spec["output"],
        "max_length": spec["max_length"],
        "num_train_epochs": 1,
        "bf16": False,
        "use_cpu": True,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_steps": 1,
        **spec["settings"],
    }
    settings["gradient_accumulation_steps"] = spec["batch_size"] // settings["per_device_train_batch_size"]
    adapter = {}
    if spec.get("lora_rank"):
        from peft import LoraConfig

        adapter["peft_config"] = LoraConfig(r=spec["lora_rank"], target_modules="all-linear", task_type="CAUSAL_LM")
    return trainer_class(
        model=AutoModelForCausalLM.from_pretrained(spec["model"], dtype=torch.float32),
        args=config_class(**settings),
        train_dataset=datasets.load_dataset("json", data_files=spec["data"], split="train", cache_dir=spec["cache"]),
        processing_class=AutoTokenizer.from_pretrained(spec["model"]),
        **adapter,
    )


def main(spec):
    seconds = {"prepare": 0.0, "reference": 0.0, "train": 0.0}
    if spec.get("in_order"):
        datasets.Dataset.shuffle = lambda dataset, **_: dataset
    trainer = build_trainer(spec, seconds)
    report = {"version": trl.__version__, "seconds": seconds, "rows": len(trainer.train_dataset)}
    if not spec.get("prepare_only"):
        timed(trainer.train, seconds, "train")()
        trainer.save_model(f"{spec['output']}/model")
        report["trained_on"] = fingerprint(trained_sequences(trainer.train_dataset, spec["max_length"]))
    Path(spec["report"]).write_text(json.dumps(report))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
