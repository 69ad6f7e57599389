// The two schedules, side by side. Choosing a step marks what it is, or was, in the other.
"use strict";

const schedule = (() => {
  const { steps, traits, tensors, texts, reasons } = data.schedule;
  const BLOCKS = ["When weights are written", "In each run", "When weights are read"];
  const MOST_NAMED = 6;

  function stepOf(id) {
    const [kind, source, bytes, inputs, outputs, calls = 0, members = []] = steps[id];
    const { op, reduction, count, branch, grouping, reordered, depth, times } = traits[kind];
    const label = [branch && `${branch}:`, op, count !== null && `× ${number(count)}`].filter(Boolean).join(" ");
    return {
      label, reduction, reordered, depth, times, bytes, inputs, outputs, calls, members,
      source: texts[source],
      grouping: texts[grouping]?.replace(/^(.{48}).+/, "$1…"),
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

  function render(row, side) {
    const step = stepOf(row.id);
    const apart = side === "after" && !row.call && row.id in reasons;
    const op = element("span", {}, row.call ? "└ " : "");
    if (apart) op.append(element("b", { className: "apart" }, "≠ "));
    op.append(step.label);
    if (!row.call) op.append(" ", element("small", {}, [step.reduction, step.grouping].filter(Boolean).join(" · ")));
    op.style.paddingLeft = `${12 * Math.min(step.depth, 8)}px`;
    const named = step.outputs.length ? step.outputs : step.inputs;
    const result = step.members.length ? counted(step.members.length, "member") : some(named.map(nameOf), 3);
    const cells = [result, named.length ? byteSize(step.bytes) : ""];
    // A long file name gives way, and the line number stays.
    const [file, line] = step.source.split(/(?=:\d+$)/);
    const made = element(
      "div",
      { className: "row", title: [op.textContent, ...cells, step.source].join("\n") },
      element("span", {}, row.call ? "" : row.index),
      op,
      ...cells.map((text) => element("span", {}, text)),
      element("span", { className: "source" }, element("span", {}, file), line),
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
    linked = new Set([row.id, ...stepOf(row.id).members]);
    if (final?.call && !byId("members").checked) linked.add(final.call.id);
    [list.chosen, other.chosen] = [row, null];
    list.draw();
    other.reveal(other.rows.findIndex(({ id }) => linked.has(id)));
    showDetails(row, final);
  }

  function showDetails(row, final) {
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
      Runs: step.times !== 1 && `up to ${counted(step.times, "time")}`,
      Reads: some(step.inputs.map(typed), MOST_NAMED),
      Writes: some(step.outputs.map(typed), MOST_NAMED),
      "Why apart": reason,
    };
    const listed = Object.entries(facts).filter(([, text]) => text);
    byId("step").replaceChildren(
      element("header", {}, element("h3", {}, step.label), element("code", { className: "muted" }, step.source)),
      element("dl", {}, ...listed.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)])),
    );
  }

  const searchable = [];
  function textOf(id) {
    if (!searchable[id]) {
      const { label, reduction, grouping, source, inputs, outputs } = stepOf(id);
      const names = [...inputs, ...outputs].map(nameOf);
      searchable[id] = [label, reduction, grouping, source, ...names].join(" ").toLowerCase();
    }
    return searchable[id];
  }

  function applyFilter() {
    const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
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
  }

  function select(row) {
    after.reveal(after.rows.indexOf(row));
    choose(after, row);
  }

  byId("filter").oninput = byId("collectives").onchange = byId("members").onchange = applyFilter;
  const widest = String(greatest(data.schedule.before.map((ids) => ids.length))).length;
  byId("schedule").style.setProperty("--number-width", `${widest + 0.5}ch`);
  applyFilter();
  const opening = after.all.find((row) => row.call)?.call ?? finalSteps[0];
  if (opening) select(opening);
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
    show(position) {
      if (!finalSteps[position]) return;
      [byId("filter").value, byId("collectives").checked] = ["", false];
      applyFilter();
      select(finalSteps[position]);
      byId("schedule").scrollIntoView();
      byId("after").focus({ preventScroll: true });
    },
  };
})();
