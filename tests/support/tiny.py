"""Tiny random models, a tokenizer for them, and made-up feedback."""

import json
import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "runs",
    "sleeps",
    "over",
    "under",
    "river",
    "hill",
    "red",
    "green",
    "quickly",
    "slowly",
    "why",
    "what",
    "is",
    "not",
    "very",
    "good",
    "bad",
]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 384
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 3,
}


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 16,
        special_tokens=["<pad>", "<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS), "user\nassistant\nsystem\n"] * 4, trainer)
    return backend.to_str()


def tokenizer(template=TEMPLATE, adds=None):
    """`adds` is what the tokenizer puts around a text, such as "<s> $A"."""
    backend = Tokenizer.from_str(_trained())
    if adds:
        backend.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", 1), ("<|im_end|>", 3)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )


def build_model(family="llama", seed=0, **sizes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **sizes})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # norms start as ones and biases as zeros, which would hide mistakes
        for name, parameter in model.named_parameters():
            if "norm" in name or name.endswith(".bias"):
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def save_model(folder, family="llama", seed=0, template=TEMPLATE, adds=None, **sizes):
    build_model(family, seed, **sizes).save_pretrained(folder)
    tokenizer(template, adds).save_pretrained(folder)
    return str(folder)


def sentence(rng, shortest=2, longest=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(shortest, longest)))


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


def feedback(count, seed=0, desirable=0.6):
    """Prompts with one to five answers each. The label can be learnt from the answer's first word."""
    rng, rows = random.Random(seed), []
    while len(rows) < count:
        prompt = user(sentence(rng, 4, 20))
        for _ in range(rng.choice([1, 1, 2, 3, 5])):
            label = rng.random() < desirable
            answer = f"{'good' if label else 'bad'} {sentence(rng)}"
            rows.append({"prompt": prompt, "completion": assistant(answer), "label": label})
    return rows[:count]


def rated_turns(count, seed=0, systems=1):
    """Every assistant turn of conversations that stand behind a few long system prompts. Some were regenerated."""
    rng, rows = random.Random(seed), []
    openings = [[{"role": "system", "content": sentence(rng, 20, 25)}] for _ in range(systems)]
    while len(rows) < count:
        turns = rng.choice(openings)
        for _ in range(rng.randint(1, 5)):
            turns = turns + user(sentence(rng, 3, 6))
            for _ in range(rng.choice([1, 1, 2])):
                label = rng.random() < 0.6
                answer = assistant(f"{'good' if label else 'bad'} {sentence(rng, 2, 6)}")
                rows.append({"prompt": turns, "completion": answer, "label": label})
            turns = turns + answer
    return rows[:count]


def triples(count, seed=0):
    rng = random.Random(seed)
    names = ("chosen", "rejected", "reference")
    return [
        {"prompt": user(sentence(rng, 4, 20)), **{n: assistant(sentence(rng)) for n in names}} for _ in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
