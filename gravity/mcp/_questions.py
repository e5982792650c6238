"""A server's questions, which are put to a person one at a time. The progress is the `Ask`'s continuation."""

from typing import Any

from mcp import types
from pydantic import BaseModel, ValidationError

from gravity import Ask, ToolError
from gravity.aliases import Json


class _Question(BaseModel):
    key: str
    message: str
    answer_schema: dict[str, Any]


class Questionnaire(BaseModel):
    """The questions of one `InputRequiredResult`, and what the next request must bring back to the server."""

    request_state: str | None = None
    open_questions: list[_Question] = []
    responses: dict[str, types.ElicitResult] = {}

    @classmethod
    def from_result(cls, result: types.InputRequiredResult) -> Questionnaire:
        questions = []
        for key, request in (result.input_requests or {}).items():
            form = request.params
            if not isinstance(form, types.ElicitRequestFormParams):
                raise ToolError(f"The server needs input that this client cannot give: {request.method}.")
            questions.append(_Question(key=key, message=form.message, answer_schema=form.requested_schema))
        return cls(request_state=result.request_state, open_questions=questions)

    def record_answer(self, answer: Json) -> None:
        question = self.open_questions.pop(0)
        try:
            self.responses[question.key] = types.ElicitResult(action="accept", content=answer)
        except ValidationError:
            raise ToolError("The answer was not sent: its values must be scalars or lists of text.") from None

    def build_next_ask(self) -> Ask:
        question = self.open_questions[0]
        continuation = self.model_dump(mode="json", exclude_none=True)
        return Ask(question.message, schema=question.answer_schema, continuation=continuation)
