import pytest

from gravity import ConfigError
from gravity.testing import read_cases

TABLE = 'message,expected_agent\n"Café, please",Bar\nHi,Desk\n'


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.csv", TABLE.encode()),
        ("excel.csv", TABLE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mac.csv", TABLE.replace("\n", "\r").encode()),
        ("unicode.txt", "Message\tExpected Agent\nCafé, please\tBar\nHi\tDesk".encode("utf-16")),
        ("european.csv", "sep=;\nCases;;\n;;\nid;agent;message\n1;Bar ;Café, please\n;;\n2;Desk;Hi;\n".encode()),
        ("headerless.csv", '"Café, please", Bar\nHi, Desk\n'.encode()),
        ("cases.jsonl", '{"message": "Café, please", "expected_agent": "Bar"}\r\n\r\n["Hi", "Desk"]'.encode()),
    ],
)
def test_file_is_read_as_it_was_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    cases = read_cases(tmp_path / name)
    assert [(case.message, case.expected) for case in cases] == [("Café, please", "Bar"), ("Hi", "Desk")]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b'message,expected_agent\n"Two\nlines",Desk\nHi\n', "line 4 has no agent"),
        ("a.csv", b"message,expected_agent\n ,Desk\n", "line 2 has no message"),
        ("a.csv", b"message,expected_agent\nHi, you,Desk\n", "line 2 has 3 cells"),
        ("a.csv", b'message,expected_agent\n"Hi,Desk\nBye,Desk\n', "line 2 is not valid CSV"),
        ("a.csv", TABLE.encode("cp1252"), "line 2 is not utf-8"),
        ("a.csv", b"a,b,c\n1,2,3\n", "needs a header row"),
        ("a.csv", b"message,expected_agent\n", "no cases"),
        ("a.csv", b"", "no cases"),
        ("a.jsonl", b'["Hi", "Desk"]\n{"message": \n', "line 2 is not JSON"),
        ("a.jsonl", b'{"message": "Hi"}', "line 1 must be an object with the keys"),
    ],
)
def test_invalid_file_is_refused_with_its_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_cases(tmp_path / name)


def test_encoding_can_be_given(tmp_path):
    (tmp_path / "a.csv").write_bytes(TABLE.encode("cp1252"))
    assert read_cases(tmp_path / "a.csv", encoding="cp1252")[0].message == "Café, please"
