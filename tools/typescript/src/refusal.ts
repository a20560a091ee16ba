/** From a reply that is not a success to its error. */

import * as errors from "./errors.js";
import type { Wire } from "./wire.js";

type Kind = typeof errors.CoppiceError;

// A code that the API gains and this table lacks fails the build.
const BY_CODE: Record<Wire["ErrorKind"], Kind> & Record<string, Kind> = {
  bad_request: errors.BadRequest,
  unauthorized: errors.Unauthorized,
  forbidden: errors.Forbidden,
  not_found: errors.NotFound,
  conflict: errors.Conflict,
  wrong_state: errors.WrongState,
  interrupted_by_rollback: errors.InterruptedByRollback,
  state_lost: errors.StateLost,
  cancelled: errors.Cancelled,
  over_budget: errors.OverBudget,
  internal: errors.InternalError,
  guest_failed: errors.GuestFailed,
  unavailable: errors.Unavailable,
};

// For a proxy's own replies. Not 404, which from a proxy does not mean that a sandbox is gone.
const BY_STATUS: Record<number, Kind> = {
  401: errors.Unauthorized,
  403: errors.Forbidden,
  429: errors.OverBudget,
  503: errors.Unavailable,
};

export function refusal(url: string, status: number, body: Buffer, retryAfter = ""): Error {
  const fault = faultIn(body);
  const kind = fault
    ? (BY_CODE[fault.code] ?? errors.CoppiceError)
    : (BY_STATUS[status] ?? errors.MonitorUnavailable);
  // A proxy's page is not quoted, since it may repeat the request and its key.
  const foreign = `the server at ${url} answered ${status}, and is not Coppice's`;
  const error = new kind(fault?.fault_message ?? foreign);
  if (error instanceof errors.OverBudget && /^\d+$/.test(retryAfter)) {
    error.retryAfterMs = Number(retryAfter) * 1000;
  }
  return error;
}

function faultIn(body: Buffer): Wire["Error"] | undefined {
  try {
    const fault = JSON.parse(body.toString());
    return typeof fault?.fault_message === "string" ? fault : undefined;
  } catch {
    return undefined;
  }
}
