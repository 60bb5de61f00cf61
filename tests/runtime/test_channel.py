"""The channel, its handshake and its messages, between the two ends of a socket pair."""

import asyncio
import contextlib
import json
import math
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.findings import Finding
from mnlaunch.runtime.channel import MAX_UNAUTHENTICATED, Channel, Server, connect, listen
from mnlaunch.runtime.handshake import Identity, Refused, challenge, respond, with_secret
from mnlaunch.runtime.messages import Malformed, Message, WireError, decode, encode, framed
from mnlaunch.supervision.messages import Failed, LogRecord, Metrics, StopAt

SECRET = "correct horse"
ME = Identity("job", "7", SECRET, "digest")
BY_HAND = Identity("private-name", "4242", "", "digest")


class Recording(socket.socket):
    """Keeps each piece that is sent, and holds it back while `muted`."""

    muted = False

    def send(self, data, *flags):
        count = len(data) if self.muted else super().send(data, *flags)
        self.pieces.append(bytes(data[:count]))
        return count


def on_a_pair(test):
    async def run():
        ends = [Channel(Recording(fileno=sock.detach())) for sock in socket.socketpair()]
        with contextlib.closing(ends[0]), contextlib.closing(ends[1]):
            for end in ends:
                end.sock.pieces = []
            await test(*ends)

    asyncio.run(asyncio.wait_for(run(), 120))


async def shake_hands(server, client, theirs=ME, mine=ME):
    return await asyncio.gather(challenge(server, mine, 60, "id"), respond(client, theirs, 60), return_exceptions=True)


@given(st.text(st.characters(exclude_categories=())).filter(lambda text: json.loads(json.dumps(text)) == text))
def test_any_text_arrives_with_its_types(text):
    message = Failed([Finding("code", f"{text}\udcff", nodes=(text,), line=3)])
    assert decode(encode(message), Message) == message


def test_metrics_keep_their_kind_of_number():
    values = decode(encode(Metrics(1, {"tokens": 2, "epoch": 2.0, "loss": math.nan})), Metrics).values
    assert [type(value) for value in values.values()] == [int, float, float] and math.isnan(values["loss"])


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b"7", b"\xff\xfe", b"[" * 100_000, b'{"type": []}', b'{"type": "Popen"}', b'{"step": "x"}', b"{}"],
    ids=lambda data: repr(data[:20]),
)
def test_anything_but_the_expected_message_is_refused(data):
    for wrong in (data, encode(LogRecord("text"))):
        with pytest.raises(Malformed):
            decode(wrong, StopAt)


def test_messages_arrive_in_order_in_small_pieces_and_without_the_secret():
    async def test(server, client):
        assert await shake_hands(server, client) == [None, "id"]
        sent = [LogRecord("x" * 1_000_000), StopAt(1), StopAt(2)]  # more than the kernel takes at once
        for message in sent:
            client.send(message)
        assert [await server.receive(Message) for _ in sent] == sent
        pieces = server.sock.pieces + client.sock.pieces
        assert max(map(len, pieces)) <= 448 and SECRET.encode() not in b"".join(pieces)
        client.send(sent[0])
        with pytest.raises(Malformed):
            await server.receive(Message, limit=1000)

    on_a_pair(test)


@pytest.mark.parametrize(
    ("theirs", "reason"),
    [
        (Identity("job", "7", "", "digest"), "secret"),
        (Identity("job", "7", "another", "digest"), "secret"),
        (Identity("other", "7", SECRET), "job"),
        (Identity("job", "8", SECRET), "job"),
    ],
)
def test_both_ends_learn_why_they_do_not_belong_together(theirs, reason):
    async def test(server, client):
        assert [refused.reason for refused in await shake_hands(server, client, theirs)] == [reason] * 2

    on_a_pair(test)


@pytest.mark.parametrize("secret", ["", SECRET])
def test_a_caller_with_the_name_but_neither_the_secret_nor_the_job_is_told_nothing(secret):
    async def test(server, client):
        mine = Identity("private-name", "4242", secret, "digest")
        _, refused = await shake_hands(server, client, Identity("private-name", "4242", "", "a guess"), mine)
        assert (refused.reason, refused.job) == ("unproven", "")
        assert json.loads(server.sock.pieces[-1][4:]) == {"type": "Refusal", "reason": "unproven", "job": ""}
        assert b"private-name" not in b"".join(server.sock.pieces + client.sock.pieces)

    on_a_pair(test)


def test_without_a_secret_the_same_job_is_enough():
    async def test(server, client):
        assert await shake_hands(server, client, BY_HAND, BY_HAND) == [None, "id"]

    on_a_pair(test)


def test_a_launcher_makes_up_a_secret_unless_the_user_has_one():
    made_up = {with_secret(environ)["MNLAUNCH_SECRET"] for environ in ({}, {}, {"MNLAUNCH_SECRET": " "})}
    assert len(made_up) == 3 and min(map(len, made_up)) >= 32
    assert with_secret({"MNLAUNCH_SECRET": SECRET}) == {"MNLAUNCH_SECRET": SECRET}


@pytest.mark.parametrize("harm", ["changed", "repeated", "unsigned"])
def test_a_message_that_the_other_end_did_not_send_is_noticed(harm):
    async def test(server, client):
        await shake_hands(server, client)
        client.sock.muted = harm != "repeated"
        client.send(StopAt(1))
        data = client.sock.pieces[-1]
        if harm == "repeated":
            assert await server.receive(StopAt) == StopAt(1)
        client.sock.sendall(
            {"changed": data.replace(b":1}", b":2}"), "unsigned": framed(encode(StopAt(1)))}.get(harm, data)
        )
        with pytest.raises(WireError, match="changed on its way"):
            await server.receive(StopAt)

    on_a_pair(test)


def test_the_first_release_and_this_one_recognise_each_other_as_another_version():
    async def test(server, client):
        server.sock.sendall(framed(json.dumps({"mnlaunch": 1, "nonce": "0" * 32, "leader": "0" * 16}).encode()))
        with pytest.raises(Refused) as refused:
            await respond(client, ME, 60)
        assert refused.value.reason == "version"
        with pytest.raises(WireError):
            await challenge(server, ME, 0)
        assert json.loads(server.sock.pieces[-1][4:])["mnlaunch"] == 3  # all that the first release reads of it

    on_a_pair(test)


def test_silent_callers_keep_nobody_waiting_and_the_oldest_is_dropped():
    async def greet(channel):
        await challenge(channel, ME, timeout=None, listener="id")
        return False

    async def test():
        sock = listen(0, "127.0.0.1")
        with contextlib.closing(Server(sock, greet, room=0)), contextlib.ExitStack() as stack:
            callers = [await connect(*sock.getsockname(), 60) for _ in range(MAX_UNAUTHENTICATED + 1)]
            for caller in callers:
                stack.callback(caller.close)
            assert await respond(callers[-1], ME, 60) == "id"
            await callers[0].receive(Message, 60)
            with pytest.raises(WireError, match="closed"):
                await callers[0].receive(Message, 60)

    asyncio.run(test())
