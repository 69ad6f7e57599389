"""The data that a session passes to and from its replicas, as the host holds it."""
