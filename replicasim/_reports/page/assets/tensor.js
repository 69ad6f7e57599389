// A window on one tensor, drawn as a matrix whose columns are its last axis.
"use strict";

{
  const { listed, covers } = data.tensors;
  // Dark blue to yellow, with lightness rising throughout.
  const STOPS = ["rgb(38,70,125)", "rgb(62,140,170)", "rgb(150,200,160)", "rgb(248,232,140)"];
  const [SMALLEST_CELL, LARGEST_CELL, HEIGHT, NARROWEST] = [2, 26, 384, 8];
  // Elements are known by their flat index, and `marked` is the one that the reader chose, or null.
  let tensor, layout, matrix, view, cells, marked;

  const grids = ["by-tile", "by-shard"].map((id) => {
    const grid = new CellGrid(byId(id), {
      describe: (cell) => describe(cells.indices[cell]),
      beside,
      onChoose(cell) {
        mark(cells.indices[cell]);
        zoom(0.25);
        grid.point(grid.marked);
      },
    });
    return grid;
  });
  const isCut = () => tensor.shards > 0 && !tensor.isShard;
  const room = () => roomFor(grids[0].canvas);
  const rowAndColumn = (index) => [Math.floor(index / matrix.width), index % matrix.width];
  // The most that fits with every element drawn.
  const closeUp = () => ({ height: HEIGHT / 3, width: Math.floor(room() / 3) });

  function placeOf(index) {
    let rest = index;
    const place = tensor.shape.toReversed().map((length) => {
      const along = rest % length;
      rest = (rest - along) / length;
      return along;
    });
    return place.reverse().join(", ");
  }

  /** The element that typed text names, as NumPy would read it. Throws a `RangeError` that says why there is none. */
  function indexOf(text) {
    const { shape } = tensor;
    const words = text.split(/[\s,()[\]]+/).filter(Boolean);
    const odd = words.find((word) => !/^-?(0|[1-9]\d*)$/.test(word));
    if (odd) throw new RangeError(`“${odd}” is not an index. Use whole numbers, without separators or leading zeros.`);
    if (words.length !== shape.length) {
      throw new RangeError(`The shape [${shape.join(", ")}] takes ${counted(shape.length, "number")}, not ${words.length}.`);
    }
    return shape.reduce((index, length, axis) => {
      const along = Number(words[axis]);
      if (along < -length || along >= length) throw new RangeError(`${words[axis]} is outside axis ${axis}, whose size is ${length}.`);
      return index * length + ((along + length) % length);
    }, 0);
  }

  function describe(index) {
    const shard = isCut() ? `, shard ${layout.shardOf(index, tensor.shards)}` : "";
    return [`Element [${placeOf(index)}]`, `Tile ${layout.tileOf(index)}${shard}`];
  }

  /** Choose an element; or none, with the reason if what was typed is wrong. */
  function mark(index, complaint = "") {
    marked = index;
    if (!complaint) byId("index").value = index === null ? "" : placeOf(index);
    byId("index").ariaInvalid = Boolean(complaint);
    byId("marked").className = complaint ? "bad" : "";
    byId("marked").replaceChildren(index === null ? complaint : ringKey(describe(index).join(": ")));
  }

  function goToTyped() {
    const text = byId("index").value.trim();
    try {
      mark(text ? indexOf(text) : null);
    } catch (error) {
      if (!(error instanceof RangeError)) throw error;
      mark(null, error.message);
    }
    if (marked !== null) centre(cells.rowStep * cells.columnStep > 1 ? closeUp() : view, rowAndColumn(marked));
    draw();
  }

  /** The cell that an arrow key leads to. At the window's edge, the window moves. */
  function beside(cell, down, right) {
    const { indices, rowStep, columnStep } = cells;
    const next = indices[cell] + down * rowStep * matrix.width + right * columnStep;
    const [row, column] = rowAndColumn(next);
    const wraps = right && row !== rowAndColumn(indices[cell])[0];
    if (next < 0 || next >= matrix.size || (wraps && !(matrix.isFlat && rowStep * columnStep === 1))) return cell;
    if (!indices.includes(next)) {
      view.top = clamp(view.top, row - view.height + 1, row);
      view.left = clamp(view.left, column - view.width + 1, column);
      draw();
    }
    return cells.indices.indexOf(next);
  }

  function open(chosen) {
    tensor = chosen;
    layout = new Layout(covers[tensor.layout[0]], tensor.layout[1], data.tiles);
    const size = tensor.shape.reduce((a, b) => a * b, 1);
    const isFlat = tensor.shape.filter((length) => length > 1).length < 2;
    const width = Math.max(1, isFlat ? Math.min(size, Math.max(16, powerOfTwoAbove(Math.sqrt(size)))) : tensor.shape.at(-1));
    matrix = { size, width, height: Math.ceil(size / width), isFlat };
    mark(null);
    Object.assign(byId("index"), { disabled: size < 2, placeholder: size < 2 ? "" : `up to ${placeOf(size - 1)}` });
    // A sample hides the runs within a tile, so a large tensor opens at a window of every element.
    view = { top: 0, left: 0, ...closeUp() };
    // Unless its tiles are so tall that the window would leave out shards.
    const shardsSeen = () => new Set(sample().indices.map((index) => layout.shardOf(index, tensor.shards))).size;
    if (isCut() && shardsSeen() < tensor.shards) view = { top: 0, left: 0, height: matrix.height, width };
    byId("tensor-name").textContent = tensor.name;
    byId("tensor-facts").textContent = [
      `${tensor.dtype}[${tensor.shape.join(", ")}]`,
      `${byteSize(tensor.bytes)} on ${counted(layout.counts.filter(Boolean).length, "tile")}`,
      isCut() && `${counted(tensor.shards, "shard")} of ${counted(Math.ceil(size / tensor.shards), "element")}`,
    ].filter(Boolean).join(" · ");
  }

  function centre({ height, width }, [row, column]) {
    view = { top: Math.round(row - height / 2), left: Math.round(column - width / 2), height, width };
  }

  /** Zoom on the marked element if it is in the window, or else on the window's middle. */
  function zoom(factor) {
    const middle = cells.indices.includes(marked) ? rowAndColumn(marked) : [view.top + view.height / 2, view.left + view.width / 2];
    // Zooming in leaves the shorter side alone until the longer one has come down to it.
    const longest = Math.max(view.height, view.width) * factor;
    const [height, width] = [view.height, view.width].map((side) =>
      Math.ceil(Math.max(NARROWEST, factor < 1 ? Math.min(side, longest) : side * factor)),
    );
    centre({ height, width }, middle);
    draw();
  }

  /** Keep the window inside the tensor, and pick the element that each cell shows. */
  function sample() {
    view.height = Math.min(view.height, matrix.height);
    view.width = Math.min(view.width, matrix.width);
    view.top = clamp(view.top, 0, matrix.height - view.height);
    view.left = clamp(view.left, 0, matrix.width - view.width);
    const rowStep = Math.max(1, Math.ceil((view.height * SMALLEST_CELL) / HEIGHT));
    const columnStep = Math.ceil((view.width * SMALLEST_CELL) / room());
    // A sample keeps in step with the marked element, so that it is never left out.
    const [row, column] = rowAndColumn(marked ?? 0);
    const [top, left] = [row - rowStep * Math.floor((row - view.top) / rowStep), column - columnStep * Math.floor((column - view.left) / columnStep)];
    const [rows, columns] = [Math.ceil((view.top + view.height - top) / rowStep), Math.ceil((view.left + view.width - left) / columnStep)];
    const indices = range(rows * columns)
      .map((cell) => (top + Math.floor(cell / columns) * rowStep) * matrix.width + left + (cell % columns) * columnStep)
      .filter((index) => index < matrix.size);
    const [width, height] = [room() / columns, HEIGHT / rows].map((side) => Math.min(LARGEST_CELL, Math.floor(side)));
    const shape = { count: indices.length, columns, width, height, gap: Math.min(width, height) > 11 ? 1 : 0 };
    if (indices.includes(marked)) shape.marked = indices.indexOf(marked);
    return { indices, shape, rowStep, columnStep };
  }

  /** Colour the cells by `values`, with a line wherever the tile changes, and give the legend. */
  function paint(grid, values, tiles, noun) {
    const distinct = [...new Set(values)].sort((a, b) => a - b);
    const isFew = distinct.length <= CATEGORIES.length;
    const colourAt = ramp(STOPS);
    const colours = new Map(
      distinct.map((value, rank) => [value, isFew ? category(distinct.at(-1) < CATEGORIES.length ? value : rank) : colourAt(rank / (distinct.length - 1))]),
    );
    const { columns, width, height } = cells.shape;
    // Where tiles are only a few pixels across, their borders would hide them.
    const hasBorders = (tiles.length * width * height) / new Set(tiles).size > 150;
    grid.draw(
      cells.shape,
      (cell) => colours.get(values[cell]),
      (context, cell, x, y) => {
        if (!hasBorders) return;
        context.fillStyle = "#141a24";
        if (cell % columns && tiles[cell] !== tiles[cell - 1]) context.fillRect(x - 1, y - 1, 1, height + 1);
        if (cell >= columns && tiles[cell] !== tiles[cell - columns]) context.fillRect(x - 1, y - 1, width + 1, 1);
      },
    );
    const keys = isFew
      ? distinct.map((value) => legendKey(colours.get(value), `${noun} ${value}`))
      : [legendRamp(STOPS, `${noun} ${distinct[0]}`, `${distinct.at(-1)}`)];
    return hasBorders && tiles.some((tile) => tile !== tiles[0]) ? [...keys, "Lines divide tiles"] : keys;
  }

  function draw() {
    // The cells are about to stand for other elements.
    for (const grid of grids) grid.cursor = null;
    tooltip.hide();
    cells = sample();
    const { indices, rowStep, columnStep } = cells;
    const tiles = indices.map((index) => layout.tileOf(index));
    byId("tile-legend").replaceChildren(...paint(grids[0], tiles, tiles, "tile"));
    byId("by-shard").hidden = !isCut();
    if (isCut()) {
      const shards = indices.map((index) => layout.shardOf(index, tensor.shards));
      byId("shard-legend").replaceChildren(...paint(grids[1], shards, tiles, "shard"));
    } else {
      byId("shard-legend").textContent = tensor.isShard
        ? `This is one of ${counted(tensor.shards, "shard")}. Choose a sharded variable to see how a whole is cut.`
        : "This tensor is not sharded: a replica holds all of it.";
    }

    const isWhole = view.height === matrix.height && view.width === matrix.width;
    const span = (first, length, all) => `${number(first)} to ${number(first + length - 1)} of ${number(all)}`;
    const oneIn = (step, noun) => (step > 1 ? `1 ${noun} in ${number(step)}` : `every ${noun}`);
    byId("window").textContent = [
      isWhole
        ? `The whole tensor, ${counted(matrix.size, "element")}.`
        : `A window: rows ${span(view.top, view.height, matrix.height)}, columns ${span(view.left, view.width, matrix.width)}.`,
      rowStep * columnStep > 1 && `Sampled: ${oneIn(rowStep, "row")} and ${oneIn(columnStep, "column")}.`,
      matrix.isFlat ? matrix.height > 1 && `Wrapped into rows of ${number(matrix.width)}.` : tensor.shape.length > 2 && "Columns are the last axis.",
      Math.max(view.height, view.width) > NARROWEST && "Click an element to zoom in on it.",
    ].filter(Boolean).join(" ");
    byId("zoom-in").disabled = Math.max(view.height, view.width) <= NARROWEST;
    byId("zoom-out").disabled = byId("zoom-whole").disabled = isWhole;
  }

  function listTensors() {
    const wanted = byId("tensor-filter").value.trim().toLowerCase();
    const options = listed
      .map(({ name, shape }, index) => new Option(`${name} [${shape.join(", ")}]`, index, false, listed[index] === tensor))
      .filter((option) => option.text.toLowerCase().includes(wanted));
    byId("tensor").replaceChildren(...(options.length ? options : [new Option("No tensor matches", "")]));
    byId("tensor").disabled = !options.length;
  }

  function showChosen() {
    const chosen = listed[byId("tensor").value];
    if (!chosen || chosen === tensor) return;
    open(chosen);
    draw();
  }

  byId("tensor").onchange = showChosen;
  byId("tensor-filter").oninput = () => {
    listTensors();
    showChosen();
  };
  byId("zoom-in").onclick = () => zoom(0.5);
  byId("zoom-out").onclick = () => zoom(2);
  byId("zoom-whole").onclick = () => {
    view = { top: 0, left: 0, height: matrix.height, width: matrix.width };
    draw();
  };
  byId("index").onchange = goToTyped;
  byId("index").onkeydown = ({ key }) => {
    if (key !== "Enter") return;
    goToTyped();
    if (marked === null) return;
    const y = grids[0].canvas.getBoundingClientRect().top + grids[0].corner(grids[0].marked)[1];
    scrollBy(0, Math.max(0, y + 2 * LARGEST_CELL - innerHeight));
  };
  byId("tensors").hidden = !listed.length;
  if (listed.length) {
    open(listed[0]);
    listTensors();
    keepDrawn(draw);
  }
}
