"""Which tests are `slow`, and so run only with `--long`.

The default lane touches every feature, and the long one repeats it for each family, precision, template and GPU.
For a test that is named here, the cases whose ids are listed stay in the default lane, and its other cases are slow.
"""

from collections import defaultdict
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]

IN_THE_DEFAULT_LANE = {
    "browser/test_command.py": {
        "test_an_official_template_becomes_a_valid_accelerated_prompt": ["video_wan2_2_14B_t2v", "image_sdxl_simple"],
        "test_what_was_chosen_on_an_octavo_node_stays": ["OctavoQuantizeModel-choice0-8-bit-in mxfp8"],
    },
    "browser/test_command_placement.py": {
        "test_the_detectors_of_official_templates_are_left_alone": ["utility_image_segment_sam3-0"],
        "test_the_same_holds_across_nested_subgraphs": ["KSampler, ModelSave"],
        "test_benchmarks_stock_model_stays_stock_and_the_benchmark_runs": ["the same loader"],
    },
    "browser/test_nodes_and_templates.py": {
        "test_a_workflow_opens_as_its_api_reference": ["octavo_calibrate", "octavo_wan22"],
        "test_templates_open_with_readable_text_and_no_overlaps": [],
    },
    "browser/test_remove.py": {
        "test_the_click_and_then_remove_give_back_an_official_templates_prompt": ["some-canvas nodes"],
        "test_the_demo_becomes_a_stock_workflow_that_runs_and_one_undo_restores_it": ["nodes 2.0"],
        "test_links_are_mended_through_a_subgraph_that_held_only_our_nodes": ["bypassed"],
    },
    "browser/test_setting.py": {
        "test_a_stock_workflow_runs_accelerated_shows_the_seconds_and_keeps_no_trace": ["canvas nodes"],
        "test_its_png_opens_and_runs_on_a_server_without_octavo": [],
        "test_with_several_users_each_browser_has_its_own_users_setting": [],
        "test_an_error_while_sampling_is_on_the_users_sampler": [],
        "test_a_run_with_nothing_to_compare_offers_the_comparison_which_shows_both_times_and_pictures": [
            "ToggleEveryWorkflow"
        ],
    },
    "fusion/test_chunking.py": {"test_a_family_in_chunks": ["wan", "flux"]},
    "host/test_accelerate.py": {
        "test_every_family_is_fused_and_no_further_from_float": [
            "flux-mxfp8",
            *(f"{name}-int8" for name in ("klein", "krea2", "z_image", "qwen", "anima", "ltx2", "wan", "h3")),
        ],
        "test_a_recording_that_is_not_rewritten_gives_the_hosts_bits": ["flux", "sdxl", "ltx2"],
    },
    "host/test_attention_8bit.py": {"test_a_family_keeps_its_accuracy": ["wan", "krea2"]},
    "host/test_calibrate.py": {
        "test_it_beats_plain_quantization_on_new_noise_and_leaves_the_parent_alone": ["wan-int8-3"],
        "test_the_default_file_is_for_stock_and_keeps_the_gain": ["flux"],
        "test_an_fp8_or_int8_model_with_a_lora_is_a_source": ["fp8-stock"],
    },
    "host/test_fused_vaes.py": {
        "test_a_family_is_fused_and_gives_comfyuis_result": [
            *(f"{name}-decode" for name in ("sd", "wan", "wan22", "ltx")),
            *(f"{name}-encode" for name in ("sd", "wan", "ltx")),
        ],
        "test_in_bfloat16_it_is_as_close_to_float32_as_comfyui": ["sd"],
        "test_the_error_of_int8_has_no_seams_bands_or_flicker": ["ltx"],
        "test_weights_that_are_patched_and_then_overwritten_as_streamed_ones_are": ["sd"],
    },
    "host/test_gguf_models.py": {"test_it_is_as_close_to_its_exact_values_as_int8_is_to_float": ["flux-Q4_K"]},
    "host/test_graph.py": {"test_torch_compile_has_no_breaks_of_ours_and_few_graphs": ["before"]},
    "host/test_load_clip_files.py": {
        "test_it_builds_what_stock_does_and_quantizes_as_the_quantize_node_does": ["flux-t5 l", "hidream-llama g t5 l"],
        "test_the_other_pairs_fill_their_encoders": ["ace"],
    },
    "host/test_mapping.py": {"test_dynamic_vram_can_read_the_layers_from_the_file": ["safetensors"]},
    "host/test_accelerate_vae.py": {
        "test_it_decodes_and_encodes_as_the_parent_does_and_leaves_it_alone": ["sd", "ltx"],
        "test_in_tiles": ["sd"],
        "test_int8_is_close_and_the_same_whatever_ran_before": ["ltx", "h3"],
    },
    "host/test_quantize_model.py": {"test_every_precision_samples_and_is_as_close_as_stock": ["flux-bf16", "wan-fp16"]},
    "host/test_saving.py": {"test_convert_picks_the_layers_that_the_node_picks": ["flux", "wan"]},
    "kernels/test_compile.py": {"test_every_kernel": ["sm_89", "sm_90"]},  # between them, these run every kernel
    "kernels/test_pixel_pass.py": {
        "test_every_operation": ["group-320-dtype1-triton", "l2-96-dtype0-triton", "layer-224-dtype0-triton"],
        "test_any_strides_and_in_place": ["channels first-group", "unaligned channels-rms", "some rows-rms"],
        "test_a_border_and_upsampling_into_later_frames_of_a_buffer": [
            f"{case}-{ops}" for case in ("zeros-upsample0", "reflect-upsample1") for ops in ("triton", "torch")
        ],
        "test_int8_is_as_fine_for_a_dim_pixel_as_for_a_bright_one": ["96-zeros-triton", "320-replicate-torch"],
    },
    "kernels/test_gemv.py": {
        "test_every_format": ["int8", "mxfp8", "nvfp4", "w4a8", "Q4_K", "Q6_K"],
        "test_any_bytes_give_the_int8_values_that_unpacking_does": ["4-16-False", "6-16-False"],
        "test_narrow_weights_whose_rows_are_hardly_aligned": ["int8-1-16", "Q5_0-5-96"],
    },
    "runtime/test_gemv_backend.py": {"test_a_whole_call_with_a_lora": ["Gguf(type_name='Q4_K', width=256)-5"]},
    "server/test_cached_runs.py": {
        "test_save_model_writes_again_only_when_its_own_file_has_gone": ["[]"],
        "test_benchmark_shows_each_precisions_own_figures_on_a_cached_run": ["[]"],
    },
    "server/test_demo.py": {
        "test_each_precision_draws_nearly_the_float_picture": ["int8", "w4a8"],
        "test_the_calibrate_template_reloads_to_the_picture_that_it_showed": [],
        "test_a_server_whose_port_is_taken_as_it_starts_takes_another": [],
    },
    "server/test_workflows.py": {
        "test_the_workflow_runs_accelerated_on_a_small_model_and_stays_close_to_stock": ["octavo_lora", "octavo_wan22"]
    },
    "test_package.py": {
        "test_an_install_holds_every_file_and_links_itself": ["wheel"],
        "test_an_install_runs_the_demo_from_an_empty_folder": [],
    },
}


def slow_tests(items):
    """If one of a test's listed ids has gone, none of its cases is slow: a stale entry costs time, and no check."""
    cases = defaultdict(dict)
    for item in items:
        file, case = item.path.resolve().relative_to(TESTS).as_posix(), item.name.partition("[")[2][:-1]
        cases[file, item.originalname][case] = item
    for (file, name), by_id in cases.items():
        kept = IN_THE_DEFAULT_LANE.get(file, {}).get(name)
        if kept is not None and by_id.keys() >= set(kept):
            yield from (item for case, item in by_id.items() if case not in kept)
