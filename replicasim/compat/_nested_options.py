"""The groups of settings inside PopART's session options."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from replicasim._ir.ir import Settings
from replicasim.compat import _missing

AccumulateOuterFragmentSchedule = Enum(
    "AccumulateOuterFragmentSchedule",
    "Scheduler Serial OverlapCycleOptimized OverlapMemoryOptimized",
)

_CONTIGUATE = "prepareScheduleForMergingCollectives"
_MERGED_KINDS = {
    "mergeAllReduceCollectives": "all-reduce",
    "mergeReduceScatterCollectives": "reduce-scatter",
    "mergeAllGatherCollectives": "all-gather",
}


class Group:
    """A group that accepts any setting, and ignores it unless a subclass acts on it."""

    # The values of the settings that can be read before they are set.
    _defaults: Mapping[str, Any] = {}
    # The settings of the Ir that it belongs to. A group that a program constructs has its own.
    _settings: Settings

    def __init__(self, **values: Any) -> None:
        vars(self)["_settings"] = Settings()
        for name, value in values.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "location":
            return vars(self).setdefault(name, Group())
        if name not in self._defaults:
            _missing.refuse(f"the session option {name}")
        return self._defaults[name]


class ReplicatedCollectivesSettings(Group):
    _defaults = dict.fromkeys([_CONTIGUATE, *_MERGED_KINDS], True)

    def __init__(self, *switches: bool, **named: bool) -> None:
        super().__init__(**dict(zip(self._defaults, switches, strict=False)), **named)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._defaults:
            raise AttributeError(f"There is no switch {name}. Choose from {[*self._defaults]}.")
        if value not in (True, False):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
        if name == _CONTIGUATE:
            self._settings.contiguate = bool(value)
        else:
            self._settings.merges[_MERGED_KINDS[name]] = bool(value)
        vars(self)[name] = value


class AccumulateOuterFragmentSettings(Group):
    _defaults: Mapping[str, Any] = {"schedule": AccumulateOuterFragmentSchedule.Scheduler}

    def __init__(self, *values: Any, **named: Any) -> None:
        names = "schedule", "excludedVirtualGraphs"
        super().__init__(**dict(zip(names, values, strict=False)), **named)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "schedule":
            if not isinstance(value, AccumulateOuterFragmentSchedule):
                raise TypeError(
                    f"schedule must be a popart.AccumulateOuterFragmentSchedule, not {value!r}."
                )
            serial = value is AccumulateOuterFragmentSchedule.Serial
            self._settings.schedule = "serial" if serial else "free"
        vars(self)[name] = value


# The groups that change what a program does.
ACTING = {
    "replicatedCollectivesSettings": ReplicatedCollectivesSettings,
    "accumulateOuterFragmentSettings": AccumulateOuterFragmentSettings,
}


def acting_group(name: str, settings: Settings, like: object = None) -> Group:
    """A group that acts on these settings. It starts with the values set in `like`, if given."""
    kind = ACTING[name]
    if like is not None and not isinstance(like, kind):
        raise TypeError(f"{name} must be a popart.{kind.__name__}, not {like!r}.")
    if kind is ReplicatedCollectivesSettings:
        settings.contiguate, settings.merges = None, {}
    else:
        settings.schedule = None
    group: Group = kind()
    vars(group)["_settings"] = settings
    for key, value in vars(like or group).items():
        if key != "_settings":
            setattr(group, key, value)
    return group
