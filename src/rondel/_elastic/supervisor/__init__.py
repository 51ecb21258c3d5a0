"""The supervisor launches an elastic job again when a rank is lost or the hosts change.

    discovery, host_probe -> membership (a pool) -> supervisor -> attempt -> restart_policy

An attempt is one run of the launcher. The ranks keep the commits themselves, in the `job_folder`.
`_reporting.supervision` lists what they tell the supervisor.
"""
