"""The manifests of each kind: valid by the published schemas, right where hands go wrong, and true to users' text."""

import contextlib
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.configs.kubernetes.manifests import Manifests, as_manifest_text
from mnlaunch.configs.kubernetes.names import object_name
from mnlaunch.configs.kubernetes.patching import patched
from mnlaunch.configs.kubernetes.settings import memory_bytes
from mnlaunch.findings import UsageError
from mnlaunch.job.document import parse
from mnlaunch.job.load import job_from, job_of, load_job
from mnlaunch.validation.validate import validate

EXAMPLE = Path(__file__).parents[3] / "sft/llama-8b-kubernetes.yaml"
TOKEN = "hf_" + "a1B2" * 9
BASE = {"image": "registry.example.com/me/mnlaunch:1", "volumes": {"/work": "training"}}
EVERYTHING = {
    "namespace": "team",
    "queue": "research",
    "volumes": {
        "/data": {"nfs": {"server": "files", "path": "/sets"}, "readOnly": True},
        "/work": "training",
        "/cache": {"claim": "training", "subPath": "hf"},
    },
    "secrets": {"HF_TOKEN": "huggingface/token"},
    "cpu": 64,
    "memory": "900Gi",
    "shm": "32Gi",
    "rdma": {"vpc.amazonaws.com/efa": 32},
    "node_selector": {"example.com/fast": True},
    "service_account": "trainer",
    "pull_secret": "registry",
    "patch": {"pod": {"metadata": {"annotations": {"a": "b"}}}, "container": {"env": [{"name": "A", "value": "1"}]}},
}
KINDS = {
    "job": ({}, ["ConfigMap", "Service", "Job"]),
    "jobset": ({"kind": "JobSet"}, ["ConfigMap", "JobSet"]),
    "trainjob": ({"kind": "TrainJob"}, ["ConfigMap", "TrainingRuntime", "TrainJob"]),
    "cluster runtime": ({"kind": "trainjob", "runtime": "torch-distributed"}, ["ConfigMap", "TrainJob"]),
}


def job_with(section=(), **sections):
    data = {"name": "sft", "cluster": {"nodes": 2, "procs_per_node": 8}, "kubernetes": BASE | dict(section), **sections}
    return job_from(data, trains=False)


def objects_of(section=(), checkpoint_bytes=0, **sections):
    text = as_manifest_text(Manifests.of(job_with(section, **sections), checkpoint_bytes).objects)
    return {one["kind"]: one for one in yaml.safe_load_all(text)}


def pod_of(section=(), **more):
    spec = objects_of(section, **more)["Job"]["spec"]["template"]["spec"]
    return spec, spec["containers"][0]


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {path}.union(*(leaves(item, (*path, key)) for key, item in pairs))


def check_schema(manifest):
    """Kubeflow publishes its own and JobSet's as models, which drop a field that they do not know."""
    import kubernetes_validate
    from kubeflow_trainer_api import models

    published = {
        "JobSet": models.JobsetV1alpha2JobSet,
        "TrainJob": models.TrainerV1alpha1TrainJob,
        "TrainingRuntime": models.TrainerV1alpha1TrainingRuntime,
    }
    if model := published.get(manifest["kind"]):
        unknown = leaves(manifest) - leaves(model.from_dict(manifest).to_dict())
        assert not unknown, [path[-1] for path in unknown]
    else:
        kubernetes_validate.validate(manifest, "1.34", strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_valid_by_its_published_schema(kind):
    section, kinds = KINDS[kind]
    objects = objects_of(EVERYTHING | section)
    assert list(objects) == kinds
    for manifest in objects.values():
        check_schema(manifest)
        assert (manifest["metadata"]["name"], manifest["metadata"]["namespace"]) == ("sft", "team")
    workload = objects[kinds[-1]]
    assert workload["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research" and workload["spec"]["suspend"]
    master = yaml.safe_load(objects["ConfigMap"]["data"]["job.yaml"])["cluster"]["master_addr"]
    assert master == ("sft-0.sft" if kind == "job" else "sft-node-0-0.sft")


@pytest.mark.parametrize("kind", ["job", "jobset", "trainjob"])
def test_the_schemas_notice_a_wrong_field(kind):
    objects = objects_of({"kind": kind, "patch": {"pod": {"spec": {"hostNetwrk": True}}}})
    with pytest.raises(Exception, match="hostNetwrk"):
        for manifest in objects.values():
            check_schema(manifest)


def test_a_jobset_and_a_trainjob_hold_the_same_job():
    spec = objects_of(EVERYTHING)["Job"]["spec"]
    del spec["suspend"], spec["template"]["spec"]["subdomain"]
    job_set = objects_of(EVERYTHING | {"kind": "jobset"})["JobSet"]["spec"]
    runtime = objects_of(EVERYTHING | {"kind": "trainjob"})["TrainingRuntime"]["spec"]["template"]["spec"]
    for outer in (job_set, runtime):
        assert outer["network"]["publishNotReadyAddresses"]
        assert outer["replicatedJobs"][0]["template"]["spec"] == spec


def test_a_clusters_runtime_gets_the_pod_in_the_fields_that_a_trainjob_has():
    spec = objects_of(EVERYTHING | KINDS["cluster runtime"][0] | {"workdir": "/work/$(A)"})["TrainJob"]["spec"]
    pod, container = pod_of(EVERYTHING)
    assert spec["trainer"]["command"] == ["env", "--chdir", "/work/$$(A)", *container["command"]]
    assert (spec["trainer"]["env"], spec["trainer"]["resourcesPerNode"]) == (container["env"], container["resources"])
    (replicated,) = spec["runtimePatches"][0]["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    patch = replicated["template"]["spec"]["template"]["spec"]
    assert (patch["volumes"], patch["containers"][0]["volumeMounts"]) == (pod["volumes"], container["volumeMounts"])
    assert patch["terminationGracePeriodSeconds"] == pod["terminationGracePeriodSeconds"]


def test_the_pod_has_what_nccl_and_a_checkpoint_need():
    pod, container = pod_of(EVERYTHING, checkpoint_bytes=980e9)
    limits = {"memory": "900Gi", "nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "32"}
    assert container["resources"] == {"limits": limits, "requests": limits | {"cpu": "64"}}
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    volumes = {volume.pop("name"): volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/dev/shm"] == {"emptyDir": {"medium": "Memory", "sizeLimit": "32Gi"}}
    assert mounted["/work"] is mounted["/cache"]
    assert container["workingDir"] == "/work"
    assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "huggingface", "key": "token"}}} in container[
        "env"
    ]
    assert pod["terminationGracePeriodSeconds"] == 300 + 980
    assert {"name": "MNLAUNCH_WARNING_SECONDS", "value": "1280"} in container["env"]
    assert pod["nodeSelector"] == {"example.com/fast": "True"}


def test_a_job_on_cpus_asks_for_no_gpu_and_no_capability():
    pod, container = pod_of({"secrets": ["tokens"]}, cluster={"device": "cpu", "hosts": ["a", "b", "c"]})
    assert container["resources"] == {"requests": {"cpu": "1"}}
    assert container["envFrom"] == [{"secretRef": {"name": "tokens"}}]
    assert "securityContext" not in container and "tolerations" not in pod


def test_a_user_that_is_not_root_gets_no_capability_that_would_do_nothing():
    _, container = pod_of({"rdma": "rdma/hca", "patch": {"pod": {"spec": {"securityContext": {"runAsUser": 1000}}}}})
    assert "securityContext" not in container


def test_the_pods_secret_is_only_referred_to_and_the_user_s_own_comes_first():
    def sources(section):
        return [one["valueFrom"] for one in pod_of(section)[1]["env"] if one["name"] == "MNLAUNCH_SECRET"]

    assert sources({}) == [{"secretKeyRef": {"name": "sft-mnlaunch", "key": "secret", "optional": True}}]
    assert sources({"secrets": {"MNLAUNCH_SECRET": "mine/key"}}) == [{"secretKeyRef": {"name": "mine", "key": "key"}}]


def test_patches_merge_by_name_and_null_removes():
    container = {"env": [{"name": "MNLAUNCH_POD_RETRIES", "value": "9"}], "resources": {"limits": {"cpu": 8}}}
    spec = {"hostNetwork": True, "tolerations": None, "containers": [{"name": "side", "image": "x"}]}
    pod, main = pod_of({"patch": {"Container": container, "Pod": {"spec": spec}}})
    assert pod["hostNetwork"] and "tolerations" not in pod
    assert [one["name"] for one in pod["containers"]] == ["node", "side"]
    assert [one.get("value") for one in main["env"]] == [None, "9", "300", None, None]
    assert main["resources"]["limits"] == {"nvidia.com/gpu": "8", "cpu": 8}


SCALARS = st.integers() | st.booleans() | st.text("ab", max_size=2)
VALUES = st.recursive(SCALARS, lambda inner: st.dictionaries(st.sampled_from("abc"), inner), max_leaves=6)
FIELDS = st.dictionaries(st.sampled_from("abc"), VALUES)


@given(FIELDS, FIELDS)
def test_a_patch_is_all_there_and_applying_it_twice_changes_nothing(base, patch):
    once = patched(base, patch)
    assert leaves(patch) <= leaves(once)
    assert patched(once, patch) == once
    assert all(once[key] == base[key] for key in base.keys() - patch.keys())


@given(st.text(max_size=80))
def test_any_name_is_made_valid(name):
    assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", object_name(name))
    assert len(f"{object_name(name)}-node-0-65535-abcde") <= 63


def test_names_that_lose_letters_stay_apart():
    assert object_name("Llama_3.1-8B") == "llama-3-1-8b"
    assert object_name("caf\xe9s") == object_name("cafe\u0301s") and object_name("caf\xe9s").startswith("cafes-")
    assert len({object_name(name) for name in ["模型一", "模型二", "x" * 60 + "a", "x" * 60 + "b"]}) == 4


@settings(max_examples=30)
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=30))
def test_any_text_reaches_the_pods_as_it_was(text):
    job = job_with(env={"NOTE": text})
    config_map, _, indexed_job = yaml.safe_load_all(as_manifest_text(Manifests.of(job).objects))
    carried = job_of(parse(config_map["data"]["job.yaml"], "job.yaml"), trains=False)
    assert carried.env == {"NOTE": text} and not carried.for_kubernetes
    assert "NOTE" not in str(indexed_job)


@pytest.mark.parametrize(
    ("section", "code", "said"),
    [
        ({"image": None}, "missing-key", "kubernetes.image"),
        ({"imag": "x"}, "unknown-key", "did you mean image"),
        ({"kind": "deployment"}, "invalid-value", "jobset"),
        ({"image": "a b"}, "invalid-value", "kubernetes.image"),
        ({"namespace": "--all"}, "invalid-value", "lower-case"),
        ({"memory": "64GB"}, "invalid-value", "900Gi"),
        ({"memory": 64}, "invalid-value", "900Gi"),
        ({"shm": "512m"}, "invalid-value", "thousandth"),
        ({"rdma": True}, "invalid-value", "describe node"),
        ({"retries": -1}, "invalid-value", "kubernetes.retries"),
        ({"volumes": {"work": "training"}}, "invalid-value", "absolute"),
        ({"volumes": {"/work": {"nfs": {}, "emptyDir": {}}}}, "invalid-value", "one volume source"),
        ({"volumes": {"/work": "Not A Claim"}}, "invalid-value", "claim's name"),
        ({"volumes": {"/dev/shm/": "training"}}, "invalid-value", "mounted already"),
        ({"volumes": ["training"]}, "invalid-value", "kubernetes.volumes"),
        ({"node_selector": {"pool": "a b"}}, "invalid-value", "label"),
        ({"runtime": "torch-distributed"}, "contradiction", "trainjob"),
        ({"patch": {"contaner": {}}}, "unknown-key", "did you mean container"),
        ({"patch": {"spec": {}}}, "unknown-key", "container, pod, job"),
        ({"patch": {"pod": {"hostNetwork": True}}}, "invalid-value", "under spec"),
        (KINDS["cluster runtime"][0] | {"patch": {"pod": {"spec": {"hostIPC": True}}}}, "contradiction", "hostIPC"),
        (KINDS["cluster runtime"][0] | {"secrets": "tokens"}, "contradiction", "SECRET/KEY"),
        ({"secrets": {"HF_TOKEN": TOKEN}}, "secret-in-job", "kubernetes.secrets"),
        ({"secrets": {"WANDB_API_KEY": "a1b2" * 10}}, "invalid-value", "SECRET/KEY"),
        (
            {"patch": {"container": {"env": [{"name": "WANDB_API_KEY", "value": "a1b2" * 10}]}}},
            "secret-in-job",
            "value",
        ),
    ],
)
def test_a_wrong_section_is_refused_by_every_command_and_shows_no_secret(section, code, said):
    with pytest.raises(UsageError) as failure:
        validate(job_with(section, script="train.py"), slurm=True)
    assert [finding.code for finding in failure.value.findings] == [code]
    assert said in str(failure.value) and "a1b2" not in str(failure.value).lower()


def test_references_to_secrets_are_no_secrets():
    volume = {"secret": {"secretName": "service-account-key-2"}}
    reference = {"name": "API_KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "k3J9x7Qw2Lp0Zr8T"}}}
    volumes = {"/work": "training", "/secret": volume}
    section = {"volumes": volumes, "pull_secret": "regcred", "patch": {"container": {"env": [reference]}}}
    assert reference in pod_of(section)[1]["env"]


@pytest.mark.parametrize(
    ("section", "output_dir", "said"),
    [
        ({}, "runs/a", None),
        ({"workdir": "/app"}, "/work/a", None),
        ({"volumes": {}}, "runs/a", "no volume"),
        ({}, "../workshop", "no volume"),
        ({"volumes": {"/work": "training", "/work/runs": {"emptyDir": {}}}}, "runs/a", "no volume"),
        ({"volumes": {"/work": {"claim": "training", "readOnly": "yes"}}}, "/work/a", "read-only"),
        ({}, "~/runs", "no volume"),
    ],
)
def test_output_that_would_be_lost_is_refused(section, output_dir, said):
    with pytest.raises(UsageError, match=f"(?s)output-not-kept.*{said}") if said else contextlib.nullcontext():
        assert not Manifests.of(job_with(section, train={"output_dir": output_dir}), 1e9).warnings


def test_output_on_a_host_path_is_questioned():
    (warning,) = Manifests.of(job_with({"volumes": {"/work": {"hostPath": {"path": "/scratch"}}}}), 1e9).warnings
    assert warning.code == "output-not-kept" and "hostPath" in warning.message


def test_a_grace_period_that_is_too_short_or_a_guess_is_questioned():
    assert [one.code for one in Manifests.of(job_with({"grace_seconds": 30}), 100e9).warnings] == [
        "allocation-mismatch"
    ]
    assert [one.code for one in Manifests.of(job_with()).warnings] == ["value-assumed"]


def test_memory_is_read_in_kubernetes_units():
    assert [memory_bytes(job_with({"memory": size})) for size in ("1.5Gi", "2G", None)] == [3 << 29, 2 * 10**9, None]


def mnlaunch(*arguments, env=None):
    return CliRunner().invoke(app, list(map(str, arguments)), env=env)


def test_generate_and_dry_run_give_the_same_manifests_without_kubectl(tmp_path):
    env = {"PATH": str(tmp_path), "HF_TOKEN": TOKEN}
    generated = mnlaunch("generate", EXAMPLE, "--out", tmp_path, env=env)
    printed = mnlaunch("submit", EXAMPLE, "--dry-run", "--no-data-check", env=env)
    assert (generated.exit_code, printed.exit_code) == (0, 0), generated.output + printed.output
    assert f"kubectl apply -f {tmp_path}/kubernetes.yaml" in generated.stdout
    assert printed.stdout == (tmp_path / "kubernetes.yaml").read_text() and TOKEN not in printed.stdout
    carried = yaml.safe_load(next(yaml.safe_load_all(printed.stdout))["data"]["job.yaml"])
    assert job_from(carried).train == load_job(EXAMPLE).train

    refused = mnlaunch("submit", EXAMPLE, "--no-data-check", env=env)
    assert refused.exit_code == 1 and "kubectl is not installed here" in refused.output


def test_submit_needs_one_scheduler_and_a_number_of_gpus():
    dry_run = ["submit", EXAMPLE, "--dry-run", "--no-data-check"]
    assert "--set slurm=" in mnlaunch(*dry_run, "--set=slurm.time=10").output
    assert mnlaunch(*dry_run, "--set=slurm.time=10", "--set=kubernetes=").stdout.startswith("#!/bin/bash")
    assert "a pod must ask for a number of GPUs" in mnlaunch(*dry_run, "--set=cluster.procs_per_node=").output
