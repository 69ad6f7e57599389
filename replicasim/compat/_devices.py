"""The internals through which programs leave a session without fetching its weights."""

from typing import NoReturn

from replicasim import Session
from replicasim.compat import _missing, _popart


class SessionDevice(_popart.DeviceInfo):
    """`session._device`, which is attached while its session is."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def isAttached(self) -> bool:  # type: ignore[override]
        return self._session.is_attached

    def attach(self) -> NoReturn:
        _missing.refuse("Session._device.attach")

    def detach(self) -> None:
        self._session._detach_from_replicas()


class PopartSession:
    """`session._pb_session`."""

    def __init__(self, session: Session) -> None:
        pass

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        """Does nothing, since attaching always loads the program."""

    def __getattr__(self, name: str) -> NoReturn:
        _missing.refuse(f"Session._pb_session.{name}")


def set_device(session: Session, device: _popart.DeviceInfo) -> None:
    """Does nothing, since every device means this machine's CPUs."""
