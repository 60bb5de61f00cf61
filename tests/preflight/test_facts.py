"""What a node reports about itself."""

import asyncio
import sys
from dataclasses import replace

import pytest

from mnlaunch.cluster.placement import place
from mnlaunch.job.load import job_from
from mnlaunch.preflight.checks.agreement import check_agreement
from mnlaunch.preflight.checks.hardware import check_hardware
from mnlaunch.preflight.facts import _source_digest, gather_facts, identity_of
from tests.support.gpus import fake_gpus

TRAIN = {"model_name_or_path": "./model", "dataset_name": "data.jsonl"}


@pytest.fixture
def findings(tmp_path, monkeypatch):
    """On a node that has Triton, and of gcc and Python.h only what the test gives it."""
    (tmp_path / "triton.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))

    def find(files, env=None, **sections):
        for name in files:
            (tmp_path / name).touch(0o755)
        job = job_from({"train": TRAIN, **sections})
        environ = {**fake_gpus(2), "PATH": str(tmp_path), **(env or {})}
        facts = asyncio.run(gather_facts(job, place(job, None, environ), environ))
        return [finding for finding in check_hardware([facts]) if finding.code == "compiler-missing"]

    return find


@pytest.mark.parametrize(
    ("files", "env", "lacking"),
    [
        (["cc"], {}, "gcc or clang and Python.h"),
        (["clang"], {}, "Python.h"),
        (["gcc", "Python.h"], {"CC": "icx"}, "a C compiler (CC is 'icx')"),
        (["gcc", "Python.h"], {}, None),
    ],
)
def test_what_triton_lacks_is_named(findings, files, env, lacking):
    found = [(one.severity, f"does not find {lacking}." in one.message) for one in findings(files, env)]
    assert found == ([("error", True)] if lacking else [])


@pytest.mark.parametrize(
    ("sections", "severities"),
    [
        ({"parallel": {"tp": 2}}, ["warning"]),
        ({"script": "train.py"}, ["warning"]),
        ({"script": "train.py", "train": {"torch_compile": True}}, ["error"]),
        ({"cluster": {"device": "cpu"}}, []),
    ],
)
def test_only_a_job_that_is_sure_to_compile_is_stopped(findings, sections, severities):
    assert [finding.severity for finding in findings([], **sections)] == severities


def facts_of(environ=(), **sections):
    job = job_from({"train": TRAIN, "cluster": {"device": "cpu"}, **sections})
    return asyncio.run(gather_facts(job, place(job, None, {}), dict(environ)))


@pytest.mark.parametrize("package", ["peft", "datasets", "tokenizers", "bitsandbytes"])
def test_a_library_that_decides_the_numbers_must_be_the_same_everywhere(tmp_path, monkeypatch, package):
    train = TRAIN | {"use_peft": True}
    usual = facts_of(train=train)
    (tmp_path / f"{package}-0.0.1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    (finding,) = check_agreement([usual, replace(facts_of(train=train), rank=1, name="other")])
    assert (finding.code, finding.severity) == ("version-mismatch", "error")
    assert finding.message.startswith(package) and "0.0.1 on other" in finding.message


def test_two_copies_of_mnlaunch_with_one_version_are_told_apart(tmp_path):
    for name, source in {"a": "x = 1", "same": "x = 1", "b": "x = 2"}.items():
        (tmp_path / name / "training").mkdir(parents=True)
        (tmp_path / name / "training/loss.py").write_text(source)
    assert _source_digest(tmp_path / "a") == _source_digest(tmp_path / "same") != _source_digest(tmp_path / "b")
    assert "mnlaunch-source" in facts_of().versions


def test_the_job_s_digest_covers_what_the_nodes_must_share_and_nothing_else():
    def digest(**sections):
        return identity_of(job_from({"train": TRAIN, **sections}), {}).digest

    own = {"cluster": {"interface": "ib0"}, "env": {"NCCL_IB_HCA": "mlx5_1"}, "slurm": {"time": 5}}
    assert digest() == digest(**own) == digest(train=dict(reversed(TRAIN.items())), precision="bf16")
    others = [digest(name="b"), digest(env={"A": "1"}), digest(train=TRAIN | {"seed": 1}), digest(parallel={"tp": 2})]
    assert len({digest(), *others}) == 5


def test_a_data_cache_that_cannot_be_made_fails_preflight(tmp_path):
    (tmp_path / "file").touch()
    (problem,) = facts_of({"HF_HOME": str(tmp_path / "file/hf")}).problems
    assert problem.code == "path-unwritable" and "file/hf/datasets" in problem.message
    assert not facts_of({"HF_HOME": str(tmp_path / "new/hf")}).problems
