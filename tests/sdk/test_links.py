import asyncio
import contextlib
import os
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from astraray import tls
from astraray.certificates import Authority, new_key
from astraray.errors import InvalidInput
from astraray.links import LENGTHS, MAX_HEADER, Link, Message, dial, join_address, listen, split_address

LIMIT = 2**23


class Note(Message, frozen=True):
    number: int = 0


NOTES = msgspec.msgpack.Decoder(Note)


@pytest.fixture
def contexts(tmp_path):
    authority = Authority.create("test", new_key())
    identity = authority.issue(tls.Identity.at(tmp_path), [tls.SERVER])
    return tls.server_context(identity), tls.client_context(authority.pem.decode())


@pytest.fixture
async def echo(contexts):
    """A link to a server that sends every frame back."""

    async def serve(link):
        while True:
            link.send(*await link.receive(LIMIT))

    async with listen("127.0.0.1", 0, contexts[0], NOTES, serve) as port:
        with contextlib.closing(await dial(f"127.0.0.1:{port}", contexts[1], tls.SERVER, NOTES, 60)) as link:
            yield link


async def test_small_and_large_frames_arrive_whole_and_in_order(echo):
    frames = [(Note(number), os.urandom(size)) for number, size in enumerate([0, LIMIT, 1, 2**18, 2**18 + 1, 0])]
    for frame in frames:
        echo.send(*frame)
    assert echo.congested
    assert [await echo.receive(LIMIT) for _ in frames] == frames
    await echo.flush()
    assert not echo.congested


@pytest.mark.parametrize(
    "start", [LENGTHS.pack(1, LIMIT + 1), LENGTHS.pack(MAX_HEADER + 1, 0), LENGTHS.pack(1, 0) + b"\xc1"]
)
async def test_a_frame_that_is_too_large_or_damaged_ends_the_link_at_once(echo, start):
    echo.transport.write(start)
    with pytest.raises(ConnectionError):
        await echo.receive(LIMIT)


@given(st.lists(st.binary(max_size=30), max_size=6), st.lists(st.integers(1, 40), min_size=1))
def test_frames_are_delivered_whole_however_the_bytes_are_cut(bodies, cuts):
    async def delivered(data):
        link, found = Link(NOTES), []
        delivering = asyncio.create_task(link.deliver(lambda *frame: found.append(frame), LIMIT))
        await asyncio.sleep(0)
        for cut in cuts * len(data):
            if data:
                link.data_received(data[:cut])
                data = data[cut:]
        link.connection_lost(None)
        with pytest.raises(ConnectionError, match="closed"):
            await delivering
        return found

    frames = [(Note(number), body) for number, body in enumerate(bodies)]
    encoded = [(msgspec.msgpack.encode(note), body) for note, body in frames]
    data = b"".join(LENGTHS.pack(len(header), len(body)) + header + body for header, body in encoded)
    assert asyncio.run(delivered(data)) == frames


async def test_a_handler_that_has_had_enough_or_raises_leaves_the_other_frames_unread(echo):
    for number in range(4):
        echo.send(Note(number))
    await echo.deliver(lambda note, _: note.number == 1)
    assert await echo.receive() == (Note(2), b"")
    assert await echo.receive() == (Note(3), b"")
    echo.send(Note(0))
    echo.send(Note(5))
    with pytest.raises(ZeroDivisionError):
        await echo.deliver(lambda note, _: 1 / note.number)
    assert await echo.receive() == (Note(5), b"")


@pytest.mark.parametrize(("heard", "at_once"), [(1, 1), (3, 0)])
async def test_the_answer_to_a_lone_frame_leaves_at_once_and_the_others_share_a_write(heard, at_once):
    def frame(number):
        return LENGTHS.pack(len(header := msgspec.msgpack.encode(Note(number))), 0) + header

    link, writes = Link(NOTES), []
    link.transport = SimpleNamespace(write=writes.append, is_closing=lambda: False)
    link.data_received(frame(9) * heard)
    await link.deliver(lambda *_: not link._inbox.size)
    for number in range(3):
        link.send(Note(number))
    assert writes == [frame(0)] * at_once
    await asyncio.sleep(0)
    assert writes[at_once:] == [b"".join(map(frame, range(at_once, 3)))]


async def test_a_link_that_nobody_reads_holds_its_sender_back(echo):
    for number in range(8):
        echo.send(Note(number), bytes(LIMIT))
    await echo.flush()
    while not echo._paused:
        await asyncio.sleep(0.01)
    assert echo._inbox.size < LIMIT
    assert [(await echo.receive(LIMIT))[0].number for _ in range(8)] == list(range(8))


async def test_a_reader_ignores_fields_that_it_does_not_know(echo):
    class Newer(Message, frozen=True, tag="Note"):
        number: int
        colour: str

    echo.send(Newer(1, "red"))
    assert await echo.receive() == (Note(1), b"")


async def test_silence_is_counted_in_ticks_since_the_last_frame(echo):
    assert [echo.tick() for _ in range(3)] == [0, 1, 2]
    echo.send(Note())
    await echo.receive()
    assert echo.tick() == 0


async def test_on_a_broken_link_a_send_is_dropped_and_a_receive_fails(echo):
    echo.send(Note(), bytes(LIMIT))
    echo.abort()
    echo.send(Note())
    await echo.flush()
    with pytest.raises(ConnectionError):
        await echo.receive(LIMIT)


async def test_a_port_in_use_a_wrong_name_and_a_closed_port_each_say_so(contexts):
    async def serve(_):
        await asyncio.Future()

    async with listen("127.0.0.1", 0, contexts[0], NOTES, serve) as port:
        with pytest.raises(InvalidInput, match=f"cannot listen on 127.0.0.1:{port}"):
            await listen("127.0.0.1", port, contexts[0], NOTES, serve).__aenter__()
        with pytest.raises(ConnectionError, match="mismatch"):
            await dial(f"127.0.0.1:{port}", contexts[1], tls.GATEWAY, NOTES, 60)
    with pytest.raises(ConnectionError, match=f"127.0.0.1:{port}"):
        await dial(f"127.0.0.1:{port}", contexts[1], tls.SERVER, NOTES)


@pytest.mark.parametrize("host", ["10.0.0.1", "fd00::1", "node-1.example"])
def test_an_address_splits_as_it_was_joined(host):
    assert split_address(join_address(host, 7400)) == (host, 7400)
