"""Format versions of stored files, and how an older file's content is brought up to date."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from robench.errors import InputError

Content = dict[str, Any]
Upgrade = Callable[[Content], Content]  # from one version's content to the next one's


def upgraded(content: Mapping[str, Any], upgrades: Sequence[Upgrade], source: object) -> Content:
    """`content` in the newest format of its kind, whose first upgrade starts at version 1. A newer one is refused."""
    newest, version = len(upgrades) + 1, content.get("format_version", 1)
    if str(version) not in map(str, range(1, newest + 1)):
        raise InputError(
            f"{source}: format version {version!r}, but this robench reads up to {newest}; upgrade robench"
        )
    current = dict(content)
    for number in range(int(version), newest):
        current = upgrades[number - 1](current) | {"format_version": number + 1}
    return current
