"""What the shell offers for `CONFIG KEY=VALUE`."""

from pathlib import Path


def configs_and_keys(incomplete: str) -> list[str]:
    """Recipes, settings, and the files and folders that could be or hold a config."""
    from covey.config.loading import recipes
    from covey.config.parsing import SUFFIXES
    from covey.config.schema import all_keys

    keys = list(all_keys())
    tables = {key.rpartition(".")[0] for key in keys}
    words = [*recipes(), *(f"{key}=" for key in keys if key not in tables)]
    folder = incomplete[: incomplete.rfind("/") + 1]
    for path in sorted(Path(folder).expanduser().glob("[!.]*")):
        if path.is_dir() or path.suffix in SUFFIXES:
            words.append(folder + path.name)
    return [word for word in words if word.startswith(incomplete)]
