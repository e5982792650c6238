"""Invalid requests within the default `max_body`, as functions that return a path and a body."""


def repeat_json(item, count):
    return b",".join([item] * count)


RUN_PREFIX = b'{"threadId":"a","runId":"r","messages":[{"id":"m","role":"user","content":'
LARGE_INVALID_BODIES = {
    "empty-tools": lambda: ("agui", RUN_PREFIX + b'"Hi"}],"tools":[%s]}' % repeat_json(b"{}", 2_500_000)),
    "fewer-empty-tools": lambda: ("agui", RUN_PREFIX + b'"Hi"}],"tools":[%s]}' % repeat_json(b"{}", 240_000)),
    "empty-parts": lambda: ("agui", RUN_PREFIX + b"[%s]}]}" % repeat_json(b"{}", 240_000)),
    "empty-messages": lambda: ("agui", RUN_PREFIX + b'"Hi"},%s]}' % repeat_json(b"{}", 240_000)),
    "unterminated-string": lambda: ("agui", b'"' + b'\\"' * 3_900_000),
    "utf-16": lambda: ("agui", ('["\u2200",' + "{}," * 1_300_000 + "{}]").encode("utf-16")),
    "unknown-keys": lambda: ("api/team", b"{%s}" % b",".join(b'"%d":0' % index for index in range(240_000))),
    "empty-lists": lambda: ("api/decide", b'{"value":[%s]}' % repeat_json(b"[]", 2_500_000)),
    "long-name": lambda: ("api/view", b'{"session":"a","agent":"%s"}' % (b"x" * 7_900_000)),
    "wide-string": lambda: ("api/view", '{"session":"a","agent":"\U0001f600%s"}'.encode() % (b"x" * 7_900_000)),
    "wide-text": lambda: ("agui", RUN_PREFIX + '[{"type":"\U0001f600%s"}]}]}'.encode() % (b"x" * 7_900_000)),
    "wide-request-id": lambda: ("api/decide", '{"decision":"deny","id":"\U0001f600%s"}'.encode() % (b"x" * 7_900_000)),
    "wide-key": lambda: ("api/team", '{"\U0001f600%s":0}'.encode() % (b"x" * 7_900_000)),
    "wide-choice": lambda: ("api/decide", '{"id":"a","decision":"\U0001f600%s"}'.encode() % (b"x" * 7_900_000)),
    "nested-objects": lambda: ("api/team", b'{"a":[%s]}' % repeat_json(b'{"a":' * 20 + b"0" + b"}" * 20, 12_000)),
    "valid-messages": lambda: ("agui", RUN_PREFIX + b'""},%s]}' % repeat_json(b'{"id":"","role":"user"}', 70_000)),
    "valid-parts": lambda: ("agui", RUN_PREFIX + b"[%s,{}]}]}" % repeat_json(b'{"type":"text","text":""}', 70_000)),
    "long-number": lambda: ("api/events", b'{"session":"a","after":%s}' % (b"9" * 7_900_000)),
}
