"""The files that our loaders offer."""

import folder_paths

from ...checkpoint.gguf_file import GGUF_SUFFIX


def model_names(folder: str) -> list[str]:
    """ComfyUI's own list for a kind of folder, and the GGUF files there, which its loaders must not be offered."""
    names = set(folder_paths.get_filename_list(folder))
    for root in folder_paths.get_folder_paths(folder):
        files, _ = folder_paths.recursive_search(root, excluded_dir_names=[".git"])
        names.update(folder_paths.filter_files_extensions(files, [GGUF_SUFFIX]))
    return sorted(names)
