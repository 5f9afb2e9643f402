"""The polls of schedulers, disks and progress, which managers make as the jobs' accounts."""
