"""A team on the web: an AG-UI endpoint and the inspector, as a server or as an ASGI app to mount."""

try:
    import ag_ui.core  # noqa: F401
    import starlette  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise ImportError('The web server needs an extra: pip install "gravity-handoff[serve]"') from error

from gravity.web._access import Authorize, Customer, Operator
from gravity.web._app import App
from gravity.web._server import serve

__all__ = ["App", "Authorize", "Customer", "Operator", "serve"]
