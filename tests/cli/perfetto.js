// node perfetto.js ENGINE_FOLDER TRACE SQL...
// Loads a trace into Perfetto's trace processor, and prints each query's first string on a line.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const [folder, trace, ...queries] = process.argv.slice(2);

// The engine expects to be a web worker that fetches its WebAssembly.
const scope = {
  console, performance, setTimeout, crypto: require("crypto").webcrypto, TextDecoder, URL,
  WorkerGlobalScope: class {},
  location: { href: "file:///engine_bundle.js" },
  XMLHttpRequest: class {
    open(_, name) { this.response = fs.readFileSync(path.join(folder, name)); }
    send() {}
  },
};
scope.self = scope;
vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), scope);

// It speaks the protocol buffers of Perfetto's trace_processor.proto.
const [APPEND, FINALIZE, QUERY] = [1, 2, 3];
const varint = (n) => (n < 128 ? [n] : [(n % 128) + 128, ...varint(Math.floor(n / 128))]);
const field = (id, bytes) =>
  Buffer.concat([Buffer.from([...varint(id * 8 + 2), ...varint(bytes.length)]), bytes]);

function fields(bytes, wanted) {
  let at = 0;
  const next = () => (bytes[at] < 128 ? bytes[at++] : bytes[at++] - 128 + 128 * next());
  const found = [];
  while (at < bytes.length) {
    const [key, value] = [next(), next()];
    if (key % 8 !== 2) continue;
    if (key >> 3 === wanted) found.push(bytes.subarray(at, at + value));
    at += value;
  }
  return found;
}
const nested = (bytes, ...ids) =>
  ids.reduce((level, id) => level.flatMap((message) => fields(message, id)), [bytes]);

setTimeout(() => {
  const replies = [];
  const port = { postMessage: (data) => replies.push(Buffer.from(data)) };
  scope.onmessage({ data: port });
  const Bytes = vm.runInContext("Uint8Array", scope);

  function ask(method, payload = Buffer.alloc(0)) {
    const request = field(1, Buffer.concat([Buffer.from([2 * 8, method]), payload]));
    port.onmessage({ data: new Bytes(request) });
    const reply = Buffer.concat(replies.splice(0));
    // A fatal error, a trace that cannot be parsed, or a query that fails.
    const [error] = [[5], [201, 2], [203, 2]].flatMap((ids) => nested(reply, 1, ...ids));
    if (error?.length) throw new Error(error.toString());
    return reply;
  }

  ask(APPEND, field(101, fs.readFileSync(trace)));
  ask(FINALIZE);
  for (const sql of queries) {
    const [strings] = nested(ask(QUERY, field(103, field(1, Buffer.from(sql)))), 1, 203, 3, 5);
    console.log(strings.toString().split("\0")[0]);
  }
});
