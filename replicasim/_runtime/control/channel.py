"""A channel for messages between the host and one rank."""

import pickle
import select
import socket
import struct
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from replicasim._support.arrays import Array

# A message's tag. A tag of RUN or more runs the program whose handle is `tag - RUN`.
OBJECT, OUTPUTS, OUTPUTS_AND_REPORT, RUN = range(4)


class Channel(ABC):
    """Messages arrive in order. Each has a tag, and bytes whose count the receiver must know."""

    @abstractmethod
    def send(self, tag: int, data: Array) -> None:
        """Start sending. `data` must stay as it is until `flush` returns."""

    def flush(self) -> None:  # noqa: B027
        """Wait until everything sent has left."""

    @abstractmethod
    def ready(self) -> bool:
        """Whether a message has arrived."""

    @abstractmethod
    def wait(self) -> int:
        """Wait for a message, without keeping a core busy, and return its tag."""

    @abstractmethod
    def receive_into(self, data: Array) -> None:
        """Take the bytes of the message that `wait` announced."""

    def send_object(self, value: object) -> None:
        payload = np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
        self.send(OBJECT, np.array([payload.size], "<i8").view(np.uint8))
        self.send(OBJECT, payload)
        self.flush()

    def take_object(self) -> Any:
        """Take the object that `wait` announced."""
        size = np.empty(1, "<i8")
        self.receive_into(size.view(np.uint8))
        payload = np.empty(size[0], np.uint8)
        self.wait()
        self.receive_into(payload)
        return pickle.loads(payload.data)

    def receive_object(self) -> Any:
        self.wait()
        return self.take_object()


class SocketChannel(Channel):
    """A channel to a rank that this host started. Calls raise `OSError` once it is gone."""

    _TAG = struct.Struct("i")

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._tag = bytearray(self._TAG.size)

    def send(self, tag: int, data: Array) -> None:
        # One write, so that the other end wakes once.
        header = self._TAG.pack(tag)
        first = data[:_LARGEST_WRITE]
        sent = self.connection.sendmsg([header, first.data]) - len(header)
        if sent < 0:
            self.connection.sendall(header[sent:])
        if sent < data.size:
            self.connection.sendall(data[max(sent, 0) :].data)

    def ready(self) -> bool:
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        return bool(poller.poll(0))

    def wait(self) -> int:
        self._fill(memoryview(self._tag))
        tag: int = self._TAG.unpack(self._tag)[0]
        return tag

    def receive_into(self, data: Array) -> None:
        self._fill(data.data)

    def _fill(self, rest: memoryview) -> None:
        while rest:
            count = self.connection.recv_into(rest[:_LARGEST_WRITE])
            if not count:
                raise ConnectionResetError("the other end has closed the channel")
            rest = rest[count:]


# macOS refuses a single transfer of 2 GiB or more.
_LARGEST_WRITE = 2**30
