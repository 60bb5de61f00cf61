"""How the two ends of a channel authenticate each other. Nothing about a node is sent before that."""

import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from mnlaunch.runtime.channel import Channel
from mnlaunch.runtime.messages import Malformed, Message

PROTOCOL = 2
SECRET_VARIABLE = "MNLAUNCH_SECRET"

_LIMIT = 4096
_RUN_VARIABLES = ("SLURM_JOB_ID", "PET_RDZV_ID", "TORCHELASTIC_RUN_ID")


class Challenge(Message):
    """The server's greeting."""

    mnlaunch: int  # the protocol's version
    nonce: str = ""
    listener: str = ""  # lets a node that dials its own listener notice


class Response(Message):
    """The client's job, and its proof that it knows the secret."""

    name: str
    run: str
    nonce: str
    proof: str


class Acceptance(Message):
    """The server takes the client, and proves that it knows the secret too."""

    proof: str


class Refusal(Message):
    """The server turns the client away. `job` names the server's, if that is the reason."""

    reason: str
    job: str = ""


class Refused(Exception):
    """The other end is mnlaunch, but has another `secret`, `job` or `version`."""

    def __init__(self, reason: str, job: str = "") -> None:
        self.reason = reason
        self.job = job


@dataclass(frozen=True, repr=False)
class Identity:
    """What the nodes of one run have in common, and prove to each other."""

    name: str
    run: str  # the scheduler's id for this run, if there is one
    secret: str

    @classmethod
    def of(cls, name: str, environ: Mapping[str, str]) -> "Identity":
        """The identity of the job with this name, in a node's environment."""
        run = next((environ[variable] for variable in _RUN_VARIABLES if environ.get(variable)), "")
        return cls(name[:200], run[:100], environ.get(SECRET_VARIABLE, "").strip())

    def __str__(self) -> str:
        return f"{self.name} (id {self.run})" if self.run else self.name

    def derive(self, purpose: str, *nonces: str) -> bytes:
        """A proof or a key for one connection. The secret itself never travels."""
        return hmac.digest(self.secret.encode(errors="replace"), ascii([purpose, *nonces]).encode(), "sha256")

    def accepts(self, proof: str, purpose: str, *nonces: str) -> bool:
        """Whether the other end derived `proof` from the same secret."""
        return proof.isascii() and hmac.compare_digest(proof, self.derive(purpose, *nonces).hex())


async def challenge(channel: Channel, me: Identity, timeout: float, listener: str = "") -> None:
    """The server's half of the handshake. Raises Refused or WireError.

    The server speaks first, so that a client says nothing to another program on the port.
    """
    nonce = secrets.token_hex(16)
    channel.send(Challenge(PROTOCOL, nonce, listener))
    client = await channel.receive(Response, timeout, _LIMIT)
    nonces = nonce, client.nonce
    if not me.accepts(client.proof, "client", *nonces):
        channel.send(Refusal("secret"))
        raise Refused("secret")
    is_another_run = bool(me.run and client.run) and client.run != me.run
    if client.name != me.name or is_another_run:
        channel.send(Refusal("job", str(me)))
        raise Refused("job", str(Identity(client.name[:80], client.run[:80], "")))
    channel.send(Acceptance(me.derive("server", *nonces).hex()))
    channel.sign_with(me.derive("server key", *nonces), me.derive("client key", *nonces))


async def respond(channel: Channel, me: Identity, timeout: float) -> str:
    """The client's half of the handshake. Returns the listener's id. Raises Refused or WireError."""
    server = await channel.receive(Challenge, timeout, _LIMIT)
    if server.mnlaunch != PROTOCOL:
        raise Refused("version")
    nonce = secrets.token_hex(16)
    nonces = server.nonce, nonce
    channel.send(Response(me.name, me.run, nonce, me.derive("client", *nonces).hex()))
    match await channel.receive(Message, timeout, _LIMIT):
        case Acceptance(proof) if me.accepts(proof, "server", *nonces):
            channel.sign_with(me.derive("client key", *nonces), me.derive("server key", *nonces))
            return server.listener
        case Refusal("job", job):
            raise Refused("job", job)
        case Acceptance() | Refusal():
            raise Refused("secret")
    raise Malformed
