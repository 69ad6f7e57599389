import json
import re
from pathlib import Path

import pytest

from replicasim._cost.machine import (
    DEFAULT,
    Core,
    Host,
    Link,
    Machine,
    MachineFileError,
    MachineNode,
    parse,
)
from tests.processes import ROOT

VERSION_1 = Path(__file__).with_name("machine_version_1.json")
TEXT = VERSION_1.read_text()
MACHINE = Machine(
    MachineNode(4, 2, 1.6e7),
    Core(5e-7, 6e-9, 4e-6, 3e-5, 5e10, 2e10, 3e9, 7e8, 4e8, 9e10, 2.1e10, 6e9, 4e-6, 1e-3),
    inside_node=Link(2e-6, 7e9),
    between_nodes=Link(1e-5, 3e9),
    host=Host(2e-5, 1e-5, 3e-6, 4e9),
    measured_replicas=4,
)
FIELDS = [
    (section, name)
    for section, part in json.loads(TEXT).items()
    if isinstance(part, dict)
    for name in part
]


def refusal(text):
    with pytest.raises(MachineFileError) as caught:
        parse(text.encode())
    return str(caught.value)


def test_version_1_opens():
    assert parse(VERSION_1.read_bytes()) == MACHINE


def test_what_is_written_reads_back():
    assert parse(json.dumps(DEFAULT.as_json()).encode()) == DEFAULT


def test_the_documented_example_loads_and_every_field_is_documented():
    example = parse((ROOT / "docs" / "cluster.json").read_bytes())
    assert (example.node.replicas, example.between_nodes.bytes_per_second) == (16, 12.5e9)
    assert example.measured_replicas == 0
    documented = re.findall(r"`(\w+)`", (ROOT / "docs" / "estimating-cpus.md").read_text())
    assert {word for field in FIELDS for word in field} <= set(documented)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_from_windows_read_the_same(encoding):
    assert parse(TEXT.replace("\n", "\r\n").encode(encoding)) == MACHINE


def test_comments_may_repeat_and_counts_may_have_a_point():
    text = TEXT.replace('"cores": 2', '"comment": "a", "comment": ["b"], "cores": 2.0')
    assert parse(text.encode()) == MACHINE


@pytest.mark.parametrize("section, name", FIELDS)
def test_each_bad_field_is_named(section, name):
    document, path = json.loads(TEXT), repr(f"{section}.{name}")
    for bad in (-1, "8", None, True, [1], {}, float("nan"), float("inf"), 10**400, 1e31):
        document[section][name] = bad
        assert refusal(json.dumps(document)).startswith(f"{path} must be "), bad
    del document[section][name]
    assert refusal(json.dumps(document)) == f"{path} is missing."


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"cores"', '"corse"', "'node.corse' is not a field. Did you mean 'cores'?"),
        ('"host"', '"gpu"', "'gpu' is not a field. Choose from node, core, "),
        ('"cores": 2', '"cores": 2, "cores": 3', "'node.cores' is given twice."),
        ('"cores": 2', '"cores": 0', "'node.cores' must be more than 0, not 0."),
        (
            '"cores": 2',
            '"cores": 2.5',
            "'node.cores' must be a whole number from 1",
        ),
        ("7000000000.0", "1e-300", "'inside_node.bytes_per_second' must be a number from 1e-30"),
        ('"cores"', '"a` - at `$.b"', "'node.a` - at `$.b' is not a field."),
        ('"version": 1', '"version": 3, "new": 0', "'version' is 3, but this release reads up to"),
        ('"version": 1', '"version": "1"', "'version' must be a number"),
        ('"version": 1,', "", "'version' is missing."),
        ('"cores": 2,', '"cores": 2', "Expecting ',' delimiter: line 7"),
        ('"cores": 2,', '"cores": 2, // two', 'Write a comment as "comment"'),
        (TEXT, "", "not valid JSON"),
        (TEXT, "[" * 100_000, "not valid JSON"),
        (TEXT, "[]", "it must be an object in braces, not a list."),
    ],
    ids=lambda text: text[:20],
)
def test_faults_are_explained(old, new, message):
    assert message in refusal(TEXT.replace(old, new))


def test_a_section_must_be_an_object():
    text = json.dumps(json.loads(TEXT) | {"host": 3})
    assert refusal(text) == "'host' must be an object in braces, not 3."
