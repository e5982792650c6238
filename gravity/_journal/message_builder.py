"""Chat-completions messages that keep every provider's rules on order and roles, whatever is added."""

from gravity._journal import prompts
from gravity.aliases import Json

type Message = dict[str, Json]


class MessageBuilder:
    """The last message stays open, because the next content with its role must merge into it.

    Attributes:
        native: By index in `messages`, the provider data of the agent's own replies.
    """

    def __init__(self, has_system: bool) -> None:
        self.messages: list[Message] = [{"role": "system"}] if has_system else []
        self.native: dict[int, Json] = {}
        self._open_parts: list[Json] = []
        self._closed_role = "system"
        self._open_role = ""
        self._open_native: Json = None
        self._open_prebuilt: Message | None = None
        self._generated_id_count = 0

    def copy(self) -> MessageBuilder:
        copied = object.__new__(MessageBuilder)
        copied.messages = self.messages.copy()
        copied.native = self.native.copy()
        copied._open_parts = self._open_parts.copy()
        copied._closed_role = self._closed_role
        copied._open_role = self._open_role
        copied._open_native = self._open_native
        copied._open_prebuilt = self._open_prebuilt
        copied._generated_id_count = self._generated_id_count
        return copied

    def add(self, role: str, part: Json) -> None:
        """Add text or a content part."""
        if role != self._open_role:
            self._close_message()
            if role == "user" and self._closed_role == "tool":
                self.messages.append({"role": "assistant", "content": prompts.AFTER_RESULTS})
            elif role == "assistant" and self._closed_role == "system":
                self.messages.append({"role": "user", "content": prompts.CONVERSATION_OPENING})
            self._open_role = role
        self._open_prebuilt = None
        if part:
            self._open_parts.append(part)

    def add_prebuilt(self, message: Message) -> None:
        """Add a text message, which is used as it is unless it must merge. Imports consist mostly of these."""
        role = message["role"]
        if self._open_prebuilt and role != self._open_role:
            self.messages.append(self._open_prebuilt)
            self._open_role = role
            self._open_parts[0] = message["content"]
            self._open_prebuilt = message
            return
        self.add(role, message["content"])
        self._open_native = None
        if len(self._open_parts) == 1:
            self._open_prebuilt = message

    def add_reply(self, text: str, native: Json) -> None:
        self.add("assistant", text)
        self._open_native = native

    def close_reply_with_calls(self) -> None:
        """End the reply that was just added. `add_call` must follow at least once."""
        self._close_message()
        self._calls: list[Json] = []
        self.messages[-1]["tool_calls"] = self._calls
        self._closed_role = "tool"

    def add_call(self, call_id: str, name: str, arguments: str, result: str) -> None:
        if not call_id:
            self._generated_id_count += 1
            call_id = f"x{self._generated_id_count:08d}"
        self._calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    def finish(self, instructions: str) -> None:
        """End with a user message or a tool result, and fill in the system message."""
        last_role = self._open_role or self._closed_role
        if last_role not in ("user", "tool"):
            self.add("user", prompts.CONTINUE)
        self._close_message()
        if self.messages[0]["role"] == "system":
            self.messages[0] = {"role": "system", "content": instructions}

    def _close_message(self) -> None:
        if not self._open_role:
            return
        parts = self._open_parts
        content: Json
        if len(parts) == 1 and type(parts[0]) is str:
            content = parts[0]
        elif dict not in map(type, parts):
            content = "\n\n".join(parts) or None
        else:
            content = [{"type": "text", "text": part} if type(part) is str else part for part in parts]
        if self._open_native is not None:
            self.native[len(self.messages)] = self._open_native
            self._open_native = None
        self.messages.append({"role": self._open_role, "content": content})
        self._closed_role = self._open_role
        self._open_role = ""
        self._open_parts = []
        self._open_prebuilt = None
