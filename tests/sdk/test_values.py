import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from astraray import values
from astraray.errors import InvalidInput, TooLarge

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text().filter(lambda key: key != "$bytes"), inner),
    max_leaves=10,
)


@given(VALUES)
def test_a_value_survives_both_encodings(value):
    assert values.unpack(values.pack(value)) == value == values.from_json(values.to_json(value))


def test_big_integers_tuples_and_arrays_are_sent_as_json_would_hold_them():
    assert values.unpack(values.pack((-(10**30), array.array("i", [1, 2])))) == [-(10**30), [1, 2]]


def test_bytes_in_json_are_only_an_object_with_that_one_key():
    assert values.from_json('[{"$bytes": "AP8="}, {"$bytes": 1, "b": 2}]') == [b"\x00\xff", {"$bytes": 1, "b": 2}]


@pytest.mark.parametrize("text", ["", "{", '{"$bytes": "no base64"}', '{"$bytes": 1}', b"\xff", "[" * 100_000])
def test_bad_json_is_invalid_input(text):
    with pytest.raises(InvalidInput, match="JSON"):
        values.from_json(text)


def test_what_cannot_be_sent_is_named():
    loop = []
    loop.append(loop)
    for value, words in (({1}, "set is neither"), ("\ud800", "surrogates"), (loop, "recursion")):
        with pytest.raises(InvalidInput, match=words):
            values.pack(value)
    with pytest.raises(InvalidInput, match="JSON"):
        values.to_json(float("nan"))


def test_the_limit_is_exact_for_bytes():
    assert len(values.pack(bytes(values.MAX_VALUE))) == values.MAX_PACKED
    with pytest.raises(TooLarge, match="104,857,601 bytes; the limit is 100 MiB"):
        values.pack(bytes(values.MAX_VALUE + 1))
