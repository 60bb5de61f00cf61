"""States that only a kubelet or a busy cluster gives a pod, as findings. The objects are model-written."""

from datetime import UTC, datetime

import pytest

from mnlaunch.launchers.kubernetes import pods
from mnlaunch.launchers.kubernetes.objects import ClusterEvent, Object


def pod(index=0, phase="Pending", state=None, deleted=None, **status):
    metadata = {"name": f"sft-{index}-abcde", "uid": f"u{index}", "deletionTimestamp": deleted}
    metadata["annotations"] = {"batch.kubernetes.io/job-completion-index": str(index)}
    status |= {"phase": phase, "containerStatuses": [{"name": "node", "state": state or {}}]}
    return Object.model_validate({"kind": "Pod", "metadata": metadata, "spec": {"nodeName": "gpu-7"}, "status": status})


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("ContainerCreating", []),
        ("ImagePullBackOff", [("image-pull-failed", False)]),
        ("InvalidImageName", [("image-pull-failed", True)]),
        ("CreateContainerConfigError", [("pod-not-started", False)]),
    ],
)
def test_a_reason_that_pods_share_is_given_once(reason, expected):
    waiting = [pod(index, state={"waiting": {"reason": reason, "message": "its words"}}) for index in range(2)]
    found = pods.obstacles(waiting, [], [])
    assert [(one.finding.code, one.lasting) for one in found] == expected
    for one in found:
        assert one.finding.nodes == ("sft-0-abcde@gpu-7", "sft-1-abcde@gpu-7") and "its words" in one.finding.message


def test_an_event_counts_only_while_its_own_pod_waits():
    events = [
        ClusterEvent.model_validate({"involvedObject": {"uid": "u1"}, "reason": "FailedMount", "message": "timed out"})
    ]
    (found,) = pods.obstacles([pod(0), pod(1)], events, [])
    assert (found.finding.message, found.finding.nodes) == ("FailedMount: timed out", ("sft-1-abcde@gpu-7",))
    assert pods.obstacles([pod(0), pod(1, "Running")], events, []) == []


def test_a_disrupted_pod_has_the_clusters_reason():
    target = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "message": "urgent"}
    assert "PreemptionByScheduler: urgent" in pods.disruption(pod(0, "Running", conditions=[target])).message
    killed = pods.disruption(pod(0, "Failed", {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}))
    assert "OOMKilled" in killed.message and "kubernetes.memory" in killed.fix
    assert pods.disruption(pod(0, "Running")) is None


def test_the_pod_that_failed_is_blamed_and_not_those_that_were_ended_after_it():
    ended = [pod(index, "Failed", {"terminated": {"exitCode": code}}) for index, code in enumerate([143, 128])]
    finding, status = pods.job_failure("JobSet sft", "FailedJobs", ended, "out")
    assert (finding.nodes, status) == (("sft-1-abcde@gpu-7",), 128) and "PATH" in finding.fix


@pytest.mark.parametrize(
    ("phase", "grace_ends", "expected"),
    [
        ("Running", None, False),
        ("Running", "2020-01-01T12:05:00Z", False),
        ("Running", "2020-01-01T11:59:50Z", False),
        ("Running", "2020-01-01T11:59:00Z", True),
        ("Failed", "2020-01-01T11:59:00Z", False),
    ],
)
def test_a_pod_is_stranded_only_well_after_its_time_to_save(phase, grace_ends, expected):
    assert pods.is_stranded(pod(0, phase, deleted=grace_ends), datetime(2020, 1, 1, 12, tzinfo=UTC)) == expected
