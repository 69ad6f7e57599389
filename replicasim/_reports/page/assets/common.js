// What every part of the page uses. Text enters the page only as text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const range = (length) => Array.from({ length }, (_, index) => index);
const greatest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const number = new Intl.NumberFormat("en").format;
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (part) => (part > 0 && part < 0.001 ? "<0.1%" : `${(100 * part).toFixed(1)}%`);
const some = (items, most) =>
  items.slice(0, most).join(", ") + (items.length > most ? ` and ${number(items.length - most)} more` : "");

function byteSize(size) {
  const power = clamp(Math.floor(Math.log2(size) / 10), 0, 4);
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** The last index below `length` that passes `test`, which passes up to some point; or else 0. */
function lastWhere(length, test) {
  let [low, high] = [0, length - 1];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (test(middle)) low = middle;
    else high = middle - 1;
  }
  return low;
}

// From the "light" scheme of Paul Tol: distinct for colour-blind readers, and dark text reads on it.
const CATEGORIES = ["#77aadd", "#ee8866", "#eedd88", "#44bb99", "#ffaabb", "#99ddff", "#aaaa00", "#bbbbbb"];
const category = (index) => CATEGORIES[index % CATEGORIES.length];

/** A colour of the style sheet, as the theme now has it. */
function themed(name) {
  const probe = document.body.appendChild(element("i"));
  probe.style.color = `var(--${name})`;
  const colour = getComputedStyle(probe).color;
  probe.remove();
  return colour;
}

/** A function from 0..1 to a colour, through evenly spaced `rgb()` stops. */
function ramp(stops) {
  const channels = stops.map((stop) => stop.match(/\d+/g).map(Number));
  return (part) => {
    const place = clamp(part, 0, 1) * (stops.length - 1);
    const low = Math.min(Math.floor(place), stops.length - 2);
    const mix = (value, channel) => Math.round(value + (channels[low + 1][channel] - value) * (place - low));
    return `rgb(${channels[low].map(mix)})`;
  };
}

function legendKey(colour, text) {
  const swatch = element("i");
  swatch.style.background = colour;
  return element("span", {}, swatch, text);
}

function legendRamp(stops, low, high) {
  const bar = element("i", { className: "ramp" });
  bar.style.background = `linear-gradient(to right, ${stops})`;
  return element("span", {}, low, bar, high);
}

/** Size a canvas in CSS pixels, sharp on any screen, and give its cleared context. */
function surface(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { font: "11px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
  return context;
}

/** Mark a point, in a way that shows on any colour. */
function ring(context, x, y, radius) {
  const path = new Path2D();
  path.arc(x, y, radius, 0, 2 * Math.PI);
  context.setLineDash([]);
  for (const [strokeStyle, lineWidth] of [["#fff", 5], [themed("mark"), 2.5]]) {
    Object.assign(context, { strokeStyle, lineWidth }).stroke(path);
  }
  context.fillStyle = context.strokeStyle;
  context.fillRect(x - radius / 4, y - radius / 4, radius / 2, radius / 2);
}

const ringKey = (text) => element("span", {}, element("i", { className: "key-ring" }), text);

/** The width that a canvas may take. A frame that is still closed has none, yet must be drawn. */
function roomFor(canvas) {
  const { paddingLeft, paddingRight } = getComputedStyle(canvas.parentElement);
  return Math.max(200, canvas.parentElement.clientWidth - parseFloat(paddingLeft) - parseFloat(paddingRight));
}

const tooltip = {
  /** Show lines of text beside a point of a canvas. */
  show(canvas, x, y, lines) {
    const box = byId("tooltip");
    box.replaceChildren(...lines.map((line) => element("div", {}, line)));
    box.hidden = false;
    const { left, top } = canvas.getBoundingClientRect();
    const fitsBelow = top + y + 18 + box.offsetHeight < innerHeight;
    box.style.left = `${clamp(left + x + 14, 4, document.body.clientWidth - box.offsetWidth - 4)}px`;
    box.style.top = `${top + y + (fitsBelow ? 18 : -18 - box.offsetHeight)}px`;
  },
  hide() {
    byId("tooltip").hidden = true;
  },
};
addEventListener("keydown", (event) => event.key === "Escape" && tooltip.hide());
addEventListener("wheel", tooltip.hide, { passive: true });

const drawings = [];
const redraw = () => drawings.forEach((draw) => draw());

/** Draw now, and again whenever the theme or the page's width changes. */
function keepDrawn(draw) {
  drawings.push(draw);
  draw();
}

let drawnWidth = document.body.clientWidth;
new ResizeObserver(() => {
  if (drawnWidth !== document.body.clientWidth) requestAnimationFrame(redraw);
  drawnWidth = document.body.clientWidth;
}).observe(document.body);
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
byId("theme").onchange = ({ target }) => {
  document.documentElement.style.colorScheme = target.value;
  redraw();
};
