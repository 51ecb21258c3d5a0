"""What a model must do for its distributed optimizer, which by itself sees only trained weights."""

import functools
from typing import Any

from rondel._core import Kind
from rondel._functional import replica
from rondel._functional.gradients import weight_of
from rondel._runtime import world
from rondel.keras import _internals
from rondel.keras._attachment import Attachment, attachment_of, has_lost_attachment
from rondel.keras._backend import COLLECTIVES, FRAMEWORK, keras

_TRACED_WITH = "_rondel_traced_with"


def attachments_of(model: Any) -> list[Attachment]:
    return list(filter(None, map(attachment_of, _internals.optimizers_of(model))))


def _refuse_lost_attachments(model: Any) -> None:
    is_strict = world.is_initialized() and world.size() > 1 and not world.follows_horovod()
    if is_strict and any(map(has_lost_attachment, _internals.optimizers_of(model))):
        raise ValueError(
            "the model's optimizer was distributed, but no file or pickle holds that, so each rank "
            "would train alone. Use Rondel's load_model, or pass the optimizer to "
            "DistributedOptimizer again. To train alone on purpose, compile with a new optimizer."
        )


class _FitHooks(keras.callbacks.Callback):
    """This callback comes before the program's own, and is there only in a distributed `fit`."""

    def __init__(self, attachments: list[Attachment]) -> None:
        super().__init__()
        self._attachments, self._batches = attachments, 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        # By the second batch, a broadcast that waited for the model to be built has been made.
        if self._batches == 2 and not world.follows_horovod():
            self._compare_frozen_weights(self._attachments[0])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """One rank's checkpoint must hold the passes that all have made since the last update."""
        for attachment in self._attachments:
            if attachment.is_between_updates():
                attachment.share_accumulators()

    def _compare_frozen_weights(self, attachment: Attachment) -> None:
        frozen = _internals.frozen_weights(self.model)
        shared = [weight for weight in frozen if not attachment.averager.is_local(weight)]
        titles = [weight_of(place, weight).title for place, weight in enumerate(shared)]
        process_set = attachment.averager.process_set
        call = COLLECTIVES.call(Kind.ALLREDUCE, "checksums of the frozen weights", process_set)
        advice = (
            "though it is frozen. Use BroadcastGlobalVariablesCallback, or register it as local"
        )
        replica.require_equal(FRAMEWORK, call, titles, shared, advice)


def wrap_models() -> None:
    kind = keras.Model
    plain_make, plain_fit = kind.make_train_function, kind.fit
    plain_copy = getattr(kind, "__deepcopy__", None)

    @functools.wraps(plain_make)
    def make_train_function(model: Any, force: bool = False) -> Any:  # noqa: FBT001, FBT002
        """A step that was traced before its optimizer was wrapped would not communicate."""
        _refuse_lost_attachments(model)
        attachments = attachments_of(model)
        for attachment in attachments:
            attachment.models[id(model)] = model
        # Keras looks into lists for things to save, and would warn of them.
        marks = " ".join(attachment.mark for attachment in attachments)
        is_stale, vars(model)[_TRACED_WITH] = vars(model).get(_TRACED_WITH, "") != marks, marks
        return plain_make(model, force=force or is_stale)

    @functools.wraps(plain_fit)
    def fit(model: Any, *args: Any, **kwargs: Any) -> Any:
        attachments = [one for one in attachments_of(model) if one.averager.has_peers]
        given = args[5] if len(args) > 5 else kwargs.get("callbacks")
        if attachments and not isinstance(given, keras.callbacks.CallbackList):
            listed = given if isinstance(given, list | tuple) else [given] * (given is not None)
            callbacks = [_FitHooks(attachments), *listed]
            if len(args) > 5:
                args = *args[:5], callbacks, *args[6:]
            else:
                kwargs["callbacks"] = callbacks
        return plain_fit(model, *args, **kwargs)

    def deepcopy(model: Any, memo: dict) -> Any:
        """Keras copies a model by saving it, which leaves the attachment behind."""
        twin = plain_copy(model, memo) if plain_copy else _internals.rebuilt(model, memo)
        if (attachment := attachment_of(getattr(model, "optimizer", None))) is not None:
            attachment.attach_like(twin.optimizer)
        return twin

    kind.make_train_function, kind.fit, kind.__deepcopy__ = make_train_function, fit, deepcopy
