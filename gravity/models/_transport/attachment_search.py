"""Finds which attachments a server refuses, so that only those are replaced by placeholders."""

from collections.abc import Awaitable, Callable

from gravity.models._codecs.attachments import Attachment
from gravity.models._failures import Cause, Failure
from gravity.models.base import Reply

_MAX_SINGLE_GUESSES = 4
_MAX_PROBES = 24
_KIND_PATTERNS = {"image": "image|vision", "file": "pdf|document|file", "audio": "audio"}

type SendWithout = Callable[[list[Attachment]], Awaitable[Reply]]


def may_be_caused_by_attachment(failure: Failure) -> bool:
    """Servers have no common way to report a refused attachment, and many do not mention it."""
    return failure.cause in (Cause.ATTACHMENT, Cause.INVALID_REQUEST, Cause.CLIENT_ERROR)


class AttachmentSearch:
    """Sends a request again without some of `attachments`, which are in conversation order.

    A refused request is free and an accepted one is billed, so likely causes are tried before a bisection.
    """

    def __init__(self, attachments: list[Attachment], failure: Failure, send_without: SendWithout) -> None:
        self.refused: list[Attachment] = []
        self._attachments = attachments
        self._failure = failure
        self._send_without = send_without
        self._reply: Reply | None = None
        self._accepted: set[Attachment] = set()
        self._probe_count = 0

    async def run(self) -> Reply:
        """The reply to the request without `refused`. Raises the first failure if attachments were not its cause."""
        everything = set(self._attachments)
        for guess in self._list_guesses():
            if guess and len(guess) < len(everything) and await self._probe(everything - set(guess)):
                break
        else:
            if not await self._probe(set()):
                raise self._failure
            await self._bisect(self._attachments[::-1])
        assert self._reply is not None
        self.refused = [attachment for attachment in self._attachments if attachment not in self._accepted]
        return self._reply

    def _list_guesses(self) -> list[list[Attachment]]:
        guesses = [[attachment for attachment in self._attachments if attachment.is_corrupt()]]
        if self._failure.cause is not Cause.ATTACHMENT or self._failure.mentions(
            "too many|at most|maximum.{0,20}images"
        ):
            return guesses
        named = [each for each in self._attachments if self._failure.mentions(_KIND_PATTERNS[each.kind])]
        suspects = named or self._attachments
        return guesses + [[attachment] for attachment in suspects[::-1][:_MAX_SINGLE_GUESSES]]

    async def _bisect(self, suspects: list[Attachment]) -> None:
        """Accept what can be accepted of `suspects`, newest first. Together they are known to be refused."""
        if len(suspects) == 1:
            return
        newer = suspects[: len(suspects) // 2]
        older = suspects[len(suspects) // 2 :]
        if await self._probe(self._accepted.union(newer)):
            await self._bisect(older)
            return
        await self._bisect(newer)
        if not await self._probe(self._accepted.union(older)):
            await self._bisect(older)

    async def _probe(self, included: set[Attachment]) -> bool:
        """Whether the server accepts the request with only the `included` attachments."""
        if self._probe_count >= _MAX_PROBES:
            return False
        self._probe_count += 1
        try:
            self._reply = await self._send_without([each for each in self._attachments if each not in included])
        except Failure as failure:
            if may_be_caused_by_attachment(failure):
                return False
            raise
        self._accepted = included
        return True
