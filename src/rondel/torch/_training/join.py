"""`join()`, after which a rank that ran out of data has the training state of one that did not."""

import rondel
from rondel._runtime.process_sets import ProcessSet, global_process_set, ranks_of
from rondel.torch._strategy.base import trainers_of


def join(device: int = -1, *, process_set: ProcessSet = global_process_set) -> int:
    """Waits until every rank has called it, and returns the last that did.

    Meanwhile this rank gives zeros to the others' allreduces. Afterwards it gets the parameters and
    the state of every distributed optimizer whose steps it has missed. `device` is the number of
    its GPU, in case it has not used that yet.
    """
    ranks = ranks_of(process_set)
    trainers = dict(trainers_of(process_set))
    optimizers = {number: trainer._optimizer() for number, trainer in trainers.items()}
    trainers = {number: trainers[number] for number in sorted(trainers) if optimizers[number]}
    for trainer in trainers.values():
        if trainer.refuses_join:
            raise rondel.RondelError(
                f"join() cannot be used while {trainer.title} {trainer.refuses_join}. Give every "
                "rank the same number of steps, as ShardSampler(pad=True) does, or close() that "
                "optimizer if it is done."
            )
    for trainer in trainers.values():
        trainer.before_join()
    last = rondel.join(device, process_set=process_set)
    for trainer in trainers.values():
        trainer.after_join()

    # An optimizer that the program has dropped may have been collected on some ranks only.
    own = {number: trainer.progress() for number, trainer in trainers.items()}
    everyone = rondel.allgather_object(own, "progress after join", process_set)
    for number, trainer in trainers.items():
        counts = [progress.get(number) for progress in everyone]
        if None not in counts and min(counts) != max(counts):
            source = ranks[counts.index(max(counts))]
            trainer.catch_up(source, has_stepped=min(counts)[0] != max(counts)[0])
    return last
