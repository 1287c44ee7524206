"""Settings of a process that computes."""

import torch

from raykto.workers.model.spec import Precision


def set_up(threads: int) -> None:
    from transformers.utils import logging

    torch.set_num_threads(threads)
    logging.disable_progress_bar()


def frozen_dtype(precision: Precision) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" else torch.float32
