"""Runs that span machines: started by hand, over SSH or by Slurm."""
