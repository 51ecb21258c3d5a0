"""The running job as one rank sees it: its world, its groups, its GPU and its watchdog."""
