"""Tools on an MCP server."""

from gateway.tools.sources.mcp.source import McpSource

__all__ = ["McpSource"]
