"""The verdict on two captures."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from replicasim._compare.capture import Capture, Captured, Kind
from replicasim._compare.comparison import Comparison, Difference, Line, Result, Verdict
from replicasim._compare.judge.blame import explained
from replicasim._compare.judge.counterparts import MATCHING, Match
from replicasim._compare.judge.graph import Graph
from replicasim._compare.judge.hidden import hidden_differences
from replicasim._compare.judge.histories import Outcome
from replicasim._compare.judge.inputs import Mismatch, mismatches
from replicasim._compare.judge.layouts import Declared
from replicasim._compare.judge.outputs import Outputs
from replicasim._compare.judge.precision import precision_faults, precision_notes
from replicasim._compare.judge.randomness import random_cause, shares_masks
from replicasim._compare.judge.relations import Relations
from replicasim._compare.judge.trail import Trail
from replicasim._compare.judge.variables import Variables
from replicasim._compare.judge.wording import difference_at, named
from replicasim._support.source import Source
from replicasim._support.words import first_few


def judge(
    reference: Capture, subject: Capture, declared: Mapping[str, Declared], every_line: bool = True
) -> Comparison:
    """Variables and outputs decide, and intermediate tensors say where a difference starts.

    Without `every_line`, only the intermediates that bear on the verdict are matched.
    """
    ours, theirs = Graph(subject), Graph(reference)
    variables = Variables(reference, ours, declared)
    outcomes = variables.compare()
    unmatched = {mismatch.tensor: mismatch for mismatch in mismatches(reference, subject, declared)}
    for start in (history.states[0] for history in variables.strangers):
        if start.name in {variable.name for variable in reference.variables}:
            unmatched[start] = Mismatch(start, "does not start with the reference's values")
    relations = Relations(ours, theirs, unmatched)
    is_regular = not any(outcome.result.layout == "rearranged" for outcome in outcomes)
    outcomes += Outputs(relations, declared, is_regular).compare()
    results = [outcome.result for outcome in outcomes]

    objection = next(_objections(outcomes, relations, unmatched), None)
    verdict: Verdict = objection[0] if objection else "agree"
    difference = objection[1] if objection else None
    notes = [*dict.fromkeys(reference.notes + subject.notes), *_left_out(results)]
    if verdict == "agree":
        notes += precision_notes(subject)
        if names := sorted({f"'{m.tensor.name}'" for m in unmatched.values() if m.how}):
            notes.append(f"The runs agree although their values of {first_few(names, 3)} differ.")
    step = difference.step if difference and difference.step else 1
    lines = list(_lines(relations, step)) if every_line and verdict != "not compared" else []
    return Comparison(
        verdict,
        subject.replicas,
        reference.replicas,
        subject.steps,
        difference,
        results,
        lines,
        notes,
    )


def _objections(
    outcomes: Sequence[Outcome], relations: Relations, unmatched: Mapping[Captured, Mismatch]
) -> Iterator[tuple[Verdict, Difference]]:
    """The reasons not to pass, the most telling first."""
    explain = partial(_outside_cause, relations, unmatched)
    if differing := [outcome for outcome in outcomes if outcome.result.status == "differs"]:
        step = min(outcome.tensors[0].step for outcome in differing)
        hows = {t: o.how for o in differing for t in o.tensors if o.how and t.step == step}
        trail = Trail(list(hows), relations)
        cause = explain(trail, list(hows)) if step else None
        yield cause or ("differ", explained(trail, relations, hows))
    for operand, hider in hidden_differences(relations):
        trail = Trail([operand], relations)
        hides = (
            f"The {hider.site.op} at {hider.site.source} hides this from the variables, with this "
            "data."
        )
        yield explain(trail, [operand]) or ("differ", explained(trail, relations, {}, hides))
    for fault in precision_faults(relations.ours, relations.theirs):
        yield "differ", fault
    results = [outcome.result for outcome in outcomes]
    if left := [result for result in results if result.status == "not compared"]:
        others = [f"The same goes for {first_few([repr(r.name) for r in left[1:]], 4)}."] * (
            len(left) > 1
        )
        message = f"{left[0].kind} '{left[0].name}' was not compared: {left[0].how}."
        yield "not compared", Difference("no-counterpart", message, tuple(others))
    if not any(result.status == "agrees" for result in results):
        message = "The program changes no variable and has no output that could be compared."
        yield "not compared", Difference("nothing-to-compare", message)


def _outside_cause(
    relations: Relations,
    unmatched: Mapping[Captured, Mismatch],
    trail: Trail,
    ends: Sequence[Captured],
) -> tuple[Verdict, Difference] | None:
    """The cause of a difference, if it is the runs' data or their random numbers."""
    graph = relations.ours
    sources, near = graph.ancestors(ends), relations.behind([trail.first])
    for tensor in graph.in_order(unmatched):
        _, how, is_data = unmatched[tensor]
        if how and tensor in (sources if is_data else near):
            advice = ["Make the whole first, whatever the replica count, and then share it out."]
            if tensor.step > 1:
                advice.append(
                    "The runs agree before this step. To compare only that far, pass --steps "
                    f"{tensor.step - 1}."
                )
            message = f"the runs did not get the same global data: {named(tensor)} {how}."
            return "not compared", difference_at(tensor, "different-data", message, *advice)
    if not (random := random_cause(trail.first, relations)):
        return None
    if fault := shares_masks(random, relations):
        message = f"{named(random)} is not the reference's: {fault}."
        advice = [
            "Give each sample a seed of its own, the same at any replica count.",
            "To compare the rest of the program, pass --no-dropout.",
        ]
        return "differ", difference_at(random, "dropout-seed", message, *advice)
    what = "masks" if random.is_dropout else "random numbers"
    advice = ["Seeds that belong to samples, not to replicas, give the same at any count."]
    advice += ["To compare with dropout off, pass --no-dropout."] * random.is_dropout
    message = f"the {what} of {random.site.op} depend on the replica count, so they cannot match."
    return "not compared", difference_at(random, "random", message, *advice)


def _left_out(results: Sequence[Result]) -> Iterator[str]:
    reasons: dict[str, list[str]] = {}
    for result in results:
        if result.status == "left out":
            reasons.setdefault(result.how, []).append(f"{result.kind} '{result.name}'")
    return (f"Left out {first_few(names, 3)}: {why}." for why, names in reasons.items())


def _lines(relations: Relations, step: int) -> Iterator[Line]:
    lines: dict[tuple[Source, str, bool], list[Match]] = {}
    for tensor in relations.ours.capture.tensors:
        if (
            tensor.kind is Kind.INTERMEDIATE
            and tensor.step == step
            and relations[tensor].match is not Match.UNKNOWN
        ):
            lines.setdefault(tensor.site.line, []).append(relations[tensor].match)
    for (source, op, backward), matches in lines.items():
        worst = max(matches, key=list(Match).index)
        yield Line(*source, op, backward, worst.value, worst in MATCHING, len(matches))
