"""The ways to start and reach a run's daemons. Each is a `Deployment` (see `base.py`) in one file or folder.

To add a way: write its class, name it in `topology.roster.DeploymentKind`, and list it in `registry.py`.
"""
