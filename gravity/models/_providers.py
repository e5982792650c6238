"""The providers that plain model names reach directly, and their environment variables."""

from typing import NamedTuple


class Provider(NamedTuple):
    """A provider's defaults. Of each tuple of variables, the first that is set applies.

    Attributes:
        name: The prefix of its plain model names.
        bearer_variable: The one of `key_variables` that is sent as a bearer token, whatever `key_header` is.
    """

    name: str
    base_url: str | None = None
    key_variables: tuple[str, ...] = ()
    base_url_variables: tuple[str, ...] = ()
    header_variables: tuple[tuple[str, tuple[str, ...]], ...] = ()
    key_header: str = "authorization"
    bearer_variable: str | None = None
    requires_key: bool = True

    def list_variables(self) -> tuple[str, ...]:
        header_variables = (variable for _, variables in self.header_variables for variable in variables)
        return (*self.key_variables, *self.base_url_variables, *header_variables)

    def owns_host(self, host: str) -> bool:
        """Whether `host` is the provider's API host, or a regional one under it such as `eu.api.openai.com`."""
        if self.base_url is None:
            return False
        own_host = self.base_url.split("/")[2]
        return f".{host.lower().removesuffix(':443')}".endswith(f".{own_host}")


UNKNOWN_PROVIDER = Provider("", requires_key=False)
OPENAI = Provider(
    "openai",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    (("openai-organization", ("OPENAI_ORGANIZATION", "OPENAI_ORG_ID")), ("openai-project", ("OPENAI_PROJECT_ID",))),
)
ANTHROPIC = Provider(
    "anthropic",
    "https://api.anthropic.com",
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
    key_header="x-api-key",
    bearer_variable="ANTHROPIC_AUTH_TOKEN",
)
GEMINI = Provider(
    "gemini",
    "https://generativelanguage.googleapis.com/v1beta",
    ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    ("GEMINI_API_BASE",),
    key_header="x-goog-api-key",
)
OPENROUTER = Provider(
    "openrouter",
    "https://openrouter.ai/api/v1",
    ("OPENROUTER_API_KEY", "OR_API_KEY"),
    ("OPENROUTER_API_BASE",),
    (("http-referer", ("OR_SITE_URL",)), ("x-title", ("OR_APP_NAME",))),
)
PROVIDERS = {
    provider.name: provider
    for provider in (
        OPENAI,
        ANTHROPIC,
        GEMINI,
        OPENROUTER,
        Provider("deepseek", "https://api.deepseek.com", ("DEEPSEEK_API_KEY",), ("DEEPSEEK_API_BASE",)),
        Provider("groq", "https://api.groq.com/openai/v1", ("GROQ_API_KEY",), ("GROQ_API_BASE",)),
        Provider("xai", "https://api.x.ai/v1", ("XAI_API_KEY",), ("XAI_API_BASE",)),
        Provider("hosted_vllm", None, ("HOSTED_VLLM_API_KEY",), ("HOSTED_VLLM_API_BASE",), requires_key=False),
    )
}
