"""`rondel doctor` examines the hosts, and then runs a small real job."""
