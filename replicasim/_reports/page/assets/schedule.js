// The two schedules, side by side. Choosing a step marks what it is, or was, in the other.
"use strict";

const schedule = (() => {
  const { steps, traits, tensors, texts, reasons } = data.schedule;
  const BLOCKS = ["When weights are written", "In each run", "When weights are read"];
  const MOST_NAMED = 6;
  const groupings = {};

  function stepOf(id) {
    const [kind, source, bytes, inputs, outputs, calls = 0, members = []] = steps[id];
    const { op, reduction, count, branch, grouping, reordered, depth, times } = traits[kind];
    const label = [branch && `${branch}:`, op, count !== null && `× ${number(count)}`].filter(Boolean).join(" ");
    return {
      label, reduction, reordered, depth, times, bytes, inputs, outputs, calls, members,
      source: texts[source],
      grouping: groupings[grouping] ??= texts[grouping] && withShortGroupings(texts[grouping]),
      table: texts[grouping]?.match(/\[.*/)?.[0],
    };
  }

  const nameOf = (tensor) => tensors[tensor][0];
  const typed = (tensor) => `${nameOf(tensor)} ${texts[tensors[tensor][1]]}`;

  /** A row for each step, followed by one for each of its members. */
  function rowsOf(blocks) {
    return blocks.flatMap((ids, block) =>
      ids.flatMap((id, index) => {
        const row = { id, index, block };
        return [row, ...(steps[id][6] ?? []).map((member) => ({ id: member, index, block, call: row }))];
      }),
    );
  }

  let linked = new Set();
  let choice = null;

  const operandsOf = ({ inputs, outputs }) => (outputs.length ? outputs : inputs);
  const resultOf = (step) => (step.members.length ? counted(step.members.length, "member") : some(operandsOf(step).map(nameOf), 3));

  /** For each collective, how much of its result's name it shares with those that it must be told from. */
  const ends = new Map();
  const isLone = (id) => traits[steps[id][0]].grouping !== null && !steps[id][6]?.length;
  const families = Map.groupBy(data.schedule.after.flat().filter(isLone), (id) => steps[id][0]);
  for (const ids of [...families.values(), ...steps.map((step) => step[6] ?? [])].filter(({ length }) => length > 1)) {
    const shared = sharedEnds(ids.map((id) => resultOf(stepOf(id))));
    for (const id of ids) ends.set(id, shared);
  }

  function render(row, side) {
    const step = stepOf(row.id);
    const text = resultOf(step);
    const [head, tail] = ends.get(row.id) ?? [0, 0];
    const result = squeezed(text.slice(0, head), text.slice(head, text.length - tail), text.slice(text.length - tail));
    result.classList.add("result");
    const [, family = "", kind] = step.label.match(/^(replicated_|MultiReplicated)?(.*)/s);
    const op = squeezed(family, kind);
    const how = [step.reduction, step.grouping].filter(Boolean).join(" · ");
    if (how) op.append(element("small", {}, ` ${how}`));
    if (side === "after" && row.id in reasons) op.prepend(element("b", { className: "apart" }, "≠ "));
    // A member's op and grouping are those of its call, so its name takes their room.
    const first = row.call ? result : op;
    if (row.call) first.prepend("└ ");
    first.style.paddingLeft = `${12 * Math.min(step.depth, 8)}px`;
    const bytes = operandsOf(step).length ? byteSize(step.bytes) : "";
    // A long file name gives way, and the line number stays.
    const [file, line] = step.source.split(/(?=:\d+$)/);
    const made = element(
      "div",
      { className: "row", title: [`${step.label} ${how}`, text, bytes, step.source].join("\n") },
      element("span", { className: "number" }, row.call ? "" : row.index),
      ...(row.call ? [result] : [Object.assign(op, { className: "squeezed op" }), result]),
      element("span", { className: "bytes" }, bytes),
      Object.assign(squeezed(file, line), { className: "squeezed source" }),
    );
    if (row.call || step.calls) made.classList.add(row.call ? "member" : "collective");
    made.classList.toggle("linked", linked.has(row.id));
    return made;
  }

  const [before, after] = ["before", "after"].map((side) => {
    const list = new VirtualList(byId(side), (row) => render(row, side), (row) => choose(list, row));
    return Object.assign(list, { all: rowsOf(data.schedule[side]) });
  });
  const finalSteps = after.all.filter((row) => !row.call);

  function choose(list, row) {
    const other = list === before ? after : before;
    const final = after.all.find(({ id }) => id === row.id);
    choice = { list, row };
    linked = new Set([row.id, ...stepOf(row.id).members]);
    if (final?.call && !byId("members").checked) linked.add(final.call.id);
    [list.chosen, other.chosen] = [row.call && !byId("members").checked ? row.call : row, null];
    list.reveal(list.rows.indexOf(list.chosen), true);
    other.reveal(other.rows.findIndex(({ id }) => linked.has(id)));
    showDetails(row, final, !list.rows.includes(list.chosen));
  }

  /** A reason, in which each step's number leads to that step. */
  function linkedReason(reason, block) {
    return withShortGroupings(reason).split(/(?<=\()(step \d+)(?=\))/).map((text, place) => {
      const row = place % 2 && finalSteps.find((each) => each.block === block && `step ${each.index}` === text);
      return row ? element("button", { className: "link", onclick: () => jumpTo(row) }, text) : text;
    });
  }

  function showDetails(row, final, isHidden) {
    const step = stepOf(row.id);
    const reason = texts[reasons[(final?.call ?? row).id]];
    const facts = {
      Collective:
        step.grouping &&
        [
          step.reduction,
          `grouping ${step.grouping}`,
          byteSize(step.bytes),
          step.reordered && "balanced reorder",
          final?.call ? `merged into step ${final.index}` : counted(step.calls, "MPI call"),
          step.members.length && counted(step.members.length, "member"),
        ].filter(Boolean).join(" · "),
      "Each replica's group": step.table,
      Runs: step.times !== 1 && `up to ${counted(step.times, "time")}`,
      Reads: some(step.inputs.map(typed), MOST_NAMED),
      Writes: some(step.outputs.map(typed), MOST_NAMED),
      "Why apart": reason && linkedReason(reason, row.block),
    };
    const listed = Object.entries(facts).filter(([, text]) => text);
    const heading = element("h3", {}, final && !final.call ? `Step ${final.index}: ` : "", step.label);
    if (isHidden) heading.append(" ", element("b", { className: "badge" }, "hidden by the filter"));
    byId("step").replaceChildren(
      element("header", {}, heading, element("code", { className: "muted" }, step.source)),
      element("dl", {}, ...listed.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, ...[text].flat())])),
    );
  }

  const plain = (text) => text.toLowerCase().replaceAll("-", "_");
  const searchable = [];
  function textOf(id) {
    if (!searchable[id]) {
      const { label, reduction, grouping, source, inputs, outputs } = stepOf(id);
      const names = [...inputs, ...outputs].map(nameOf);
      // An op is found however it is spelt: all-reduce, all_reduce or AllReduce.
      const spellings = [label, label.replace(/(?<=[a-z])(?=[A-Z])/g, "_"), label.replace(/[-_]/g, "")];
      searchable[id] = plain([...spellings, reduction, grouping, source, ...names].join(" "));
    }
    return searchable[id];
  }

  function applyFilter() {
    const words = plain(byId("filter").value).split(/\s+/).filter(Boolean);
    const onlyCollectives = byId("collectives").checked;
    const withMembers = byId("members").checked;
    const matches = ({ id }) =>
      (!onlyCollectives || traits[steps[id][0]].grouping !== null) && words.every((word) => textOf(id).includes(word));
    const counts = [before, after].map((list) => {
      const found = new Set(list.all.filter(matches).flatMap((row) => [row.call ?? row, ...(withMembers ? [row] : [])]));
      const hasBlocks = list.all.some((row) => row.block !== 1);
      const rows = [];
      for (const row of found) {
        if (hasBlocks && row.block !== rows.at(-1)?.block) rows.push({ title: BLOCKS[row.block] });
        rows.push(row);
      }
      list.setRows(rows.length ? rows : [{ title: "No steps to show" }]);
      return number([...found].filter((row) => !row.call).length);
    });
    byId("matches").textContent = words.length || onlyCollectives ? `${counts[0]} before, ${counts[1]} after` : "";
    if (choice) select(choice.list, choice.row);
  }

  function select(list, row) {
    list.reveal(list.rows.indexOf(row));
    choose(list, row);
  }

  /** Choose a final step, and bring it on screen with as much as fits of its list and its details. */
  function jumpTo(row) {
    if (!after.rows.includes(row)) {
      [byId("filter").value, byId("collectives").checked] = ["", false];
      applyFilter();
    }
    select(after, row);
    byId("schedule").scrollIntoView();
    byId("step").scrollIntoView({ block: "nearest" });
    after.bringOnScreen();
    after.box.focus({ preventScroll: true });
  }

  byId("filter").oninput = byId("collectives").onchange = byId("members").onchange = applyFilter;
  const widest = String(greatest(data.schedule.before.map((ids) => ids.length))).length;
  byId("schedule").style.setProperty("--number-width", `${widest + 0.5}ch`);
  keepDrawn(() => after.rowHeight === after.styledRowHeight || applyFilter());
  const opening = after.all.find((row) => row.call)?.call ?? finalSteps[0];
  if (opening) select(after, opening);
  byId("step").hidden = !opening;

  return {
    /** Words for the step at a position of the final schedule, counted over all three blocks. */
    describe(position) {
      const row = finalSteps[position];
      if (!row) return "No steps";
      const { label, source } = stepOf(row.id);
      return `Step ${row.index}${row.block === 1 ? "" : ` ${BLOCKS[row.block].toLowerCase()}`}: ${label} (${source})`;
    },
    callsMpi: (position) => steps[finalSteps[position]?.id]?.[5] > 0,
    numberAt: (position) => finalSteps[position]?.index ?? 0,
    show: (position) => finalSteps[position] && jumpTo(finalSteps[position]),
  };
})();
