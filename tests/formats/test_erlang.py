import shutil
import struct
import subprocess
import tracemalloc
import zlib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssmjax.errors import UserError
from ssmjax.formats import erlang
from ssmjax.formats.erlang import Placeholder, decode, encode

names = st.text(max_size=8) | st.binary(max_size=8)
terms = st.recursive(
    names | st.integers() | st.integers(-(2**2100), 2**2100) | st.floats(allow_nan=False),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(names, inner),
    max_leaves=12,
)


def compress(content, size=None):
    body = content[1:]
    return erlang.COMPRESSED + (len(body) if size is None else size).to_bytes(4) + zlib.compress(body, 1)


@given(terms)
def test_a_term_survives_a_round_trip(term):
    assert decode(encode(term)) == term
    assert decode(compress(encode(term))) == term


@given(terms, st.booleans())
def test_every_truncation_is_reported(term, compressed):
    content = compress(encode(term)) if compressed else encode(term)
    for length in range(len(content)):
        with pytest.raises(UserError, match="truncated"):
            decode(content[:length])


@given(terms, st.integers(min_value=0))
def test_a_changed_byte_gives_a_term_or_a_user_error(term, position):
    content = bytearray(encode(term))
    for byte in [0, 255, *range(70, 122)]:
        content[position % len(content)] = byte
        with suppress(UserError):
            decode(bytes(content))


def test_a_binary_is_a_view_of_the_input():
    content = encode((b"weights",))
    assert decode(content)[0].obj is content


def test_keys_that_are_not_names_are_set_aside():
    content = b"\x83t\0\0\0\x03" + b"".join(encode(item)[1:] for item in ([1], 1, 2**61, 2, "step", 3))
    decoded = decode(content)
    assert [type(key) for key in decoded] == [Placeholder, Placeholder, str]
    assert list(decoded.values()) == [1, 2, 3]


def test_nesting_is_allowed_up_to_the_limit():
    def nested(depth):
        return b"\x83" + b"h\x01" * depth + b"j"

    assert decode(nested(erlang.MAX_DEPTH))
    with pytest.raises(UserError, match="deeper than 100"):
        decode(nested(erlang.MAX_DEPTH + 1))


REFUSED = {
    "text": (b"hello", "not an Erlang term"),
    "unknown tag": (b"\x83\x01", "unknown tag 1"),
    "bad text float": (b"\x83c" + b"x" * 31, "invalid float"),
    "fun of negative length": (b"\x83p\0\0\0\0", "truncated"),
    "chain of pids": (b"\x83" + b"X" * 5000, "deeper than"),
    "list of billions": (b"\x83l\xff\xff\xff\xffj", "truncated"),
    "long list": (b"\x83l" + struct.pack(">I", 2 * 10**6) + b"j" * (2 * 10**6 + 1), "more than 1,000,000"),
    "not zlib": (b"\x83P\0\0\0\x05hello", "compressed data is invalid"),
    "stated size too large": (compress(encode(1), size=2**32 - 1), "without :compressed"),
    "stated size too small": (compress(encode(bytes(2**25)), size=10), "more than its stated size"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_input_is_refused_before_it_costs_memory(content, message):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            decode(content)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_byte_lists_count_toward_the_limit_on_terms():
    with pytest.raises(UserError, match="more than 1,000,000"):
        decode(b"\x83h\x10" + (b"k\xff\xff" + bytes(65535)) * 16)


@pytest.mark.skipif(not shutil.which("erl"), reason="needs Erlang")
def test_terms_pass_both_ways_between_this_module_and_erlang(tmp_path):
    ours = {"n": [0, 255, -1, 2**31, -(2**31) - 1, 2**2100], "é": (0.1, b"\0\xff", [], ()), b"key": {}}
    (tmp_path / "ours").write_bytes(encode(ours))
    script = """
        Data = #{n => [0, 255, -1, 1 bsl 31, -(1 bsl 31) - 1, 1 bsl 2100], <<"key">> => #{},
                 list_to_atom([233]) => {0.1, <<0, 255>>, [], {}}},
        {ok, Ours} = file:read_file("ours"),
        Data = binary_to_term(Ours),
        Inert = [fun() -> Data end, fun lists:sum/1, make_ref(), self(), hd(erlang:ports()), [1 | 2]],
        Rest = {"abc", <<5:3>>, erlang:make_tuple(300, nil), list_to_atom(lists:duplicate(200, 955))},
        [file:write_file(Name, term_to_binary({Inert, Data, Rest}, Options)) || {Name, Options} <- [
            {"0", [{minor_version, 0}]}, {"1", [{minor_version, 1}]}, {"2", [{minor_version, 2}]},
            {"compressed", [compressed]}]],
        halt().
    """
    subprocess.run(["erl", "-noshell", "-eval", script], cwd=tmp_path, check=True, timeout=60)
    for name in ["0", "1", "2", "compressed"]:
        inert, data, rest = decode((tmp_path / name).read_bytes())
        assert [item.kind for item in inert] == ["fun", "fun", "reference", "pid", "port", "improper list"]
        assert data == ours
        assert rest == ([97, 98, 99], b"\xa0", ("nil",) * 300, "λ" * 200)
