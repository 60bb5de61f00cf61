"""`mnlaunch submit` against a real control plane, whose pods run on namespace hosts. No kubelet takes part."""

import base64
import json
import re
import signal
import time
import uuid
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.hosts import MNLAUNCH
from tests.support.kubernetes import ControlPlane
from tests.support.pod_runner import IMAGE, PodRunner
from tests.support.runs import LOOP, await_text
from tests.support.slurm import until

pytestmark = pytest.mark.slow

HELD_SFT = Path(__file__).parents[2] / "support/held_sft.py"
SIZE = {"nodes": 2, "procs_per_node": 2, "device": "cpu"}


@pytest.fixture(scope="module")
def cluster():
    with ControlPlane(4) as plane:
        yield plane


@pytest.fixture(scope="module")
def runner(cluster):
    with PodRunner(cluster) as pods:
        yield pods


@pytest.fixture
def namespace(cluster, runner):
    name = f"team-{uuid.uuid4().hex[:6]}"
    path = cluster.namespace(name)
    yield name
    cluster.api("DELETE", f"/apis/batch/v1/namespaces/{name}/jobs", {"propagationPolicy": "Background"})
    cluster.api("DELETE", f"{path}/pods", {"gracePeriodSeconds": 0})
    for container in runner.of(name):
        container.on_a_dead_node = False
        container.send(signal.SIGKILL)
        container.process.wait(60)


@pytest.fixture
def work(tmp_path):
    """The claim's folder. The pods have it at another path."""
    (tmp_path / "claim").mkdir()
    return tmp_path / "claim"


@pytest.fixture
def section(runner, namespace, work, tmp_path):
    (tmp_path / "mounted $(HOME) here").mkdir()
    runner.claim(namespace, "training", work)
    return {"image": IMAGE, "namespace": namespace, "volumes": {str(tmp_path / "mounted $(HOME) here"): "training"}}


@pytest.fixture
def small_job(section, tmp_path):
    def write(name="small", **more):
        job = {"name": name, "cluster": SIZE, "script": str(LOOP), "kubernetes": section | more}
        (tmp_path / "job.yaml").write_text(json.dumps(job))
        return tmp_path / "job.yaml"

    return write


@pytest.fixture
def training_job(workload, section, tmp_path):
    def write(**more):
        train = {"output_dir": "out", **more.pop("train", {})}
        sections = {"cluster": SIZE, "parallel": {"tp": 2, "zero_stage": 3}, "kubernetes": section, "train": train}
        return workload.job(tmp_path, name="Tiny_SFT", env={"HF_HUB_OFFLINE": "1"}, **sections, **more)

    return write


def test_a_deleted_pod_saves_and_its_replacement_resumes(
    cluster, runner, namespace, section, training_job, work, workload
):
    cluster.kubectl("-n", namespace, "create", "secret", "generic", "keys", "--from-literal=nodes=sesame")
    section["secrets"] = {"MNLAUNCH_SECRET": "keys/nodes"}
    (work / "hold-2").touch()
    follow = cluster.submit(training_job(script=str(HELD_SFT)), "--follow", "--overwrite")
    await_text(follow, "step 2")
    (first,), (survivor,) = runner.of(namespace, 0), runner.of(namespace, 1)

    # Pod 0 is the harder one: it coordinates, its name moves to another address, and its log is the one shown.
    cluster.kubectl("-n", namespace, "delete", "pod", first.pod["metadata"]["name"], "--wait=false")
    await_text(follow, "saving at the next step")
    await_text(follow, "pod-disrupted")
    (work / "hold-2").unlink()
    result = follow.wait(400)

    assert result.returncode == 0, result.output + survivor.log
    assert re.search(
        r"Node 0 \(tiny-sft-0@gpu-[ab]\) got SIGTERM. All ranks saved a checkpoint at step 3", result.stdout
    )
    assert first.process.wait().returncode == 143
    assert runner.of(namespace, 1) == [survivor] and "A pod was evicted" in survivor.log
    assert runner.of(namespace, 0)[1].host.address != first.host.address
    assert re.findall(r"^step ([1-5])/6 .*\bloss ", result.stdout, re.M) == list("12345"), (
        "a step was repeated or not shown"
    )
    assert not list(work.glob("out/mnlaunch/replaced-*")), "the replacement started afresh"
    assert cluster.kubectl("-n", namespace, "get", "job", "tiny-sft", "-o=jsonpath={.status.failed}") == ""
    workload.assert_matches(work / "out")


@pytest.mark.sweep
def test_generated_manifests_train_with_plain_kubectl(
    cluster, runner, namespace, training_job, work, workload, tmp_path
):
    generated = cluster.start(["mnlaunch", "generate", training_job()], {"PATH": runner.images[IMAGE]}, tmp_path).wait()
    assert generated.returncode == 0, generated.output
    cluster.kubectl("apply", "-f", tmp_path / "generated/kubernetes.yaml")
    until(lambda: len(runner.of(namespace)) == 2, "the pods")
    for container in runner.of(namespace):
        assert container.process.wait().returncode == 0, container.log
    cluster.kubectl("-n", namespace, "wait", "--for=condition=Complete", "job/tiny-sft", "--timeout=100s")
    workload.assert_matches(work / "out")


@pytest.mark.sweep
def test_a_killed_pod_is_blamed_with_its_node_and_replaced(cluster, runner, namespace, training_job, work, workload):
    (work / "hold-2").touch()
    follow = cluster.submit(
        training_job(script=str(HELD_SFT), train={"save_steps": 1, "save_strategy": "steps"}), "--follow"
    )
    await_text(follow, "step 2")
    (victim,) = runner.of(namespace, 1)
    victim.send(signal.SIGKILL)
    await_text(follow, "A pod was lost (1 of 3)")
    (work / "hold-2").unlink()
    result = follow.wait(400)
    assert result.returncode == 0, result.output
    assert f"node-lost   tiny-sft-1@{victim.pod['spec']['nodeName']}" in result.stdout
    assert "Pod 1 was killed" in result.stderr
    assert len(runner.of(namespace)) == 3
    workload.assert_matches(work / "out")


def variables_of(container):
    (first,) = psutil.Process(container.process.popen.pid).children()
    return first.environ()


def lose_node(cluster, namespace, container):
    """The node goes silent, and its pod is deleted, as Kubernetes does after five minutes of that."""
    container.on_a_dead_node = True
    container.send(signal.SIGKILL)
    path = f"/api/v1/namespaces/{namespace}/pods/{container.pod['metadata']['name']}"
    cluster.api("DELETE", path, {"gracePeriodSeconds": 1})


def test_a_pod_on_a_dead_node_is_replaced_and_the_pods_share_a_secret(cluster, runner, namespace, small_job):
    follow = cluster.submit(small_job(), "--follow")
    await_text(follow, "did step 3.")
    stored = cluster.api("GET", f"/api/v1/namespaces/{namespace}/secrets/small-mnlaunch")
    secret = base64.b64decode(stored["data"]["secret"]).decode()
    assert [variables_of(container)["MNLAUNCH_SECRET"] for container in runner.of(namespace)] == [secret] * 2
    assert secret not in cluster.kubectl("-n", namespace, "get", "job,pods,configmap", "-o=json")

    lose_node(cluster, namespace, *runner.of(namespace, 0))
    await_text(follow, "Pod 0 outlasted its grace period", timeout=90)
    await_text(follow, "Preflight passed", count=2, timeout=120)
    assert len(runner.of(namespace, 0)) == 2 and secret not in follow.so_far().output


@pytest.mark.sweep
def test_a_job_that_a_dead_node_holds_open_can_be_submitted_again(cluster, runner, namespace, small_job):
    job = small_job(retries=0)
    assert cluster.submit(job).wait().returncode == 0
    until(lambda: runner.of(namespace, 0) and "did step 3." in runner.of(namespace, 0)[0].log, "a step", 120)
    lose_node(cluster, namespace, *runner.of(namespace, 1))
    until(lambda: "Removed the earlier Job" in cluster.submit(job).wait().stdout or time.sleep(5), "a new job", 120)


@pytest.mark.sweep
def test_a_pod_of_plain_manifests_is_replaced_after_its_node_reboots(cluster, runner, namespace, small_job, tmp_path):
    generated = cluster.start(["mnlaunch", "generate", small_job()], {"PATH": runner.images[IMAGE]}, tmp_path).wait()
    assert generated.returncode == 0, generated.output
    cluster.kubectl("apply", "-f", tmp_path / "generated/kubernetes.yaml")
    until(lambda: runner.of(namespace, 0) and "did step 3." in runner.of(namespace, 0)[0].log, "a step", 120)
    (survivor,), (victim,) = runner.of(namespace, 0), runner.of(namespace, 1)
    uid = variables_of(victim)["MNLAUNCH_JOB_UID"]
    assert uid == cluster.kubectl("-n", namespace, "get", "job", "small", "-o=jsonpath={.metadata.uid}")
    victim.kill_status = 255
    victim.send(signal.SIGKILL)
    await_text(survivor.process, "Preflight passed", count=2, timeout=120)
    assert uid not in survivor.log


def test_a_bad_job_is_not_retried_and_can_be_submitted_again(cluster, runner, namespace, small_job):
    job = small_job(patch={"container": {"args": ["--set=parallel.tp=none"]}})
    result = cluster.submit(job, "--follow").wait()
    assert result.returncode == 2, result.output
    assert re.search(r"✗ job-failed   small-\d-\w+@gpu-[ab]\n  Job small failed. PodFailurePolicy", result.stderr)
    assert "parallel.tp is none" in result.stderr
    assert len(runner.of(namespace)) <= 2

    again = cluster.submit(small_job(node_selector={"pool": "none"})).wait()
    assert again.returncode == 0 and "Removed the earlier Job small" in again.stdout, again.output


def test_follow_gives_the_schedulers_reason_and_a_running_job_is_left_alone(cluster, namespace, small_job):
    job = small_job(rdma="rdma/hca", memory="1Gi", shm="1Gi")
    follow = cluster.submit(job, "--follow", "--set=cluster.device=cuda")
    await_text(follow, "pod-unschedulable")
    await_text(follow, "Insufficient nvidia.com/gpu")
    stored = cluster.kubectl("-n", namespace, "get", "configmap", "small", "-o=json")

    second = cluster.submit(job, "--set=env.CHANGED=1").wait()
    assert second.returncode == 1 and "An earlier job named small has not ended" in second.output
    assert cluster.kubectl("-n", namespace, "get", "configmap", "small", "-o=json") == stored

    follow.popen.send_signal(signal.SIGINT)
    result = follow.wait()
    assert result.returncode == 130
    cluster.kubectl(*re.search(r"To stop it: kubectl (.*)", result.stderr)[1].split())
    assert cluster.kubectl("-n", namespace, "get", "job,service,configmap,secret", "-o=name") == ""


def test_pods_that_cannot_start_end_follow(cluster, namespace, small_job):
    result = cluster.submit(small_job(image="nobody/none:1", wait_seconds=1), "--follow").wait()
    assert result.returncode == 1
    assert re.search(r'✗ image-pull-failed   small-.*@gpu-.*\n  ErrImagePull: .*"nobody/none:1"', result.stdout)


@pytest.mark.sweep
def test_a_missing_secret_is_named(cluster, small_job):
    result = cluster.submit(small_job(secrets={"HF_TOKEN": "absent/token"}, wait_seconds=1), "--follow").wait()
    assert result.returncode == 1 and "✗ pod-not-started" in result.stdout and '"absent" not found' in result.stdout


def test_pods_that_admission_refuses_are_reported(cluster, namespace, small_job):
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    cluster.api("PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": labels}})
    result = cluster.submit(small_job(rdma="rdma/hca", wait_seconds=1), "--follow").wait()
    assert result.returncode == 1
    assert re.search(
        r"✗ pod-not-started\n  The cluster does not create a pod: forbidden: .*PodSecurity.*IPC_LOCK", result.stdout
    )


def test_a_queued_job_waits_and_text_reaches_the_cluster_as_it_was(cluster, runner, namespace, small_job):
    texts = ["y", "n", "on", "0o17", "1e3", "1_000", "12:30", "null", "$(HOME)", "a: b\n---\nkind: Pod\n", " é\u2028"]
    notes = {f"note-{index}": text for index, text in enumerate(texts)}
    job = small_job("7 Ünï/code", queue="research", patch={"job": {"metadata": {"annotations": notes}}})
    follow = cluster.submit(job, "--follow", *(f"--set=env.V{at}={json.dumps(text)}" for at, text in enumerate(texts)))
    await_text(follow, "is waiting in the queue research")
    (stored,) = cluster.api("GET", f"/apis/batch/v1/namespaces/{namespace}/jobs")["items"]
    (config_map,) = cluster.api("GET", f"/api/v1/namespaces/{namespace}/configmaps")["items"]
    assert notes.items() <= stored["metadata"]["annotations"].items()
    assert list(yaml.safe_load(config_map["data"]["job.yaml"])["env"].values()) == texts
    assert not runner.of(namespace)

    cluster.kubectl("-n", namespace, "delete", "job", "--all")
    assert follow.wait().returncode == 1 and "was deleted" in follow.so_far().stdout


@pytest.mark.parametrize(
    ("name", "more", "said"),
    [
        ("small", {"patch": {"pod": {"spec": {"hostNetwrk": True}}}}, "hostNetwrk"),
        ("small", {"kind": "jobset"}, "install that kind's operator"),
        ("small", {"context": "absent"}, "absent"),
        ("web", {}, "The Service web exists, and mnlaunch did not make it"),
    ],
)
@pytest.mark.sample(2)
def test_refusals_have_their_reason(cluster, namespace, small_job, name, more, said):
    cluster.kubectl("-n", namespace, "create", "service", "clusterip", "web", "--tcp=80")
    result = cluster.submit(small_job(name, **more)).wait()
    assert result.returncode == 1 and "submit-failed" in result.output and said in result.output
    assert cluster.kubectl("-n", namespace, "get", "jobs", "-o=name") == ""


def test_without_a_context_no_server_is_tried(cluster, small_job, tmp_path):
    (tmp_path / "kubeconfig").write_text((cluster.folder / "kubeconfig").read_text().replace("current-context", "x"))
    result = cluster.submit(small_job(), env={"KUBECONFIG": str(tmp_path / "kubeconfig")}).wait()
    assert result.returncode == 1 and "kubectl has no context" in result.stdout


def control(cluster, name, job, *flags, env=None):
    return cluster.start([*MNLAUNCH, name, job, *flags], env, job.parent)


def saved_step(result):
    assert result.returncode == 0, result.output
    return int(re.search(r"All ranks saved a checkpoint at step (\d+)", result.stdout)[1])


@pytest.mark.sweep
def test_logs_save_and_stop_reach_a_volume_that_only_the_pods_see(cluster, runner, namespace, training_job, work):
    job = training_job(train={"max_steps": 100_000, "save_strategy": "no"})
    assert "not-running" in control(cluster, "stop", job).wait().output
    assert cluster.submit(job).wait().returncode == 0
    follow = control(cluster, "logs", job, "--follow")
    await_text(follow, "step 2/")

    config = json.loads(Path(cluster.env["KUBECONFIG"]).read_text())
    config["users"][0]["user"]["token"] = cluster.colleague
    job.with_name("kubeconfig").write_text(json.dumps(config))
    other_user = control(cluster, "stop", job, env={"KUBECONFIG": str(job.with_name("kubeconfig"))}).wait()
    assert "submitted by tester, and you are colleague" in other_user.output
    assert "is named Tiny_SFT" in control(cluster, "stop", job, "--set=name=tiny-sft").wait().output

    assert "--- mnlaunch: started" in control(cluster, "logs", job, "--rank=3").wait().stdout
    saved = saved_step(control(cluster, "save", job).wait())
    result = control(cluster, "stop", job).wait()
    assert saved_step(result) > saved and "will not be replaced" in result.stdout
    assert (work / f"out/checkpoint-{saved_step(result)}").is_dir() and len(runner.of(namespace)) == 2
    assert "ended with `mnlaunch stop`" in follow.wait().stdout
    assert "ended with `mnlaunch stop`" in control(cluster, "logs", job).wait().stdout
    assert "not-running" in control(cluster, "save", job).wait().output


@pytest.mark.sweep
def test_stop_deletes_a_job_that_waits_or_whose_pods_cannot_be_entered(cluster, runner, namespace, small_job):
    job = small_job(queue="busy")
    assert cluster.submit(job).wait().returncode == 0
    assert "not-saved" in control(cluster, "save", job).wait().output
    assert "Deleted Job small" in control(cluster, "stop", job).wait().stdout

    job = small_job()
    assert cluster.submit(job).wait().returncode == 0
    until(lambda: any("did step 2" in one.log for one in runner.of(namespace, 0)), "a step")
    runner.of(namespace, 0)[0].refuses_exec = True
    assert "host-unreachable" in control(cluster, "save", job).wait().output
    assert "Deleted Job small" in control(cluster, "stop", job).wait().stdout
    assert [one.process.wait().returncode for one in runner.of(namespace)] == [143, 143]


@pytest.mark.sweep
def test_stop_now_ends_the_pods_and_none_is_replaced(cluster, runner, namespace, small_job):
    job = small_job()
    assert cluster.submit(job).wait().returncode == 0
    until(lambda: any("did step 2" in one.log for one in runner.of(namespace, 0)), "a step")
    assert "will not be replaced" in control(cluster, "stop", job, "--now").wait().stdout
    assert [one.process.wait().returncode for one in runner.of(namespace)] == [130, 130]
