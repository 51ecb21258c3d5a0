"""`rondel doctor`, which examines the hosts and then runs a small real job."""
