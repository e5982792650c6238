"""The inner end of a model's middleware chain. It keeps the stream, `native` and usage right, whatever is changed."""

import copy
from decimal import Decimal
from typing import Any, cast

from gravity._validation.json_data import copy_json
from gravity.aliases import Json
from gravity.models.base import Model, ModelRequest, Reply, call_model
from gravity.usage import Tokens


class WrappedModelCall:
    """One step's call of `model`. Middleware gets `request`, and may enter `call_model` any number of times."""

    def __init__(self, model: Model, request: ModelRequest) -> None:
        self._model = model
        self._original = request
        self._replies: list[Reply] = []
        self._messages = copy_json(request.messages)  # the view's cache and the agent's tools share the originals
        self.request = copy.replace(
            request, messages=list(self._messages), tools=copy_json(request.tools), native=copy_json(request.native)
        )

    async def call_model(self, request: ModelRequest) -> Reply:
        if self._original.on_text:
            await self._original.on_text(None)  # retracts the text of an earlier attempt
        if request.native and request.native == self._original.native:
            request = copy.replace(request, native=self._reindex_native(request.messages))
        reply = await call_model(request.model or self._model, request)
        self._replies.append(copy.replace(reply))
        return reply

    def _reindex_native(self, messages: list[dict[str, Json]]) -> dict[int, Json]:
        """`native` is keyed by message index, and middleware may have added or removed messages."""
        old_indexes = _list_reply_indexes(self._messages)
        new_indexes = _list_reply_indexes(messages)
        if len(old_indexes) == len(new_indexes):
            moves = dict(zip(old_indexes, new_indexes, strict=True))
        else:
            old_index_by_id = {id(self._messages[index]): index for index in old_indexes}
            moves = {old_index_by_id.get(id(messages[index]), -1): index for index in new_indexes}
        return {moves[index]: data for index, data in self._original.native.items() if index in moves}

    def complete_reply(self, reply: Reply) -> Reply:
        """`reply`, which middleware returned, with the usage of the calls that were made for it."""
        if not self._replies:
            no_tokens = Tokens(input_tokens=0, output_tokens=0, cached_tokens=0, cost="0")
            return copy.replace(reply, usage=reply.usage or no_tokens, model=reply.model or self._model.name)
        last = self._replies[-1]
        model = reply.model or last.model
        usage = reply.usage
        usages = [each.usage for each in self._replies if each.usage and each.model == model]
        if usages and (usage is None or usage in usages):
            usage = usages[0] if len(usages) == 1 else _sum_tokens(usages)
        provider = reply.provider or (last.provider if model == last.model else None)
        return copy.replace(reply, usage=usage, model=model, provider=provider)


def _list_reply_indexes(messages: list[dict[str, Json]]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.get("role") == "assistant"]


def _sum_tokens(usages: list[Tokens]) -> Tokens:
    """A count that no call reported stays None. There is a cost only if every call has one."""
    records = cast("list[dict[str, Any]]", usages)
    total: dict[str, Any] = {}
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record[name] for record in records if record.get(name) is not None]
        if name != "cost":
            total[name] = sum(values) if values else None
        elif len(values) == len(records):
            total[name] = str(sum(map(Decimal, values)))
    return cast("Tokens", total)
