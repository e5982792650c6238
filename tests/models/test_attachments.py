"""Images, files and audio: each protocol's form, and placeholders for only those that are refused."""

import base64
import json

import pytest

from gravity import LiteLLM
from tests.models.conftest import IMAGE, KEY, PDF, PDF_DATA, PNG_DATA, capture_error, make_chat_model, send_message
from tests.models.fakes import error_response, reply_with
from tests.models.providers import PROTOCOLS, Anthropic, Gemini, Responses
from tests.models.sdk_types import check_against_sdk

TEXT = {"type": "text", "text": "What is this?"}
AUDIO = {"type": "input_audio", "input_audio": {"data": "UklGRiQAAABXQVZF", "format": "wav"}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/cat.png"}}
TEXT_FILE = {"type": "file", "file": {"filename": "a.txt", "file_data": "data:text/plain;base64,aGVsbG8="}}


def make_photo(number, header=b"\x89PNG\r\n\x1a\n"):
    data = base64.b64encode(header + b"photo %03d" % number).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def contains_part(request, part):
    content = part[part["type"]]
    data = content.get("url") or content.get("file_data") or content["data"]
    return data.rpartition(",")[2] in json.dumps(request.body)


def refuse_parts(parts, message="Could not process image"):
    """A script step that refuses a request which holds any of `parts`, and otherwise answers."""

    def respond(request):
        return error_response(400, message) if any(contains_part(request, part) for part in parts) else "Hi"

    return respond


@pytest.mark.parametrize("provider", PROTOCOLS)
async def test_each_kind_travels_in_the_protocols_own_form(provider):
    with provider("Hi") as server:
        reply = await send_message(server.make_direct_model(), [TEXT, IMAGE, IMAGE_URL, PDF, AUDIO, TEXT_FILE])
    [request] = server.requests
    check_against_sdk(request)
    assert all(contains_part(request, part) for part in (IMAGE, IMAGE_URL, PDF))
    assert contains_part(request, TEXT_FILE) or '"hello"' in json.dumps(request.body)
    reads_audio = provider not in (Responses, Anthropic)
    assert contains_part(request, AUDIO) == reads_audio
    assert list(reply.omitted_attachments) == ["audio (audio/wav) at messages[0].content[4]"] * (not reads_audio)


async def test_a_mislabelled_image_and_bare_base64_get_their_real_types():
    mislabelled = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{PNG_DATA}"}}
    with Gemini("Hi") as server:
        await send_message(server.make_direct_model(), [mislabelled, {"type": "file", "file": {"file_data": PDF_DATA}}])
    assert [part["inlineData"] for part in server.requests[0].body["contents"][0]["parts"]] == [
        {"mimeType": "image/png", "data": PNG_DATA},
        {"mimeType": "application/pdf", "data": PDF_DATA},
    ]


@pytest.mark.parametrize("provider", PROTOCOLS)
@pytest.mark.parametrize("message", ["Could not process image", "Bad request"])
@pytest.mark.parametrize("bad_indexes", [[0], [11], [2, 3, 9], list(range(12))], ids=str)
async def test_only_the_refused_parts_are_replaced_and_they_are_not_sent_again(
    provider, message, bad_indexes, collector
):
    photos = [make_photo(number) for number in range(12)]
    with provider(refuse_parts([photos[index] for index in bad_indexes], message)) as server:
        model = server.make_direct_model()
        reply = await send_message(model, photos, collector=collector, session_id="s")
        request_count = len(server.requests)
        later_reply = await send_message(model, photos, session_id="s")
    expected = [f"image (image/png) at messages[0].content[{index}]" for index in bad_indexes]
    assert reply.omitted_attachments == later_reply.omitted_attachments == expected
    assert collector is None or (collector.text, collector.count(None)) == ("Hi", 0)
    assert len(server.requests) == request_count + 1
    assert [index for index in range(12) if not contains_part(server.requests[-1], photos[index])] == bad_indexes


@pytest.mark.parametrize(
    ("bad_part", "message"),
    [(make_photo(0, b"not an image"), "Bad request"), (PDF, "A maximum of 100 PDF pages may be provided.")],
)
async def test_a_likely_cause_costs_one_extra_request(bad_part, message):
    with Anthropic(refuse_parts([bad_part], message)) as server:
        reply = await send_message(server.make_direct_model(), [bad_part, *map(make_photo, range(9))])
    assert (len(server.requests), len(reply.omitted_attachments), reply.usage["input_tokens"]) == (2, 1, 11)


async def test_under_a_limit_on_their_number_the_newest_images_stay():
    photos = [make_photo(number) for number in range(6)]

    def respond(request):
        count = sum(contains_part(request, photo) for photo in photos)
        return error_response(400, "Too many images") if count > 5 else "Hi"

    with Responses(respond) as server:
        reply = await send_message(server.make_direct_model(), photos)
    assert reply.omitted_attachments == ["image (image/png) at messages[0].content[0]"]


@pytest.mark.parametrize(
    "refusal",
    [
        error_response(400, "unknown variant `image_url`, expected `text`"),
        error_response(404, "No endpoints found that support image input"),
        error_response(500, "image input is not supported - hint: you may need to provide the mmproj"),
    ],
)
async def test_a_model_that_refuses_images_gets_a_placeholder(make_model, server, collector, refusal):
    server.script = [refusal, reply_with("Hi")]
    model = make_model(server.url, retries=0)
    assert (await send_message(model, [TEXT, IMAGE], collector=collector, session_id="a")).text == "Hi"
    await send_message(model, [TEXT, IMAGE], session_id="b")
    first, second, other_session = (request.body["messages"][0]["content"] for request in server.requests)
    assert first == other_session == [TEXT, IMAGE]
    assert second == "What is this?\n[An image was here, which this model cannot read.]"


async def test_an_error_that_attachments_did_not_cause_is_reported(server):
    server.script = [error_response(400, "Unsupported parameter: 'top_k'")]
    assert "top_k" in str(await capture_error(make_chat_model(server.url), [*map(make_photo, range(9))]))
    assert len(server.requests) == 2


async def test_the_images_option_overrides_the_server(make_model, server):
    server.script = [reply_with("Hi"), error_response(400, "Bad image")]
    assert len((await send_message(make_model(server.url, images=False), [TEXT, IMAGE])).omitted_attachments) == 1
    assert "base64" not in json.dumps(server.requests[0].body)
    assert "attachment was refused" in str(await capture_error(make_model(server.url, images=True), [TEXT, IMAGE]))
    assert len(server.requests) == 2


async def test_a_litellm_model_without_vision_still_gets_audio(server):
    server.script = [reply_with("Hi")]
    reply = await send_message(LiteLLM("openai/gpt-audio", api_base=server.url, api_key=KEY), [TEXT, IMAGE, AUDIO])
    assert contains_part(server.requests[0], AUDIO)
    assert reply.omitted_attachments == ["image (image/png) at messages[0].content[1]"]
