"""Prepares torch for a run of the command line."""

import os

import torch


def prepared_device(name: str, threads: int) -> torch.device:
    torch.set_num_threads(min(threads, os.cpu_count() or 1))
    if name not in ("cpu", "cuda"):
        raise ValueError(f"--device: expected cpu or cuda, found {name!r}. CUDA_VISIBLE_DEVICES picks a GPU.")
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"--device cuda: torch {torch.__version__} finds no GPU here.")
    return torch.device(name)
