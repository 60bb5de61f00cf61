"""What the coordinator, the nodes' agents and their ranks say to each other. `Fault` and `Verdict` are messages too."""

from mnlaunch.findings import Finding
from mnlaunch.runtime.messages import Message
from mnlaunch.supervision.stalls import RankState

SOCKET_VARIABLE = "MNLAUNCH_SUPERVISOR"  # the name of the agent's abstract socket

# From a node's agent:


class Ready(Message):
    """The node has looked at its files and at output_dir. Any refusal ends the attempt on all nodes."""

    logs: str
    restarts: int
    refusals: list[Finding]
    has_claimed: bool = False  # output_dir, in an earlier attempt


class FilesWritten(Message):
    """The node has written the generated files."""


class NodeHeartbeat(Message):
    """The node's sign of life, with its ranks' states in order."""

    states: list[RankState]


class Stacks(Message):
    """The answer to a `Dump` that asks for stacks."""

    frames: list[list[str]]  # of each of the node's ranks, innermost first


class Sick(Message):
    """Something has gone wrong with one of the node's GPUs, which may or may not end the run."""

    finding: Finding


class Done(Message):
    """All of the node's ranks have exited with status 0."""


class SaveWanted(Message):
    """`mnlaunch save` asks this node for a checkpoint."""


# From the coordinator:


class SaveOutcome(Message):
    """The answer to `SaveWanted`."""

    is_saved: bool
    text: str


class Prepare(Message):
    """No node has refused: claim output_dir, and write the generated files."""

    stamp: str  # names this attempt
    logs: list[str]  # each node's folder
    restarts: int  # node 0's count, since a node that replaces a lost one starts from 0
    continues: bool = False  # some node has claimed output_dir before, so --overwrite has acted already


class Launch(Message):
    """Start the ranks. No node writes the generated files any more, so they may be read."""


class CoordinatorHeartbeat(Message):
    """The coordinator's sign of life."""

    state: RankState  # rank 0's: what the other nodes will say of node 0, should it vanish


class Warn(Message):
    """A warning for node 0 to print."""

    finding: Finding


class Dump(Message):
    """Something has gone wrong: save the ranks' flight records, and perhaps send their stacks."""

    stacks: bool = False


# Between the agent and `accelerate launch`:


class RunAccelerate(Message):
    """The agent's order to run `accelerate launch` with these arguments and additional variables."""

    arguments: list[str]
    env: dict[str, str]
    log: str
    ranks: int  # on this node
    script: str | None


class RankStarted(Message):
    """torchrun has started a rank as this process."""

    rank: int
    pid: int


class Exited(Message):
    """A process has ended. A negative `returncode` is the signal that killed it."""

    rank: int | None  # None for `accelerate launch` itself
    returncode: int


# From a rank:


class RankHello(Message):
    """The first message on a rank's connection."""

    rank: int


class RankHeartbeat(Message):
    """The rank's sign of life."""

    state: RankState


class Step(Message):
    """The Trainer has begun, or has completed a step."""

    step: int
    total: int
    phase: str


class Metrics(Message):
    """The numbers that the Trainer logged on rank 0."""

    step: int
    values: dict[str, int | float]


class LogRecord(Message):
    """A message of mnlaunch's own, for the console."""

    text: str


class ScriptOutput(Message):
    """What a user's script printed on rank 0. It need not end a line."""

    text: str


class Raised(Message):
    """The rank is ending with an uncaught exception."""

    error: str
    place: str
    trace: str


class Failed(Message):
    """The rank is ending with findings of mnlaunch's own."""

    findings: list[Finding]


# From a rank, and passed on to the coordinator:


class Signal(Message):
    """A process of the job got a signal."""

    signum: int
    rank: int | None = None  # None if the node's own process got it
    requested: bool = False  # it stands for `mnlaunch stop`


class StopOffer(Message):
    """A rank's answer to `RequestStop`. It does not pass `step` before it gets `StopAt`."""

    rank: int
    phase: str
    step: int  # the first that it can still stop at


class Saved(Message):
    """The rank has saved the checkpoint that it was to stop at, and waits to be ended."""

    rank: int
    step: int


class SaveOffer(Message):
    """A rank's answer to `RequestSave`. It does not pass `step` before it gets `SaveAt`."""

    rank: int
    phase: str
    step: int  # the first that it can still save


class SaveReport(Message):
    """The rank has saved the checkpoint that `SaveAt` asked for, and goes on."""

    rank: int
    step: int | None  # None if training ended before that step


# To a rank:


class RequestSave(Message):
    """The user asks for a checkpoint: say at which step you can."""


class SaveAt(Message):
    """Save after this step, the latest that any rank offered."""

    step: int | None  # None calls the save off


class RequestStop(Message):
    """A signal asks for a checkpoint and a stop: say at which step you can."""

    signum: int
    requested: bool = False  # by `mnlaunch stop`


class StopAt(Message):
    """Save and stop after this step, the latest that any rank offered."""

    step: int


class SaveFlightRecord(Message):
    """Write torch's record of the latest collectives: NCCL's, or else gloo's."""

    cuda: bool
