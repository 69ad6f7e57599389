"""What runs on a rank, how ranks start, and how the host commands them.

On a rank, a `Worker` carries out commands on its `Replica`s. On the host, a `Crew` sends those
commands over `Channel`s. `start.py` chooses the crew. Only `mpi.py` and `groups.py` import mpi4py,
and they are imported only in a process that is a rank.
"""
