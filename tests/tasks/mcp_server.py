"""An MCP server that keeps notes in SQLite: python mcp_server.py DATABASE."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

try:
    from mcp.server import MCPServer
except ImportError:  # version 1 of the SDK
    from mcp.server import FastMCP as MCPServer

if os.path.exists(os.environ.get("DOWN_IF", "")):
    sys.exit("the disk is not mounted")
server = MCPServer("notes", log_level="CRITICAL")
remembered = []


def sql(statement, *values):
    with closing(sqlite3.connect(sys.argv[1])) as database, database:
        return database.execute(statement, values).fetchall()


@server.tool()
def add(text: str) -> str:
    """Add a note."""
    sql("INSERT OR IGNORE INTO notes VALUES (?)", text)
    return f"Added at {time.time_ns()}." if "CLOCK" in os.environ else "Added."


@server.tool(annotations={"readOnlyHint": True})
def notes() -> str:
    """List the notes."""
    return ", ".join(text for (text,) in sql("SELECT text FROM notes ORDER BY text"))


@server.tool()
def remember(text: str = "") -> str:
    """Keep a text in memory, and list those that are kept."""
    remembered.extend(filter(None, [text]))
    return ", ".join(remembered)


@server.tool()
def read(path: str) -> str:
    """Read a file."""
    return f"{Path(path).resolve()}: {Path(path).read_text()}"


@server.tool()
def misbehave(how: str) -> str:
    """Die, hang, start a child, or show the environment variables."""
    if how == "die":
        os._exit(1)
    if how == "hang":
        time.sleep(600)
    if how == "child":
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", sys.argv[1]])
    return str(dict(os.environ))


sql("CREATE TABLE IF NOT EXISTS notes (text UNIQUE)")
server.run()
