"""Hypothesis strategies and settings. Set GRAVITY_FUZZ to a number of examples for a longer search."""

import copy
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

fuzz_settings = settings(
    max_examples=int(os.environ.get("GRAVITY_FUZZ", 60)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def concatenations(*pieces):
    """Text or bytes that consist of a few of `pieces`."""
    return st.lists(st.sampled_from(pieces), max_size=10).map(pieces[0][:0].join)


texts = st.text(max_size=8) | concatenations(
    "\ud83d", "\ude00", "\0", "{", "}", '"', "\\u", "\u2028", " ", "a", "data:image/"
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
json_values = st.recursive(
    scalars, lambda s: st.lists(s, max_size=3) | st.dictionaries(texts, s, max_size=3), max_leaves=6
)


def list_locations(value):
    """Each container and key in JSON data."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        yield from list_locations(value[key])


@st.composite
def mutations(draw, *samples):
    """One of the samples, with a few members replaced or removed."""
    value = copy.deepcopy(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 3))):
        if found := list(list_locations(value)):
            container, key = found[draw(st.integers(0, len(found) - 1))]
            if draw(st.integers(0, 4)):
                container[key] = draw(json_values)
            else:
                del container[key]
    return value


def make_nested_arrays(depth):
    return "[" * depth + "]" * depth
