"""`mnlaunch generate` replaces only the files that it wrote."""

from typer.testing import CliRunner

from mnlaunch.cli.app import app


def generate(folder, *flags):
    result = CliRunner().invoke(app, ["generate", str(folder / "job.yaml"), f"--out={folder}", *flags])
    assert result.exit_code == 0, result.output
    return {path.stem: path.read_text() for path in folder.glob("*.replaced-*")}


def test_a_users_file_and_an_edited_one_are_kept(tmp_path):
    (tmp_path / "job.yaml").write_text("train: {model_name_or_path: lab/model, dataset_name: lab/rows}")
    (tmp_path / "ds_config.json").write_text("mine")
    assert generate(tmp_path) == {"ds_config.json": "mine"}
    assert generate(tmp_path, "--set=parallel.engine=fsdp2") == {"ds_config.json": "mine"}

    edited = (tmp_path / "job.sbatch").read_text() + "echo done\n"
    (tmp_path / "job.sbatch").write_text(edited)
    assert generate(tmp_path) == {"ds_config.json": "mine", "job.sbatch": edited}
