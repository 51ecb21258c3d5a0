"""Files that outlive a job: locks on folders, and the folder of a checkpoint."""
