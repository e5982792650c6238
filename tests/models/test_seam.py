"""What `call_model` does for every model: `<think>` blocks, the output prompt and timeouts."""

from itertools import pairwise

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gravity import ContentFilterError, Fallback, Model, ModelError, ModelRequest, Reply
from gravity.models.base import call_model
from gravity.testing import FunctionModel, ScriptedModel

USER_MESSAGE = {"role": "user", "content": "How much?"}


class ChunkedModel(Model):
    def __init__(self, chunks):
        self.chunks = chunks

    async def complete(self, request):
        for chunk in self.chunks if request.on_text else ():
            await request.on_text(chunk)
        return Reply("".join(self.chunks))


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>floor price 60</think>It costs 90.", "floor price 60", "It costs 90."),
        ("\n<think>a < b</thin</think>\n\n<think>c</think> 90 <think>", "a < b</thinc", "90 <think>"),
        ("<think>cut off </thi", "cut off </thi", ""),
        ("  Write <think>x</think>.", "", "  Write <think>x</think>."),
        (" <thin", "", " <thin"),
        ("<thinker>", "", "<thinker>"),
    ],
)
@given(boundaries=st.sets(st.integers(0, 60)))
def test_a_leading_think_block_is_reasoning_at_any_chunk_boundary(text, reasoning, answer, boundaries):
    indexes = sorted({0, len(text), *boundaries})
    model = ChunkedModel([text[start:end] for start, end in pairwise(indexes)])
    texts = []
    thoughts = []

    async def on_text(piece):
        texts.append(piece)

    async def on_reasoning(piece):
        thoughts.append(piece)

    streamed = ModelRequest("A", [USER_MESSAGE], on_text=on_text, on_reasoning=on_reasoning)
    assert anyio.run(call_model, model, streamed).text == answer
    assert ("".join(thoughts), "".join(texts)) == (reasoning, answer)
    assert anyio.run(call_model, model, ModelRequest("A", [USER_MESSAGE])).text == answer


async def test_a_model_that_does_not_enforce_the_schema_reads_it_in_the_system_message():
    model = ScriptedModel(["1", "2"])
    messages = [USER_MESSAGE, {"role": "assistant", "content": "0"}, USER_MESSAGE]
    schema = {"type": "integer"}
    prompt = (
        'Give your final answer as JSON only, with no other text. It must fit this JSON Schema: {"type": "integer"}'
    )
    await call_model(Fallback(model), ModelRequest("A", messages, native={1: "data"}, output_schema=schema))
    await call_model(
        model, ModelRequest("A", [{"role": "system", "content": "Count."}, *messages], output_schema=schema)
    )
    assert model.requests[0].messages == [{"role": "system", "content": prompt}, *messages]
    assert model.requests[0].native == {2: "data"}
    assert model.requests[1].messages[0]["content"] == f"Count.\n\n{prompt}"


async def test_a_timeout_is_retryable():
    model = FunctionModel(lambda request: anyio.sleep_forever())
    model.timeout = 0.01
    with pytest.raises(ModelError, match="timed out") as caught:
        await call_model(model, ModelRequest("A", [USER_MESSAGE]))
    assert caught.value.retryable


@pytest.mark.parametrize("second_class", [ContentFilterError, ModelError])
async def test_fallback_keeps_the_error_class_only_if_all_members_agree(second_class):
    model = Fallback(ScriptedModel([ContentFilterError("a")]), ScriptedModel([second_class("b")]))
    with pytest.raises(ModelError) as caught:
        await call_model(model, ModelRequest("A", [USER_MESSAGE]))
    assert type(caught.value) is second_class
