import copy
import pickle

import numpy as np
import pytest

import replicasim as rs
from replicasim.addons import NamedTensors, OrderedDict
from replicasim.addons.dot_tree import DotTree, sanitise, to_mapping
from replicasim.addons.named_replica_grouping import NamedReplicaGrouping
from replicasim.addons.named_tensors import print_named_tensors
from tests.harness import evaluate


class Numbers(DotTree[int]):
    pass


@pytest.fixture
def tree():
    return Numbers(z=1, a=Numbers(b=2, c=Numbers(d=3)), empty=Numbers())


def test_reading_by_key_path_and_attribute(tree):
    assert (tree.get("z"), tree["a.c.d"], tree.a.b) == (1, 3, 2)
    assert "a.c" in tree and "a.x" not in tree and "z.x" not in tree
    for path in "x", "a.x", "z.x", "", -1:
        with pytest.raises(KeyError):
            tree[path]
    with pytest.raises(AttributeError):
        _ = tree.x


def test_numbers_are_keys_and_negative_ones_count_from_the_largest():
    tree = Numbers.from_dict({0: 10, 1: 11, np.int64(3): 13, "l.0": 20})
    assert (tree[-1], tree[-3], tree["l.-1"], getattr(tree, "1")) == (13, 11, 20, 11)
    assert -2 not in tree and -9 not in tree
    assert list(tree._map) == ["0", "1", "3", "l"]


def test_methods_hide_children_but_such_keys_work():
    tree = Numbers.from_dict({"keys.get": 1, "keys.map": 2})
    assert tree.keys() == ["keys"] and tree["keys.map"] == 2


def test_insert_keeps_the_very_subtree(tree):
    tree.insert("new.sub", sub := Numbers())
    sub.insert(0, 5)
    assert tree["new.sub.0"] == 5 and type(tree.new) is Numbers


@pytest.mark.parametrize("key", [-1, "", "x..y", "x.-1", "x.a b", "1x", "z", "a.new"])
def test_a_refused_insert_changes_nothing(tree, key):
    with pytest.raises(ValueError):
        tree.insert(key, 0)
    assert tree.keys() == ["z", "a", "empty"] and tree.len_flat() == 3


def test_overwriting_keeps_the_siblings(tree):
    tree.insert("a.c", 7, overwrite=True)
    tree.insert("a.e", 8, overwrite=True)
    assert tree.to_dict() == {"z": 1, "a.b": 2, "a.c": 7, "a.e": 8}


def test_update_inserts_copies(tree):
    other = Numbers(n=Numbers(x=4))
    tree.update(other)
    other.n.insert("y", 5)
    assert tree.n.keys() == ["x"]
    with pytest.raises(ValueError):
        tree.update(Numbers(fresh=0, n=1))
    assert "fresh" not in tree
    tree.update(Numbers(a=9), overwrite=True)
    assert tree.a == 9


def test_pop_copy_and_filter(tree):
    other = tree.copy()
    assert other.pop("a.c").d == 3 and other.pop("z") == 1
    assert (other.to_dict(), tree.len_flat(), type(other)) == ({"a.b": 2}, 3, Numbers)
    with pytest.raises(KeyError):
        other.pop("z")
    assert tree.filter_keys(["a.c", "a.b"]).to_dict() == {"a.c.d": 3, "a.b": 2}
    with pytest.raises(ValueError):
        tree.filter_keys(["z", "z"])


def test_the_top_level_counts_empty_subtrees_and_the_flat_views_do_not(tree):
    assert (tree.keys(), tree.len()) == (["z", "a", "empty"], 3)
    assert tree.values() == [1, tree.a, tree.empty]
    assert (tree.keys_flat(), tree.values_flat()) == (["z", "a.b", "a.c.d"], [1, 2, 3])
    assert isinstance(tree.to_dict(), OrderedDict)
    assert Numbers() and not hasattr(Numbers, "__len__")
    assert repr(tree) == "Numbers({'z': 1, 'a.b': 2, 'a.c.d': 3})"


def test_unpack_sorts_paths_as_text():
    tree = Numbers.pack([2, "a.y", 10, "a.x", "s"], [0, 1, 2, 3, Numbers(t=4)])
    assert tree.unpack() == (["10", "2", "a.x", "a.y", "s.t"], [2, 0, 3, 1, 4])
    assert Numbers().unpack() == ([], [])


def test_to_mapping_follows_the_first_tree(tree):
    words = DotTree.from_dict({"a.c.d": "three", "other": "x", "z": "one"})
    assert list(to_mapping(tree, words).items()) == [(1, "one"), (3, "three")]


def test_map_clear_and_copies_by_the_standard_library(tree):
    assert tree.map(lambda n: -n).values_flat() == [-1, -2, -3]
    assert copy.deepcopy(tree).to_dict() == pickle.loads(pickle.dumps(tree)).to_dict() != {}
    tree._clear()
    assert (tree.keys(), tree.a.keys(), tree.len_flat()) == (["a", "empty"], ["c"], 0)


def test_sanitise():
    assert [*map(sanitise, ["fc1/w.0", "0a", "é_x", "a²"])] == ["fc1_w_0", "_0a", "é_x", "a_"]


def test_named_tensors(ir):
    first, second = rs.variable(0.0, name="b"), rs.variable(0.0, name="a")
    tree = NamedTensors(p=first, q=NamedTensors(r=second))
    assert tree.tensors == (second, first)
    assert type(tree.named_tensors) is dict and tree.named_tensors == {"p": first, "q.r": second}
    assert tree.remap({first: second, second: first}).values_flat() == [second, first]
    with pytest.raises(KeyError):
        tree.remap({first: second})
    groups = NamedReplicaGrouping.build_groups(iter(["a.b", "a.c"]), ir.replica_grouping())
    assert groups.to_dict() == dict.fromkeys(["a.b", "a.c"], ir.replica_grouping())


def test_printing_named_tensors(capfd):
    result = evaluate(lambda x: print_named_tensors(NamedTensors.from_dict({"a.b": x})).a.b, [1, 2])
    assert result.tolist() == [1, 2] and "a.b: [1 2]" in capfd.readouterr().err
