"""Each collective is written once here, for the arrays of any library. All front ends call them.

`ops`, `rooted` and `transfers` have the calls on one array, `grouped` those on several, and
`objects` those on Python objects. A call gets its checked options from `specs` and the place for
its result from `outputs`, and reaches its arrays through an adapter of `rondel._arrays`.
`handles` tracks the calls in flight, and `labels` names Rondel's own calls.
"""

from rondel._collectives.ops import allgather as allgather
from rondel._collectives.ops import allreduce as allreduce
from rondel._collectives.ops import barrier as barrier  # Version 1 pickles look for it here.
from rondel._collectives.ops import refuse_adasum as refuse_adasum
from rondel._collectives.ops import start_averaging_with as start_averaging_with
