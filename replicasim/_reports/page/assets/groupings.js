// A grid of the replicas for each grouping.
"use strict";

function groupingCard({ text, stride, size, assignment, collectives, variables }) {
  const { replicas } = data;
  const groups = replicas / size;
  const groupOf = (replica) =>
    assignment?.[replica] ?? Math.floor(replica / (stride * size)) * stride + (replica % stride);
  // No two groups share a colour, so those past the palette have none until they are picked.
  const coloured = groups > CATEGORIES.length ? CATEGORIES.length - 1 : groups;
  const columns = Math.min(replicas, Math.max(8, powerOfTwoAbove(Math.sqrt(replicas))));

  const title = groups === 1 ? `All ${number(replicas)}` : `${counted(groups, "group")} of ${number(size)}`;
  const how = groups === 1 || size === 1 ? "" : assignment ? `, ${withShortGroupings(text)}` : `, stride ${number(stride)}`;
  const uses = [collectives && counted(collectives, "collective"), variables && counted(variables, "variable")];
  const canvas = element("canvas", { ariaLabel: `Replicas: ${title}${how}` });
  const keys = range(coloured).map((group) => legendKey(category(group), `group ${group}`));
  if (coloured < groups) keys.push(legendKey("var(--line)", counted(groups - coloured, "other group")));
  if (replicas > columns) keys.push(`${columns} replicas in a row`);
  const heading = element("h3", {}, title + how);
  const header = element("header", {}, heading, element("span", { className: "muted" }, uses.filter(Boolean).join(", ")));
  const legend = element("p", { className: "legend" }, ...keys);
  byId("grouping-cards").append(element("div", { className: "panel" }, header, canvas, legend));

  let picked = null;
  const grid = new CellGrid(canvas, {
    describe(replica) {
      const members = range(replicas).filter((other) => groupOf(other) === groupOf(replica));
      return [`Replica ${replica}`, `Group ${groupOf(replica)}: ${some(members, 8)}`];
    },
    onPoint(replica) {
      const group = replica === null ? null : groupOf(replica);
      if (group === picked) return;
      picked = group;
      draw();
    },
  });

  function draw() {
    const shape = squares(canvas, replicas, columns, 44);
    const [faded, muted] = [themed("line"), themed("muted")];
    const isShown = (replica) => (picked === null ? groupOf(replica) < coloured : groupOf(replica) === picked);
    grid.draw(
      shape,
      (replica) => (isShown(replica) ? category(groupOf(replica) % coloured) : faded),
      (context, replica, x, y) => {
        if (shape.width < 22) return;
        context.fillStyle = isShown(replica) ? "#111" : muted;
        context.fillText(replica, x + shape.width / 2 - 1, y + shape.height / 2);
      },
    );
  }
  return draw;
}

// All cards are placed before any is drawn, since each needs its final width.
data.groupings.drawn.map(groupingCard).forEach(keepDrawn);
