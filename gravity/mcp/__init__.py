"""An MCP server's tools, as ordinary tools."""

try:
    import httpx2  # noqa: F401
    import mcp  # noqa: F401
except ImportError as error:
    raise ImportError('gravity.mcp needs the MCP SDK: pip install "gravity-handoff[mcp]"') from error

from gravity.mcp._errors import MCPConnectionError
from gravity.mcp._tools import MCPTools

__all__ = ["MCPConnectionError", "MCPTools"]
