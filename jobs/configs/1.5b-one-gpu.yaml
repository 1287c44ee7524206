# Full fine-tuning on one GPU of 40 GB or more. Never run on such hardware; check it with --dry_run.
model: Qwen/Qwen2.5-1.5B-Instruct
data: trl-lib/kto-mix-14k
output: ~/runs/qwen-1.5b-kto
eval_fraction: 0.03
max_length: 2048
batch_size: 32
learning_rate: 1.0e-6
warmup_steps: 20
