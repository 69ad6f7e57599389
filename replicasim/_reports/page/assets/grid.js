// A canvas of coloured cells, which the pointer and the arrow keys can both read.
"use strict";

class CellGrid {
  /**
   * `describe(cell)` gives a tooltip's lines. `onPoint` hears of each cell pointed at, or null.
   * `beside(cell, down, right)` gives the cell that an arrow key leads to.
   */
  constructor(canvas, { describe, onPoint = () => {}, onChoose = () => {}, beside }) {
    Object.assign(this, { canvas, describe, onPoint, cursor: null, marked: null });
    Object.assign(canvas, { tabIndex: 0, role: "application" });
    beside ??= (cell, down, right) => cell + down * this.shape.columns + right;
    const start = () => this.cursor ?? this.marked ?? 0;
    canvas.onpointermove = canvas.onpointerdown = (event) => this.point(this.cellAt(event));
    canvas.onpointerleave = (event) => event.pointerType === "touch" || this.point(null);
    canvas.onblur = () => this.point(null);
    canvas.onfocus = () => this.point(start());
    canvas.onclick = () => this.cursor === null || onChoose(this.cursor);
    canvas.onkeydown = (event) => {
      if (!this.shape.count) return;
      if (event.key === "Enter") return onChoose(start());
      const arrow = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
      const next = arrow ? beside(start(), ...arrow) : { Home: 0, End: this.shape.count - 1 }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      if (next >= 0 && next < this.shape.count) this.point(next);
    };
  }

  /** `shape` has `count`, `columns`, a cell's `width`, `height` and `gap` in whole pixels, and maybe a cell `marked`. */
  draw(shape, colourOf, decorate = () => {}) {
    const { count, columns, width, height, gap, marked = null } = (this.shape = shape);
    this.marked = marked;
    this.context = surface(this.canvas, columns * width, Math.max(1, Math.ceil(count / columns)) * height);
    for (let cell = 0; cell < count; cell++) {
      const [x, y] = this.corner(cell);
      this.context.fillStyle = colourOf(cell);
      this.context.fillRect(x, y, width - gap, height - gap);
      decorate(this.context, cell, x, y);
    }
    if (marked !== null) {
      const [x, y] = this.corner(marked);
      ring(this.context, x + (width - gap) / 2, y + (height - gap) / 2, clamp(Math.min(width, height) / 2 + 3, 8, 16));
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
