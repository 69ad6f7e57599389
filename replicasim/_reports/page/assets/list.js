// A list of any length that makes elements only for the rows in view.
"use strict";

const ROW_HEIGHT = 26;
// Browsers cap an element's height, so a longer list scrolls by more than a pixel a pixel.
const TALLEST = 8e6;

class VirtualList {
  /** `render(row)` makes a row's element. Rows with a `title` cannot be chosen. */
  constructor(box, render, onChoose) {
    Object.assign(this, { box, render, onChoose, rows: [], chosen: null });
    this.shown = element("div");
    this.pane = element("div", {}, this.shown);
    this.spacer = box.appendChild(element("div", {}, this.pane));
    box.onscroll = () => this.draw();
    box.onkeydown = (event) => this.press(event);
  }

  setRows(rows) {
    this.rows = rows;
    this.spacer.style.height = `${Math.min(TALLEST, rows.length * ROW_HEIGHT)}px`;
    this.box.scrollTop = 0;
    this.draw();
  }

  /** Pixels of rows for each pixel scrolled. */
  get gearing() {
    const [full, view] = [this.rows.length * ROW_HEIGHT, this.box.clientHeight];
    return full > TALLEST ? (full - view) / (TALLEST - view) : 1;
  }

  draw() {
    const top = this.box.scrollTop * this.gearing;
    const first = Math.floor(top / ROW_HEIGHT);
    const inView = this.rows.slice(first, first + Math.ceil(this.box.clientHeight / ROW_HEIGHT) + 1);
    this.box.removeAttribute("aria-activedescendant");
    const made = inView.map((row, offset) => {
      if (row.title) return element("div", { className: "row title" }, row.title);
      const item = Object.assign(this.render(row), {
        id: `${this.box.id}-${first + offset}`,
        role: "option",
        ariaSelected: row === this.chosen,
        ariaPosInSet: first + offset + 1,
        ariaSetSize: this.rows.length,
        onclick: () => this.onChoose(row),
      });
      if (row === this.chosen) this.box.setAttribute("aria-activedescendant", item.id);
      return item;
    });
    this.shown.replaceChildren(...made);
    this.shown.style.translate = `0 ${first * ROW_HEIGHT - top}px`;
  }

  /** Scroll a row into view: only just, or else to near the top if it is out of view. */
  reveal(index, onlyJust = false) {
    const [top, y] = [this.box.scrollTop * this.gearing, index * ROW_HEIGHT];
    const nearest = clamp(top, y + ROW_HEIGHT - this.box.clientHeight, y);
    if (index >= 0 && nearest !== top) {
      this.box.scrollTop = (onlyJust ? nearest : y - 2 * ROW_HEIGHT) / this.gearing;
    }
    this.draw();
  }

  press(event) {
    const [page, all] = [Math.floor(this.box.clientHeight / ROW_HEIGHT), this.rows.length];
    const move = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -all, End: all }[event.key];
    if (!move) return;
    event.preventDefault();
    let index = clamp(this.rows.indexOf(this.chosen) + move, 0, all - 1);
    if (this.rows[index].title) index += move < 0 && index ? -1 : 1;
    if (!this.rows[index]) return;
    this.reveal(index, true);
    this.onChoose(this.rows[index]);
  }
}
