"""Where recipes live: `octavo_recipes` in ComfyUI's output folder."""

import itertools
import re
from pathlib import Path

import folder_paths

from ...errors import OctavoError, quoted
from ...quant.recipe import Recipe

NO_RECIPE = "none"


def _folder() -> Path:
    return Path(folder_paths.get_output_directory()) / "octavo_recipes"


def recipe_names() -> list[str]:
    """The options of a loader's `recipe` input."""
    return [NO_RECIPE, *sorted(path.name for path in _folder().glob("*.json"))]


def recipe_path(name: str) -> Path | None:
    """The file behind one of `recipe_names`."""
    if name not in recipe_names():
        raise OctavoError(f"There is no recipe {quoted(name)} in {quoted(_folder())}. Choose one from the list.")
    return None if name == NO_RECIPE else _folder() / name


def check_recipe_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w .-]{0,59}", name):
        raise OctavoError(
            f"{quoted(name)} cannot name a recipe. Use up to 60 letters, digits, spaces, '.', '_' or '-'."
        )


def save_recipe(recipe: Recipe, name: str) -> Path:
    """Write `name` with the first free number after it. An earlier recipe, perhaps edited, is never replaced."""
    check_recipe_name(name)
    _folder().mkdir(parents=True, exist_ok=True)
    paths = (_folder() / f"{name.removesuffix('.json')}_{number:05}.json" for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("x", encoding="utf-8") as file:
        file.write(recipe.dumps())
    return path
