"""The peers' virtual environments, and the environment variables and directories of a measurement."""

import os
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent
PEERS_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gravity-benchmark-peers")

_OPENAI = "openai==3.80.0"
_PROVIDER_SDKS = [_OPENAI, "anthropic==2.25.0", "google-genai==3.12.0"]
PEER_REQUIREMENTS = {
    "agno": ["agno==3.3.11", "sqlalchemy[asyncio]==2.1.11", *_PROVIDER_SDKS],
    "openai-agents": ["openai-agents==0.30.0", _OPENAI],
    "langgraph": [
        "langgraph==1.3.7",
        "langgraph-swarm==0.1.0",
        "langchain==1.7.2",
        "langchain-core==1.9.9",
        "langchain-openai==1.8.11",
        "langgraph-checkpoint-sqlite==3.2.0",
        _OPENAI,
    ],
    "pydantic-ai": ["pydantic-ai-slim[openai,anthropic,google]==2.85.0", *_PROVIDER_SDKS],
    "strands-agents": ["strands-agents[openai]==1.72.0", _OPENAI],
    "agent-framework": [
        "agent-framework-core==1.29.0",
        "agent-framework-openai==1.19.1",
        "agent-framework-orchestrations==1.4.2",
        _OPENAI,
    ],
}
"""The peer that is usually fastest is first, because its wall time sets the time limit of the others."""

OFFLINE_VARIABLES = {
    "AGNO_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_OFFLINE_MODE": "true",
    "NO_PROXY": "127.0.0.1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
"""Set for every measurement: no telemetry, no downloads at start-up, and cached bytecode."""


def install_peer(peer: str) -> Path:
    """Return the interpreter of the peer's virtual environment, which is rebuilt when its requirements change."""
    directory = PEERS_DIRECTORY / peer
    python = directory / "bin" / "python"
    record = directory / "installed.txt"
    requirements = PEER_REQUIREMENTS[peer]
    expected_record = "\n".join([sys.version, *requirements])
    if not record.exists() or record.read_text() != expected_record:
        print(f"Installing {peer} in {directory}", file=sys.stderr)
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, directory], check=True)
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", python, *requirements], check=True)
        record.write_text(expected_record)
    return python


def create_data_directory() -> TemporaryDirectory:
    """Create a directory for databases in the checkout. The system's may be in memory, where `fsync` is free."""
    return TemporaryDirectory(dir=ROOT, prefix=".benchmark-")


def raise_open_file_limit() -> None:
    """Allow thousands of sockets. The default limit is often 1,024."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(8192, hard_limit)), hard_limit))
