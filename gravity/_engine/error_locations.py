"""Where an exception was raised, for the events of a failure. Unlike its text, that holds no data."""

import traceback
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_LIBRARY_DIRECTORY = Path(traceback.__file__).parent


def find_error_location(error: BaseException) -> str | None:
    """`file.py:12` for the application's innermost frame, else for a dependency's. None for Gravity's own.

    Of an error that only wraps another, as a `ModelError` does, it is the location of the cause.
    """
    frames = traceback.extract_tb(error.__traceback__)
    if error.__cause__:
        frames += traceback.extract_tb(error.__cause__.__traceback__)
    foreign = [frame for frame in frames if not Path(frame.filename).is_relative_to(_PACKAGE_DIRECTORY)]
    own = [frame for frame in foreign if not _is_library(Path(frame.filename))]
    if not foreign:
        return None
    frame = (own or foreign)[-1]
    return f"{Path(frame.filename).name}:{frame.lineno}"


def _is_library(path: Path) -> bool:
    return "site-packages" in path.parts or path.is_relative_to(_LIBRARY_DIRECTORY)
