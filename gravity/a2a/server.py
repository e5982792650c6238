"""The A2A endpoint that `gravity.web.App(a2a=True)` mounts: JSON-RPC, and the agent card."""

from collections.abc import Mapping

from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.types import AgentCard
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, PROTOCOL_VERSION_1_0, TransportProtocol
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gravity import ConfigError, Team
from gravity.a2a._handler import TeamRequestHandler
from gravity.a2a._host import Caller, Host
from gravity.a2a._parts import INPUT_MEDIA_TYPES, OUTPUT_MEDIA_TYPES
from gravity.a2a._served_tasks import ServedTasks
from gravity.aliases import Json

__all__ = ["CARD_PATH", "RPC_PATH", "A2AEndpoint", "Caller", "Host"]

RPC_PATH = "/a2a"
CARD_PATH = AGENT_CARD_WELL_KNOWN_PATH


class A2AEndpoint:
    """`card_fields` replace those of the default card. They have the names of the card's JSON form."""

    def __init__(self, host: Host, card_fields: Mapping[str, Json]) -> None:
        self._host = host
        try:
            self._card = MessageToDict(ParseDict(_build_default_card(host.team) | dict(card_fields), AgentCard()))
        except ParseError as error:
            raise ConfigError(f"a2a must be a bool, or a mapping with fields of an agent card: {error}") from None

    async def send_card(self, request: Request) -> Response:
        """The card needs no authorisation, as it tells a client how to authenticate."""
        base_url = str(request.url.replace(query="")).removesuffix(CARD_PATH).removesuffix(RPC_PATH)
        interface = {
            "url": base_url + RPC_PATH,
            "protocolBinding": TransportProtocol.JSONRPC.value,
            "protocolVersion": PROTOCOL_VERSION_1_0,
        }
        return JSONResponse({"supportedInterfaces": [interface]} | self._card)

    async def handle_request(self, request: Request, caller: Caller) -> Response:
        handler = TeamRequestHandler(ServedTasks(self._host, caller))
        return await JsonRpcDispatcher(handler).handle_requests(request)


def _build_default_card(team: Team) -> dict[str, Json]:
    """It is public, so it names only the entry: no other member, no tool and no instructions."""
    description = team.description or f"The {team.name} agent."
    return {
        "name": team.name,
        "description": description,
        "version": "1",
        "capabilities": {"streaming": True, "pushNotifications": False},
        "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"bearer": {}}}],
        "defaultInputModes": list(INPUT_MEDIA_TYPES),
        "defaultOutputModes": list(OUTPUT_MEDIA_TYPES),
        "skills": [{"id": "chat", "name": team.name, "description": description, "tags": ["chat"]}],
    }
