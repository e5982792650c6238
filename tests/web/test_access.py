import signal
import socket
import subprocess
import sys
import tracemalloc

import httpx
import pytest

from gravity import ConfigError, SQLiteStore
from gravity.demo import QUESTION, desk
from gravity.web import App, Customer, serve
from tests.web.bodies import LARGE_INVALID_BODIES
from tests.web.conftest import get_text, make_run_body
from tests.web.teams import REFUND, make_shoe_shop

API_NAMES = ["team", "sessions", "inbox", "events", "view", "decide", "resume", "say", "transfer"]


def test_an_app_must_be_given_its_authorisation(mount):
    with pytest.raises(TypeError, match="authorize"):
        App(desk())
    with pytest.raises(ConfigError, match="authorize"):
        App(desk(), authorize=None)
    with pytest.raises(ConfigError, match="on_pending"):
        App(desk(), authorize=lambda request: None, on_pending="queue")
    assert mount(desk(), authorize=lambda request: True).post("api/team", "a", {}).status_code == 500


def test_anonymous_callers_are_refused_and_customers_reach_only_their_own_thread(mount):
    server = mount(make_shoe_shop())
    request_id = server.run_turn("ab", "ab", "Shoes")[-1]["outcome"]["interrupts"][0]["id"]
    for path in ["agui", *(f"api/{name}" for name in API_NAMES)]:
        assert server.http.post(path, json=make_run_body("ab", "Hi")).status_code == 401
        assert server.post(path, "abc", make_run_body("ab", "Hi")).status_code == 403
    assert server.http.get("agui?threadId=ab").status_code == 401
    assert server.http.get("agui?threadId=ab", headers={"authorization": "Bearer abc"}).status_code == 403
    resume = [{"interruptId": request_id, "status": "resolved", "payload": 1}]
    assert server.post("agui", "abc", make_run_body("abc", "Hi", resume=resume)).status_code == 422
    assert [row["id"] for row in server.call_api("inbox")["rows"]] == [request_id]


async def is_owned_by_ann(session):
    return session.startswith("ann/")


@pytest.mark.parametrize("owns", [is_owned_by_ann, lambda session: session.startswith("ann/")])
def test_a_function_may_say_which_threads_are_a_customers(mount, owns):
    server = mount(desk(), authorize=lambda request: Customer(owns))
    for thread, status in [("ann/1", 200), ("ann/2", 200), ("anna/1", 403)]:
        assert server.post("agui", "ann", make_run_body(thread, QUESTION)).status_code == status
        assert server.http.get("agui", params={"threadId": thread}).status_code == status


def test_other_origins_are_refused_unless_listed(mount):
    server = mount(desk(), origins=["https://shop.example"])
    for headers, status in [
        ({"origin": server.url.removesuffix("/help/desk/")}, 200),
        ({"origin": "https://shop.example", "sec-fetch-site": "cross-site"}, 200),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"content-type": "text/plain"}, 415),
    ]:
        assert server.post("api/team", "staff", {}, **headers).status_code == status
    assert "default-src 'none'" in server.http.get("").headers["content-security-policy"]


def test_bad_requests_get_a_4xx_and_store_nothing(mount):
    server = mount(desk(), max_body=200_000)
    for path, data, status in [
        ("agui", b"{", 400),
        ("agui", b"\xff\xfe\xfd", 400),
        ("agui", b"[" * 100_000, 400),
        ("agui", b'{"threadId": NaN}', 400),
        ("agui", [], 422),
        ("agui", make_run_body(7, "Hi"), 422),
        ("agui", make_run_body("a"), 422),
        ("agui", make_run_body("", "Hi"), 422),
        ("agui", make_run_body("a", "Hi", "gravity-mine"), 422),
        ("agui", make_run_body("a", "Hi", tools=[{}]), 422),
        ("agui", make_run_body("a", " "), 422),
        ("agui", make_run_body("a", "x" * 200_000), 413),
        ("api/events", {"session": "a", "after": -1}, 422),
        ("api/events", {"session": "a", "after": 10**30}, 422),
        ("api/view", {"session": "a", "agent": "Nobody"}, 422),
        ("api/decide", {"id": "\0\ud800", "decision": "approve"}, 404),
        ("api/say", {"session": "a", "text": "Hi"}, 404),
        ("api/transfer", {"session": "a"}, 422),
    ]:
        response = server.post(path, "staff", data)
        assert (response.status_code, bool(response.json()["error"])) == (status, True), data
    for query, status in [
        ("", 422),
        ("threadId=a&wait=maybe", 422),
        ("threadId=a&after=x", 422),
        ("threadId=a&after=9007199254740", 409),
    ]:
        assert server.http.get(f"agui?{query}", headers={"authorization": "Bearer a"}).status_code == status
    assert server.post("agui", "a", make_run_body("a", "Hi"), **{"last-event-id": "3"}).status_code == 409
    for data in ("", "not base64", "é", "data:image/png;base64,AAAA"):
        image = {"type": "image", "source": {"type": "data", "value": data, "mimeType": "image/png"}}
        assert server.post("agui", "a", make_run_body("a", [image])).status_code == 422
    assert server.call_api("sessions")["rows"] == []


def test_an_empty_thread_id_cannot_be_followed(mount):
    response = mount(desk()).http.get("agui?threadId=", headers={"authorization": "Bearer staff"})
    assert (response.status_code, "threadId is empty" in response.json()["error"]) == (422, True)


@pytest.mark.parametrize("name", LARGE_INVALID_BODIES)
def test_a_large_invalid_body_is_refused_in_bounded_memory(mount, name):
    server = mount(desk(), sweep_every=None)
    path, data = LARGE_INVALID_BODIES[name]()
    tracemalloc.start()
    try:
        response = server.post(path, "staff", data)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status_code in (400, 404, 413, 422)
    assert len(response.content) < 3_000
    assert peak_bytes < 100_000_000


def test_punctuation_inside_a_string_does_not_count_toward_the_token_limit(mount):
    events = mount(desk()).run_turn("a", "a", QUESTION, state='{["a\\",' * 600_000)
    assert events[-1]["type"] == "RUN_FINISHED"


def test_any_text_is_a_session_id(mount, tmp_path):
    store = SQLiteStore(tmp_path / "sessions.db")
    server = mount(desk(store=store), sweep_every=None)
    ids = [" a/../b?c#d ", "\0\n", "\ud800", "é" * 5_000]
    for id in ids:
        events = server.run_turn("staff", id, QUESTION)
        assert (events[0]["threadId"], "1042" in get_text(events)) == (id, True)
        assert server.call_api("events", session=id)["events"]
    assert {row["id"] for row in server.call_api("sessions")["rows"]} == set(ids)


def test_a_second_decision_names_who_made_the_first(mount):
    server = mount(desk())
    id = server.run_turn("a", "a", REFUND)[-1]["outcome"]["interrupts"][0]["id"]
    server.call_api("decide", id=f" {id} ", decision="deny", reason="Too late")
    response = server.post("api/decide", "staff", {"id": id, "decision": "approve"})
    assert (response.status_code, "denied by 'staff'" in response.json()["error"]) == (409, True)


def test_serve_is_on_loopback_behind_a_generated_token_and_stops_cleanly():
    code = "from gravity.demo import desk; from gravity.web import serve; serve(desk(), port=0)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            url, token = process.stdout.readline().decode().split()[1].split("#token=")
            assert url.startswith("http://127.0.0.1:")
            for headers, status in [
                ({"authorization": f"Bearer {token}"}, 200),
                ({"authorization": f"Bearer {token}x"}, 401),
                ({"authorization": b"Bearer \xe9"}, 401),
                ({"authorization": f"Bearer {token}", "host": "other.example"}, 403),
            ]:
                assert httpx.post(f"{url}api/team", json={}, headers=headers, trust_env=False).status_code == status
            headers = {"authorization": f"Bearer {token}"}
            with httpx.stream("GET", f"{url}agui?threadId=a&wait=1", headers=headers, trust_env=False) as follower:
                lines = follower.iter_lines()
                assert "RUN_STARTED" in next(lines)
                process.send_signal(signal.SIGINT)
                assert not any(lines)
            assert (process.communicate()[1], process.returncode) == (b"", 0)
        finally:
            process.kill()


def test_serve_explains_a_port_in_use_and_blank_options():
    with socket.create_server(("127.0.0.1", 0)) as bound_socket, pytest.raises(ConfigError, match="Cannot listen"):
        serve(desk(), port=bound_socket.getsockname()[1])
    with pytest.raises(ConfigError, match="token"):
        serve(desk(), token="")
    with pytest.raises(ConfigError, match="host is blank"):
        serve(desk(), host=" ")


def test_the_missing_extra_is_named():
    code = "import sys; sys.modules['starlette'] = None; import gravity.web"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "gravity-handoff[serve]"' in process.stderr
