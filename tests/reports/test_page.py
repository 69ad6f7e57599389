import replicasim as rs
from replicasim import ops
from replicasim._reports.page import drawings
from tests.harness import store
from tests.reports.pages import MARKUP, chain, data_of, load, page_of, varied


def test_users_text_is_never_markup():
    page = page_of(varied(), title=MARKUP)
    assert MARKUP not in page
    assert MARKUP in [t["name"] for t in data_of(page)["tensors"]["listed"]]


def test_each_member_of_a_merged_call_is_its_own_step_before_merging():
    ir = rs.Ir(2)
    with ir.main_graph:
        x = load((4,))
        graph = ir.create_graph(lambda t: ops.collectives.replicated_all_reduce(t), x)
        for result in [ops.call(graph, x)[0] for _ in range(3)]:
            store(result)
    schedule = data_of(page_of(ir))["schedule"]
    steps, before = schedule["steps"], schedule["before"][1]
    (merged,) = [steps[number] for number in schedule["after"][1] if number not in before]
    assert merged[5:] == [1, [number for number in before if steps[number][5:]]]
    assert len(set(merged[6])) == 3


def test_the_page_grows_by_little_for_each_step():
    assert len(page_of(chain(3000))) - len(page_of(chain(2000))) < 1000 * 100


def test_the_page_does_not_grow_with_a_tensor():
    def size(side):
        ir = rs.Ir()
        with ir.main_graph:
            store(load((side, side)) @ load((side, 8)))
        return len(page_of(ir))

    assert size(100_000) < 1.2 * size(1000)


def test_the_chosen_tensor_is_listed_first_however_many_there_are(monkeypatch):
    monkeypatch.setattr(drawings, "MOST_TENSORS", 3)
    ir = chain(10)
    last = ir.main_graph.tensors[-1]
    page = page_of(ir, tensor=last)
    listed = data_of(page)["tensors"]["listed"]
    assert (len(listed), listed[0]["name"]) == (3, last.id)
    assert "Not listed: 6 tensors" in page
