"""Where each file that our templates name is downloaded from: the same places as in ComfyUI's own templates."""

_REPOSITORIES = {
    "Comfy-Org/MiniMax-H3": [
        "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot",
        "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq",
        "vae/minimax_h3_video_vae_int8_convrot",
        "vae/minimax_h3_audio_vae_fp32",
    ],
    "Lightricks/LTX-2.3-fp8": ["ltx-2.3-22b-dev-fp8"],
    "Comfy-Org/ltx-2.3": ["split_files/loras/ltx_2.3_22b_distilled_1.1_lora_dynamic_fro09_avg_rank_111_bf16"],
    "Comfy-Org/ltx-2": ["split_files/text_encoders/gemma_3_12B_it_fp4_mixed"],
    "Comfy-Org/Wan_2.1_ComfyUI_repackaged": ["split_files/text_encoders/umt5_xxl_fp8_e4m3fn_scaled"],
    "Comfy-Org/Wan_2.2_ComfyUI_Repackaged": [
        "split_files/diffusion_models/wan2.2_t2v_high_noise_14B_fp8_scaled",
        "split_files/diffusion_models/wan2.2_t2v_low_noise_14B_fp8_scaled",
        "split_files/vae/wan_2.1_vae",
    ],
    "Comfy-Org/z_image_turbo": [
        "split_files/diffusion_models/z_image_turbo_bf16",
        "split_files/diffusion_models/z_image_turbo_int8_convrot",
        "split_files/text_encoders/qwen_3_4b",
        "split_files/text_encoders/qwen_3_4b_fp8_mixed",
        "split_files/vae/ae",
    ],
    "Comfy-Org/Krea-2": [
        "diffusion_models/krea2_turbo_fp8_scaled",
        "text_encoders/qwen3vl_4b_fp8_scaled",
        "loras/krea2_darkbrush",
    ],
    "Comfy-Org/Qwen-Image_ComfyUI": [
        "split_files/diffusion_models/qwen_image_2512_fp8_e4m3fn",
        "split_files/text_encoders/qwen_2.5_vl_7b_fp8_scaled",
        "split_files/vae/qwen_image_vae",
    ],
    "Comfy-Org/Qwen-Image-2.1": [
        "diffusion_models/qwen_image_2.1_int8_convrot",
        "text_encoders/qwen3vl_8b_int8_convrot",
        "vae/qwen_image_2.1_vae_bf16",
    ],
    "Comfy-Org/flux1-dev": ["flux1-dev"],
    "comfyanonymous/flux_text_encoders": ["clip_l", "t5xxl_fp16"],
    "Comfy-Org/flux2-klein": ["split_files/diffusion_models/flux-2-klein-4b"],
    "Comfy-Org/flux2-dev": ["split_files/vae/flux2-vae"],
    "black-forest-labs/flux-3-image-klein-comfy": [
        "diffusion_models/flux3-image-klein-int8-convrot",
        "text_encoders/qwen3vl_4b_int8_convrot",
        "vae/flux2-vae",
    ],
    "stabilityai/stable-diffusion-xl-base-1.0": ["sd_xl_base_1.0"],
}
_DIRECTORIES = {  # of the files that their repository keeps in no folder
    "ltx-2.3-22b-dev-fp8": "checkpoints",
    "sd_xl_base_1.0": "checkpoints",
    "flux1-dev": "diffusion_models",
    "clip_l": "text_encoders",
    "t5xxl_fp16": "text_encoders",
}


def _link(repository: str, path: str) -> dict[str, str]:
    *folders, name = path.split("/")
    return {
        "name": f"{name}.safetensors",
        "url": f"https://huggingface.co/{repository}/resolve/main/{path}.safetensors",
        "directory": folders[-1] if folders else _DIRECTORIES[name],
    }


def link_to(name: str, preferred: str = "") -> dict[str, str]:
    """A file as an entry of a node's `properties.models`: from the `preferred` repository, or the first that has it."""
    repositories = sorted(_REPOSITORIES, key=lambda repository: repository != preferred)
    links = (_link(repository, path) for repository in repositories for path in _REPOSITORIES[repository])
    return next(link for link in links if link["name"] == name)
