"""The stages of a verdict, with the most valuable first. Their limits are shares of the budget."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from verdict.stage import LOGS, Stage

_BUILD_LOG, _TESTS_LOG, _BENCHMARKS_LOG = LOGS
_SCRIPTS = Path(__file__).resolve().parents[1]
_EXAMPLES = "tests/jobs/gpu/test_real_gpus.py"
_JOBS = "tests/jobs/gpu/test_real_gpu_jobs.py"
_PARTS_WITH_PEERS = "call,resnet50,gpt2,many,wide,transformer"


@dataclass(frozen=True)
class Plan:
    gpu: str
    venv: Path
    layouts: Sequence[str]
    budget: float
    cores: int

    def preparations(self) -> list[Stage]:
        """The probe and the build. The other stages need both."""
        probe = [sys.executable, "-m", "verdict.probe", "JOURNAL"]
        return [
            Stage("probe", probe, 0.2 * self.budget, _BUILD_LOG, cores=0),
            Stage("build", ["make", "setup-gpu"], 0.7 * self.budget, _BUILD_LOG, self.cores),
        ]

    def checks(self, gpus: int) -> list[Stage]:
        # Two ranks over NCCL are the path that matters most. Each further rank slows a shared GPU.
        layouts = sorted(self.layouts, key=lambda name: (_ranks(name) != 2, "nccl" not in name))
        files = sorted(map(str, Path("tests/ranks/gpu").glob("test_gpu_*.py")))
        others = ["tests/ranks", "--ignore-glob=*/test_gpu_*.py"]
        first = [layout for layout in layouts if _ranks(layout) == 2]
        later = [layout for layout in layouts if layout not in first]
        # The stand-in cannot run these jobs, and has others of its own.
        jobs = [self._tests("graphs and failures", layouts[0], [_JOBS])] * (self.gpu == "cuda")
        return [
            self._tests("training job", layouts[0], [_EXAMPLES, "-k", "digits", "-rP"], 0.2),
            *(self._tests(f"GPU cases at {layout}", layout, files, 0.3) for layout in first),
            *self._benchmarks(gpus),
            *jobs,
            self._tests("benchmarks' own checks", layouts[0], [_EXAMPLES, "-k", "not digits"]),
            *(self._tests(f"GPU cases at {layout}", layout, files) for layout in later),
            *(self._tests(f"other cases at {layout}", layout, others) for layout in layouts),
        ]

    def _benchmarks(self, gpus: int) -> list[Stage]:
        tiny = ["--tiny", "-n", "1", "-w", "0"] if self.gpu == "standin" else []
        targets = ["targets", "--journal", "JOURNAL", *tiny, "--parts"]
        if gpus < 2:
            # Ranks that take turns show little, and they are slow on large models.
            return [
                self._benchmark("targets on 1 rank", 1, [*targets, "all"], 0.2),
                self._benchmark("targets on 2 ranks", 2, [*targets, "call,many"], 0.12),
            ]
        sizes = ["allreduce", "-b", "1K", "-e", "256M", "-f", "8", "--contenders", "auto,nccl"]
        return [
            self._benchmark(f"targets on {gpus} ranks", gpus, [*targets, _PARTS_WITH_PEERS], 0.2),
            self._benchmark("targets on 1 rank", 1, [*targets, "kernel"], 0.1),
            self._benchmark("allreduce beside NCCL's", gpus, sizes, 0.1),
        ]

    def _benchmark(self, name: str, ranks: int, flags: Sequence[str], share: float) -> Stage:
        command = [f"{self.venv}/bin/mpirun", "--allow-run-as-root", "--oversubscribe"]
        command += ["--bind-to", "none", "-n", str(ranks), f"{self.venv}/bin/python"]
        command += ["tests/standin/rehearse.py"] if self.gpu == "standin" else []
        command += ["-m", "rondel.cli", "bench", *flags, "--device", "cuda"]
        limit, variables = share * self.budget, {"RONDEL_TRANSPORT": "nccl"}
        return Stage(name, command, limit, _BENCHMARKS_LOG, self.cores, variables=variables)

    def _tests(self, name: str, layout: str, what: Sequence[str], share: float = 0) -> Stage:
        """A stage with no share of its own is not required, and gets some of the time left."""
        command = [f"{self.venv}/bin/python", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        command += [f"--layout=openmpi-{layout}-{self.gpu}", "--case-seconds=60", *what]
        variables = {
            "VERDICT_JOURNAL": "JOURNAL",
            "PYTHONPATH": str(_SCRIPTS),
            # The plugins that the machine happens to have would load in every rank.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_PLUGINS": "pytest_timeout,verdict.plugin,verdict.selection",
        }
        limit, cores = (share or 0.4) * self.budget, _ranks(layout) + 1
        return Stage(
            name, command, limit, _TESTS_LOG, cores, is_required=share > 0, variables=variables
        )


def _ranks(layout: str) -> int:
    return int(layout.partition("-")[0])
