"""`train.datasets` is checked when the job is read."""

import pytest

from mnlaunch.findings import UsageError
from mnlaunch.job.load import load_job
from mnlaunch.job.mixture import DataSource, accepted, sources_of


def job_with(tmp_path, train):
    (tmp_path / "job.yaml").write_text(f"train:\n  model_name_or_path: m\n  {train}\n")
    return load_job(tmp_path / "job.yaml")


def test_a_mixture_takes_the_place_of_dataset_name(tmp_path):
    job = job_with(
        tmp_path, "datasets:\n  - {path: a.jsonl, Fraction: '7e-1'}\n  - {path: b/c, fraction: 3, rename: {q: text}}"
    )
    sources = sources_of(job.train)
    assert sources == [DataSource("a.jsonl", fraction=0.7), DataSource("b/c", fraction=3, rename={"q": "text"})]
    assert [source.is_local for source in sources] == [True, False]


@pytest.mark.parametrize(
    ("train", "line", "said"),
    [
        ("datasets:\n  - path: a\n    weight: 1", 5, "did you mean fraction"),
        ("datasets:\n  - {path: a, fraction: 1}\n  - {path: b}", 5, "every entry a fraction"),
        ("datasets:\n  - {path: a, fraction: 70%}", 4, "a number"),
        ("datasets:\n  - {path: a, fraction: -1}", 4, "a number"),
        ("datasets:\n  - {path: a, fraction: 0}", 3, "Every fraction"),
        ("datasets:\n  - {path: a, rename: [q]}", 4, "old and new"),
        ("datasets:\n  - {path: a, split: train+test}", 4, "a split"),
        ("datasets:\n  - {split: train}", 4, "no path"),
        ("datasets: [a]\n  dataset_name: b", 3, "keep one"),
        ("datasets: [{path: a, fraction: 1}]\n  dataset_streaming: yes", 3, "stream"),
        ("datasets:\n  - {path: a, repeat: 1.5}", 4, "a whole number"),
        ("datasets:\n  - {path: a, sample_by: page}", 4, "paragraph"),
        ("dataset_name: a\n  dataset_skip_invalid: -1", 4, "the most rows"),
        ("datasets: []", 1, "dataset_name is not set"),
        ("dataset_name: a\n  test_split_size: 1.5", 4, "a share"),
        ("dataset_name: a\n  dataset_accept: [data-invalid]", 4, "data-rows-dropped"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, train, line, said):
    with pytest.raises(UsageError, match=said) as caught:
        job_with(tmp_path, train)
    assert [finding.line for finding in caught.value.findings] == [line]


def test_a_wrong_dataset_accept_flag_is_a_finding():
    with pytest.raises(UsageError) as failure:
        accepted({"dataset_accept": ["data-rows-cut"]})
    assert [finding.code for finding in failure.value.findings] == ["invalid-value"]
