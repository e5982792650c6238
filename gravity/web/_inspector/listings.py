"""Searching the sessions and the inbox."""

import json
from typing import Any

from gravity import Request
from gravity.stores.base import SessionInfo, Status
from gravity.web._http import Seq
from gravity.web._inspector.command import Command, CommandContext

_ROWS_PER_PAGE = 50
_SCAN_PAGE_SIZE = 2_000
_MAX_SCANNED_SESSIONS = 200_000
_MAX_PREVIEW_ARGUMENTS = 6
_MAX_PREVIEW_LENGTH = 60


class _Search(Command):
    """`text` is part of a session's id, or a request's id. `tool` is that of an open request."""

    text: str = ""
    agent: str | None = None
    tool: str | None = None

    def matches_text(self, identifier: str) -> bool:
        return self.text.strip().casefold() in identifier.casefold()


class ListRequests(_Search):
    """A page of the inbox. An `offset` past the end gives the last page."""

    offset: Seq = 0

    async def execute(self, context: CommandContext) -> object:
        operator = context.operator
        requests = await context.team.store.pending(prefix=operator.prefix)
        visible = [request for request in requests if await operator.owns(request.session_id)]
        matches = [request for request in visible if self._matches(request)]
        last_offset = max(len(matches) - 1, 0) // _ROWS_PER_PAGE * _ROWS_PER_PAGE
        offset = min(self.offset, last_offset)
        return {
            "rows": [_dump_request(request) for request in matches[offset : offset + _ROWS_PER_PAGE]],
            "offset": offset,
            "page_size": _ROWS_PER_PAGE,
            "match_count": len(matches),
            "total": len(visible),
            "tools": sorted({request.tool for request in visible if request.tool}),
        }

    def _matches(self, request: Request) -> bool:
        matches_filters = self.agent in (None, request.agent) and self.tool in (None, request.tool)
        return matches_filters and (self.matches_text(request.session_id) or self.matches_text(request.id))


class ListSessions(_Search):
    """A page of sessions, from the one changed last. `after` and `after_updated` are of the previous page's last."""

    status: Status | None = None
    after: str | None = None
    after_updated: float = 0.0

    async def execute(self, context: CommandContext) -> object:
        store = context.team.store
        operator = context.operator
        request_session_id = await store.locate(self.text.strip()) if self.text.strip() else None
        tool_session_ids = await self._find_sessions_with_tool(context)

        def matches(info: SessionInfo) -> bool:
            has_tool = tool_session_ids is None or info.id in tool_session_ids
            has_text = self.matches_text(info.id) or info.id == request_session_id
            return has_tool and has_text and self.agent in (None, info.agent)

        cursor = None if self.after is None else SessionInfo.of(self.after, "", "idle", 0, self.after_updated)
        rows: list[SessionInfo] = []
        page_size = _ROWS_PER_PAGE + 1
        scanned_count = 0
        while len(rows) <= _ROWS_PER_PAGE and scanned_count < _MAX_SCANNED_SESSIONS:
            page = await store.sessions(
                limit=page_size, after=cursor, recent=True, status=self.status, prefix=operator.prefix
            )
            rows += [info for info in page if matches(info) and await operator.owns(info.id)]
            if len(page) < page_size:
                break
            scanned_count += page_size
            page_size = _SCAN_PAGE_SIZE
            cursor = page[-1]
        return {
            "rows": [_dump_session(info) for info in rows[:_ROWS_PER_PAGE]],
            "more": len(rows) > _ROWS_PER_PAGE,
            "scan_limit": _MAX_SCANNED_SESSIONS if scanned_count >= _MAX_SCANNED_SESSIONS else None,
        }

    async def _find_sessions_with_tool(self, context: CommandContext) -> set[str] | None:
        if self.tool is None:
            return None
        requests = await context.team.store.pending(prefix=context.operator.prefix)
        return {request.session_id for request in requests if request.tool == self.tool}


def _dump_session(info: SessionInfo) -> dict[str, Any]:
    return {"id": info.id, "agent": info.agent, "status": info.status, "updated": info.updated}


def _dump_request(request: Request) -> dict[str, Any]:
    return {
        "id": request.id,
        "kind": request.kind,
        "session_id": request.session_id,
        "agent": request.agent,
        "tool": request.tool,
        "message": _truncate_text(request.message),
        "arguments": _preview_arguments(request.args or {}),
        "opened_at": request.opened_at,
    }


def _preview_arguments(args: dict[str, Any]) -> list[str]:
    """The shortest values first: an amount or an id says more in a row than the start of a note does."""
    texts = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in args.items()
        if value is not None
    }
    names = sorted(texts, key=lambda name: len(texts[name]))
    previews = [_truncate_text(f"{name}: {texts[name]}") for name in names[:_MAX_PREVIEW_ARGUMENTS]]
    if len(names) > _MAX_PREVIEW_ARGUMENTS:
        previews.append(f"and {len(names) - _MAX_PREVIEW_ARGUMENTS} more")
    return previews


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_PREVIEW_LENGTH else f"{text[:_MAX_PREVIEW_LENGTH]}…"
