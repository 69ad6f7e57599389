// A list of any length that makes elements only for the rows in view.
"use strict";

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
    this.rowHeight = this.styledRowHeight;
    this.spacer.style.height = `${Math.min(TALLEST, rows.length * this.rowHeight)}px`;
    this.box.scrollTop = 0;
    this.draw();
  }

  /** A narrow list has taller rows. */
  get styledRowHeight() {
    return parseFloat(getComputedStyle(this.box).getPropertyValue("--row-height"));
  }

  /** Pixels of rows for each pixel scrolled. */
  get gearing() {
    const [full, view] = [this.rows.length * this.rowHeight, this.box.clientHeight];
    return full > TALLEST ? (full - view) / (TALLEST - view) : 1;
  }

  draw() {
    const top = this.box.scrollTop * this.gearing;
    const first = Math.floor(top / this.rowHeight);
    const inView = this.rows.slice(first, first + Math.ceil(this.box.clientHeight / this.rowHeight) + 1);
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
    this.shown.style.translate = `0 ${first * this.rowHeight - top}px`;
  }

  /** Scroll a row into view: only just, or else to near the top if it is out of view. */
  reveal(index, onlyJust = false) {
    const [top, y] = [this.box.scrollTop * this.gearing, index * this.rowHeight];
    const nearest = clamp(top, y + this.rowHeight - this.box.clientHeight, y);
    if (index >= 0 && nearest !== top) {
      this.box.scrollTop = (onlyJust ? nearest : y - 2 * this.rowHeight) / this.gearing;
    }
    this.draw();
  }

  /** Scroll the page, if need be, to the chosen row. */
  bringOnScreen() {
    this.shown.querySelector("[aria-selected=true]")?.scrollIntoView({ block: "nearest" });
  }

  press(event) {
    const [page, all] = [Math.floor(this.box.clientHeight / this.rowHeight), this.rows.length];
    const move = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -all, End: all }[event.key];
    if (!move) return;
    event.preventDefault();
    let index = clamp(this.rows.indexOf(this.chosen) + move, 0, all - 1);
    if (this.rows[index].title) index += move < 0 && index ? -1 : 1;
    if (!this.rows[index]) return;
    this.reveal(index, true);
    this.onChoose(this.rows[index]);
    this.bringOnScreen();
  }
}
