import json

import pytest
import torch

from support import comfy  # noqa: F401  # isort: skip  (starts ComfyUI)

from comfyui_octavo.cli import main
from comfyui_octavo.cli.benchmarks import linears


@pytest.mark.gpu
def test_it_prints_a_table_and_writes_json_and_a_chart(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(linears, "LARGE", ((256, 512, 256),))
    monkeypatch.setattr(linears, "SMALL", ())
    assert main(["bench", "--out", str(tmp_path)]) == 0
    results, printed = (
        json.loads((tmp_path / "linear.json").read_text())["shapes"][0]["results"],
        capsys.readouterr().out,
    )
    assert results.keys() == linears.contenders().keys() and all(name in printed for name in results)
    assert all(result["snr_db"] > 24 and result["us"] > 0 for result in results.values())
    assert (tmp_path / "linear.png").read_bytes().startswith(b"\x89PNG")


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench"]) == 1 and "needs an NVIDIA or AMD GPU" in capsys.readouterr().err
