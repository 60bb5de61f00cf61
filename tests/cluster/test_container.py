"""Preflight in a root that is mounted as enroot mounts a Pyxis container's."""

import json

import pytest

from tests.support.hosts import MNLAUNCH, Process, require_namespaces

pytestmark = pytest.mark.slow

# The mounts exist only in the new namespace. Every folder of this machine is there, as a mount.
ENTER = """
root=$1; shift
mount --bind "$root" "$root"
for path in /*; do
  if [ -L "$path" ]; then cp -P "$path" "$root"
  elif [ -d "$path" ]; then mkdir "$root$path"; mount --rbind "$path" "$root$path"; fi
done
exec chroot "$root" "$@"
"""


@pytest.mark.parametrize(
    ("root", "is_on_a_mount", "errors"),
    [("pyxis_479.0", False, ["output-not-kept"]), ("pyxis_479.0", True, []), ("a-lasting-root", False, [])],
)
def test_an_output_that_goes_with_its_container_is_refused(tmp_path, root, is_on_a_mount, errors):
    require_namespaces()
    (tmp_path / root).mkdir()
    (tmp_path / "train.py").touch()
    output = str(tmp_path / "out") if is_on_a_mount else "/mnlaunch-test-results/out"
    job = {"script": str(tmp_path / "train.py"), "cluster": {"device": "cpu"}, "train": {"output_dir": output}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    container = ["unshare", "--mount", "--propagation=private", "sh", "-ec", ENTER, "sh", tmp_path / root]
    preflight = [*MNLAUNCH, "preflight", tmp_path / "job.yaml", "--local", "--no-collective", "--json"]
    findings = json.loads(Process([*container, *preflight]).wait().stdout)["findings"]
    assert [finding["code"] for finding in findings if finding["severity"] == "error"] == errors
