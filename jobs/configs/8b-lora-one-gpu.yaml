# LoRA on one GPU of 40 GB or more; add lora.quantize for 24 GB. Never run on such hardware; check it with --dry_run.
model: meta-llama/Llama-3.1-8B-Instruct
data: trl-lib/kto-mix-14k
output: ~/runs/llama-8b-lora-kto
eval_fraction: 0.03
max_length: 2048
batch_size: 32
warmup_steps: 20
lora:
  rank: 16
