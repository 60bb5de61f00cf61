"""What a rank measured, and how that reads beside the estimate. Imports no training library."""

from dataclasses import asdict, dataclass
from typing import Any

from mnlaunch.findings import Finding
from mnlaunch.job.schema import Job
from mnlaunch.planning.hardware import GIB, Hardware
from mnlaunch.planning.search import Estimate


@dataclass(frozen=True)
class Peak:
    """The most memory that a rank held, in bytes."""

    used: int
    reserved: int | None = None  # on a GPU: with what the allocator keeps for reuse


@dataclass(frozen=True)
class Measurement:
    """What the measured rank reports: its device's name, its memory, and the computing time of a step."""

    device: str
    peak: Peak
    step_seconds: float

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Measurement":
        return cls(**{**data, "peak": Peak(**data["peak"])})


@dataclass(frozen=True)
class Comparison:
    """A measurement beside `plan`'s estimate of the same layout."""

    measured: Measurement
    estimate: Estimate
    hardware: Hardware

    @property
    def fits(self) -> bool:
        return self.measured.peak.used <= self.hardware.usable_bytes

    def to_dict(self) -> dict[str, Any]:
        return {
            **asdict(self.estimate.choice),
            "micro": self.estimate.layout.micro_batch,
            "device": self.measured.device,
            "fits": self.fits,
            "peak_bytes": self.measured.peak.used,
            "reserved_bytes": self.measured.peak.reserved,
            "compute_seconds": self.measured.step_seconds,
            "estimated_bytes": round(self.estimate.memory.total),
            "estimated_compute_seconds": self.estimate.seconds.compute,
        }

    def __str__(self) -> str:
        measured = self.measured
        estimate = self.estimate
        used = measured.peak.used
        reserved = measured.peak.reserved
        share = f"{used / self.hardware.device_bytes:.0%} of {self.hardware.device_bytes / GIB:.1f} GiB"
        cached = f"; {reserved / GIB:.2f} GiB with the allocator's cache" if reserved else ""
        return "\n".join(
            [
                f"Rank 0 of {estimate.layout.world_size} ({estimate.choice}), alone on one {measured.device}:",
                f"{'':16}{'measured':>12}{'estimated':>12}",
                f"  peak memory   {used / GIB:8.2f} GiB{estimate.memory.total / GIB:8.2f} GiB   {share}{cached}",
                f"  compute a step{measured.step_seconds:10.2f} s{estimate.seconds.compute:10.2f} s   without traffic",
            ]
        )

    def findings(self, job: Job) -> list[Finding]:
        """An error if the layout would not fit the cluster's devices."""
        if self.fits:
            return []
        message = (
            f"Rank 0 took {self.measured.peak.used / GIB:.2f} GiB. "
            f"Of a device's {self.hardware.device_bytes / GIB:.2f}, it may take {self.hardware.usable_bytes / GIB:.2f}."
        )
        return [job.finding("does-not-fit", "parallel", message, "choose a layout that needs less, and measure it.")]
