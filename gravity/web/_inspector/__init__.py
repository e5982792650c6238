"""The inspector page's API. Each call has a JSON body, so that any string can be a session id."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from gravity import GravityError
from gravity.web._access import Caller, Operator
from gravity.web._followers import FollowerRegistry
from gravity.web._http import make_json_response, read_body
from gravity.web._inspector import actions, graph, listings, reads, watch
from gravity.web._inspector.command import Command, CommandContext
from gravity.web._inspector.errors import to_operator_error
from gravity.web._inspector.overview import OverviewCache
from gravity.web._supervisor import TurnSupervisor

COMMANDS: dict[str, type[Command]] = {
    "team": reads.GetTeam,
    "graph": graph.GetGraph,
    "sessions": listings.ListSessions,
    "inbox": listings.ListRequests,
    "events": reads.ReadEvents,
    "view": reads.GetView,
    "usage": reads.GetUsage,
    "watch": watch.WatchChanges,
    "decide": actions.ResolveRequest,
    "message": actions.SendCustomerMessage,
    "say": actions.SendReply,
    "transfer": actions.TransferSession,
    "resume": actions.ResumeSession,
    "stop": actions.StopTurn,
    "retry": actions.RetryMessage,
    "fork": actions.ForkSession,
}


class InspectorEndpoint:
    def __init__(self, supervisor: TurnSupervisor, followers: FollowerRegistry) -> None:
        self._supervisor = supervisor
        self._followers = followers
        self._overviews = OverviewCache(supervisor.team.store)

    async def handle_command(self, command_type: type[Command], request: Request, caller: Caller) -> Response:
        if not isinstance(caller, Operator):
            raise HTTPException(403, "The inspector is for operators.")
        command = await read_body(request, command_type)
        context = CommandContext(caller, self._supervisor, self._followers, self._overviews)
        try:
            result = await command.execute(context)
        except GravityError as error:
            if operator_error := to_operator_error(error):
                raise operator_error from None
            raise
        return result if isinstance(result, Response) else make_json_response(result)
