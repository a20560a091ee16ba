// Runs cells for its keeper, in whatever Node the image has. python.py describes descriptor 3.
// This is the body of a function of `require` and `load`, which is `import()`.
'use strict';

const crypto = require('crypto');
const fs = require('fs');
const inspector = require('inspector');
const net = require('net');
const util = require('util');
const vm = require('vm');

const LONGEST_TEXT = 1 << 19;
const HANDOVER = 'coppice.handover';

// The generators of V8 and OpenSSL cannot be reseeded, so they would repeat in every fork. These
// stand-ins read the kernel's, which init reseeds.
const urandom = fs.openSync('/dev/urandom', 'r');
const pool = new Uint32Array(1024);
let pooled = 0;

function fill(view) {
  const bytes = ArrayBuffer.isView(view)
    ? Buffer.from(view.buffer, view.byteOffset, view.byteLength)
    : Buffer.from(view);
  for (let done = 0; done < bytes.length; ) {
    done += fs.readSync(urandom, bytes, done, bytes.length - done, null);
  }
  return view;
}

// The original checks the arguments and shapes the result, which is then mixed with fresh bytes.
function refresh(owner, name, freshen) {
  const original = owner[name];
  if (!original) return;
  owner[name] = function (...args) {
    const callback = args[args.length - 1];
    if (typeof callback !== 'function') return freshen(original.apply(this, args), ...args);
    const rest = args.slice(0, -1);
    return original.call(this, ...rest, (error, result) =>
      callback(error, error ? result : freshen(result, ...rest)));
  };
}

function refill(buffer, _, offset = 0, size) {
  const width = buffer.BYTES_PER_ELEMENT || 1;
  const start = offset * width;
  const length = size === undefined ? buffer.byteLength - start : size * width;
  fill(new Uint8Array(buffer.buffer || buffer, (buffer.byteOffset || 0) + start, length));
  return buffer;
}

function uuid() {
  const bytes = fill(Buffer.alloc(16));
  bytes[6] = (bytes[6] & 0x0f) | 0x40;
  bytes[8] = (bytes[8] & 0x3f) | 0x80;
  return bytes.toString('hex').replace(/(.{8})(.{4})(.{4})(.{4})/, '$1-$2-$3-$4-');
}

function integer(_, ...bounds) {
  const [min, max] = bounds[1] === undefined ? [0, bounds[0]] : bounds;
  const wide = BigInt(`0x${fill(Buffer.alloc(24)).toString('hex')}`);
  return min + Number(wide % BigInt(max - min));
}

Math.random = function random() {
  if (pooled === 0) pooled = fill(pool).length;
  return ((pool[--pooled] >>> 5) * 2 ** 26 + (pool[--pooled] >>> 6)) / 2 ** 53;
};
refresh(crypto, 'randomBytes', fill);
refresh(crypto, 'randomFill', refill);
refresh(crypto, 'randomFillSync', refill);
refresh(crypto, 'randomInt', integer);
refresh(crypto, 'randomUUID', uuid);
if (crypto.webcrypto) {
  refresh(crypto.webcrypto, 'getRandomValues', fill);
  refresh(crypto.webcrypto, 'randomUUID', uuid);
}

// Of a bounded length, and with no lone surrogate, which JSON's readers refuse.
function text(value) {
  const string = String(value);
  const cut = string.length > LONGEST_TEXT ? `${string.slice(0, LONGEST_TEXT)}...` : string;
  return Buffer.from(cut).toString();
}

function describe(thrown) {
  try {
    if (!util.types.isNativeError(thrown)) {
      const message = text(util.inspect(thrown));
      return { name: 'Error', message, traceback: `Uncaught ${message}` };
    }
    const lines = String(thrown.stack).split('\n');
    const ours = lines.findIndex((line) => /^ +at .*\((node:)?inspector/.test(line));
    const traceback = (ours < 0 ? lines : lines.slice(0, ours)).join('\n');
    return { name: text(thrown.name), message: text(thrown.message), traceback: text(traceback) };
  } catch {
    return { name: 'Error', message: 'it cannot be described', traceback: '' };
  }
}

// The inspector's REPL mode gives cells a top-level `await`, and lets them declare a name again.
const session = new inspector.Session();
session.connect();
const slot = {};
Object.defineProperty(globalThis, Symbol.for(HANDOVER), { value: slot });
const interruptible = new vm.Script(`this[Symbol.for('${HANDOVER}')].start()`);

function local({ objectId, value, unserializableValue }) {
  if (unserializableValue) return vm.runInThisContext(unserializableValue);
  if (!objectId) return value;
  const functionDeclaration = `it => { globalThis[Symbol.for('${HANDOVER}')].it = it; }`;
  session.post('Runtime.callFunctionOn', { objectId, functionDeclaration, arguments: [{ objectId }] });
  const { it } = slot;
  slot.it = undefined;
  return it;
}

// Code that the inspector runs has no `import()`, so ours stands in. The word is that keyword, and
// not text or a method's name, wherever another reserved word in its place would not parse.
Object.defineProperty(globalThis, '$mport', { value: load });

function redirectImports(source) {
  const parses = (code) => {
    try {
      return Boolean(new vm.Script(`async () => {${code}\n}`));
    } catch {
      return false;
    }
  };
  return source.replace(/\bimport(?=\s*\()/g, (word, at) => {
    const probe = `${source.slice(0, at)}enum${source.slice(at + word.length)}`;
    return parses(probe) || !parses(source) ? word : '$mport';
  });
}

const keeper = new net.Socket({ fd: 3, readable: true, writable: true });
let count = 0;
// Ends the running cell, if there is one.
let settle = null;

function interrupt() {
  const message = 'the cell was interrupted';
  if (settle) settle(null, { name: 'Interrupted', message, traceback: message });
}

function run(source) {
  const finish = (value, error) => {
    if (settle !== finish) return;
    settle = null;
    session.post('Runtime.releaseObjectGroup', { objectGroup: 'cell' });
    keeper.write(`${JSON.stringify({ value, error, figures: [] })}\n`);
  };
  const report = (failure, outcome) => {
    try {
      if (failure) return setImmediate(finish, null, describe(failure));
      const { result, exceptionDetails } = outcome;
      if (exceptionDetails) return finish(null, describe(local(exceptionDetails.exception)));
      const value = local(result);
      return finish(value === undefined ? null : text(util.inspect(value)), null);
    } catch (error) {
      return finish(null, describe(error));
    }
  };
  settle = finish;
  const expression = `${redirectImports(source)}\n//# sourceURL=cell-${++count}`;
  const request = { expression, replMode: true, awaitPromise: true, objectGroup: 'cell' };
  slot.start = () => session.post('Runtime.evaluate', request, report);
  try {
    interruptible.runInThisContext({ breakOnSigint: true });
  } catch {
    interrupt();
  }
}

let unread = Buffer.alloc(0);
keeper.on('data', (chunk) => {
  unread = Buffer.concat([unread, chunk]);
  const start = unread.indexOf('\n') + 1;
  const [restored, changes, length] = unread.toString('latin1', 0, start).split(' ').map(Number);
  if (start === 0 || unread.length < start + changes + length) return;
  for (const change of unread.toString('utf8', start, start + changes).split('\0').slice(0, -1)) {
    const [name, ...value] = change.split('=');
    if (value.length > 0) process.env[name] = value.join('=');
    else delete process.env[name];
  }
  const source = unread.toString('utf8', start + changes);
  unread = Buffer.alloc(0);
  if (restored) pooled = 0;
  run(source);
});
keeper.on('close', () => process.exit());
process.on('SIGINT', interrupt);
// An error in a timer or a stray promise must not cost the user their state.
for (const event of ['uncaughtException', 'unhandledRejection']) {
  process.on(event, (error) => process.stderr.write(`Uncaught ${util.inspect(error)}\n`));
}
// Otherwise a cell could end with some of its output still queued in this process.
for (const { _handle: handle } of [process.stdout, process.stderr]) {
  if (handle && handle.setBlocking) handle.setBlocking(true);
}
keeper.write('\n');
