"""What `compare` says of right programs, of mistakes, and of runs that cannot be compared."""

from functools import partial
from operator import itemgetter

import numpy as np
import pytest

import replicasim as rs
from replicasim._compare.judge.numbers import Pool
from tests.compare import programs as p


def compare(program, replicas=2, **settings):
    return rs.compare(program, replicas=replicas, **{"steps": 2} | settings)


def case(program, *args, **keywords):
    return partial(program, *args, **keywords)


def name(value):
    if isinstance(value, partial):
        return "-".join(map(str, [value.func.__name__, *value.args, *value.keywords.values()]))
    return None


@pytest.mark.parametrize(
    "program",
    [
        case(p.regression, optimizer="adam"),
        case(p.regression, "divides", "clip"),
        case(p.regression, optimizer="adam", dtype=rs.bfloat16),
        case(p.gated_mlp),
        case(p.gated_mlp, trains=False),
        case(p.sharded_by_hand),
        case(p.shuffled_rows),
        case(p.micro_batches),
        case(p.dropped, "sample"),
        case(p.padded_tokens),
        case(p.two_stages),
        case(p.remote_shards),
        case(p.unusual, "enters again"),
        case(p.unusual, "host writes"),
    ],
    ids=name,
)
def test_a_right_program_passes(program):
    assert compare(program)


@pytest.mark.parametrize(
    ("program", "line", "words"),
    [
        (
            case(p.regression, "sum"),
            "g = cc.",
            "2.00 times the reference, which is the size of this",
        ),
        (case(p.regression, "sum", "adam"), "g = cc.", "2.00 times"),
        (case(p.regression, "sum", "clip"), "g = cc.", "hides this"),
        (case(p.regression, "sum", "sign"), "g = cc.", "hides this"),
        (case(p.regression, "sum", rate=0.0), "g = cc.", "2.00 times"),
        (case(p.regression, "sum", dtype=rs.bfloat16), "g = cc.", "2.00 times"),
        (case(p.regression, "one percent", rate=1e-7), "* 1.01", "1.01 times"),
        (case(p.regression, "no reduction"), "scaled_add_", "only replica 0's part"),
        (case(p.regression, "clips first"), "100.0", "hides this"),
        (case(p.gated_mlp, "twice"), "(whole)", "2.00 times"),
        (case(p.gated_mlp, "bias in sum"), "part + x", "only a part"),
        (case(p.gated_mlp, "swapped"), "@ down", "may not belong together"),
        (case(p.sharded_by_hand, "order"), "all_gather", "the same values in another order"),
        (case(p.micro_batches, "drops one"), "return total", "away from the reference"),
        (case(p.micro_batches, None, rs.bfloat16, 512), "return total", "loses precision"),
        (case(p.half_sum), "w @", "not finite"),
        (case(p.dropped, "one"), "ops.dropout", "the same mask"),
        (case(p.padded_tokens, "own count"), "/ tokens", "only a part"),
        (case(p.padded_tokens, "shards mixed"), '(g, "mean")', "replicated_all_reduce"),
        (case(p.padded_tokens, "own norm"), "norm = ", "hides this"),
    ],
    ids=name,
)
def test_a_mistake_is_found_at_its_line(program, line, words):
    found = compare(program)
    assert (found.exit_code, bool(found)) == (1, False), found
    assert words in str(found)
    assert found.difference.line == p.line_of(program.func, line), found


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (case(p.gated_mlp, "no reduction", trains=False), "only replica 0's part"),
        (case(p.two_stages, "sends to itself"), "'layer'"),
        (case(p.unusual, "unequal start"), "at the start on replica 0, but not on replica 1"),
    ],
    ids=name,
)
def test_a_mistake_is_found(program, words):
    found = compare(program)
    assert found.verdict == "differ" and words in str(found), found


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (case(p.regression, "own data"), "same global data: input 'x' has values"),
        (case(p.regression, "one shard"), "same global data: input 'x' lacks"),
        (case(p.dropped, "replica"), "--no-dropout"),
        (case(p.unusual, "other start"), "does not start with the reference's values"),
        (case(p.unusual, "extra state"), "--layout history=ignore"),
        (case(p.unusual, "nan"), "NaN in both runs"),
        (case(p.shuffled_rows, 1), "--layout momentum=any"),
        (case(dict), "never runs a Session"),
        (case(divmod, 1, 0), "ZeroDivisionError"),
    ],
    ids=name,
)
def test_what_was_not_compared_does_not_pass(program, words):
    found = compare(program)
    assert (found.exit_code, bool(found)) == (2, False), found
    assert words in str(found)


def test_the_advice_for_what_was_not_compared_works():
    assert compare(case(p.dropped, "replica"), dropout=False)
    assert compare(case(p.shuffled_rows, 1), layouts={"momentum": "any"})
    assert compare(case(p.unusual, "extra state"), layouts={"history": "ignore"})


def test_layouts_are_worked_out_and_a_declared_one_is_held_to():
    layouts = {result.name: result.layout for result in compare(p.gated_mlp).results}
    assert layouts == {
        "fused": "cut in 2 along axis 1, in 2 interleaved blocks",
        "bias": "cut in 2 along axis 0, in 2 interleaved blocks",
        "down": "cut in 2 along axis 0",
        "y": "equal",
    }
    assert compare(p.gated_mlp, layouts={"bias": "axis:0:2"})
    assert not compare(p.gated_mlp, layouts={"bias": "axis:0"})
    assert "Did you mean 'bias'?" in str(compare(p.gated_mlp, layouts={"bais": "any"}))


@pytest.mark.parametrize(
    ("read", "how", "passes"),
    [
        (np.sum, "sum", True),
        (np.ndarray.tolist, "sum", True),
        (itemgetter(0), "sum", False),
        (itemgetter(0), "mean", True),
    ],
)
def test_a_part_of_a_sum_may_not_be_printed_for_the_whole(read, how, passes):
    found = compare(case(p.total_of_rows, read, how))
    assert found if passes else "only replica 0's part" in str(found), found


def test_dropout_is_not_blamed_for_what_it_is_given():
    found = compare(case(p.row_parallel, "no reduction"))
    made = p.line_of(p.row_parallel, "x @ w")
    assert found.verdict == "differ", found
    assert f"a partial sum since the result of matmul at programs.py:{made}" in str(found)
    found = compare(case(p.row_parallel, "mean"))
    assert found.difference.line == p.line_of(p.row_parallel, "all_reduce"), found


def test_a_reduction_over_too_few_replicas_is_blamed_and_not_its_reader():
    found = compare(p.reduced_in_pairs, replicas=4)
    assert found.difference.line == p.line_of(p.reduced_in_pairs, "all_reduce"), found
    assert "still only a part" in str(found)


def test_a_gathered_weight_is_matched_with_the_references_variable():
    lines = compare(p.remote_shards, steps=1).lines
    assert [line.matches for line in lines if line.op == "replicated_all_gather"] == [True]


def test_a_crowded_pool_is_known_to_hold_values_by_chance():
    values = np.random.default_rng(0).uniform(1, 2, 50)
    crowd = Pool([np.linspace(0, 3, 3000)], noise=1e-4)
    assert crowd.has_all(values) and crowd.has_by_chance(values)
    assert not Pool([values], noise=1e-7).has_by_chance(values)


def test_the_reference_may_have_several_replicas():
    assert compare(p.gated_mlp, replicas=4, against=2)
    assert compare(case(p.regression, "sum"), replicas=4, against=2).verdict == "differ"


def test_a_bfloat16_constant_that_depends_on_the_count_is_no_alarm():
    assert compare(case(p.regression, "divides", dtype=rs.bfloat16), replicas=3)
