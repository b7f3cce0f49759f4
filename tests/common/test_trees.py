from rollpack.common import trees

TREE = {"b": (1, {"c": 2}), "a": [3, 4], "empty": {}}


def test_leaves_come_in_the_order_of_the_tree_with_the_keys_that_lead_to_them():
    found = trees.leaves_by_keys(TREE)
    assert list(found.items()) == [(("b", 0), 1), (("b", 1, "c"), 2), (("a",), [3, 4])]
    assert [trees.value_at(TREE, keys) for keys in found] == trees.leaves(TREE)


def test_branches_say_what_is_descended_into():
    assert trees.leaves(TREE, branches=(dict, list, tuple)) == [1, 2, 3, 4]
    assert trees.leaves(TREE, branches=(dict,)) == [(1, {"c": 2}), [3, 4]]


def test_mapping_keeps_the_structure():
    assert trees.map_leaves(str, TREE) == {"b": ("1", {"c": "2"}), "a": "[3, 4]", "empty": {}}
    assert trees.map_leaves(str, 5) == "5"


def test_unzipping():
    assert trees.unzip({"x": ([1, 2], {"y": "ab"})}, 2) == [{"x": (1, {"y": "a"})}, {"x": (2, {"y": "b"})}]
