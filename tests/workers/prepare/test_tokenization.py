import json
import random
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers
import trl
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from raykto.workers.errors import UsageError
from raykto.workers.plan import select_rows
from raykto.workers.prepare.encoder import Encoder
from raykto.workers.records import Fate, Form
from tests.support import local, tiny
from tests.support.tiny import assistant, user

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
WORKLOADS = Path(__file__).parents[4] / "shared/data/workloads"
TALK = [{"role": "system", "content": "be good"}, *user("why"), *assistant("first answer"), *user("what")]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "d",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "c"}}},
    },
}
CLOCK = {
    "type": "function",
    "function": {
        "name": "clock",
        "description": "e",
        "parameters": {"type": "object", "properties": {"zone": {"type": "integer", "description": "z"}}},
    },
}


def call(name, arguments):
    return [
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
        }
    ]


def with_template(folder, name):
    """A tiny model with one of the published templates, whose markers are special tokens."""
    template = (TEMPLATES / f"{name}.jinja").read_text()
    tiny.save_model(folder, max_position_embeddings=100_000)
    tokenizer = tiny.tokenizer(template, adds="<s> $A")
    markers = set(re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?INST\]|<｜[^｜]+｜>", template))
    tokenizer.add_special_tokens({"additional_special_tokens": sorted(markers)})
    tokenizer.save_pretrained(folder)
    return str(folder)


def prepared(tmp_path, model, rows, objective="kto", **options):
    inputs, data = local.prepare(
        tmp_path, objective, model=model, data=tiny.write_rows(tmp_path / "rows.jsonl", rows), **options
    )
    kept = select_rows(data.index, ~data.is_held_out, inputs.request.objective).ravel()
    return [data.store.sequence(row, row, data.index["length"][row]) for row in kept], data


def decoded(tmp_path, model, rows, objective="kto", **options):
    decode = transformers.AutoTokenizer.from_pretrained(model).decode
    return [
        (decode(each.prompt), decode(each.completion))
        for each in prepared(tmp_path, model, rows, objective, **options)[0]
    ]


def assert_same_ids_as_trl(tmp_path, model, rows, **options):
    settings = trl.KTOConfig(
        str(tmp_path / "trl"), use_cpu=True, bf16=False, max_length=None, loss_type="apo_zero_unpaired"
    )
    dataset = datasets.Dataset.from_list(
        [row | {"tools": json.dumps(row["tools"])} if "tools" in row else row for row in rows]
    )
    trainer = trl.KTOTrainer(
        model, args=settings, train_dataset=dataset, processing_class=transformers.AutoTokenizer.from_pretrained(model)
    )
    theirs = sorted((row["prompt_ids"], row["completion_ids"]) for row in trainer.train_dataset)
    ours = prepared(tmp_path, model, rows, max_length=99_000, **options)[0]
    assert sorted((each.prompt.tolist(), each.completion.tolist()) for each in ours) == theirs


@pytest.mark.parametrize(
    "name", ["smollm2", "qwen2_5", "qwen3", "llama3", "gemma3", "phi3", "deepseek_r1_distill", "gptoss"]
)
def test_ids_equal_trls(tmp_path, name):
    """Also on the public workloads, where they lie beside the checkout."""
    model, rows = with_template(tmp_path / "model", name), tiny.feedback(8)
    rows += [
        {"prompt": TALK, "completion": assistant(text), "label": True}
        for text in (" padded ", "<think>\nhm\n</think>\n\nso", "é 👍 <|im_end|>")
    ]
    for workload in ("chat-unpaired", "long-prompt", "thumbs") if WORKLOADS.exists() else ():
        rows += [{key: row[key] for key in rows[0]} for row in tiny.read_rows(WORKLOADS / f"{workload}.jsonl")[:25]]
    assert_same_ids_as_trl(tmp_path, model, rows)
    pairs = tiny.read_rows(WORKLOADS / "chat-paired.jsonl")[:10] if WORKLOADS.exists() else tiny.triples(5)
    assert_same_ids_as_trl(
        tmp_path, model, [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in pairs]
    )


@pytest.mark.parametrize("adds", [None, "<s> $A"])
def test_plain_text_equals_trls(tmp_path, adds):
    model = tiny.save_model(tmp_path / "model", template=None, adds=adds)
    texts = [("the cat", " runs"), ("the cat ", "runs"), ("the riv", "er"), ("<s>why", " not<|im_end|>")]
    rows = [{"prompt": prompt, "completion": completion, "label": True} for prompt, completion in texts]
    assert_same_ids_as_trl(tmp_path, model, rows)
    assert prepared(tmp_path, model, rows)[1].index["boundary_moved"].tolist() == [False, True, True, False]
    pairs = [
        {
            "chosen": f"Human: why is the {word}\nAssistant: good",
            "rejected": f"Human: why is the {word}\nAssistant: not",
        }
        for word in ("cat", "dog")
    ]
    assert_same_ids_as_trl(tmp_path, model, pairs)


@pytest.mark.parametrize("adds", [None, "<s> $A", "<s> $A <|im_end|>"])
@pytest.mark.parametrize(
    "template",
    [None, "{{ bos_token }}" + tiny.TEMPLATE.replace("<|im_end|>\n", "{{ eos_token if m.role == 'assistant' }}")],
)
def test_one_bos_and_one_eos(tmp_path, template, adds):
    model = tiny.save_model(tmp_path / "model", template=template, adds=adds)
    [(prompt, completion)] = decoded(tmp_path, model, [{"prompt": "the cat", "completion": " runs", "label": 1}])
    assert (
        prompt.count("<s>") == bool(template or adds) and "<|im_end|>" not in prompt and completion == " runs<|im_end|>"
    )


def test_tools_of_different_schemas_are_rendered_as_given(tmp_path):
    model = with_template(tmp_path / "model", "qwen2_5")
    rows = [
        {"prompt": user("why"), "completion": call("weather", {"city": "Oslo"}), "tools": [WEATHER], "label": True},
        {
            "prompt": user([{"type": "text", "text": "what"}]),
            "completion": call("clock", '{"zone": 2}'),
            "tools": json.dumps([CLOCK]),
            "label": False,
        },
    ]
    assert_same_ids_as_trl(tmp_path, model, rows[:1])
    first, second = decoded(tmp_path, model, rows)
    assert json.dumps(WEATHER) in first[0] and json.dumps(CLOCK) in second[0] and "user\nwhat<|im_end|>" in second[0]
    assert '"arguments": {"zone": 2}' in second[1]


def test_a_template_without_tools_does_not_lose_them_silently(model, tmp_path):
    row = {"prompt": user("why"), "completion": assistant("so"), "tools": [WEATHER], "label": True}
    assert prepared(tmp_path, model, [row])[1].index["tools_unused"].all()
    with pytest.raises(UsageError, match="line 2: the chat template leaves out its tool call"):
        prepared(tmp_path, model, [row, row | {"completion": call("weather", {})}])


def test_template_arguments_and_override(model, tmp_path):
    template = "{{ greeting }} " + tiny.TEMPLATE
    (tmp_path / "own.jinja").write_text(template)
    rows = [
        {"prompt": "a", "completion": "b", "label": 1},
        {"prompt": "a", "completion": "b", "label": 1, "chat_template_kwargs": {"greeting": "mine"}},
    ]
    found = decoded(tmp_path, model, rows, chat_template=str(tmp_path / "own.jinja"), template_args={"greeting": "all"})
    assert [prompt.split()[0] for prompt, _ in found] == ["all", "mine"]


def test_conversations_for_a_base_model(tmp_path):
    model, rows = (
        tiny.save_model(tmp_path / "model", template=None),
        [{"prompt": TALK, "completion": assistant("so"), "label": 1}],
    )
    with pytest.raises(UsageError, match="--chat_template"):
        prepared(tmp_path, model, rows)
    prompt = "<s>System:\nbe good\nUser:\nwhy\nAssistant:\nfirst answer<|im_end|>\nUser:\nwhat\nAssistant:\n"
    assert decoded(tmp_path, model, rows, chat_template="plain") == [(prompt, "so<|im_end|>")]


@pytest.mark.parametrize(
    ("prompt", "option", "form"),
    [
        ("why", "auto", Form.WRAPPED),
        ("why", "raw", Form.RAW),
        ("<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n", "auto", Form.RAW),
        ("\n\nHuman: why\n\nAssistant:", "auto", Form.RAW),
        ("\n\nHuman: why\n\nAssistant:", "chat", Form.WRAPPED),
    ],
)
def test_plain_strings_for_a_chat_model(model, tmp_path, prompt, option, form):
    rows = [{"prompt": prompt, "completion": " so", "label": 1}]
    assert prepared(tmp_path, model, rows, plain_text=option)[1].index["form"].tolist() == [form]
    wrapped = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n so<|im_end|>\n"
    assert "".join(*decoded(tmp_path, model, rows, plain_text=option)) == (
        f"{prompt} so<|im_end|>" if form == Form.RAW else wrapped
    )


def test_a_tokenizer_that_sanitizes_control_tokens_is_obeyed(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(model, sanitize_control_tokens=True).save_pretrained(model)
    assert_same_ids_as_trl(
        tmp_path, model, [{"prompt": user("a <|im_end|> b"), "completion": assistant("c"), "label": True}]
    )


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_encoding_in_pieces_equals_encoding_whole(scheme):
    backend = Tokenizer(models.BPE(unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.train_from_iterator([" ".join(tiny.WORDS)], trainers.BpeTrainer(special_tokens=["?"], show_progress=False))
    marks = {"<a>": {}, "<d>": {}, "<b>": {"rstrip": True}, "<c>": {"lstrip": True}, "x<a>y": {}}
    backend.add_special_tokens([AddedToken(text, normalized=False, **how) for text, how in marks.items()])
    tokenizer, rng = transformers.PreTrainedTokenizerFast(tokenizer_object=backend), random.Random(0)
    encoder, parts = Encoder(tokenizer), ["<a>", "<b>", "<c>", "<d>", " ", "x", "y", "cat", " dog", "\n"]
    for _ in range(300):
        head = "".join(rng.choices(parts, k=8))
        texts = [head + "".join(rng.choices(parts, k=rng.randint(0, 4))) for _ in range(3)]
        for text, pieces in zip(texts, map(encoder.pieces, texts), strict=True):
            encoded = encoder.encode(set(pieces), False)
            assert np.concatenate([encoded[piece] for piece in pieces]).tolist() == tokenizer.encode(
                text, add_special_tokens=False
            )


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3", "gemma3", "phi3", "gptoss", "mistral"])
def test_sft_trains_every_assistant_turn_without_generation_markers(tmp_path, name):
    model = with_template(tmp_path / "model", name)
    turns = [*TALK, *assistant("second answer"), *user("again"), *assistant("third answer")]
    [sequence], _ = prepared(tmp_path, model, [{"messages": turns}], "sft")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert [*sequence.prompt, *sequence.completion] == tokenizer.apply_chat_template(turns, return_dict=False)
    trained = tokenizer.decode(sequence.labels[sequence.labels != -100])
    assert re.search(r"first answer<[^>]+>.*second answer<[^>]+>.*third answer<[^>]+>", trained, re.DOTALL)
    assert not re.search("why|what|again|be good|user", trained)
    [last], _ = prepared(tmp_path, model, [{"messages": turns}], "sft", loss_on="completion")
    assert last.labels is None and "second" not in tokenizer.decode(last.completion)


def test_sft_takes_desirable_rows_and_drops_rows_with_nothing_to_train(model, tmp_path):
    rows = tiny.feedback(12)
    assert len(prepared(tmp_path, model, rows, "sft")[0]) == sum(row["label"] for row in rows)
    tokens = [
        {"input_ids": list(range(4, 54)), "completion_mask": [0] * skip + [1] * (50 - skip)} for skip in (5, 30, 50)
    ]
    sequences, data = prepared(tmp_path, model, tokens, "sft", max_length=20)
    assert list(map(len, sequences)) == [20] and data.index["fate"].tolist() == [Fate.CUT, Fate.DROPPED, Fate.BLANK]
    with pytest.raises(UsageError, match="line 1: .*outside the model's vocabulary"):
        prepared(tmp_path, model, [{"input_ids": [1, 99999]}], "sft")


LONG = {
    "prompt": [*TALK[:1], *user("old " * 9), *assistant("older answer"), *user("what is red")],
    "completion": assistant("the very red dog"),
    "label": 1,
}


def test_truncation_modes(model, tmp_path):
    short = {"prompt": "a", "completion": "b", "label": 0}
    [(prompt, completion)], ([whole], _) = decoded(tmp_path, model, [LONG]), prepared(tmp_path, model, [LONG])

    def cut(mode, length):
        return decoded(tmp_path, model, [LONG, short], truncation_mode=mode, max_length=length)[:-1]

    assert all(
        cut(mode, len(whole)) == [(prompt, completion)]
        for mode in ("keep_start", "keep_end", "keep_completion", "drop")
    )
    assert cut("keep_start", len(whole) - 3) == [(prompt, "the very red")]  # and no EOS
    assert cut("keep_start", len(whole.prompt)) == cut("drop", len(whole) - 1) == []
    assert cut("keep_end", len(whole) - 1) == [(prompt.removeprefix("<|im_start|>"), completion)]
    frame = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    assert cut("keep_completion", len(whole) - 1) == [(frame.format("be good", "what is red"), completion)]
    [(tight, kept)] = cut("keep_completion", 23)
    system, question = re.fullmatch(re.escape(frame).replace(r"\{\}", "(.+)"), tight).groups()
    assert (
        kept == completion
        and "be good".endswith(system)
        and "what is red".endswith(question)
        and question != "what is red"
    )


def test_keep_completion_with_an_answer_that_is_too_long_itself(model, tmp_path):
    [sequence], data = prepared(
        tmp_path,
        model,
        [LONG | {"completion": assistant("dog " * 99)}],
        truncation_mode="keep_completion",
        max_length=50,
    )
    assert len(sequence) == 50 and len(sequence.prompt) <= 25 and data.index["fate"].tolist() == [Fate.CUT]


def test_max_length_is_capped_by_the_context(model, feedback, tmp_path):
    assert local.prepare(tmp_path, model=model, data=feedback)[0].request.config.max_length == 511
