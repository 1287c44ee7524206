"""Random weights and tokens at real shapes, for a host that has only `workers/` and its few libraries."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

from raykto.workers.config import Config, Lora
from raykto.workers.model.memory import Fit
from raykto.workers.model.spec import ModelSpec
from raykto.workers.objectives.kto import KTO
from raykto.workers.plan import build_plan, select_rows
from raykto.workers.prepare.index import index_shard
from raykto.workers.prepare.tokenization import Tokenizer, TokenizerSpec, tokenize_shard
from raykto.workers.prepare.truncation import truncate_shard
from raykto.workers.records import RECORDS, serialize
from raykto.workers.storage import Location
from raykto.workers.token_store import TokenStore
from raykto.workers.training.job import Job


def _llama(layers, hidden, mlp, heads, key_heads, vocabulary, context, tied):
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    sizes = dict(zip(names.split(), (layers, hidden, mlp, heads, key_heads, vocabulary), strict=True))
    return sizes | {"max_position_embeddings": context, "tie_word_embeddings": tied}


SHAPES = {  # sizes, and LoRA's rank
    "1.5b": (_llama(28, 1536, 8960, 12, 2, 151936, 1025, True), None),
    "8b-lora": (_llama(32, 4096, 14336, 32, 8, 128256, 1025, False), 16),
    "tiny": (_llama(2, 64, 128, 4, 2, 2000, 65, False), None),
}


def save_random_model(folder, sizes):
    """Its tokenizer reads each number as the token with that id."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    backend = Backend(models.WordLevel({"<end>": 0} | {str(id): id for id in range(1, sizes["vocab_size"])}, "<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    tokenizer.save_pretrained(folder)
    return str(folder)


def random_rows(count, sizes, answers):
    """Log-normal lengths: median prompt a sixth of the context, median answer a quarter."""
    rng, context = np.random.RandomState(0), sizes["max_position_embeddings"]

    def text(share):
        length = int(np.clip(rng.lognormal(np.log(context * share), 0.7), 2, 0.8 * context))
        return "".join(f" {id}" for id in rng.randint(1, sizes["vocab_size"], length))

    prompts = [text(1 / 6) for _ in range(-(-count // answers))]
    return [{"prompt": prompts[at // answers], "completion": text(1 / 4), "label": at % 2 == 0} for at in range(count)]


def make_job(folder, model, rows, gpu, batch_size, rank=None):
    max_length = transformers.AutoConfig.from_pretrained(model).max_position_embeddings - 1
    config = Config(max_length=max_length, batch_size=batch_size, learning_rate=1e-6, lora=Lora(rank))
    texts = [f'{{"prompt": "{row["prompt"]}", "answers": [[{row["label"]:d}, "{row["completion"]}"]]}}' for row in rows]
    records = pa.table([range(len(rows)), [None] * len(rows), [0] * len(rows), texts], schema=RECORDS)
    tokens, _ = tokenize_shard(records, Tokenizer(TokenizerSpec(model)))
    shard, file = (
        truncate_shard(tokens, max_length, "keep_start", None),
        Location(tempfile.mkdtemp(dir=folder)) / "rows",
    )
    file.write(serialize(shard))
    index, store = index_shard(shard, 0), TokenStore([file], [len(shard)])
    plan = build_plan(index, select_rows(index, np.ones(len(index), bool), KTO()), KTO(), store, max_length)
    parts = KTO().fitted(plan.desirable), ModelSpec(model), TokenizerSpec(model), "bf16", Fit(8192, False, False)
    return Job(config, *parts, store, plan, None, Location(str(folder)), threads=min(8, os.cpu_count()), gpu=gpu)


def trl_trainer(folder, job, rows, size, checkpointing, callback):
    """At raykto's precision: fp32 weights under bf16 autocast, or bf16 weights under an adapter."""
    import datasets
    import peft
    import trl

    rank = job.config.lora.rank
    settings = trl.KTOConfig(
        str(Path(folder, "trl")),
        max_length=job.config.max_length,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=job.config.batch_size // size,
        gradient_checkpointing=checkpointing,
        num_train_epochs=1,
        bf16=True,
        use_cpu=not job.gpu,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )

    def load(dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(job.model.name, dtype=dtype)

    return trl.KTOTrainer(
        load(torch.bfloat16 if rank else torch.float32),
        None if rank else load(torch.bfloat16),
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=job.tokenizer.load(),
        peft_config=peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM") if rank else None,
        callbacks=[callback],
    )
