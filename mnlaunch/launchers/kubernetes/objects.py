"""The parts of a cluster's objects that mnlaunch reads."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class ApiModel(BaseModel):
    """The base of these models. It reads the API's camelCase, and ignores fields that are not declared."""

    model_config = ConfigDict(alias_generator=to_camel, frozen=True)


class Metadata(ApiModel):
    """An object's name and labels, or a reference to an object."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    creation_timestamp: str = ""  # in a form that sorts
    deletion_timestamp: datetime | None = None  # of a pod: when its grace period ends


class Condition(ApiModel):
    """An entry of `status.conditions`, such as PodScheduled or Failed."""

    type: str
    status: str
    reason: str = ""
    message: str = ""


class Cause(ApiModel):
    """Why a container waits, or why it ended."""

    reason: str = ""
    message: str = ""
    exit_code: int = 0


class ContainerState(ApiModel):
    """At most one of the three is set."""

    waiting: Cause | None = None
    running: ApiModel | None = None
    terminated: Cause | None = None


class ContainerStatus(ApiModel):
    """One container of a pod."""

    name: str
    state: ContainerState = ContainerState()


class ObjectStatus(ApiModel):
    """The `status` of a pod, a Job or an operator's job."""

    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: list[Condition] | None = None
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []


class Spec(ApiModel):
    """The `spec` of a pod, which has a node, or of a job, which may be suspended."""

    node_name: str = ""
    suspend: bool = False


class Object(ApiModel):
    """A pod, or any of the objects in a job's manifests."""

    kind: str
    metadata: Metadata
    spec: Spec = Spec()
    status: ObjectStatus = ObjectStatus()
    data: dict[str, str] = {}  # of a ConfigMap

    def condition(self, *types: str, status: str = "True") -> Condition | None:
        """The first condition of one of these types that has this status."""
        for condition in self.status.conditions or ():
            if condition.type in types and condition.status == status:
                return condition
        return None


class ClusterEvent(ApiModel):
    """What the cluster reported about one object."""

    involved_object: Metadata
    reason: str = ""
    message: str = ""


class Objects(ApiModel):
    """The answer to `kubectl get`."""

    items: list[Object] = []


class ClusterEvents(ApiModel):
    """The answer to `kubectl get events`."""

    items: list[ClusterEvent] = []
