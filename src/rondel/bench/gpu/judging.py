"""This module judges a figure against its target on a GPU, given how the figure was measured."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Target:
    """A target bounds the ratio of Rondel's figure to its peer's."""

    name: str
    unit: str
    bound: float
    _: KW_ONLY
    is_upper: bool = True
    needs_peers: bool = True

    @property
    def aim(self) -> str:
        return f"at {'most' if self.is_upper else 'least'} {self.bound}"


HOST_STEP = Target("host time of a step / DDP's", "ms", 1.0)
GPU_STEP = Target("GPU time of a step / DDP's", "ms", 1.0)
HOST_CALL = Target("host time of allreduce_ / all_reduce's", "us", 1.0)
KERNEL = Target("kernel's bandwidth / a copy's", "GB/s", 0.9, is_upper=False, needs_peers=False)


@dataclass(frozen=True)
class Conditions:
    ranks: int
    _: KW_ONLY
    is_gpu: bool = True
    is_shared: bool = False
    is_tiny: bool = False
    was_busy: bool = True
    is_right: bool = True


def judge(target: Target, ratio: float, conditions: Conditions) -> tuple[str, str]:
    """Return "met", "missed" or "not measurable", and a reason if the verdict needs one."""
    flaws = {
        "the results were wrong": not conditions.is_right,
        "no real GPU took part, so the figure is meaningless for speed": not conditions.is_gpu,
        "the sizes were tiny, so the figure is meaningless for speed": conditions.is_tiny,
        "the ranks took turns on one GPU": conditions.is_shared,
        "the GPU waited for the host's launches": not conditions.was_busy,
    }
    if flaw := next((text for text, applies in flaws.items() if applies), None):
        return "not measurable", flaw
    is_met = ratio <= target.bound if target.is_upper else ratio >= target.bound
    # One rank spares Rondel its agreement and NCCL, while torch still calls NCCL. That favours
    # Rondel, so the figure can show a miss but never a success.
    if target.needs_peers and conditions.ranks == 1:
        if is_met:
            return "not measurable", "one rank communicates nothing, which favours Rondel"
        return "missed", "even on one rank, which favours Rondel"
    return "met" if is_met else "missed", ""
