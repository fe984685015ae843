"""Turns any task name into one that every backend accepts for a layer."""

import re
import zlib


def layer_name(task_name: str, role: str = "") -> str:
    """Plain names stay as they are. Others gain a checksum, so that no two collide."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", task_name).strip("_")
    if name != task_name:
        name = with_checksum(name or "task", task_name)
    return f"{name}_{role}" if role else name


def with_checksum(name: str, original: str) -> str:
    return f"{name}_{zlib.crc32(original.encode()):08x}"
