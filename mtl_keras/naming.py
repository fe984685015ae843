"""Turns any task name into one that every backend accepts for a layer."""

import re
import zlib


def layer_name(task_name: str, role: str = "") -> str:
    """Plain names stay as they are. Others gain a checksum, so that no two collide."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", task_name).strip("_")
    if name != task_name:
        name = f"{name or 'task'}_{zlib.crc32(task_name.encode()):08x}"
    return f"{name}_{role}" if role else name
