# The demo's settings. feedback.jsonl was written and labelled by a language model: it likes pirate talk.
model: HuggingFaceTB/SmolLM2-135M-Instruct
batch_size: 8
epochs: 2
learning_rate: 5.0e-5
eval_fraction: 0.1
sample_tokens: 24
sample_prompts:
  - What is the capital of France?
  - Which planet is the largest?
  - What do pandas eat?
