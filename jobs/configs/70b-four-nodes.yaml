# Full fine-tuning on four nodes of eight 80 GB GPUs. Never run on such hardware; check it with --dry_run.
# A checkpoint is about 850 GB, and the first worker's node needs 300 GB of memory and disk to save the model.
model: meta-llama/Llama-3.3-70B-Instruct
data: trl-lib/kto-mix-14k
output: s3://my-bucket/runs/llama-70b-kto
cache: s3://my-bucket/raykto-cache
eval_fraction: 0.03
max_length: 2048
workers: 32
batch_size: 128
learning_rate: 5.0e-7
warmup_steps: 10
checkpoint_minutes: 60
keep_checkpoints: 1
