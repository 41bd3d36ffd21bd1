"""Helpers that tests share."""

import math
import os
import sys
from pathlib import Path

import pytest
import torch

from comfyui_octavo.cli.support.linking import link_folder, link_or_copy

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def snr(result, truth):
    """Decibels of signal over error. NaN, which passes no comparison, if the result is not finite."""
    result, truth = result.detach().cpu().double(), truth.detach().cpu().double()
    assert result.shape == truth.shape
    error = (result - truth).square().sum().item()
    if not math.isfinite(error):
        return math.nan
    return 10 * math.log10(truth.square().sum().item() / error) if error else math.inf


def with_outliers(rows, columns, dtype=torch.float32, device="cpu"):
    """Gaussian rows in which one channel of 128 is 50 times the rest, as in a trained transformer."""
    x = torch.randn(rows, columns)
    x[:, torch.randperm(columns)[: max(1, columns // 128)]] *= 50
    return x.to(device, dtype)


def link_or_skip(link, target):
    """Wine has no junctions, and neither has exFAT."""
    try:
        link_folder(link, target)
    except OSError as error:
        if sys.platform != "win32":
            raise
        pytest.skip(f"this drive has no junctions: {error.strerror}")


def child_environment(folder):
    """For a process without Triton's interpreter, which imports Octavo from `folder`."""
    tests = Path(__file__).parents[1]
    link_or_copy(folder / "comfyui_octavo")
    left_out = ("TRITON_INTERPRET", "TRITON_DISABLE_LINE_INFO", "TRITON_STORE_BINARY_ONLY")  # tests read lines and PTX
    env = {name: value for name, value in os.environ.items() if name not in left_out}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), str(tests), env.get("PYTHONPATH")]))
    return env
