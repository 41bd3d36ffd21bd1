"""Layers that need no conversion are served from their file, as ComfyUI's own loader serves them."""

import concurrent.futures
import contextlib
import gc
import mmap
import os
import subprocess
import sys
from concurrent.futures import wait

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import models  # isort: skip  (starts ComfyUI)

import comfy.model_management
import comfy.sd
import comfy.utils
from ram import measured

from comfyui_octavo.cli.support.linking import link_or_copy
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.files.loading import load_checkpoint, load_diffusion_model
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.quant.formats import MxFp8
from comfyui_octavo.quant.plan import Options
from comfyui_octavo.runtime import compile_queue
from support.dialects import DIALECTS, INT8, MX, PREFIX, Dialect, scaled, write
from support.gguf_files import write_gguf
from support.maps import is_mapped, maps_of, needs_maps

pytestmark = needs_maps
linux_memory = pytest.mark.skipif(sys.platform != "linux", reason="measures how Linux accounts for memory")

AS_SAVED = Options("as_saved")
FLOAT_SOURCES = ("float file", "float model")  # what a CPU quantizes stays on its heap
QKV = "double_blocks.0.img_attn.qkv"


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes():
    with torch.inference_mode():
        yield


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.safetensors")


def int8_file(path, seed=0):
    return write(path, models.state_dict(seed=seed), DIALECTS["int8 convrot"])


def mapped(patcher, path):
    """The set of answers, over the quantized layers, to whether their codes are the file's pages."""
    return {is_mapped(module.layer().weight.codes, path) for module in layers_of(patcher).values()}


@linux_memory
def test_an_int8_file_adds_little_private_ram(path):
    weights = models.random_models.random_weights(models.random_models.flux(1024, 2, 2, 256), torch.bfloat16)
    write(path, weights, DIALECTS["int8 per row"])
    load_diffusion_model(path, AS_SAVED)  # on a GPU it starts compiling, which takes RAM of its own
    concurrent.futures.wait(list(compile_queue.unfinished.values()))
    shares = {}
    for name, load in (("stock", comfy.sd.load_diffusion_model), ("ours", lambda p: load_diffusion_model(p, AS_SAVED))):
        with measured() as usage:
            model = load(path)
        shares[name] = usage.private / os.path.getsize(path)
    assert shares["ours"] < 0.3, shares
    assert mapped(model, path) == {True}  # a copy could hide in memory that the process had freed


@pytest.mark.parametrize("name", ["int8 convrot", "fp8", "legacy e4m3", "INT8-Fast", "fp8 as uint8", "bitsandbytes"])
def test_a_mapped_dialect_samples_as_a_copied_one(path, name, monkeypatch):
    served = load_diffusion_model(write(path, models.state_dict(), DIALECTS[name]), AS_SAVED)
    monkeypatch.setattr(comfy.utils, "DISABLE_MMAP", True)
    copied = load_diffusion_model(path, AS_SAVED)
    assert mapped(served, path) == {True} and mapped(copied, path) == {False}
    assert torch.equal(models.sample(served), models.sample(copied))


def test_a_ggufs_blocks_are_mapped_for_as_long_as_its_model_lives(tmp_path, monkeypatch):
    path = str(tmp_path / "model.gguf")
    write_gguf(path, models.state_dict(), "Q8_0", chosen=lambda _, tensor: tensor.ndim == 2)
    served = load_diffusion_model(path, AS_SAVED)
    monkeypatch.setattr(comfy.utils, "DISABLE_MMAP", True)
    copied = load_diffusion_model(path, AS_SAVED)
    assert mapped(served, path) == {True} and mapped(copied, path) == {False}
    assert torch.equal(models.sample(served), models.sample(copied))
    comfy.model_management.unload_all_models()
    del served
    gc.collect()
    assert not maps_of(path)


def test_mxfp8_is_mapped_unless_folding_changes_its_codes(path):
    folded = Dialect(lambda weight: MxFp8().quantize(weight).tensors(), MX)
    loaded = load_diffusion_model(write(path, models.state_dict(), folded, DIALECTS["mxfp8"]), AS_SAVED)
    stored = load_file(path)
    for name, module in layers_of(loaded).items():
        codes = module.layer().weight.codes
        unchanged = torch.equal(codes, stored[name.removeprefix("diffusion_model.") + ".weight"].view(torch.uint8))
        assert is_mapped(codes, path) == unchanged
    assert True in mapped(loaded, path)


def test_a_file_that_is_converted_is_not_mapped_and_a_map_goes_with_its_model(path):
    converted = load_diffusion_model(int8_file(path), Options("mxfp8"))
    assert layers_of(converted) and not maps_of(path)
    served = load_diffusion_model(path, AS_SAVED)
    assert maps_of(path)
    del served
    gc.collect()
    assert not maps_of(path)


@linux_memory
@pytest.mark.parametrize("source", ["int8 file", *(pytest.param(s, marks=pytest.mark.gpu) for s in FLOAT_SOURCES)])
def test_a_model_that_is_not_mapped_gives_its_ram_back(path, source, monkeypatch):
    monkeypatch.setattr(comfy.utils, "DISABLE_MMAP", True)
    weights = models.random_models.random_weights(models.random_models.flux(1024, 1, 2, 256), torch.bfloat16)
    if source == "float model":
        parent = models.random_models.load(weights, torch.bfloat16)
        parent.offload_device = torch.device("cpu")
    elif source == "float file":
        save_file(weights, path)
    else:
        write(path, weights, DIALECTS["int8 per row"])
    torch.empty(30 << 20, dtype=torch.uint8)  # once glibc has freed a block, it serves smaller ones from its heap
    options = Options() if source in FLOAT_SOURCES else AS_SAVED
    model = quantize_model(parent, options) if source == "float model" else load_diffusion_model(path, options)
    codes = [module.layer().weight.codes for module in layers_of(model).values()]
    assert {tensor.data_ptr() % mmap.PAGESIZE for tensor in codes} == {0}  # a heap may or may not shrink
    size = sum(tensor.nbytes for tensor in codes)
    wait(list(compile_queue.unfinished.values()))  # compiling takes RAM too
    gc.collect()
    held = psutil.Process().memory_info().rss
    del model, codes
    gc.collect()
    assert held - psutil.Process().memory_info().rss > 0.9 * size


def test_shards_and_checkpoints_are_mapped(tmp_path, path):
    items = list(load_file(int8_file(path)).items())
    for number in (1, 2):
        save_file(dict(items[number - 1 :: 2]), tmp_path / f"part-0000{number}-of-00002.safetensors")
    loaded = load_diffusion_model(str(tmp_path / "part-00001-of-00002.safetensors"), AS_SAVED)
    assert mapped(loaded, tmp_path / "part-") == {True}

    whole = str(tmp_path / "whole.safetensors")
    vae = {"vae.pixel_space_vae": torch.ones(())}
    write(whole, models.state_dict(), Dialect(scaled, INT8, prefix=PREFIX), extra=vae)
    assert mapped(load_checkpoint(whole, AS_SAVED)[0], whole) == {True}


def test_a_file_that_comfyui_cannot_map_is_copied_with_one_warning(path, caplog):
    expected = models.sample(load_diffusion_model(int8_file(path), AS_SAVED))
    with open(path, "ab") as file:
        file.write(b"trailing bytes")
    loaded = load_diffusion_model(path, AS_SAVED)
    assert mapped(loaded, path) == {False} and torch.equal(models.sample(loaded), expected)
    assert caplog.text.count("copied into RAM") == 1


def test_a_model_outlives_its_file_being_replaced_or_deleted(tmp_path, path):
    loaded = load_diffusion_model(int8_file(path), AS_SAVED)
    expected = models.sample(loaded)
    other = int8_file(str(tmp_path / "new.safetensors"), seed=1)
    for change in (lambda: os.replace(other, path), lambda: os.remove(path)):
        with contextlib.suppress(PermissionError):  # Windows locks a mapped file
            change()
        assert torch.equal(models.sample(loaded), expected)


def test_a_file_that_is_replaced_between_its_header_and_its_map_is_refused(tmp_path, path, monkeypatch):
    read, other = comfy.utils.load_torch_file, int8_file(str(tmp_path / "new.safetensors"), seed=1)
    monkeypatch.setattr(comfy.utils, "load_torch_file", lambda *a, **k: os.replace(other, path) or read(*a, **k))
    with pytest.raises(OctavoError, match="changed after it was opened"):
        load_diffusion_model(int8_file(path), AS_SAVED)


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_a_nan_among_mapped_fp8_codes_is_refused(path, byte, monkeypatch):
    monkeypatch.setattr("comfyui_octavo.checkpoint.reader._PIECE_BYTES", 50_000)
    state = {key: t.clone() for key, t in load_file(write(path, models.state_dict(), DIALECTS["fp8"])).items()}
    state[f"{QKV}.weight"].view(torch.uint8)[-1, -1] = byte
    save_file(state, path)
    with pytest.raises(OctavoError, match=r"qkv.*not finite"):
        load_diffusion_model(path, AS_SAVED)


DYNAMIC_READER = """
import sys
import comfy_aimdo.control
if not comfy_aimdo.control.init():
    sys.exit(77)
import comfy_aimdo.model_mmap
try:
    comfy_aimdo.model_mmap.ModelMMAP(sys.argv[1])
except RuntimeError:  # as under Wine 8
    sys.exit(77)
import torch
from support import models
import comfy.memory_management, comfy.utils
from comfyui_octavo.host.files.loading import load_diffusion_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.quant.plan import Options

comfy.cli_args.args.bf16_unet = True  # so that the float layers need no cast, and are mapped too
with torch.inference_mode():
    expected = models.sample(load_diffusion_model(sys.argv[1], Options("as_saved")))
    comfy.memory_management.aimdo_enabled = True
    loaded = load_diffusion_model(sys.argv[1], Options("as_saved"))
    for module in layers_of(loaded).values():
        codes = module.weight._qdata  # what ComfyUI asks of a tensor that it reads straight from the file
        assert codes.untyped_storage()._comfy_tensor_file_slice.size == codes.nbytes
        assert codes.is_contiguous() and not codes.storage_offset()
    weight = loaded.model.diffusion_model.img_in.weight
    comfy.utils.copy_to_param(loaded.model, "diffusion_model.img_in.weight", weight.clone())  # as a hook does
    comfy.memory_management.aimdo_enabled = False
    assert torch.equal(models.sample(loaded), expected)
"""


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_dynamic_vram_can_read_the_layers_from_the_file(tmp_path, container):
    """With dynamic VRAM's own reader, which needs no GPU. Its maps are read-only, so a wrong write ends the process."""
    path = str(tmp_path / f"model.{container}")
    if container == "gguf":
        write_gguf(path, models.state_dict(), "Q8_0", chosen=lambda name, tensor: tensor.ndim == 2 and "blocks" in name)
    else:
        write(path, models.state_dict(), DIALECTS["int8 convrot"], DIALECTS["fp8"])
    link_or_copy(tmp_path / "comfyui_octavo")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run(
        [sys.executable, "-c", DYNAMIC_READER, path], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    if done.returncode == 77:
        pytest.skip("comfy-aimdo's library does not load here, or maps no file")
    assert done.returncode == 0, done.stderr
