// Each compiled plan's step time against its peak memory, over the bounds of the others.
"use strict";

(() => {
  const canvas = byId("plans");
  const rows = [...document.querySelectorAll(".trial")];
  const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM, REACH] = [460, 64, 16, 12, 42, 16];
  const { points, bounds, room } = data;
  let [places, chosen] = [[], -1];

  /** From a little below the least of the values to a little above the greatest. */
  function span(values, margin) {
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const pad = Math.max(high - low, high / 10) * margin || 1;
    return [Math.max(0, low - pad), high + pad];
  }

  /** Round values inside a span, in a unit that suits it, each with its label. */
  function ticks([low, high], units, most) {
    const [unit, name] = units.findLast(([size]) => size <= high) ?? units[0];
    const rough = (high - low) / unit / most;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const first = Math.ceil(low / unit / step);
    const values = range(Math.floor(high / unit / step) - first + 1).map((index) => (first + index) * step);
    return values.map((value) => [value * unit, `${Number(value.toPrecision(6))} ${name}`]);
  }
  const SIZES = ["B", "KiB", "MiB", "GiB", "TiB"].map((name, power) => [1024 ** power, name]);
  const TIMES = [[1e-6, "us"], [1e-3, "ms"], [1, "s"]];

  const sizes = points.map((point) => point.bytes);
  // The device's limit is drawn unless it lies so far off that the plans would shrink to a dot.
  const showsRoom = room !== null && room < 3 * greatest(sizes);
  const across = span(showsRoom ? [...sizes, room] : sizes, bounds.length ? 0.3 : 0.1);
  const up = span(points.map((point) => point.seconds), bounds.length ? 0.5 : 0.1);

  function draw() {
    const width = roomFor(canvas);
    const context = surface(canvas, width, HEIGHT);
    const [right, bottom] = [width - RIGHT, HEIGHT - BOTTOM];
    const x = (bytes) => LEFT + ((bytes - across[0]) / (across[1] - across[0])) * (right - LEFT);
    const y = (seconds) => bottom - ((seconds - up[0]) / (up[1] - up[0])) * (bottom - TOP);
    const [line, muted, accent, bad, panel] = ["line", "muted", "accent", "bad", "panel"].map(themed);
    const paint = (fillStyle, more) => Object.assign(context, { fillStyle }, more);

    for (const [bytes, label] of ticks(across, SIZES, width / 110)) {
      paint(line).fillRect(x(bytes), TOP, 1, bottom - TOP);
      paint(muted).fillText(label, x(bytes), bottom + 12);
    }
    context.fillText("Peak memory of the fullest device", (LEFT + right) / 2, HEIGHT - 8);
    for (const [seconds, label] of ticks(up, TIMES, 8)) {
      paint(line).fillRect(LEFT, y(seconds), right - LEFT, 1);
      paint(muted, { textAlign: "right" }).fillText(label, LEFT - 8, y(seconds));
    }

    context.save();
    context.rect(LEFT, TOP, right - LEFT, bottom - TOP);
    context.clip();
    paint(muted, { globalAlpha: 0.3 });
    for (const [bytes, seconds] of bounds) context.fillRect(x(bytes) - 1, y(seconds) - 1, 2.5, 2.5);
    if (showsRoom) {
      paint(bad, { globalAlpha: 0.07 }).fillRect(x(room), TOP, right - x(room), bottom - TOP);
      paint(bad, { globalAlpha: 1 });
      for (let at = TOP; at < bottom; at += 10) context.fillRect(x(room) - 1, at, 2, 6);
    }
    context.restore();

    places = points.map((point) => [x(point.bytes), y(point.seconds)]);
    // The best are drawn last, so that nothing covers them.
    for (const index of range(points.length).reverse()) {
      const { fits, rank } = points[index];
      const isNumbered = rank !== null && rank < 10;
      const disc = new Path2D();
      disc.arc(...places[index], isNumbered ? 9 : 5, 0, 2 * Math.PI);
      paint(fits ? accent : panel, { strokeStyle: fits ? panel : bad, lineWidth: fits ? 1 : 2.5 });
      context.fill(disc);
      context.stroke(disc);
      if (isNumbered) paint(panel, { textAlign: "center" }).fillText(rank, places[index][0], places[index][1] + 0.5);
    }
    if (chosen >= 0) {
      const halo = new Path2D();
      halo.arc(...places[chosen], 13, 0, 2 * Math.PI);
      Object.assign(context, { strokeStyle: themed("mark"), lineWidth: 2.5 }).stroke(halo);
    }
  }

  function choose(index) {
    if (index === chosen) return;
    chosen = index;
    rows.forEach((row, place) => row.classList.toggle("linked", place === index));
    draw();
  }

  canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) => {
    const distances = places.map(([x, y]) => Math.hypot(x - offsetX, y - offsetY));
    const least = Math.min(...distances);
    choose(least <= REACH ? distances.indexOf(least) : -1);
    if (chosen < 0) tooltip.hide();
    else tooltip.show(canvas, offsetX, offsetY, points[chosen].lines);
  };
  canvas.onpointerleave = () => {
    tooltip.hide();
    choose(-1);
  };
  rows.forEach((row, index) => {
    row.onpointerenter = row.onfocus = () => choose(index);
    row.onpointerleave = row.onblur = () => choose(-1);
  });

  const key = (className, text) => element("span", {}, element("i", { className }), text);
  byId("plans-legend").append(
    key("key-fits", "Fits"),
    key("key-too-large", "Does not fit"),
    ...(bounds.length ? [key("key-bound", "Not compiled: takes at least this time and memory")] : []),
    ...(showsRoom ? [key("key-capacity", `Room for tensors, ${byteSize(room)}`)] : []),
  );
  if (points.length) keepDrawn(draw);
})();
