//! The MCP server of the coppice command.
