// Long names in little room, cut so that what tells them apart stays.
"use strict";

/** One line of text, of which `head` and `tail` give way before `kept` does. */
function squeezed(head, kept, tail = "") {
  // An ellipsis in place of a letter or two would save nothing.
  const part = (text) => (text.length > 3 ? element("span", { className: "yields" }, text) : text);
  return element("span", { className: "squeezed" }, part(head), element("span", {}, kept), part(tail));
}

/** The lengths of the whole words that all the names begin with, and end with. */
function sharedEnds(names) {
  const [first, ...others] = names.map((name) => name.split(/(?<=[\W_])(?=[^\W_])/u));
  const fewest = others.reduce((least, words) => Math.min(least, words.length), first.length);
  const isShared = (at) => others.every((words) => words.at(at) === first.at(at));
  let [head, tail] = [0, 0];
  while (head < fewest - 1 && isShared(head)) head++;
  while (head + tail < fewest - 1 && isShared(-1 - tail)) tail++;
  return [first.slice(0, head), first.slice(first.length - tail)].map((words) => words.join("").length);
}

const assignments = new Map();

/** Text with each table of replicas replaced by a number, since two tables may differ anywhere. */
const withShortGroupings = (text) =>
  text.replace(/assignment \[[\d, ]+\]/g, (table) => {
    if (!assignments.has(table)) assignments.set(table, assignments.size + 1);
    return `assignment ${assignments.get(table)}`;
  });
// Numbered in the order of their cards.
data.groupings.drawn.forEach(({ text }) => withShortGroupings(text));
