"""An import keeps all that it is given, or is refused with the message's index."""

import pytest

from gravity import ConfigError, MemoryStore
from tests.helpers import IMAGE_PART, get_request, make_agent

QUESTION = {"role": "user", "content": "And now?"}


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "parts": [{"type": "text", "text": "the-words"}], "id": "m1"},
        {"role": "user", "content": "the-words", "parts": [{"type": "text", "text": "the-words"}]},
        {"role": "user", "content": "other", "parts": ["the-words"]},
        {"role": "model", "parts": [{"text": "the-words"}]},
        {"role": "assistant", "parts": [{"type": "step-start"}, {"type": "text", "text": "the-words"}]},
        {"role": "assistant", "type": "message", "content": [{"type": "output_text", "text": "the-words"}]},
        {"role": "assistant", "content": "Sorry.", "refusal": "the-words"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "the-words"}]},
    ],
)
async def test_text_of_another_format_is_kept_once(message):
    agent = make_agent("A", "ok")
    await agent.run([QUESTION, message, QUESTION])
    assert str(get_request(agent).messages).count("the-words") == 1


@pytest.mark.parametrize(
    "part",
    [
        {"inline_data": {"mime_type": "image/png", "data": "AAAA"}},
        {"type": "input_image", "image_url": IMAGE_PART["image_url"]["url"]},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    ],
)
async def test_image_of_another_format_is_kept(part):
    agent = make_agent("A", "ok")
    await agent.run([{"role": "user", "parts": [part]}])
    assert IMAGE_PART in get_request(agent).messages[0]["content"]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "text": "lost"},
        {"role": "user", "value": "lost"},
        {"role": "user", "content": "See:", "images": ["AAAA"]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "lost"}]},
        {"role": "user", "content": {"text": "lost"}},
        {"role": "model", "parts": [{"functionCall": {"name": "pay"}}]},
        {"role": "assistant", "content": None, "function_call": {"name": "pay", "arguments": "{}"}},
        {"role": "assistant", "content": [IMAGE_PART]},
        {"role": "tool", "tool_call_id": "a", "content": [IMAGE_PART]},
        {"type": "function_call", "name": "pay"},
    ],
)
async def test_message_that_cannot_be_kept_is_refused_with_its_index(message):
    store = MemoryStore()
    with pytest.raises(ConfigError, match="Message 1 "):
        await make_agent("A", "ok", store=store).run([QUESTION, message, QUESTION], "s")
    assert await store.sessions() == []
