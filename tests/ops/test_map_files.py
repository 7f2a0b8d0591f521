import json
import os

import pytest

from astraray.errors import AppError, InvalidInput
from astraray_ops.map_files import Item, list_files, read_lines, result_line, resume

GOOD, FAILED = result_line(Item(0, 7), "é", None), result_line(Item(1, 9), None, AppError("bad page"))


@pytest.mark.parametrize("data", [b'1\n"a"\n', b'\xef\xbb\xbf1\r\n"a"', b'\n 1 \n\t\n"a"\n\n', b'1\r"a"\r'])
def test_keys_and_checks_do_not_depend_on_how_the_inputs_were_saved(tmp_path, data):
    (tmp_path / "plain").write_text('1\n"a"\n')
    (tmp_path / "saved").write_bytes(data)
    plain, saved = ([(item, text) for item, _, text in read_lines(tmp_path / name)] for name in ("plain", "saved"))
    assert saved == plain and [item.key for item, _ in saved] == [0, 1]


def test_inputs_that_are_not_utf8_are_refused(tmp_path):
    (tmp_path / "in").write_text('"é"\n', encoding="utf-16")
    with pytest.raises(InvalidInput, match="save it as UTF-8"):
        list(read_lines(tmp_path / "in"))


def test_a_file_is_listed_once_and_a_hidden_one_only_by_its_name(tmp_path):
    for name in ("b", "a", ".hidden", ".git/config", "out"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = list_files([tmp_path, tmp_path / "a", tmp_path / ".hidden"], tmp_path / "out")
    assert found == [str(tmp_path / name) for name in ("a", "b", ".hidden")]


@pytest.mark.parametrize("torn", [0, 1, 8, GOOD.index("é") + 1, len(GOOD.encode()) - 2])
def test_a_resumed_file_keeps_its_results_and_loses_its_failures_and_a_torn_line(tmp_path, torn):
    out = tmp_path / "out"
    out.write_bytes((GOOD + FAILED).encode() + GOOD.replace(": 0", ": 2").encode()[:torn])
    out.chmod(0o640)
    with resume(out) as (done, sink):
        assert [item in done for item in (Item(0, 7), Item(1, 9), Item(2, 7), Item("0"))] == [True, False, False, False]
        sink.write(FAILED)
    assert out.read_text() == GOOD + FAILED
    assert out.stat().st_mode & 0o777 == 0o640 and list(tmp_path.iterdir()) == [out]


def test_an_input_that_changed_since_its_result_is_noticed(tmp_path):
    (tmp_path / "out").write_text(GOOD)
    with resume(tmp_path / "out") as (done, _), pytest.raises(InvalidInput, match="key 0 has changed"):
        assert Item(0, 11) in done


@pytest.mark.parametrize(
    "data",
    [b"my notes", b'{"name": 1}\n', b'{"key": -1, "value": 1}\n', b'{"key": 0, "value": 1, "check": "x"}\n', b"\xff\n"],
)
def test_a_file_that_holds_something_else_is_left_alone(tmp_path, data):
    out = tmp_path / "out"
    out.write_bytes(GOOD.encode() + data)
    with pytest.raises(InvalidInput, match="line 2"), resume(out):
        pass
    assert out.read_bytes() == GOOD.encode() + data and list(tmp_path.iterdir()) == [out]


def test_two_runs_cannot_share_a_file(tmp_path):
    with resume(tmp_path / "out") as (_, sink):
        with pytest.raises(InvalidInput, match="another"), resume(tmp_path / "out"):
            pass
        sink.write(GOOD)
    assert (tmp_path / "out").read_text() == GOOD


def test_a_file_name_that_is_not_utf8_is_resumed_too(tmp_path):
    item = Item(os.fsdecode(b"caf\xe9.png"))
    (tmp_path / "out").write_text(result_line(item, b"\x00", None))
    with resume(tmp_path / "out") as (done, _):
        assert item in done
    assert json.loads((tmp_path / "out").read_text())["value"] == {"$bytes": "AA=="}
