/** A gateway: its URL and key, and requests to it. */

import type { IncomingMessage } from "node:http";
import { Readable } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { CoppiceError, MonitorUnavailable, NotFound, OverBudget } from "./errors.js";
import { type Body, readBody, send } from "./http.js";
import { refusal } from "./refusal.js";

const LONGEST_REFUSAL = 1 << 20;
const RATE_LIMIT_WAIT_MS = 20_000;

export interface GatewayOptions {
  /** By default `COPPICE_URL`. */
  url?: string;
  /** By default `COPPICE_API_KEY`. */
  apiKey?: string;
}

interface Request {
  body?: Body;
  signal?: AbortSignal;
  limit?: number;
}

export class Gateway {
  readonly url: string;
  readonly #origin: URL;
  readonly #prefix: string;
  readonly #key: string;

  constructor({ url, apiKey }: GatewayOptions) {
    this.#origin = checkedUrl(url ?? process.env.COPPICE_URL ?? "");
    this.#prefix = this.#origin.pathname.replace(/\/+$/, "");
    this.#key = checkedKey((apiKey ?? process.env.COPPICE_API_KEY ?? "").trim());
    this.url = this.#origin.origin + this.#prefix;
  }

  bytes(method: string, target: string, request: Request = {}): Promise<Buffer> {
    return this.exchange(method, target, request, (reply) =>
      readBody(reply, request.limit ?? Infinity),
    );
  }

  /** Sends a request, and has `read` take a reply that is a success. */
  async exchange<T>(
    method: string,
    target: string,
    { body = "", signal }: Request,
    read: (reply: IncomingMessage) => Promise<T>,
  ): Promise<T> {
    const path = this.#prefix + target;
    const headers = {
      authorization: `Bearer ${this.#key}`,
      ...(body instanceof Readable ? {} : { "content-length": Buffer.byteLength(body) }),
    };
    try {
      signal?.throwIfAborted();
      const reply = await send(this.#origin, { method, path, headers, signal }, body);
      const status = reply.statusCode ?? 0;
      if (status < 300) {
        return await read(reply);
      }
      const fault = await readBody(reply, LONGEST_REFUSAL).catch(() => Buffer.alloc(0));
      throw refusal(this.url, status, fault, reply.headers["retry-after"]);
    } catch (error) {
      signal?.throwIfAborted();
      // One with a path is about a file of this host.
      if (error instanceof CoppiceError || (error as NodeJS.ErrnoException).path) {
        throw error;
      }
      // When every address of a name fails, the error has a code and no message.
      const { message, code } = error as NodeJS.ErrnoException;
      throw new MonitorUnavailable(`the request to ${this.url} failed: ${message || code}`);
    }
  }

  async json<T>(method: string, target: string, body?: object, signal?: AbortSignal): Promise<T> {
    const reply = await this.bytes(method, target, { body: JSON.stringify(body), signal });
    try {
      return JSON.parse(reply.toString());
    } catch {
      throw new MonitorUnavailable(`the server at ${this.url} does not answer in JSON`);
    }
  }

  /** A request that its caller cannot repeat, and that therefore waits out a rate limit. */
  async cleanUp(method: string, target: string, body?: object): Promise<void> {
    const deadline = performance.now() + RATE_LIMIT_WAIT_MS;
    while (true) {
      try {
        await this.bytes(method, target, { body: JSON.stringify(body) });
        return;
      } catch (error) {
        const wait = error instanceof OverBudget ? error.retryAfterMs : undefined;
        if (wait === undefined || performance.now() + wait > deadline) {
          throw error;
        }
        await sleep(Math.max(wait, 100));
      }
    }
  }

  /** Deletes something, if it still exists. */
  async remove(target: string): Promise<void> {
    try {
      await this.cleanUp("DELETE", target);
    } catch (error) {
      if (!(error instanceof NotFound)) {
        throw error;
      }
    }
  }
}

function checkedUrl(text: string): URL {
  if (!text) {
    throw new TypeError("no gateway is named: give `url`, or set COPPICE_URL");
  }
  const url = URL.canParse(text) ? new URL(text) : undefined;
  const extra = url?.username || url?.password || url?.search || url?.hash;
  if (!url || extra || !["http:", "https:"].includes(url.protocol)) {
    // The URL is not quoted, since a wrong one may have the key in it.
    throw new TypeError(
      "a gateway's URL is like https://host[:port][/prefix], with no user, query or fragment",
    );
  }
  return url;
}

function checkedKey(key: string): string {
  if (!key) {
    throw new TypeError("a gateway needs a key: give `apiKey`, or set COPPICE_API_KEY");
  }
  if (!/^[!-~]+$/.test(key)) {
    throw new TypeError("the API key has a space, a control character or non-ASCII text in it");
  }
  return key;
}
