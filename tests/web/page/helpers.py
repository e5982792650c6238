from gravity import Agent, Human, Team, tool
from gravity.concurrency import run_blocking
from gravity.testing import FunctionModel, call
from gravity.web import Operator


def authorize_any_operator(request):
    return Operator(request.headers["authorization"].removeprefix("Bearer "))


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def click_button(scope, name):
    get_button(scope, name).click()


def wait_for_text(page, selector, text):
    page.locator(selector).get_by_text(text).first.wait_for()


def get_message_box(page):
    return page.get_by_label("Message", exact=True)


def send_message(page, text):
    get_message_box(page).fill(text)
    page.locator("#composer .primary").click()


def list_events(team, session, event_type):
    return [event for event in run_blocking(team.store.session(session).events) if event.type == event_type]


def lose_next_response(page, command):
    """The server executes the next `command`, and the page gets a network error."""

    def drop_response(route):
        route.fetch()
        route.abort()

    page.route(f"**/api/{command}", drop_response, times=1)


def freeze_page(page):
    """From its next load on, the page learns of no change until it sends a command."""
    page.route("**/api/watch", lambda route: None)
    page.reload()


def make_refund_desk(payments, gate=None, **options):
    """For the message `refund 10 20`, it requests one refund for each amount. It echoes any other message."""

    @tool(needs_approval=True)
    async def refund(amount: float, note: str = "") -> str:
        """Refund."""
        if gate:
            await gate.wait()
        payments.append(amount)
        return f"Paid {amount:g}."

    def get_reply(request):
        last_message = request.messages[-1]
        words = last_message["content"].split()
        if last_message["role"] == "user" and words[0] == "refund":
            return [call("refund", amount=float(word)) for word in words[1:]]
        return f"Noted: {last_message['content'][-40:]}"

    return Team([Agent("Billing", tools=[refund], model=FunctionModel(get_reply)), Human("Manager")], **options)
