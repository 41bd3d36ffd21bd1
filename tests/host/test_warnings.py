"""A warning is told once for each model and each run, and stays with its model."""

from support import DEVICE, models, published  # isort: skip  (starts ComfyUI)

import comfy.model_management

from comfyui_octavo.errors import collect_warnings, warn_once
from comfyui_octavo.host.accelerate import accelerate
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.warnings import warnings_of
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.system.device import device_state


def test_blocks_nest_and_the_log_has_each_warning_once_for_the_outermost(caplog):
    warn_once("a")
    with collect_warnings() as outer:
        warn_once("a")
        with collect_warnings() as inner:
            warn_once("b")
            warn_once("a")
            warn_once("b")
    assert (outer, inner) == (["a", "b"], ["b", "a"])
    assert caplog.messages == ["Octavo: a", "Octavo: a", "Octavo: b"]


def test_a_second_model_is_told_too_and_keeps_its_warnings(caplog):
    first, second = (quantize_model(models.load(), Options(keep_float="typo")) for _ in range(2))
    assert caplog.text.count("'typo' matches no layer") == 2
    assert len(warnings_of(first)) == 1 and warnings_of(second) == warnings_of(first)
    *inherited, own = warnings_of(quantize_model(first, Options()))
    assert inherited == warnings_of(first) and "already int8" in own
    assert warnings_of(quantize_model(models.load(), Options())) == []


def test_each_run_is_told_once(caplog):
    def warning_step(apply_model, call):
        warn_once("at every step")
        return apply_model(call["input"], call["timestep"], **call["c"])

    quiet = quantize_model(models.load(), Options())
    noisy = quiet.clone()
    noisy.set_model_unet_function_wrapper(warning_step)
    models.sample(noisy)
    models.sample(noisy)
    assert caplog.text.count("at every step") == 2 and "at every step" in warnings_of(noisy)
    models.sample(quiet)
    assert "at every step" not in warnings_of(quiet)


def test_a_kernel_fallback_is_told_for_each_model_that_runs_on_it(monkeypatch):
    from comfyui_octavo.runtime import dispatch

    best = dispatch._pick
    monkeypatch.setattr(device_state(DEVICE), "picks", {})
    monkeypatch.setattr(device_state(DEVICE), "generation", object())
    monkeypatch.setattr(dispatch, "_pick", lambda *args: best(*args)._replace(fallback_reason="the best kernel failed"))
    for _ in range(2):  # the second model's calls are replayed, and ask for no back end
        fused = accelerate(quantize_model(models.load("wan"), Options()))
        models.sample(fused, steps=1)
        assert any("the best kernel failed" in warning for warning in warnings_of(fused))


def test_each_accelerate_node_on_a_shared_model_keeps_the_warning_that_names_the_remedy(monkeypatch):
    monkeypatch.setattr(comfy.model_management, "supports_nvfp4_compute", lambda device: False)
    stock = published.load("nvfp4")
    for model in (accelerate(stock), accelerate(stock)):
        (warning,) = warnings_of(model)
        assert warning.endswith("16 layers of nvfp4. For Octavo's, set Accelerate's precision to int8.")
    assert not warnings_of(stock) and not warnings_of(accelerate(stock, precision="int8"))


def test_a_later_nodes_warnings_do_not_reach_the_model_before_it():
    first = quantize_model(models.load(), Options())
    assert warnings_of(quantize_model(first, Options())) and not warnings_of(first)
