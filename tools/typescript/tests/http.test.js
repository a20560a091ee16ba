// Choosing a gateway, and what a network or a proxy can do to a request. It needs no monitor.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { inspect } from "node:util";
import {
  Forbidden,
  MonitorUnavailable,
  OverBudget,
  Sandbox,
  TooLarge,
  Unavailable,
} from "coppice-vm";

/** @typedef {(reply: import("node:http").ServerResponse) => unknown} Answer */

const KEY = "secret-key";

/** @type {(status: number, body?: string, headers?: Record<string, string>) => Answer} */
const answer = (status, body, headers) => (reply) => reply.writeHead(status, headers).end(body);
const FOUND = answer(200, '{"id": "sb-1"}');

/**
 * A server that gives these answers in turn.
 * @param {import("node:test").TestContext} context
 * @param {Answer[]} answers
 */
async function scripted(context, ...answers) {
  /** @type {import("node:http").IncomingMessage[]} */
  const heard = [];
  const server = createServer((request, reply) => {
    heard.push(request);
    answers.shift()?.(reply);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  context.after(() => server.close().closeAllConnections());
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  return { heard, options: { url: `http://127.0.0.1:${port}/a/`, apiKey: ` ${KEY}\n` } };
}

/** @param {Function} kind */
const withoutTheKey = (kind) => (/** @type {unknown} */ error) =>
  error instanceof kind && !inspect(error).includes(KEY);

test("a request has the prefix and the bare key, which a sandbox does not show", async (context) => {
  const { heard, options } = await scripted(context, FOUND);
  const box = await Sandbox.connect("b/c", options);
  assert.equal(heard[0]?.url, "/a/v1/sandboxes/b%2Fc");
  assert.equal(heard[0]?.headers.authorization, `Bearer ${KEY}`);
  assert.ok(!inspect(box, { depth: null, showHidden: true }).includes(KEY));
});

test("a wrong URL or key is refused and not repeated", async () => {
  const good = "http://127.0.0.1:1";
  for (const url of ["", KEY, `${good}?${KEY}`, `http://${KEY}@127.0.0.1:1`]) {
    await assert.rejects(Sandbox.list({ url, apiKey: KEY }), withoutTheKey(TypeError));
  }
  for (const apiKey of [" ", `${KEY}\r\nA: b`]) {
    await assert.rejects(Sandbox.list({ url: good, apiKey }), withoutTheKey(TypeError));
  }
});

test("a proxy's page is an error by its status", async (context) => {
  const kinds = {
    200: MonitorUnavailable,
    403: Forbidden,
    404: MonitorUnavailable,
    503: Unavailable,
  };
  for (const [status, kind] of Object.entries(kinds)) {
    const { options } = await scripted(context, answer(Number(status), `<p>${KEY}</p>`));
    await assert.rejects(Sandbox.list(options), withoutTheKey(kind));
  }
});

test("a connection is used again, but a request is never sent again", async (context) => {
  const { heard, options } = await scripted(context, FOUND, (reply) => reply.destroy());
  const box = await Sandbox.connect("box", options);
  await assert.rejects(box.run("true"), MonitorUnavailable);
  assert.equal(heard.length, 2);
  assert.equal(heard[0]?.socket, heard[1]?.socket);
});

test("a file that is cut short or too large is an error", async (context) => {
  /** @type {Answer} */
  const cut = (reply) => reply.write("half", () => reply.destroy());
  const { options } = await scripted(context, FOUND, cut, answer(200, "four"));
  const box = await Sandbox.connect("box", options);
  await assert.rejects(box.readFile("a"), MonitorUnavailable);
  await assert.rejects(box.readFile("a", { limit: 3 }), TooLarge);
});

test("a rate limit throws, but does not stop a transaction's rollback", async (context) => {
  const fault = '{"code": "over_budget", "fault_message": "slow down"}';
  const limited = answer(429, fault, { "retry-after": "1" });
  const { heard, options } = await scripted(
    context,
    FOUND,
    FOUND,
    limited,
    limited,
    FOUND,
    answer(204),
  );
  const box = await Sandbox.connect("box", options);
  await assert.rejects(
    box.transaction(() => box.run("true")),
    (error) => error instanceof OverBudget && error.retryAfterMs === 1000,
  );
  assert.equal(heard.filter((request) => request.url?.endsWith("/rollback")).length, 2);
});
