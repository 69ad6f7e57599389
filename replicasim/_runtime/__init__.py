"""Running a Program on real ranks.

`launch` finds or starts the ranks. In `control`, the host's `Controller` sends commands to each
rank's `Worker`. `execute` runs a replica, `comm` makes its MPI calls, and `host` holds the arrays.
"""
