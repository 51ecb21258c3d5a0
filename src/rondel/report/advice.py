"""The advice says what the figures mean, what to try, and what the figures cannot show."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from rondel import _core
from rondel.report.analysis import Report
from rondel.report.blame import LEAST_COST
from rondel.report.steps import Parts
from rondel.report.traffic import Traffic
from rondel.report.words import counted, duration, listed, printable, rate, share, title

_WORTH_A_LOOK = 0.1
"""A cost gets advice once it reaches this share of the job's time."""
_MOST_GROUPS = 8
_REMEDIES = {
    "": "Make it less often, group small calls, or use its _async form and wait later.",
    "gradients": "These gradients are sparse, or came after their bucket, so each travels alone.",
    "weights": "Let the ranks exchange their weights less often.",
}
"""The remedy for a slow call depends on its role. A user's call has no role."""
_FOR_FSDP = (
    "If FSDP makes it, send less with a MixedPrecisionPolicy, or less often with "
    "reshard_after_forward=False or larger batches."
)
_TORCH_REMEDIES = {
    "allreduce": (
        "If these are DDP's gradients, lower bucket_cap_mb so that more leave during backward, "
        "send less with bf16_compress_hook, or less often with larger batches or no_sync()."
    ),
    "allgather": _FOR_FSDP,
    "reducescatter": _FOR_FSDP,
    "broadcast": "If DDP makes it for the model's buffers, try broadcast_buffers=False.",
    "barrier": "A barrier moves no data, so remove it unless the ranks share files.",
}
"""In a group of `torch.distributed`, the remedy depends on the kind of call."""
_LOAD_FASTER = (
    "Give the DataLoader more num_workers, with persistent_workers=True, and look for slow storage "
    "or costly transforms."
)


class _Lag(NamedTuple):
    """A straggler spends so many more seconds than the usual other rank, in a step or in all."""

    loading: float
    compute: float


def headline(report: Report) -> str:
    mean = report.mean
    whole = "A step takes" if report.steps else "The trace lasts"
    return (
        f"{whole} {duration(mean.whole)}, and a rank is blocked on communication for "
        f"{share(mean.exposed, mean.whole)} of it. {_verdict(report)}"
    )


def advice(report: Report) -> list[str]:
    """Return the pieces of advice, the costliest first."""
    found = [*_late_ranks(report), *_loading(report), *_gradients(report), *_other_calls(report)]
    if texts := [*(text for _, text in sorted(found, reverse=True)), *_tuning(report)]:
        return texts
    if report.mean.exposed > _WORTH_A_LOOK * report.mean.whole:
        return ["No one cause stands out. The tables show how the blocked time is spread."]
    if report.knows_loading:
        return [
            "Little time is spent blocked on communication or waiting for data. If the job is "
            "slow, profile its compute, as with torch.profiler."
        ]
    return [
        "Little time is spent blocked on communication. If the job is slow, profile its compute "
        "and its data loading, as with torch.profiler."
    ]


def notes(report: Report) -> Iterator[str]:
    if report.steps:
        names = [f"{n} (set {within})" if within else n for within, n in report.optimizers]
        steps = (
            f"Steps are those of {listed('optimizer', names)}."
            if names
            else "Steps end where optimizer.step() returns, and count from the trace's start."
        )
        yield (
            f"{steps} The {report.left_out:.1%} of calls outside whole steps, as at the start, "
            "are left out."
        )
    else:
        yield (
            "The trace has no whole optimizer step, which takes the ends of two steps in a row. "
            "The figures are for all of it."
        )
    if not report.knows_loading:
        yield (
            "It has few or no waits for a torch DataLoader, so any data loading counts as compute."
        )
    if groups := report.torch_groups:
        shown = [f"{n} has {listed('rank', groups[n])}" for n in list(groups)[:_MOST_GROUPS]]
        more = ", and so on" * (len(groups) > len(shown))
        yield f"The groups are torch.distributed's. Group {'; '.join(shown)}{more}."
    if report.absent:
        yield f"It has no calls of {listed('rank', report.absent)}, which may also have been late."
    if report.is_cut_short:
        yield "The file breaks off, as when a job is killed. It was read up to there."
    yield (
        "Over NCCL a call ends once it is queued on the GPU, so these are only times of queueing, "
        "and the bandwidths mean nothing. A trace does not say whether NCCL was used."
    )


def _verdict(report: Report) -> str:
    if report.blame.stragglers:
        text = f"The others wait for {listed('rank', report.blame.stragglers)}."
        for cause, lags in _causes(report).items():
            if cause:
                text += f" The cause is {cause} on {listed('rank', list(lags))}."
        return text
    if not report.blame.caused:
        return "There are no ranks to compare."
    return "No rank stands out as a straggler."


def _each(report: Report, seconds: float) -> str:
    if report.steps:
        return f"{duration(seconds / len(report.steps))} a step"
    return f"{duration(seconds)} in all"


def _prompt_ranks(report: Report) -> list[Parts]:
    return [parts for rank, parts in report.ranks.items() if rank not in report.blame.stragglers]


def _causes(report: Report) -> dict[str, dict[int, _Lag]]:
    """Sort the stragglers by what makes them late. The cause is empty if the trace does not say."""
    others, causes = _prompt_ranks(report), dict[str, dict[int, _Lag]]()
    can_compare = report.knows_loading and others
    usual = _Lag(*(median(x[i] for x in others) for i in (0, 1))) if can_compare else None
    for rank in report.blame.stragglers:
        cause, lag = "", _Lag(0, 0)
        if usual and (own := report.ranks.get(rank)):
            lag = _Lag(own.loading - usual.loading, own.compute - usual.compute)
            # A rank may also be late because it waits for a third one, in another process set.
            if max(lag) >= report.blame.caused[rank] / max(len(report.steps), 1) / 4:
                cause = "data loading" if lag.loading > lag.compute else "compute"
        causes.setdefault(cause, {})[rank] = lag
    return causes


def _stragglers(report: Report, cause: str, lags: dict[int, _Lag]) -> tuple[float, str]:
    cost = sum(report.blame.caused[rank] for rank in lags)
    hosts = {report.hosts[rank] for rank in lags}
    where = f", on {printable(min(hosts), 40)}," if len(hosts) == 1 and all(hosts) else ""
    more = duration(max(map(max, lags.values())))
    look = "Look there for larger batches, {}logging that the others skip, or cores shared with "
    look += "another process."
    remedy = {
        "data loading": f"Data loading takes up to {more} longer there. {_LOAD_FASTER}",
        "compute": f"Compute takes up to {more} longer there. {look.format('')}",
        "": look.format("slower data loading, "),
    }[cause]
    return cost, (
        f"Waiting for {listed('rank', list(lags))}{where} costs each of the others "
        f"{_each(report, cost)}. {remedy}"
    )


def _loading(report: Report) -> Iterator[tuple[float, str]]:
    """A straggler's own loading has its advice already."""
    others = _prompt_ranks(report) or list(report.ranks.values())
    cost = sum(parts.loading for parts in others) / len(others) * max(len(report.steps), 1)
    if cost > _WORTH_A_LOOK * report.seconds:
        text = f"A rank waits for its data for {_each(report, cost)}, or "
        yield cost, f"{text}{share(cost, report.seconds)} of its time. {_LOAD_FASTER}"


def _late_ranks(report: Report) -> Iterator[tuple[float, str]]:
    blame, mean = report.blame, report.mean
    total = sum(blame.caused.values())
    waiting = mean.waiting * max(len(report.steps), 1)
    if blame.stragglers:
        for cause, lags in _causes(report).items():
            yield _stragglers(report, cause, lags)
    elif (delay := blame.longest) and (
        blame.caused[delay.rank] >= max(0.75 * total, 2.5 * LEAST_COST * report.seconds)
    ):
        text = (
            f"Most of the waiting was for rank {delay.rank}, but it was late too seldom to tell "
            f"from chance. The longest wait was {duration(delay.seconds)}, at "
            f"{title(delay.series)}. See what it does before that call, such as saving or "
            "evaluating, or trace more steps."
        )
        yield total, text
    elif blame.caused and waiting > _WORTH_A_LOOK * report.seconds:
        if total >= waiting / 2:
            cause = (
                "The ranks take turns at being late. Even out their batches, as by grouping "
                "samples of like length, and give each rank cores of its own."
            )
        elif report.absent:
            cause = "The ranks in the trace do not explain it. Start the timeline on all ranks."
        else:
            cause = (
                "Most of it comes after every rank has made the call, which points to latency or "
                "to too few cores. Make fewer, larger calls, and give each rank cores of its own."
            )
        yield waiting, f"Waiting costs {_each(report, waiting)}. {cause}"


def _gradients(report: Report) -> Iterator[tuple[float, str]]:
    buckets = report.buckets
    exposed = sum(each.repeats * each.seconds * (1 - each.hidden) for each in buckets)
    if len(report.hosts) == 1:
        return
    if report.reductions > 1:
        text = (
            f"The gradients are reduced {report.reductions} times a step. Set "
            "backward_passes_per_step, or wrap all passes but the last in optimizer.no_sync()."
        )
        yield exposed, text
    if exposed <= _WORTH_A_LOOK * report.seconds:
        return
    moved = sum(each.repeats * each.bytes for each in buckets)
    seconds = sum(each.repeats * each.seconds for each in buckets)
    hidden = 1 - exposed / seconds
    text = f"Gradients travel at {rate(moved / seconds)}, and {hidden:.0%} of that is hidden. "
    if max(each.series.bucket or 0 for each in buckets) <= 2:
        text += "With so few buckets little can leave during backward: lower bucket_bytes. "
    text += (
        "Send less with compression=hvd.Compression.bf16 or power_sgd(4), or less often with "
        "larger batches, backward_passes_per_step or averaging=hvd.Averaging.local_sgd(8). To "
        "test the links, run rondel bench allreduce."
    )
    yield exposed, text


def _tuning(report: Report) -> Iterator[str]:
    """Tuning helps where allreduces take time, and the links are not those that `auto` assumes."""
    others = (each for each in report.others if each.series.kind == "allreduce")
    calls = [each for each in (*report.buckets, *others) if each.bandwidth]
    exposed = sum(each.repeats * each.seconds * (1 - each.hidden) for each in calls)
    hosts = len(set(report.hosts.values()))
    if report.is_tuned or hosts == 1 or exposed <= _WORTH_A_LOOK * report.seconds:
        return
    found = sum(c.repeats * c.bytes for c in calls) / sum(c.repeats * c.seconds for c in calls)
    assumed = hosts / (2 * (hosts - 1) * _core.ASSUMED_COSTS[1][2])
    if not assumed / 2 < found < 2 * assumed:
        yield (
            f"Allreduces move {rate(found)}, but their algorithms and buckets were chosen for "
            f"{rate(assumed)}. For CPU tensors, run rondel tune on these hosts, and give its file "
            "to rondel run --tuning."
        )


def _other_calls(report: Report) -> Iterator[tuple[float, str]]:
    def owner(each: Traffic) -> tuple[int, int | None]:
        return each.series.process_set, each.series.optimizer

    # Only a sharded optimizer sends both its gradients and its weights.
    sharded = {owner(each) for each in report.others if each.series.role == "weights"}
    sharded &= set(map(owner, report.buckets))
    calls = [
        each for each in report.others if each.series.role in _REMEDIES or owner(each) in sharded
    ]
    # A call at which the ranks happen to meet is not the cause of their waiting.
    cost = sum(each.blocked for each in calls) - sum(report.blame.caused.values())
    if len(report.hosts) == 1 or cost <= _WORTH_A_LOOK * report.seconds:
        return
    worst = calls[0]
    text = f"The call {title(worst.series)} blocks a rank for {_each(report, worst.blocked)}"
    if owner(worst) in sharded and worst.series.role != "gradients":
        yield cost, f"{text}. With shard=True, the new weights travel after backward."
    else:
        remedy = _REMEDIES[worst.series.role]
        if worst.series.torch_group:
            usual = "Make it less often, or pass async_op=True and wait later."
            remedy = _TORCH_REMEDIES.get(worst.series.kind, usual)
        yield cost, f"{text}, over {counted(worst.repeats, 'call')}. {remedy}"
