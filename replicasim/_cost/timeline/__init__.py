"""A run as a timeline: what overlaps, who waits for whom, and how much memory is in use.

`contents` says what each buffer holds, `tasks` writes a role's steps out in a row, `ordering` moves
collectives ahead and places the waits for them, and `memory` finds the peak of that order. None of
them needs a machine. `script` packs the order for `playing`, in which `devices` follow it at the
prices of a `tariff`.
"""
