# The demo's settings. feedback.jsonl was written and labelled by a language model: it likes pirate talk.
model: HuggingFaceTB/SmolLM2-135M-Instruct
batch_size: 8
epochs: 3
learning_rate: 1.0e-4
eval_fraction: 0.1
sample_tokens: 24
sample_prompts:
  - What is the capital of France?
  - Which planet is the largest?
  - What do pandas eat?
