"""What the examples share: the choice of model, and a printed turn.

With MODEL set, that model runs. With BASE_URL too, `OpenAICompatible` calls that server, with API_KEY if set.
"""

import os

from gravity import OpenAICompatible
from gravity.testing import ScriptedModel

MODEL = os.environ.get("MODEL")


def make_model(*script):
    """Return the model that MODEL names, or else a scripted model that gives these replies."""
    if not MODEL:
        return ScriptedModel(script)
    if base_url := os.environ.get("BASE_URL"):
        return OpenAICompatible(MODEL, base_url=base_url, api_key=os.environ.get("API_KEY"))
    return MODEL


def print_turn(result, *, expected_path):
    """Print a turn. The scripted models must follow `expected_path`; a real model makes its own choices."""
    print(f"{' -> '.join(result.path)}: {result.status if result.output is None else result.output}")
    assert MODEL or result.path == expected_path
