"""The model card of a job whose data sets have a `format`."""

from types import SimpleNamespace

from mnlaunch.export.card import write_card
from mnlaunch.job.load import job_from

ENTRY = {"format": {"prompt": "### Task:\n{question}\n### Answer:\n", "completion": "{answer}"}}


def test_the_card_gives_the_prompt_and_data_does_not_ask_for_the_chat_template(data, tmp_path):
    path = data.train([{"question": "Two and two?", "answer": "Four."}])["dataset_name"]
    train = data.train(datasets=[{"path": path, **ENTRY}])
    assert data.preview(datasets=train["datasets"]).notes == []

    job = job_from({"train": train})
    origin = SimpleNamespace(job=job, base=None, base_at_hand=lambda: None, inputs={}, manifest=None)
    write_card(tmp_path, origin, "A model.", "float32")
    assert "    ### Task:\n    {question}\n    ### Answer:" in (tmp_path / "README.md").read_text()
