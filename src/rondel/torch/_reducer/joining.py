"""The reducer's part in `join()`: a rank sends what it has accumulated, and later catches up."""

import itertools
from functools import partial

from rondel._runtime import world
from rondel.torch._reducer.grad_sync import GradSync
from rondel.torch._reducer.layout import BucketLayout
from rondel.torch._reducer.reducer import Reducer, ReducerState
from rondel.torch._strategy.listeners import BucketFlags


class JoinableReducer(Reducer):
    _stale_sync: GradSync | None = None
    """The copies that were in flight when this rank joined."""

    @property
    def is_accumulating(self) -> bool:
        return self.state is ReducerState.ACCUMULATING

    def before_join(self) -> None:
        """Add what this rank has accumulated to the next reduction of the other ranks."""
        has_gradients = self._record.local is not None and not self._record.local.were_cleared()
        if has_gradients:
            self._record.require_linear_use()
        self._record.release_local()
        if self._sync is not None:  # The other ranks' copies may be stale, and so these must be.
            self._sync.launch_rest(BucketFlags.JOINED | BucketFlags.STALE)
            self._stale_sync, self._sync = self._sync, None
        if has_gradients:
            self._begin_sync(on_copies=self.config.waits_in_step)
        if self._sync is not None:
            self._sync.launch_rest(BucketFlags.JOINED)
            self._pass_weights.start_counting(self.passes, has_joined=True)

    def after_join(self) -> None:
        self._active_ranks.reset(after_join=True)
        sync, self._sync, self.has_unsent_gradients = self._sync, None, False
        self._is_checked = False
        stale, self._stale_sync = self._stale_sync, None
        if stale is not None:
            stale.finish(has_joined=True)
        if sync is None:
            return
        is_stale = BucketFlags.STALE in sync.finish(has_joined=True)
        self._pass_weights.after_join(() if is_stale else sync.layout.parameters)
        self._syncs += 1
        self.has_unsent_gradients = is_stale or sync.has_unsent
        self._record.note_local(self.layout.parameters, with_checksums=False)
        if self._rescaler is not None:
            self._rescaler.note_summed(dense_only=sync.has_unsent)

    def progress(self) -> tuple[int, ...]:
        return self.steps + self._other_updates, self._syncs, self._is_reduced, self.passes

    def catch_up(self, source: int) -> None:
        """Also take over the source's state, its buckets and its gradients."""
        super().catch_up(source)
        from_source = partial(self._from_rank, source)
        parameters = self.config.ordered([*self.config.parameters(), *self.model.parameters])
        is_sparse = [id(parameter) in self._tracker.sparse for parameter in parameters]
        own = is_sparse, self.progress(), self._pass_weights.missing
        is_sparse, progress, self._pass_weights.missing = from_source(own)
        self._record.release_local()
        updates, self._syncs, self._is_reduced, self.passes = progress
        self._other_updates = updates - self.steps
        self._tracker.expect_sparse(itertools.compress(parameters, is_sparse))
        self.refresh()
        noted = self._ready_order
        order, rebuilds = from_source((self.layout.ready_order, noted and noted[0] is self.layout))
        self.layout = BucketLayout(self.config, self.layout.metas, order)
        self._ready_order = (self.layout, noted[1] if noted else []) if rebuilds else None
        for listener in self.listeners:
            listener.catch_up(from_source)
        name = f"gradients of {self.config.title} after join"
        self._broadcast_gradients(name, is_source=world.rank() == source)
        self._record.forget_local()
        self._may_be_edited = True
        self._note_reduced()
        if self.state is ReducerState.ACCUMULATING:
            self._record.note_local(self.layout.parameters, with_checksums=False)
