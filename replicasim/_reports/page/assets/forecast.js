// The predicted timeline: a row for each role's compute, and under it one for each grouping.
"use strict";

if (data.forecast) {
  const { seconds, ticks, roles, busiest, notes } = data.forecast;
  const canvas = byId("predicted");
  const [AXIS, FIELDS, NARROWEST] = [24, 5, 200];
  // With more roles than this, only the chosen one shows its collectives.
  const opensAll = roles.length <= 4;
  let [from, to, chosen] = [0, ticks, busiest];
  let [rows, left, width, picture, pressed, spelledOut] = [[], 0, 0, null, null, false];
  const label = (name) => (spelledOut ? name : name.split(" (")[0]);

  function duration(length, step = length / 100) {
    const [value, gap] = [length, step].map((each) => (each / ticks) * seconds);
    const [unit, size] = value >= 1 ? ["s", 1] : value >= 1e-3 ? ["ms", 1e-3] : ["µs", 1e-6];
    return value ? `${(value / size).toFixed(clamp(Math.ceil(-Math.log10(gap / size) - 1e-9), 0, 9))} ${unit}` : "0";
  }

  const xOf = (time) => left + ((time - from) / (to - from)) * width;
  const timeAt = (x) => from + (clamp(x - left, 0, width) / width) * (to - from);
  const spanAt = (spans, time) => FIELDS * lastWhere(spans.length / FIELDS, (index) => spans[FIELDS * index] <= time);

  function layOut() {
    const thick = roles.length > 32 ? 7 : roles.length > 8 ? 13 : 22;
    const tall = roles.length > 1 ? 22 : 36;
    let y = AXIS;
    rows = roles.flatMap(({ compute, streams }, role) => {
      const open = opensAll || role === chosen;
      const name = roles.length > 1 ? `role ${role}` : "compute";
      const own = [{ role, name, spans: compute, height: open ? tall : thick, isCompute: true, open }];
      if (open) own.push(...streams.map(([name, spans]) => ({ role, name, spans, height: tall / 2 })));
      for (const row of own) [row.y, y] = [y, y + row.height + (thick > 7 || open ? 2 : 1)];
      y += open ? 8 : 0;
      return own;
    });
    return y;
  }

  /** For each column of pixels, the shares of its time that were busy, and that were exposed. */
  function shares(spans, columns) {
    const [busy, exposed] = [new Float32Array(columns), new Float32Array(columns)];
    const scale = columns / (to - from);
    for (let at = spanAt(spans, from); spans[at] < to; at += FIELDS) {
      const [start, end] = [(spans[at] - from) * scale, (spans[at] + spans[at + 1] - from) * scale];
      for (let x = Math.max(0, Math.floor(start)); end > start && x < Math.min(end, columns); x++) {
        const part = (Math.min(end, x + 1) - Math.max(start, x)) / spans[at + 1];
        busy[x] += part * spans[at + 2];
        exposed[x] += part * spans[at + 3];
      }
    }
    return [busy, exposed];
  }

  function drawRow(context, { role, name, spans, y, height, isCompute, open }, colours) {
    Object.assign(context, { fillStyle: colours.empty }).fillRect(left, y, width, height);
    const columns = Math.round(width * devicePixelRatio);
    const [busy, exposed] = shares(spans, columns);
    const pixel = width / columns;
    for (const x of range(columns)) {
      const [low, high] = [height * Math.min(1, busy[x]), height * Math.min(1, exposed[x])];
      context.fillStyle = isCompute ? colours.compute : colours.collective;
      context.fillRect(left + x * pixel, y + height - low, pixel, low);
      if (high) Object.assign(context, { fillStyle: colours.exposed }).fillRect(left + x * pixel, y + height - low - high, pixel, high);
    }
    context.fillStyle = colours.muted;
    for (const [start, end] of roles[role].repeats) {
      for (let x = Math.max(left, xOf(start)); x < Math.min(left + width, xOf(end)); x += 5) context.fillRect(x, y + height / 2 - 1, 2, 2);
    }
    if (height > 7 || role % 4 === 0) {
      Object.assign(context, { textAlign: "right", fillStyle: open ? colours.text : colours.muted });
      context.font = `${open ? 600 : 400} 11px system-ui, sans-serif`;
      context.fillText(label(name), left - 8, y + height / 2 + 0.5, left - 10);
    }
  }

  function draw() {
    const room = roomFor(canvas);
    spelledOut = room > 900;
    const labels = roles.flatMap(({ streams }) => streams.map(([name]) => label(name).length));
    left = clamp(6.2 * greatest(labels) + 12, 68, room / 4);
    width = room - left;
    const height = layOut();
    const context = surface(canvas, room, height);
    const names = ["empty", "compute", "exposed", "collective", "muted", "text", "line"];
    const colours = Object.fromEntries(names.map((name) => [name, themed(name)]));
    const rough = (((to - from) / ticks) * (seconds || 1) * 90) / width;
    const round = [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
    const gap = (round / (seconds || 1)) * ticks;
    for (let count = Math.ceil(from / gap); count * gap <= to; count++) {
      const x = Math.round(xOf(count * gap));
      Object.assign(context, { fillStyle: colours.line }).fillRect(x, 16, 1, height - 22);
      Object.assign(context, { fillStyle: colours.muted, textAlign: x > room - 30 ? "right" : "center" });
      context.fillText(duration(count * gap, gap), x, 8);
    }
    for (const row of rows) drawRow(context, row, colours);
    picture = context.getImageData(0, 0, canvas.width, canvas.height);
    byId("predicted-out").disabled = byId("predicted-whole").disabled = to - from >= ticks;
    byId("predicted-in").disabled = to - from <= NARROWEST;
  }

  function show(middle, length) {
    length = clamp(length, NARROWEST, ticks);
    from = clamp(middle - length / 2, 0, ticks - length);
    to = from + length;
    tooltip.hide();
    draw();
  }

  const zoom = (factor) => show((from + to) / 2, (to - from) * factor);
  const rowAt = (y) => rows[lastWhere(rows.length, (index) => rows[index].y <= y)];

  function describe({ role, name, spans, isCompute }, time) {
    const at = spanAt(spans, time);
    const [start, length, , , note] = spans.slice(at, at + FIELDS);
    const who = roles.length > 1 ? `role ${role} (${roles[role].replicas})` : roles[role].replicas;
    if (!(start <= time && time <= start + length)) return [isCompute ? "idle" : `nothing on ${name}`, who];
    const [title, ...facts] = notes[note];
    return [title, `${duration(length)}, from ${duration(start)}`, ...facts, who];
  }

  canvas.onpointerdown = ({ offsetX, pointerId }) => {
    pressed = offsetX;
    canvas.setPointerCapture(pointerId);
  };
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const context = canvas.getContext("2d");
    const [a, b] = [pressed ?? offsetX, offsetX].map((x) => xOf(timeAt(x)));
    context.putImageData(picture, 0, 0);
    Object.assign(context, { fillStyle: themed("text"), globalAlpha: a === b ? 1 : 0.2 });
    context.fillRect(a, AXIS, b - a || 1, canvas.clientHeight);
    context.globalAlpha = 1;
    const lines = a === b ? describe(rowAt(offsetY), timeAt(b)) : [duration(Math.abs(timeAt(b) - timeAt(a)))];
    tooltip.show(canvas, offsetX, offsetY, lines);
  };
  canvas.onpointerup = ({ offsetX, offsetY }) => {
    const [a, b] = [pressed ?? offsetX, offsetX];
    pressed = null;
    if (Math.abs(b - a) > 4) return show((timeAt(a) + timeAt(b)) / 2, Math.abs(timeAt(b) - timeAt(a)));
    chosen = rowAt(offsetY).role;
    draw();
  };
  canvas.onpointerleave = canvas.onpointercancel = () => {
    pressed = null;
    canvas.getContext("2d").putImageData(picture, 0, 0);
    tooltip.hide();
  };
  canvas.onkeydown = (event) => {
    const pan = (side) => show((from + to) / 2 + (side * (to - from)) / 4, to - from);
    const choose = (side) => {
      chosen = clamp(chosen + side, 0, roles.length - 1);
      draw();
    };
    const actions = { ArrowLeft: [pan, -1], ArrowRight: [pan, 1], ArrowUp: [choose, -1], ArrowDown: [choose, 1], "+": [zoom, 0.5], "-": [zoom, 2] };
    const [act, amount] = actions[event.key] ?? [];
    if (!act || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    act(amount);
  };
  byId("predicted-in").onclick = () => zoom(0.5);
  byId("predicted-out").onclick = () => zoom(2);
  byId("predicted-whole").onclick = () => show(0, ticks);
  keepDrawn(draw);
}
