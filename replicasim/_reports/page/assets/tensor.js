// A window on one tensor, drawn as a matrix whose columns are its last axis.
"use strict";

{
  const { listed, covers } = data.tensors;
  // Dark blue to yellow, with lightness rising throughout.
  const STOPS = ["rgb(38,70,125)", "rgb(62,140,170)", "rgb(150,200,160)", "rgb(248,232,140)"];
  const [SMALLEST_CELL, LARGEST_CELL, HEIGHT, NARROWEST] = [2, 26, 384, 8];
  let tensor, layout, matrix, view, cells;

  const grids = ["by-tile", "by-shard"].map(
    (id) => new CellGrid(byId(id), { describe, onChoose: (cell) => zoom(0.25, cells.indices[cell]) }),
  );
  const isCut = () => tensor.shards > 0 && !tensor.isShard;
  const room = () => roomFor(grids[0].canvas);

  function describe(cell) {
    const index = cells.indices[cell];
    let rest = index;
    const place = tensor.shape.toReversed().map((length) => {
      const along = rest % length;
      rest = (rest - along) / length;
      return along;
    });
    const shard = isCut() ? `, shard ${layout.shardOf(index, tensor.shards)}` : "";
    return [`Element [${place.reverse().join(", ")}]`, `Tile ${layout.tileOf(index)}${shard}`];
  }

  function open(chosen) {
    tensor = chosen;
    layout = new Layout(covers[tensor.layout[0]], tensor.layout[1], data.tiles);
    const size = tensor.shape.reduce((a, b) => a * b, 1);
    const isFlat = tensor.shape.filter((length) => length > 1).length < 2;
    const width = Math.max(1, isFlat ? Math.min(size, Math.max(16, powerOfTwoAbove(Math.sqrt(size)))) : tensor.shape.at(-1));
    matrix = { size, width, height: Math.ceil(size / width), isFlat };
    // A sample hides the runs within a tile, so a large tensor opens at a window of every element.
    view = { top: 0, left: 0, height: HEIGHT / 3, width: Math.floor(room() / 3) };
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

  function zoom(factor, index) {
    const row = index === undefined ? view.top + view.height / 2 : Math.floor(index / matrix.width);
    const column = index === undefined ? view.left + view.width / 2 : index % matrix.width;
    // Zooming in leaves the shorter side alone until the longer one has come down to it.
    const longest = Math.max(view.height, view.width) * factor;
    const [height, width] = [view.height, view.width].map((side) =>
      Math.ceil(Math.max(NARROWEST, factor < 1 ? Math.min(side, longest) : side * factor)),
    );
    view = { top: Math.round(row - height / 2), left: Math.round(column - width / 2), height, width };
    tooltip.hide();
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
    const [rows, columns] = [Math.ceil(view.height / rowStep), Math.ceil(view.width / columnStep)];
    const indices = range(rows * columns)
      .map((cell) => (view.top + Math.floor(cell / columns) * rowStep) * matrix.width + view.left + (cell % columns) * columnStep)
      .filter((index) => index < matrix.size);
    const [width, height] = [room() / columns, HEIGHT / rows].map((side) => Math.min(LARGEST_CELL, Math.floor(side)));
    const shape = { count: indices.length, columns, width, height, gap: Math.min(width, height) > 11 ? 1 : 0 };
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
    Object.assign(byId("first-row"), { value: view.top, disabled: view.height === matrix.height });
    Object.assign(byId("first-column"), { value: view.left, disabled: view.width === matrix.width });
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

  function moveWindow(change) {
    Object.assign(view, change);
    draw();
  }

  byId("tensor").onchange = showChosen;
  byId("tensor-filter").oninput = () => {
    listTensors();
    showChosen();
  };
  byId("zoom-in").onclick = () => zoom(0.5);
  byId("zoom-out").onclick = () => zoom(2);
  byId("zoom-whole").onclick = () => moveWindow({ height: matrix.height, width: matrix.width });
  byId("first-row").onchange = ({ target }) => moveWindow({ top: Math.floor(target.value) });
  byId("first-column").onchange = ({ target }) => moveWindow({ left: Math.floor(target.value) });
  byId("tensors").hidden = !listed.length;
  if (listed.length) {
    open(listed[0]);
    listTensors();
    keepDrawn(draw);
  }
}
