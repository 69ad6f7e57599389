// The tile and the shard of any element, from a layout's closed form.
// A piece is [start, tile, loops], and a loop [length, stride, tileStep], as in _tiles/pieces.py.
"use strict";

class Layout {
  constructor(pieces, firstTile, tiles) {
    Object.assign(this, { pieces, firstTile, tiles, latest: 0 });
    // For each tile, the nests of loops that stay on it.
    this.boxes = range(tiles).map(() => []);
    this.counts = range(tiles).fill(0);
    for (const [start, tile, loops] of pieces) {
      let volume = 1;
      const box = [];
      for (const [length, stride] of loops.filter((loop) => !loop[2]).reverse()) {
        box.unshift({ length, stride, inner: volume });
        volume *= length;
      }
      let copies = [[start, tile]];
      for (const [length, stride, step] of loops.filter((loop) => loop[2])) {
        copies = copies.flatMap(([first, own]) => range(length).map((turn) => [first + turn * stride, own + turn * step]));
      }
      for (const [first, own] of copies) {
        this.boxes[this.onTarget(own)].push({ first, box });
        this.counts[this.onTarget(own)] += volume;
      }
    }
    let total = 0;
    this.positions = this.counts.map((count) => (total += count) - count);
  }

  onTarget(tile) {
    return (((tile + this.firstTile) % this.tiles) + this.tiles) % this.tiles;
  }

  tileOf(index) {
    const { pieces } = this;
    let tile = this.tileIn(pieces[this.latest], index);
    if (tile === null) this.latest = lastWhere(pieces.length, (piece) => pieces[piece][0] <= index) + 1;
    while (tile === null) tile = this.tileIn(pieces[--this.latest], index);
    return tile;
  }

  /** Null if the piece does not hold the element. */
  tileIn([start, tile, loops], index) {
    let rest = index - start;
    for (const [length, stride, step] of loops) {
      const turn = Math.floor(rest / stride);
      if (turn < 0 || turn >= length) return null;
      rest -= turn * stride;
      tile += turn * step;
    }
    return rest === 0 ? this.onTarget(tile) : null;
  }

  /** How many of a tile's elements come before this index. */
  rankOn(tile, index) {
    let rank = 0;
    for (const { first, box } of this.boxes[tile]) {
      let rest = index - first;
      if (rest <= 0) continue;
      for (const { length, stride, inner } of box) {
        const turn = Math.min(length - 1, Math.floor(rest / stride));
        rank += turn * inner;
        rest -= turn * stride;
      }
      if (rest > 0) rank += 1;
    }
    return rank;
  }

  /** The balanced reorder cuts each tile into a run for each shard: see `share` in _tiles/copies.py. */
  shardOf(index, shards) {
    const tile = this.tileOf(index);
    const [rank, position] = [this.rankOn(tile, index), this.positions[tile]];
    const dealtBefore = (count, shard) => Math.floor(count / shards) * shard + Math.min(count % shards, shard);
    const runStart = (shard) => dealtBefore(position + this.counts[tile], shard) - dealtBefore(position, shard);
    return lastWhere(shards, (shard) => runStart(shard) <= rank);
  }
}
