// Runs cells for its keeper, in whatever Node the image has. python.py describes descriptor 3.
// This is the body of a function of `require` and `load`, which is `import()`.
'use strict';

const asyncHooks = require('async_hooks');
const crypto = require('crypto');
const fs = require('fs');
const inspector = require('inspector');
const net = require('net');
const path = require('path');
const url = require('url');
const util = require('util');
const vm = require('vm');

const LONGEST_TEXT = 1 << 19;
const HANDOVER = 'coppice.handover';

// How long a cell waits for the work that it has set off, and how often it looks.
const LINGER_MS = 5000;
const GLANCE_MS = 2;
const EXITED = Symbol('the cell called process.exit');

function takeVariable(name) {
  const value = process.env[name];
  delete process.env[name];
  return value;
}

function enter(folder) {
  try {
    fs.mkdirSync(folder, { recursive: true });
    process.chdir(folder);
  } catch {
    // The sandbox has no folder of its own, or a file is in its place.
  }
}

// The generators of OpenSSL and V8 would repeat in every fork. The addon has the first read the
// kernel's, which init reseeds. Stand-ins do the same for the second, and for Node's own caches.
const addon = Number(takeVariable('COPPICE_ADDON'));
process.dlopen({ exports: {} }, `/proc/self/fd/${addon}`);
fs.closeSync(addon);
const urandom = fs.openSync('/dev/urandom', 'r');
const pool = new Uint32Array(256);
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
  if (pooled === 0) {
    pooled = fill(pool).length;
    // A snapshot between two callbacks must hold none of what is left.
    queueMicrotask(() => (pooled = 0));
  }
  return ((pool[--pooled] >>> 5) * 2 ** 26 + (pool[--pooled] >>> 6)) / 2 ** 53;
};
refresh(crypto, 'randomInt', integer);
refresh(crypto, 'randomUUID', uuid);
if (crypto.webcrypto) refresh(crypto.webcrypto, 'randomUUID', uuid);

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

const rewriteImports = new Function('session', takeVariable('COPPICE_SYNTAX'))(session);
Object.defineProperty(globalThis, '$mport', { value: load });
Object.defineProperty(load, 'meta', {
  get() {
    const filename = path.resolve('cell.mjs');
    return { url: url.pathToFileURL(filename).href, filename, dirname: path.dirname(filename), main: true };
  },
});
require.main = globalThis.module;
// Node takes this global back when its `-e` script ends.
process.nextTick(() => (globalThis.module = require.main));

// What the running cell has set off, and a script would wait for.
let work = new Map();
const FINITE = /^(?:Timeout|Immediate|FSREQ\w+|FILEHANDLE\w+|GET\w+REQWRAP|QUERYWRAP|PROCESSWRAP|ZLIB|TCPWRAP|\w+REQUEST)$/;
const tracker = asyncHooks.createHook({
  init: (id, type, _, resource) => FINITE.test(type) && work.set(id, { type, resource }),
  after: (id) => work.has(id) && /REQUEST$|^ZLIB$/.test(work.get(id).type) && work.delete(id),
});

function isPending(within) {
  for (const [id, { type, resource }] of work) {
    if (type === 'Timeout' || type === 'Immediate') {
      const isSoon = !resource._repeat && !(resource._idleTimeout > within);
      if (!resource._destroyed && resource.hasRef() && isSoon) return true;
      if (resource._destroyed) work.delete(id);
    } else if (resource.hasRef ? resource.hasRef() : /Job$/.test(resource.constructor.name)) {
      return true;
    }
  }
  return process._getActiveRequests().length > 0;
}

const keeper = new net.Socket({ fd: 3, readable: true, writable: true });
let count = 0;
// Ends the running cell, if there is one.
let settle = null;

function interrupt() {
  const message = 'the cell was interrupted';
  if (settle) settle(null, { name: 'Interrupted', message, traceback: message });
}

// A script ends with this when it has succeeded, which must not cost the user their state.
const exit = process.exit;
process.exit = (code = process.exitCode) => {
  if (code || !settle) exit.call(process, code);
  settle(null, null);
  throw EXITED;
};

function countResources() {
  return process.getActiveResourcesInfo ? process.getActiveResourcesInfo().length : Infinity;
}

function run(source, timeout) {
  const began = Date.now();
  const finish = (value, error) => {
    if (settle !== finish) return;
    settle = null;
    tracker.disable();
    work = new Map();
    session.post('Runtime.releaseObjectGroup', { objectGroup: 'cell' });
    const state = countResources() === idleResources ? 0 : 1;
    keeper.write(`${state}${JSON.stringify({ value, error })}\n`);
  };
  // Servers and intervals go on between cells, and so does whatever takes too long.
  const linger = (value, until) => {
    const left = until - Date.now();
    if (settle === finish && left > 0 && isPending(left)) {
      setTimeout(linger, GLANCE_MS, value, until).unref();
    } else {
      finish(value, null);
    }
  };
  const show = (value) => {
    const shown = value === undefined ? null : text(util.inspect(value));
    const until = Math.min(Date.now() + LINGER_MS, began + timeout / 2);
    // After the promise jobs, which may set off more.
    process.nextTick(linger, shown, until);
  };
  const fail = (thrown) => finish(null, describe(thrown));
  const report = (failure, outcome) => {
    try {
      if (failure) return setImmediate(fail, failure);
      const { result, exceptionDetails } = outcome;
      if (exceptionDetails) return fail(local(exceptionDetails.exception));
      const value = local(result);
      // A script often ends with a call of its async `main`. A name only shows its promise.
      const isCalled = util.types.isPromise(value) && /\)[\s;]*(?:\/\/.*\s*)*\}?\s*$/.test(source);
      return isCalled ? value.then(show).catch(fail) : show(value);
    } catch (error) {
      return fail(error);
    }
  };
  settle = finish;
  const expression = `${rewriteImports(source)}\n//# sourceURL=cell-${++count}`;
  const request = { expression, replMode: true, awaitPromise: true, objectGroup: 'cell' };
  slot.start = () => session.post('Runtime.evaluate', request, report);
  tracker.enable();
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
  const [restored, changes, length, timeout] = unread.toString('latin1', 0, start).split(' ').map(Number);
  if (start === 0 || unread.length < start + changes + length) return;
  for (const change of unread.toString('utf8', start, start + changes).split('\0').slice(0, -1)) {
    const [name, ...value] = change.split('=');
    if (name === 'COPPICE_WORKDIR') enter(value.join('='));
    else if (value.length > 0) process.env[name] = value.join('=');
    else delete process.env[name];
  }
  const source = unread.toString('utf8', start + changes);
  unread = Buffer.alloc(0);
  if (restored) pooled = 0;
  run(source, timeout);
});
keeper.on('close', () => exit.call(process));
process.on('SIGINT', interrupt);
// An error in a timer or a stray promise must not cost the user their state.
for (const event of ['uncaughtException', 'unhandledRejection']) {
  process.on(event, (error) => error === EXITED || process.stderr.write(`Uncaught ${util.inspect(error)}\n`));
}
// Otherwise a cell could end with some of its output still queued in this process.
for (const { _handle: handle } of [process.stdout, process.stderr]) {
  if (handle && handle.setBlocking) handle.setBlocking(true);
}
const idleResources = Math.min(countResources(), Number.MAX_VALUE);
keeper.write('0\n');
