"""Who can take a waiting spare's place at node 0's membership port, on loopback."""

import asyncio
import contextlib

import pytest

from mnlaunch.findings import Failure
from mnlaunch.job.load import job_from
from mnlaunch.preflight.facts import identity_of
from mnlaunch.runtime.channel import MAX_UNAUTHENTICATED, connect, listen
from mnlaunch.runtime.messages import Message
from mnlaunch.supervision import membership
from mnlaunch.supervision.membership import Assignment, MembershipClient, MembershipServer

ORDER = Assignment([0, 2], trains=True, resumes=False)


def identity(secret="", **train):
    return identity_of(job_from({"script": "t.py", "train": train}), {"MNLAUNCH_SECRET": secret}).requiring_the_job()


def with_a_waiting_spare(monkeypatch, me, meanwhile):
    """Runs `meanwhile(port)`, and checks that the spare still gets its order."""
    sock = listen(0, "127.0.0.1")
    port = sock.getsockname()[1]
    monkeypatch.setattr(membership, "listen", lambda *_: sock)
    server = MembershipServer(me, "127.0.0.1", port, 3)

    async def test():
        spare = asyncio.create_task(MembershipClient(me, "127.0.0.1", port, 2).next_order(60))
        while server.present != [2]:
            await asyncio.sleep(0.01)
        await meanwhile(port)
        server.tell([2], ORDER)
        assert await spare == ORDER

    asyncio.run(asyncio.wait_for(test(), 60))


@pytest.mark.parametrize("secret", ["", "exported for all of a user's jobs"])
def test_a_node_of_another_job_with_the_same_name_is_refused(monkeypatch, secret):
    async def call(port):
        with pytest.raises(Failure, match="another job"):
            await MembershipClient(identity(secret, seed=1), "127.0.0.1", port, 2).next_order(60)

    with_a_waiting_spare(monkeypatch, identity(secret), call)


def test_a_crowd_of_silent_callers_does_not_push_it_out(monkeypatch):
    async def call(port):
        with contextlib.ExitStack() as callers:
            for _ in range(MAX_UNAUTHENTICATED + 10):
                caller = callers.enter_context(contextlib.closing(await connect("127.0.0.1", port, 60)))
                await caller.receive(Message, 60)

    with_a_waiting_spare(monkeypatch, identity(), call)


@pytest.mark.slow
def test_a_second_node_with_its_number_is_told_so(monkeypatch):
    monkeypatch.setattr(membership, "SILENCE", 3)

    async def call(port):
        verdict = await MembershipClient(identity(), "127.0.0.1", port, 2).next_order(60)
        assert [finding.code for finding in verdict.findings] == ["duplicate-node-rank"]

    with_a_waiting_spare(monkeypatch, identity(), call)
