"""Declares once which options go together.

Each feature lists what it `needs`, and what it `lacks`, with the reason. Two features conflict if
one needs what the other lacks. The refusals, the table in docs/training.md and the test that tries
every pair all come from `FEATURES`.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from rondel._collectives.specs import Adasum, Average, Sum
from rondel._collectives.wire import wire_dtype
from rondel.torch._optimizer.options import Options
from rondel.torch._state import local
from rondel.torch.averaging import DiLoCo, Pairs
from rondel.torch.compression._base import GradientCompressor


class Need(enum.Enum):
    GRADIENTS = "the gradients to be reduced"
    ALL_GRADIENTS = "all gradients at once"
    GRADIENTS_IN_PLACE = "the gradients to be reduced in their own memory"
    MEAN = "op=Average"
    SUM = "op=Average or op=Sum"
    PLAIN_VALUES = "the values themselves to travel, in full or as fp16 or bf16"
    FULL_PRECISION = "the weights to travel in full (only diloco sends changes, as fp16 or bf16)"
    ALLREDUCE = "an allreduce"
    WHOLE_STEP = "each rank to take a whole step on the model's own weights"
    REPLICAS = "all of the optimizer's parameters to be the same on every rank"
    JOIN = "a rank to be able to sit out steps"
    CAPTURE = "a step in which the host decides nothing"
    WHOLE_GRADIENTS = "each rank to have the whole gradients"
    OWN_TYPE = "the gradients to travel in their own type"


@dataclass(frozen=True)
class Feature:
    name: str
    is_used: Callable[[Options], bool]
    needs: Sequence[Need] = ()
    lacks: Mapping[Need, str] = field(default_factory=dict)


def _op_other_than_average(lacks: Mapping[Need, str]) -> dict[Need, str]:
    replay = "a step would reduce again what a replay has reduced. Use op=Average"
    return {Need.MEAN: "the result is no mean", Need.CAPTURE: replay, **lacks}


def _compressor(options: Options) -> GradientCompressor | None:
    return options.compression if isinstance(options.compression, GradientCompressor) else None


def _averaging(options: Options) -> object:
    return options.averaging and options.averaging._kind


_COMPRESSED = {
    **dict.fromkeys([Need.PLAIN_VALUES, Need.FULL_PRECISION], "compressed values travel"),
    Need.CAPTURE: "its compression runs on the host at each step. Use fp16, bf16 or none",
}
_LOCAL_STEPS = {
    Need.GRADIENTS: "no gradients are reduced",
    Need.CAPTURE: "the host decides at each step what travels. Capture only the forward and "
    "backward passes, and call step() after each replay",
}
_AVERAGED = {
    **_LOCAL_STEPS,
    Need.JOIN: "the steps that a rank has taken since the last average would be lost",
}

_SHARDED = {
    Need.WHOLE_STEP: "each rank updates only its shard",
    Need.JOIN: "a rank that has joined would no longer update its part of the weights",
}

FEATURES = (
    Feature(
        "shard=True",
        lambda options: options.shard == 1,
        needs=[Need.ALL_GRADIENTS, Need.REPLICAS],
        lacks=_SHARDED,
    ),
    Feature(
        "shard=2 or 3",
        lambda options: options.shard > 1,
        needs=[
            Need.ALL_GRADIENTS,
            Need.REPLICAS,
            Need.PLAIN_VALUES,
            Need.SUM,
            Need.GRADIENTS_IN_PLACE,
        ],
        lacks={
            **_SHARDED,
            Need.WHOLE_GRADIENTS: "each rank has only its shard of them. Use shard=1",
            Need.ALLREDUCE: "the gradients travel by reduce-scatter",
            Need.CAPTURE: "the host frees gradients while the backward pass runs. Use shard=1",
        },
    ),
    Feature("shard=3", lambda options: options.shard == 3, needs=[Need.MEAN, Need.OWN_TYPE]),
    Feature(
        "master_weights=True",
        lambda options: options.master_weights,
        needs=[Need.ALL_GRADIENTS],
        lacks={Need.WHOLE_STEP: "the step works on float32 copies"},
    ),
    Feature(
        "overlap_forward=True",
        lambda options: options.overlap_forward,
        needs=[
            Need.GRADIENTS,
            Need.MEAN,
            Need.PLAIN_VALUES,
            Need.GRADIENTS_IN_PLACE,
            Need.REPLICAS,
        ],
        lacks={
            Need.ALL_GRADIENTS: "some layers are updated before the others' gradients arrive",
            Need.JOIN: "a rank that has joined could not follow the order of the chunks",
            Need.CAPTURE: "the host decides when each update is made. Leave it out",
        },
    ),
    Feature(
        "monitor=",
        lambda options: options.monitor is not None,
        needs=[
            Need.GRADIENTS,
            Need.MEAN,
            Need.PLAIN_VALUES,
            Need.ALL_GRADIENTS,
            Need.WHOLE_GRADIENTS,
        ],
        lacks={Need.CAPTURE: "its monitor counts steps on the host. Leave it out"},
    ),
    Feature(
        "compression=fp16 or bf16",
        lambda options: bool(options.wire),
        lacks=dict.fromkeys([Need.FULL_PRECISION, Need.OWN_TYPE], "values are rounded to 16 bits"),
    ),
    Feature(
        "compression=power_sgd or random_k",
        lambda options: (found := _compressor(options)) is not None and not found.gathers,
        needs=[Need.GRADIENTS, Need.SUM],
        lacks=_COMPRESSED,
    ),
    Feature(
        "compression=int8, sign, qsgd, terngrad, top_k, dgc or a Codec",
        lambda options: (found := _compressor(options)) is not None and found.gathers,
        needs=[Need.GRADIENTS, Need.SUM],
        lacks={**_COMPRESSED, Need.ALLREDUCE: "the gradients travel by allgather"},
    ),
    Feature(
        "compression=a Compressor",
        lambda options: not _compressor(options) and wire_dtype(options.compression) is None,
        lacks=_COMPRESSED,
    ),
    Feature(
        "averaging=local_sgd or sma",
        lambda options: _averaging(options) not in (None, DiLoCo, Pairs),
        needs=[Need.WHOLE_STEP, Need.MEAN, Need.FULL_PRECISION],
        lacks=_AVERAGED,
    ),
    Feature(
        "averaging=diloco",
        lambda options: _averaging(options) is DiLoCo,
        needs=[Need.WHOLE_STEP, Need.MEAN, Need.PLAIN_VALUES],
        lacks=_AVERAGED,
    ),
    Feature(
        "averaging=pairs",
        lambda options: _averaging(options) is Pairs,
        needs=[Need.WHOLE_STEP, Need.MEAN, Need.FULL_PRECISION],
        lacks={**_AVERAGED, Need.ALLREDUCE: "each rank exchanges its weights with only one other"},
    ),
    Feature("op=Sum", lambda options: options.op == Sum, lacks=_op_other_than_average({})),
    Feature(
        "op=Min, Max or Product",
        lambda options: options.op not in (Average, Sum, Adasum),
        lacks=_op_other_than_average({Need.SUM: "a result cannot be added to a later one"}),
    ),
    Feature(
        "op=Adasum",
        lambda options: options.op == Adasum,
        needs=[Need.WHOLE_STEP],
        lacks=_op_other_than_average(
            {**_LOCAL_STEPS, Need.ALLREDUCE: "the ranks' steps are combined pair by pair"}
        ),
    ),
    Feature("algorithm=", lambda options: options.chooses_algorithm, needs=[Need.ALLREDUCE]),
    Feature(
        "gradient_predivide_factor=",
        lambda options: options.predivide_factor != 1,
        needs=[Need.MEAN],
    ),
    Feature(
        "RONDEL_WAIT=step",
        lambda options: options.waits_in_step,
        lacks={
            Need.GRADIENTS_IN_PLACE: "copies travel. Set RONDEL_WAIT=backward, also if the job has "
            "--as-horovod"
        },
    ),
    Feature(
        "mark_local()",
        lambda options: local.any_in(options.optimizer(), options.process_set),
        lacks={
            Need.REPLICAS: "some are each rank's own. Give those a plain optimizer of their own"
        },
    ),
)

# A program does these two things after it has wrapped the optimizer, so they are refused later.
JOIN = Feature("join()", lambda _: False, needs=[Need.JOIN])
CAPTURE = Feature("torch.cuda.graph", lambda _: False, needs=[Need.CAPTURE])


def conflict(one: Feature, other: Feature) -> str | None:
    """Return the reason why the two features cannot be used together, if there is one."""
    for first, second in ((one, other), (other, one)):
        for need in first.needs:
            if reason := second.lacks.get(need):
                return (
                    f"{first.name} cannot be used with {second.name}: the first needs "
                    f"{need.value}, but with the second {reason}."
                )
    return None


def require(options: Options) -> None:
    used = [feature for feature in FEATURES if feature.is_used(options)]
    for index, one in enumerate(used):
        for other in used[:index]:
            if reason := conflict(one, other):
                raise ValueError(reason)


def refusal(options: Options, use: Feature) -> str:
    """Return the first option that rules out `JOIN` or `CAPTURE`, with the reason, or else ""."""
    found = (
        f"with {feature.name}, {feature.lacks[need]}."
        for feature in FEATURES
        for need in use.needs
        if need in feature.lacks and feature.is_used(options)
    )
    return next(found, "")
