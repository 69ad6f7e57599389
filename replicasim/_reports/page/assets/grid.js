// A canvas of coloured cells, which the pointer and the arrow keys can both read.
"use strict";

class CellGrid {
  /** `describe(cell)` gives a tooltip's lines. `onPoint` hears of each cell pointed at, or null. */
  constructor(canvas, { describe, onPoint = () => {}, onChoose = () => {} }) {
    Object.assign(this, { canvas, describe, onPoint, cursor: null });
    Object.assign(canvas, { tabIndex: 0, role: "application" });
    canvas.onpointermove = canvas.onpointerdown = (event) => this.point(this.cellAt(event));
    canvas.onpointerleave = (event) => event.pointerType === "touch" || this.point(null);
    canvas.onblur = () => this.point(null);
    canvas.onfocus = () => this.point(this.cursor ?? 0);
    canvas.onclick = () => this.cursor === null || onChoose(this.cursor);
    canvas.onkeydown = (event) => {
      const { columns, count } = this.shape;
      const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
      const cursor = this.cursor ?? 0;
      const next = { Home: 0, End: count - 1 }[event.key] ?? cursor + moves[event.key];
      if (event.key === "Enter") onChoose(cursor);
      if (Number.isNaN(next)) return;
      event.preventDefault();
      if (next >= 0 && next < count) this.point(next);
    };
  }

  /** `shape` has `count`, `columns`, and a cell's `width`, `height` and `gap` in whole pixels. */
  draw(shape, colourOf, decorate = () => {}) {
    const { count, columns, width, height, gap } = (this.shape = shape);
    this.context = surface(this.canvas, columns * width, Math.max(1, Math.ceil(count / columns)) * height);
    for (let cell = 0; cell < count; cell++) {
      const [x, y] = this.corner(cell);
      this.context.fillStyle = colourOf(cell);
      this.context.fillRect(x, y, width - gap, height - gap);
      decorate(this.context, cell, x, y);
    }
    this.picture = this.context.getImageData(0, 0, this.canvas.width, this.canvas.height);
  }

  corner(cell) {
    const { columns, width, height } = this.shape;
    return [(cell % columns) * width, Math.floor(cell / columns) * height];
  }

  cellAt({ offsetX, offsetY }) {
    const { columns, width, height } = this.shape;
    const column = clamp(Math.floor(offsetX / width), 0, columns - 1);
    return Math.max(0, Math.floor(offsetY / height)) * columns + column;
  }

  point(cell) {
    const { count, width, height, gap } = this.shape;
    this.cursor = cell !== null && cell < count ? cell : null;
    this.onPoint(this.cursor);
    this.context.putImageData(this.picture, 0, 0);
    if (this.cursor === null) return tooltip.hide();
    const [x, y] = this.corner(cell);
    for (const [strokeStyle, lineWidth] of [["#fff", 4], ["#000", 2]]) {
      Object.assign(this.context, { strokeStyle, lineWidth }).strokeRect(x, y, width - gap, height - gap);
    }
    tooltip.show(this.canvas, x + width / 2, y + height / 2, this.describe(cell));
  }
}

/** Square cells for `count` things in `columns` columns, as large as there is room for. */
function squares(canvas, count, columns, largest) {
  const side = clamp(Math.floor(roomFor(canvas) / columns), 1, largest);
  return { count, columns, width: side, height: side, gap: side > 20 ? 2 : side > 3 ? 1 : 0 };
}

const powerOfTwoAbove = (value) => 2 ** Math.ceil(Math.log2(Math.max(1, value)));
