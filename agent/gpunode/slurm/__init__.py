"""The adapter to Slurm: a client of the agents, like any other master."""
