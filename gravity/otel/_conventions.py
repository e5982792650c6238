"""The conventions' names for providers, token counts and finish reasons."""

from gravity import Model, OpenAICompatible, Reply

USAGE_NAMES = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_write.input_tokens",
    "reasoning_tokens": "reasoning.output_tokens",
}
"""For each key of `Tokens`, how the names of its attribute and of its counter end."""

_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "bedrock_converse": "aws.bedrock",
    "cohere_chat": "cohere",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "moonshot": "moonshot_ai",
    "vertex_ai": "gcp.vertex_ai",
    "vertex_ai_beta": "gcp.vertex_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}
"""The prefixes of model names that the conventions spell differently."""


def get_provider_name(model: Model, reply: Reply | None = None) -> str | None:
    """The reply's provider counts first, because a `Fallback` has none of its own."""
    provider = (reply and reply.provider) or model.provider
    if provider:
        return _PROVIDER_NAMES.get(provider, provider)
    if isinstance(model, OpenAICompatible):
        return "openai"  # the conventions name the protocol where the server is unknown
    return None


def get_finish_reason(reply: Reply) -> str:
    """The conventions' name for how `reply` ended."""
    if reply.finish == "refused":
        return "content_filter"
    if reply.finish == "stop" and reply.calls:
        return "tool_call"
    return reply.finish
