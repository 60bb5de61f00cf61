"""The parts of a cluster's objects that mnlaunch reads."""

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True)


class Metadata(Part):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_timestamp: str | None = None


class Condition(Part):
    type: str
    status: str
    reason: str = ""
    message: str = ""


class Cause(Part):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class ContainerState(Part):
    waiting: Cause | None = None
    running: Part | None = None
    terminated: Cause | None = None


class ContainerStatus(Part):
    name: str
    state: ContainerState = ContainerState()


class ObjectStatus(Part):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: list[Condition] | None = None
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []


class Spec(Part):
    node_name: str = ""
    suspend: bool = False


class Object(Part):
    """A pod, or any of the objects in a job's manifests."""

    kind: str
    metadata: Metadata
    spec: Spec = Spec()
    status: ObjectStatus = ObjectStatus()

    def condition(self, *types: str, status: str = "True") -> Condition | None:
        return next((one for one in self.status.conditions or () if one.type in types and one.status == status), None)


class Event(Part):
    involved_object: Metadata
    reason: str = ""
    message: str = ""


class Objects(Part):
    items: list[Object] = []


class Events(Part):
    items: list[Event] = []
