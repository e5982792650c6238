"""Search, the graph, and the reader's position."""

from gravity import Agent, Handoff, Router, Team, handoff
from gravity.testing import FunctionModel, call
from gravity.web import Operator
from tests.helpers import get_pending_id, make_agent
from tests.web.page.helpers import click_button, make_refund_desk, wait_for_text

GET_NODE_BOXES = (
    "() => [...document.querySelectorAll('.node rect')].map(box => [box.x.baseVal.value, box.y.baseVal.value])"
)
LIST_GRAPH_FAULTS = """() => {
  const faults = [];
  const points = [...document.querySelectorAll('.edge')].flatMap(edge =>
    Array.from({length: edge.getTotalLength() / 20}, (_, index) => edge.getPointAtLength(index * 20)));
  for (const node of document.querySelectorAll('.node')) {
    const box = node.querySelector('rect').getBBox();
    const isInside = ({x, y}) =>
      x > box.x + 2 && x < box.x + box.width - 2 && y > box.y + 2 && y < box.y + box.height - 2;
    if (node.querySelector('text').getBBox().width > box.width) faults.push(`${node.textContent} overflows`);
    if (points.some(isInside)) faults.push(`an edge crosses ${node.textContent}`);
  }
  return faults;
}"""
IS_GRAPH_FITTED = "box => box.scrollWidth <= box.clientWidth && box.scrollHeight <= box.clientHeight"


def wait_for_rows(page, selector, session_ids):
    page.locator(f"{selector} .item").nth(len(session_ids)).wait_for(state="detached")
    for session_id in session_ids:
        page.locator(f"{selector} [data-session='{session_id}']").wait_for()


def test_sessions_and_requests_are_found_and_a_miss_says_so(serve, open_page):
    team = make_refund_desk([])
    request_id = get_pending_id(team.run_sync("refund 4900", "order-Needle-7"))
    for number in range(120):
        team.run_sync("Hi", f"s{number}")
    page = open_page(serve(team), "misspelt")
    wait_for_text(page, "#presence", "There is no session with this id.")
    assert not page.locator("#composer").is_visible()
    for text in ("needle", request_id):
        page.get_by_label("Search").fill("no such id")
        wait_for_text(page, "#sessions", "No session matches.")
        wait_for_text(page, "#inbox", "No request matches.")
        page.get_by_label("Search").fill(text)
        wait_for_rows(page, "#sessions", ["order-Needle-7"])
        wait_for_rows(page, "#inbox", ["order-Needle-7"])
    page.get_by_label("Search").press("Enter")
    wait_for_text(page, ".request", "Approval for refund")
    page.get_by_label("Search").fill("")
    for label, option, expected in [("tool", "refund", ["order-Needle-7"]), ("agent", "Manager", [])]:
        page.locator("#sessions [data-session=s119]").wait_for()
        page.get_by_label(f"Filter by {label}").select_option(option)
        wait_for_rows(page, "#sessions", expected)
        page.get_by_label(f"Filter by {label}").select_option("")


def test_a_limited_operator_sees_and_opens_only_their_sessions(serve, open_page):
    team = make_refund_desk([])
    team.run_sync("refund 1", "north-1")
    team.run_sync("refund 2", "south-1")
    page = open_page(serve(team, authorize=lambda request: Operator("staff", prefix="north-")), "south-1")
    wait_for_text(page, "#presence", "You have no access")
    wait_for_rows(page, "#inbox", ["north-1"])
    wait_for_rows(page, "#sessions", ["north-1"])


def make_large_team():
    """36 members, with a nested team, a router that picks by the message, and parallel branches."""
    model = FunctionModel(lambda request: "Done.")
    names = [
        "請求書と支払いに関するお問い合わせ窓口",
        "قسم الفواتير",
        "A name that is far longer than eighteen characters",
    ]
    leaves = [Agent(name) for name in [*names, *(f"Desk {number}" for number in range(26))]]
    workers = [handoff(Agent(name), parallel=True) for name in ("Left", "Right")]
    lead = make_agent("Lead", [call(worker.name) for worker in workers], "Joined.", handoffs=workers)
    inner = Team([Agent("Inner entry", handoffs=[Agent("Inner member")])], model=model)
    hub = Agent("Hub", handoffs=[*leaves, inner, lead])
    return Team([Router("Front", lambda ctx: Handoff(ctx.input)), hub], model=model, sticky=False)


def test_a_large_graph_is_readable_and_stable_and_shows_any_turn(serve, open_page):
    team = make_large_team()
    for target in ("Desk 25", "Lead"):
        team.run_sync(target, "a")
    page = open_page(serve(team))
    wait_for_text(page, ".node.active text", "Lead")
    boxes = page.evaluate(GET_NODE_BOXES)
    assert (len(boxes), page.locator("rect.team").count()) == (36, 1)
    assert page.locator(".edge.branch").count() >= 2
    assert page.evaluate(LIST_GRAPH_FAULTS) == []
    page.get_by_label("Turn", exact=True).select_option("0")
    wait_for_text(page, ".node.active text", "Desk 25")
    assert (page.evaluate(GET_NODE_BOXES), page.locator(".edge.highlighted").count()) == (boxes, 1)
    assert page.evaluate(LIST_GRAPH_FAULTS) == []
    assert page.locator(".viewport").evaluate(IS_GRAPH_FITTED)
    click_button(page, "Zoom in")
    assert not page.locator(".viewport").evaluate(IS_GRAPH_FITTED)


def test_the_reader_keeps_their_position_as_rows_are_added_at_either_end(serve, open_page):
    team = make_refund_desk([])
    for number in range(100):
        team.run_sync(f"Message {number}.", "a")
    page = open_page(serve(team))
    wait_for_text(page, "#lines", "Noted: Message 99.")
    conversation = page.get_by_role("region", name="Conversation")
    conversation.evaluate("element => element.scrollTop = 0")
    row = page.locator("#lines").get_by_text("Message 26.", exact=True)
    top = row.bounding_box()["y"]
    team.run_sync("A new one.", "a")
    wait_for_text(page, "#lines", "Noted: A new one.")
    assert row.bounding_box()["y"] == top
    conversation.get_by_role("button", name="Show earlier").click()
    wait_for_text(page, "#lines", "Message 0.")
    assert abs(row.bounding_box()["y"] - top) < 2


def test_an_idle_page_makes_no_requests(serve, open_page):
    team = make_refund_desk([])
    team.run_sync("refund 10", "a")
    server = serve(team)
    page = open_page(server)
    page.clock.install()
    page.reload()
    wait_for_text(page, "#inbox", "Approve refund")
    wait_for_text(page, ".node.active text", "Billing")
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.clock.run_for(30_000)
    # The start-up loads of the session may still be on their way.
    assert len(urls) <= 3
    assert all(url.endswith("api/events") for url in urls)
