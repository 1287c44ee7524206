"""Random weights and tokens at real shapes, for a host that has only `workers/` and its few libraries."""

import json
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

from raykto.workers.config import Config, Lora
from raykto.workers.model.loading.spec import ModelSpec
from raykto.workers.model.sizing.memory import Fit
from raykto.workers.objectives.kto import KTO
from raykto.workers.plan import build_plan, select_rows
from raykto.workers.prepare.conversations import find_conversations
from raykto.workers.prepare.index import index_shard
from raykto.workers.prepare.tokenization import Tokenizer, TokenizerSpec, tokenize_shard
from raykto.workers.prepare.truncation import truncate_shard
from raykto.workers.records import RECORDS, serialize
from raykto.workers.storage import Location
from raykto.workers.token_store import TokenStore
from raykto.workers.training.job import Job

TEMPLATE = (
    "{% for m in messages %} {{ {'system': 1, 'user': 2, 'assistant': 3}[m.role] }} {{ m.content }} <end>{% endfor %}"
    "{{ ' 3' if add_generation_prompt else '' }}"
)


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
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


def _turns(rng, sizes):
    """Log-normal lengths, with a median that is a share of the context."""
    context = sizes["max_position_embeddings"]

    def turn(role, share, spread=0.7):
        length = int(np.clip(rng.lognormal(np.log(context * share), spread), 2, 0.8 * context))
        return [{"role": role, "content": " ".join(map(str, rng.randint(4, sizes["vocab_size"], length)))}]

    return turn


def chat_rows(count, sizes, answers):
    turn = _turns(np.random.RandomState(0), sizes)
    prompts = [turn("user", 1 / 6) for _ in range(-(-count // answers))]
    return [
        {"prompt": prompts[at // answers], "completion": turn("assistant", 1 / 4), "label": at % 2 == 0}
        for at in range(count)
    ]


def rated_turns(count, sizes):
    """Short turns behind one system prompt of half the context, every answer rated."""
    rng, rows = np.random.RandomState(0), []
    turn = _turns(rng, sizes)
    system = turn("system", 1 / 2, spread=0)
    while len(rows) < count:
        history = system
        for _ in range(rng.randint(2, 6)):
            prompt, answer = history + turn("user", 1 / 40), turn("assistant", 1 / 32)
            rows.append({"prompt": prompt, "completion": answer, "label": len(rows) % 2 == 0})
            history = prompt + answer
    return rows[:count]


WORKLOADS = {
    "chat-unpaired": partial(chat_rows, answers=1),
    "chat-paired": partial(chat_rows, answers=2),
    "rated-turns": rated_turns,
}


def make_job(folder, model, rows, gpu, batch_size, rank=None):
    max_length = transformers.AutoConfig.from_pretrained(model).max_position_embeddings - 1
    config = Config(max_length=max_length, batch_size=batch_size, learning_rate=1e-6, lora=Lora(rank))
    texts = [json.dumps({"prompt": row["prompt"], "answers": [[int(row["label"]), row["completion"]]]}) for row in rows]
    records = pa.table([range(len(rows)), [None] * len(rows), [0] * len(rows), texts], schema=RECORDS)
    tokens, _ = tokenize_shard(records, Tokenizer(TokenizerSpec(model)))
    shard, file = (
        truncate_shard(tokens, max_length, "keep_start", None),
        Location(tempfile.mkdtemp(dir=folder)) / "rows",
    )
    file.write(serialize(shard))
    index, store = index_shard(shard, find_conversations(records), 0), TokenStore([file], [len(shard)])
    plan = build_plan(index, select_rows(index, np.ones(len(index), bool), KTO()), KTO(), store, max_length)
    parts = KTO().fitted(plan.desirable), ModelSpec(model), TokenizerSpec(model), "bf16", Fit(8192, False, False)
    return Job(config, *parts, store, plan, None, Location(str(folder)), threads=min(8, os.cpu_count()), gpu=gpu)


def trl_trainer(folder, job, rows, size, checkpointing, liger, callback):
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
        use_liger_kernel=liger,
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
