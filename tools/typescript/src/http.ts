/**
 * One HTTP exchange. It does not use `fetch`, which gives up on a reply after 300 s: a call's reply
 * comes only when the call ends.
 */

import http from "node:http";
import https from "node:https";
import { Readable } from "node:stream";
import { TooLarge } from "./errors.js";

const CONNECT_LIMIT_MS = 10_000;
const PROBE_AFTER_MS = 15_000;
// The timeout closes only idle connections, and long before the gateway's 60 s: a request that
// crosses its hang-up fails, and is not sent again.
const POOL = { keepAlive: true, maxFreeSockets: 16, timeout: 15_000 };
const PLAIN = new http.Agent(POOL);
const SECURE = new https.Agent(POOL);

/** A stream goes in chunks. If it fails, the other end sees that it was cut short. */
export type Body = Uint8Array | string | Readable;

/** Resolves at the reply's head. Aborting hangs up, which is what cancels a call. */
export function send(
  url: URL,
  options: http.RequestOptions,
  body: Body,
): Promise<http.IncomingMessage> {
  const secure = url.protocol === "https:";
  const agent = secure ? SECURE : PLAIN;
  return new Promise((resolve, reject) => {
    const request = (secure ? https : http).request(url, { ...options, agent }, resolve);
    request.on("error", reject);
    request.on("socket", (socket) => {
      if (request.reusedSocket) {
        return;
      }
      const timer = setTimeout(() => request.destroy(new Error("timed out")), CONNECT_LIMIT_MS);
      request.once("close", () => clearTimeout(timer));
      socket.once(secure ? "secureConnect" : "connect", () => {
        clearTimeout(timer);
        // A long call is silent. Probes keep it open through a NAT, and notice a dead peer.
        socket.setKeepAlive(true, PROBE_AFTER_MS);
      });
    });
    if (body instanceof Readable) {
      body.on("error", (error) => request.destroy(error)).pipe(request);
      request.once("close", () => body.destroy());
    } else {
      request.end(body);
    }
  });
}

export async function readBody(reply: http.IncomingMessage, limit: number): Promise<Buffer> {
  const pieces: Buffer[] = [];
  let size = 0;
  for await (const piece of reply) {
    size += piece.length;
    if (size > limit) {
      throw new TooLarge(`the reply is over the limit of ${limit} bytes`);
    }
    pieces.push(piece);
  }
  return Buffer.concat(pieces);
}
