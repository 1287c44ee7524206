# Full fine-tuning, sharded over eight 80 GB GPUs. Never run on such hardware; check it with --dry_run.
model: meta-llama/Llama-3.1-8B-Instruct
data: trl-lib/kto-mix-14k
output: ~/runs/llama-8b-kto
eval_fraction: 0.03
workers: 8
batch_size: 64
learning_rate: 5.0e-7
warmup_steps: 20
