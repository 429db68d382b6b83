"""Finds the data cards that a command's names stand for."""

from pathlib import Path

from pcp_core.data.cards import DataCard, find_card_directory, get_data_registry
from pcp_core.errors import PcpError
from pcp_core.recipes.loading import get_recipe_registry, load_recipe


def resolve_data_cards(names: list[str], root: Path | None) -> dict[Path, DataCard]:
    """Return the cards by directory, for `names` of cards and of recipes that use some.

    `root` replaces the working directory, or a recipe's `data.root`.
    """
    registry, cards = get_data_registry(), {}
    for name in names:
        is_recipe = name in get_recipe_registry().registrations or Path(name).suffix
        if name in registry.registrations or not is_recipe:
            cards[(root or Path()).absolute() / name] = registry.get_item(name)
            continue
        data = load_recipe(name).data
        data.root = str(root.absolute()) if root else data.root
        for key, source in data.get_sources().items():
            for path in source.list_local_paths():
                if directory := find_card_directory(path, Path(data.root)):
                    cards[directory] = registry.get_item(directory.name)
                elif not path.exists():
                    raise PcpError(f"{name}: data.{key} is {path}, which no data card describes.")
    return cards
