"""Small DPO jobs, each with the run of stock TRL's DPOTrainer in one process."""

import pytest

from tests.support.workload import Workload


class Preferences(Workload):
    method = "dpo"

    def __init__(self, folder, config=None, rows=45, micro=None, **train):
        from mnlaunch.verify.tiny import write_pairs

        super().__init__(folder, config, micro=micro, **train)
        write_pairs(self.data, self.model, rows)

    def assert_matches(self, output, **train):
        """Every other metric that TRL logs must match too."""
        from mnlaunch.verify.parity import comparable, read_metrics

        super().assert_matches(output, **train)
        for ours, theirs in zip(read_metrics(output), read_metrics(self.reference(**train)), strict=True):
            expected = {
                name: theirs[name]
                for name in comparable(theirs)
                if not name.endswith(("runtime", "second", "norm", "epoch"))
            }
            assert "rewards/margins" in expected
            assert {name: ours.get(name) for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-4)


@pytest.fixture(scope="session")
def preferences(tmp_path_factory):
    """A 2-layer Llama. At dp 2 and micro 2, its 21 pairs end the epoch with a short pass and an idle rank."""
    return Preferences(tmp_path_factory.mktemp("preferences"), rows=21, max_steps=4)
