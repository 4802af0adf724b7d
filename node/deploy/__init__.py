"""The ways to start a run's daemons: on one machine, by hand, over SSH and by Slurm."""
