"""How the two ends of a channel authenticate each other.

They prove that they hold the same secret, which every launcher makes up. Nodes that were started by hand with none
prove that they hold the same job. A caller that proves neither is told nothing but that it was refused.
"""

import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace

from mnlaunch.runtime.channel import Channel
from mnlaunch.runtime.messages import Malformed, Message

PROTOCOL = 3
SECRET_VARIABLE = "MNLAUNCH_SECRET"
JOB_UID_VARIABLE = "MNLAUNCH_JOB_UID"  # the random id that Kubernetes gives a Job; it is part of its pods' secret

_LIMIT = 4096
_RUN_VARIABLES = ("SLURM_JOB_ID", "PET_RDZV_ID", "TORCHELASTIC_RUN_ID")


class Challenge(Message):
    """The server's greeting."""

    mnlaunch: int  # the protocol's version
    nonce: str = ""
    listener: str = ""  # lets a node that dials its own listener notice


class Response(Message):
    """The client's proof that it has the key, and its job's name and run id as digests under that key."""

    nonce: str
    proof: str
    name: str
    run: str  # empty if the client has none


class Acceptance(Message):
    """The server takes the client, and proves that it has the key too."""

    proof: str


class Refusal(Message):
    """The server turns the client away. `job` names the server's, and only to a client that has the key."""

    reason: str
    job: str = ""


class Refused(Exception):
    """The two ends are mnlaunch, but do not belong together.

    Attributes:
        reason: `version`; `secret`, which they do not share; `unproven`, where the client has no secret and a job
            that differs; or `job`, where they share the key but belong to another job or run.
        job: The server's job, where the client was told it.
    """

    def __init__(self, reason: str, job: str = "") -> None:
        self.reason = reason
        self.job = job


def with_secret(environ: Mapping[str, str]) -> dict[str, str]:
    """A launcher's variables for its nodes, with a new secret unless the user has set one."""
    secret = environ.get(SECRET_VARIABLE, "").strip() or secrets.token_hex(32)
    return {**environ, SECRET_VARIABLE: secret}


@dataclass(frozen=True, repr=False)
class Identity:
    """What the nodes of one run have in common, and prove to each other. Neither `secret` nor `digest` ever travels.

    Attributes:
        run: The scheduler's id for this run, if there is one.
        digest: Of the job's settings. It is the key where there is no secret.
    """

    name: str
    run: str
    secret: str
    digest: str = ""

    @classmethod
    def of(cls, name: str, digest: str, environ: Mapping[str, str]) -> "Identity":
        """The identity of the job with this name and digest, in a node's environment."""
        run = next((environ[variable] for variable in _RUN_VARIABLES if environ.get(variable)), "")
        secret = environ.get(SECRET_VARIABLE, "").strip() + environ.get(JOB_UID_VARIABLE, "")
        return cls(name[:200], run[:100], secret, digest)

    def __str__(self) -> str:
        return f"{self.name} (id {self.run})" if self.run else self.name

    @property
    def key(self) -> str:
        """What this end proves that it has."""
        return self.secret or self.digest

    def requiring_the_job(self) -> "Identity":
        """The identity for a listener that does not compare jobs later, so that the secret alone is not enough."""
        return replace(self, secret=self.secret + self.digest) if self.secret else self

    def derive(self, purpose: str, *nonces: str) -> bytes:
        """A proof or a signing key for one connection."""
        return hmac.digest(self.key.encode(errors="replace"), ascii([purpose, *nonces]).encode(), "sha256")

    def accepts(self, proof: str, purpose: str, *nonces: str) -> bool:
        """Whether the other end derived `proof` from the same key."""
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
        # Only a caller that has this very job hears that it lacks a secret.
        has_the_job = replace(me, secret="").accepts(client.proof, "client", *nonces)
        channel.send(Refusal("secret" if has_the_job else "unproven"))
        raise Refused("secret" if me.secret else "unproven")
    is_same_name = me.accepts(client.name, f"name {me.name}", *nonces)
    is_same_run = not me.run or not client.run or me.accepts(client.run, f"run {me.run}", *nonces)
    if not (is_same_name and is_same_run):
        channel.send(Refusal("job", str(me)))
        raise Refused("job")
    channel.send(Acceptance(me.derive("server", *nonces).hex()))
    channel.sign_with(me.derive("server key", *nonces), me.derive("client key", *nonces))


async def respond(channel: Channel, me: Identity, timeout: float) -> str:
    """The client's half of the handshake. Returns the listener's id. Raises Refused or WireError."""
    server = await channel.receive(Challenge, timeout, _LIMIT)
    if server.mnlaunch != PROTOCOL:
        raise Refused("version")
    nonce = secrets.token_hex(16)
    nonces = server.nonce, nonce
    name = me.derive(f"name {me.name}", *nonces).hex()
    run = me.derive(f"run {me.run}", *nonces).hex() if me.run else ""
    channel.send(Response(nonce, me.derive("client", *nonces).hex(), name, run))
    match await channel.receive(Message, timeout, _LIMIT):
        case Acceptance(proof) if me.accepts(proof, "server", *nonces):
            channel.sign_with(me.derive("client key", *nonces), me.derive("server key", *nonces))
            return server.listener
        case Refusal("job", job):
            raise Refused("job", job)
        case Refusal("secret"):
            raise Refused("secret")
        case Acceptance() | Refusal():
            raise Refused("secret" if me.secret else "unproven")
    raise Malformed
