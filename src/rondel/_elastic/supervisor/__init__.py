"""Supervises an elastic job: when a rank is lost or the hosts change, it launches the job again.

    discovery -> pool -> supervisor -> launch, a Job -> verdict
        visits ---^          ^-----------------------------'

The ranks keep the commits themselves. `_reporting.supervision` lists what they tell the supervisor.
"""
