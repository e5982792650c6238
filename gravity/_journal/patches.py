"""Patches of large state fields, so that the journal grows by each change and not by the whole value."""

from collections.abc import Iterator, Mapping

from gravity._validation.json_data import copy_json, dump_json
from gravity.aliases import Json
from gravity.events import PatchOperation

MIN_PATCHED_SIZE = 1_000
"""A field of fewer JSON characters is stored whole."""


def build_patch(name: str, old: Json, new: Json) -> list[PatchOperation] | None:
    """The operations that turn field `name` from `old` into `new`, or None if it is better stored whole."""
    new_text = dump_json(new)
    if len(new_text) < MIN_PATCHED_SIZE:
        return None
    patch = list(_compare([name], old, new))
    if len(dump_json(patch)) > len(new_text) // 2:
        return None
    # The comparison uses ==, for which 1 equals True and the order of keys does not count.
    is_exact = dump_json(apply_patch({name: old}, patch)[name]) == new_text
    return patch if is_exact else None


def _compare(path: list[str | int], old: Json, new: Json) -> Iterator[PatchOperation]:
    if old == new:
        return
    is_same_sequence_type = type(old) is type(new) and isinstance(new, list | str)
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() - new.keys():
            yield {"op": "remove", "path": [*path, key]}
        for key, value in new.items():
            if key in old:
                yield from _compare([*path, key], old[key], value)
            else:
                yield {"op": "set", "path": [*path, key], "value": value}
    elif not is_same_sequence_type or len(new) < len(old):
        yield {"op": "set", "path": path, "value": new}
    elif new[: len(old)] == old:
        yield {"op": "append", "path": path, "value": new[len(old) :]}
    elif new[len(new) - len(old) :] == old:
        yield {"op": "prepend", "path": path, "value": new[: len(new) - len(old)]}
    elif isinstance(new, str):
        yield {"op": "set", "path": path, "value": new}
    else:
        for index, item in enumerate(old):
            yield from _compare([*path, index], item, new[index])
        if len(new) > len(old):
            yield {"op": "append", "path": path, "value": new[len(old) :]}


def apply_patch(values: Mapping[str, Json], patch: list[PatchOperation]) -> dict[str, Json]:
    """A patched copy of `values`, which shares all that the patch does not touch."""
    result = dict(values)
    copied_ids: set[int] = set()
    for operation in patch:
        parent: Json = result
        *ancestors, key = operation["path"]
        for ancestor in ancestors:
            if id(parent[ancestor]) not in copied_ids:
                parent[ancestor] = parent[ancestor].copy()
                copied_ids.add(id(parent[ancestor]))
            parent = parent[ancestor]
        value = copy_json(operation.get("value"))
        match operation["op"]:
            case "set":
                parent[key] = value
            case "remove":
                del parent[key]
            case "append":
                parent[key] = parent[key] + value
            case "prepend":
                parent[key] = value + parent[key]
    return result
