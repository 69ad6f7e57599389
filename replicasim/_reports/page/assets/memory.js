// One IPU's memory: the peak on each tile, and the level at each step.
"use strict";

{
  const { tiles, capacity, ipus } = data;
  const peaks = ipus.map((ipu) => greatest(ipu.peaks));
  const ofCapacity = (bytes) => `${byteSize(bytes)}, ${percent(bytes / capacity)} of capacity`;
  const scales = [...document.getElementsByName("scale")];
  const current = () => ipus[byId("ipu").selectedIndex];
  const currentPeak = () => peaks[byId("ipu").selectedIndex];
  const fullScale = () => (scales[0].checked ? capacity : currentPeak() || 1);

  const heat = new CellGrid(byId("heat"), {
    describe: (tile) => [`Tile ${tile}`, `Peak ${ofCapacity(current().peaks[tile])}`],
  });

  function drawHeat() {
    const ipu = current();
    const stops = ["cold", "warm", "hot"].map(themed);
    const [colourAt, over, panel] = [ramp(stops), themed("bad"), themed("panel")];
    const [top, overfull] = [fullScale(), ipu.peaks.filter((bytes) => bytes > capacity).length];
    const spread = roomFor(heat.canvas) > 500 ? 2 : 0.5;
    const shape = squares(heat.canvas, tiles, Math.min(tiles, powerOfTwoAbove(Math.sqrt(spread * tiles))), 44);
    heat.draw(
      { ...shape, marked: ipu.fullestTile },
      (tile) => (ipu.peaks[tile] > capacity ? over : colourAt(ipu.peaks[tile] / top)),
      (context, tile, x, y) => {
        if (ipu.peaks[tile] <= capacity) return;
        context.fillStyle = panel;
        context.fillText("×", x + (shape.width - shape.gap) / 2, y + shape.height / 2);
      },
    );
    byId("heat-legend").replaceChildren(
      legendRamp(stops, "0", top === capacity ? `${byteSize(top)}, the capacity` : ofCapacity(top)),
      ringKey(`tile ${ipu.fullestTile}, the fullest`),
      overfull ? legendKey(over, "× over capacity") : "",
      element("span", {}, `Tile 0 is top left, with ${shape.columns} in a row`),
    );
    byId("fit").className = overfull ? "bad" : "good";
    byId("fit").textContent = overfull ? `Does not fit on ${counted(overfull, "tile")}` : "Fits";
  }

  function listLive() {
    const { live, otherLive: [others, bytes], fullestTile, peakStep } = current();
    byId("live-title").textContent = `On tile ${fullestTile}, the fullest, at its peak`;
    byId("peak-step").textContent = schedule.describe(peakStep);
    const rows = others ? [...live, [counted(others, "other tensor"), bytes]] : live;
    byId("live").replaceChildren(
      ...rows.map(([name, size]) => element("tr", {}, element("td", {}, name), element("td", {}, byteSize(size)))),
    );
  }

  const timeline = byId("timeline");
  const PLOT = { left: 66, top: 26, height: 170, bottom: 36 };
  // How many pixels a pointer may miss a narrow spike by.
  const REACH = 4;
  const plotWidth = () => Math.floor(roomFor(timeline)) - PLOT.left;
  const xOf = (position, width) => PLOT.left + (position / current().steps) * width;
  let cursor = null;
  let picture;

  /** For each pixel column, the most in use during any of its steps, so that no spike is lost. */
  function columnsOf({ changes, steps }, width) {
    const columns = range(width).map(() => ({ fullest: 0, mean: 0 }));
    changes.forEach(([position, fullest, total], index) => {
      const end = changes[index + 1]?.[0] ?? steps;
      for (const column of columns.slice((position * width) / steps, Math.ceil((end * width) / steps))) {
        column.fullest = Math.max(column.fullest, fullest);
        column.mean = Math.max(column.mean, total / tiles);
      }
    });
    return columns;
  }

  function drawTimeline() {
    const [ipu, width, floor] = [current(), plotWidth(), PLOT.top + PLOT.height];
    const context = surface(timeline, PLOT.left + width, floor + PLOT.bottom);
    const most = Math.max(fullScale(), currentPeak(), 4);
    const tick = powerOfTwoAbove(most / 6);
    const top = Math.ceil(most / tick) * tick;
    const yOf = (bytes) => floor - (bytes / top) * PLOT.height;
    const [muted, line] = [themed("muted"), themed("line")];
    const columns = columnsOf(ipu, width);

    function trace(levels, colour, dashes) {
      const path = new Path2D();
      levels.forEach((bytes, x) => path.lineTo(PLOT.left + x, yOf(bytes)));
      Object.assign(context, { strokeStyle: themed(colour), lineWidth: 2, lineJoin: "round" }).setLineDash(dashes);
      context.stroke(path);
    }

    context.fillStyle = themed("tint");
    columns.forEach(({ fullest }, x) => context.fillRect(PLOT.left + x, yOf(fullest), 1, floor - yOf(fullest)));
    context.textAlign = "right";
    for (let bytes = 0; bytes <= top; bytes += tick) {
      Object.assign(context, { fillStyle: line }).fillRect(PLOT.left, Math.round(yOf(bytes)), width, 1);
      Object.assign(context, { fillStyle: muted }).fillText(byteSize(bytes), PLOT.left - 8, yOf(bytes));
    }
    context.fillText("step", PLOT.left - 8, floor + 26);
    context.fillText("MPI", PLOT.left - 8, floor + 12);
    context.textAlign = "left";
    const rough = Math.max(1, (ipu.steps * 90) / width);
    const gap = [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
    for (let position = 0; xOf(position, width) < PLOT.left + width - 40; position += gap) {
      context.fillText(number(schedule.numberAt(position)), xOf(position, width), floor + 26);
    }
    context.fillStyle = themed("accent");
    for (const position of range(ipu.steps).filter(schedule.callsMpi)) {
      context.fillRect(xOf(position, width), floor + 9, Math.max(2, width / ipu.steps - 1), 5);
    }
    trace(columns.map(({ fullest }) => fullest), "accent", []);
    trace(columns.map(({ mean }) => mean), "amber", [2, 3]);
    byId("capacity-key").hidden = capacity > top;
    if (capacity <= top) trace(columns.map(() => capacity), "bad", [7, 4]);
    const [x, y] = [xOf(ipu.peakStep + 0.5, width), yOf(currentPeak())];
    ring(context, x, y, 5);
    const label = `peak, step ${schedule.numberAt(ipu.peakStep)}`;
    const half = context.measureText(label).width / 2;
    Object.assign(context, { fillStyle: themed("text"), textAlign: "center" });
    context.fillText(label, clamp(x, PLOT.left + half, PLOT.left + width - half), y - 16);
    picture = context.getImageData(0, 0, timeline.width, timeline.height);
  }

  const changeAt = (changes, position) => lastWhere(changes.length, (index) => changes[index][0] <= position);

  /** The step under the pointer. Where steps are too narrow to aim at, the highest within reach. */
  function stepAt(x) {
    const { steps, changes, peakStep } = current();
    const under = (pixel) => clamp(Math.floor(((pixel - PLOT.left) / plotWidth()) * steps), 0, steps - 1);
    if (plotWidth() / steps >= REACH) return under(x);
    const [first, last] = [under(x - REACH), under(x + REACH)];
    if (first <= peakStep && peakStep <= last) return peakStep;
    let best = changeAt(changes, under(x));
    for (let index = changeAt(changes, first); changes[index]?.[0] <= last; index++) {
      if ((changes[index][1] - changes[best][1] || changes[index][2] - changes[best][2]) > 0) best = index;
    }
    return clamp(under(x), changes[best][0], (changes[best + 1]?.[0] ?? steps) - 1);
  }

  function point(position) {
    const { steps, changes } = current();
    const context = timeline.getContext("2d");
    context.putImageData(picture, 0, 0);
    cursor = position === null ? null : clamp(position, 0, steps - 1);
    if (cursor === null) return tooltip.hide();
    const x = xOf(cursor + 0.5, plotWidth());
    const [, fullest, total] = changes[changeAt(changes, cursor)];
    Object.assign(context, { fillStyle: themed("text") }).fillRect(x, PLOT.top, 1, PLOT.height);
    const lines = [schedule.describe(cursor), `Fullest tile: ${ofCapacity(fullest)}`, `All tiles: ${byteSize(total)}`];
    tooltip.show(timeline, x, PLOT.top, lines);
  }

  timeline.onpointermove = timeline.onpointerdown = ({ offsetX }) => point(stepAt(offsetX));
  timeline.onpointerleave = timeline.onblur = () => point(null);
  timeline.onfocus = () => point(cursor ?? current().peakStep);
  timeline.onclick = ({ offsetX }) => {
    timeline.onpointermove({ offsetX });
    schedule.show(cursor);
  };
  timeline.onkeydown = (event) => {
    const { steps, peakStep } = current();
    const page = Math.ceil(steps / 20);
    const move = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -steps, End: steps }[event.key];
    if (event.key === "Enter") schedule.show(cursor ?? peakStep);
    if (!move) return;
    event.preventDefault();
    point((cursor ?? peakStep) + move);
  };

  function draw() {
    listLive();
    drawHeat();
    drawTimeline();
  }

  byId("ipu").append(...ipus.map(({ ipu }, index) => new Option(`IPU ${ipu} · ${percent(peaks[index] / capacity)}`)));
  byId("ipu").selectedIndex = peaks.indexOf(greatest(peaks));
  // Against capacity, a small program would be one flat colour.
  scales[greatest(peaks) < capacity / 10 ? 1 : 0].checked = true;
  byId("peak-step").onclick = () => schedule.show(current().peakStep);
  for (const control of [byId("ipu"), ...scales]) control.onchange = draw;
  keepDrawn(draw);
}
