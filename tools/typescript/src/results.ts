/** How a call or a cell ended. */

import { type Camel, fromWire, type Wire } from "./wire.js";

export interface Result extends Camel<Omit<Wire["Outcome"], "pages">> {
  ok: boolean;
  /** Why it failed, in words, or null if it succeeded. */
  reason: string | null;
}

export interface CodeResult extends Result, Camel<Omit<Wire["CodeOutcome"], "pages">> {}

export function callResult(outcome: Wire["Outcome"]): Result {
  const reason = reasonFor(outcome);
  return { ...fromWire(outcome), ok: reason === null, reason };
}

export function codeResult(outcome: Wire["CodeOutcome"]): CodeResult {
  const error = outcome.timed_out ? null : outcome.error;
  const reason = error ? `${error.name}: ${error.message}` : reasonFor(outcome);
  return { ...fromWire(outcome), ok: reason === null, reason };
}

function reasonFor(outcome: Wire["Outcome"]): string | null {
  if (outcome.guest_failure) {
    return outcome.guest_failure;
  }
  if (outcome.timed_out) {
    return "it timed out";
  }
  if (outcome.exceeded) {
    return `it ran into its limit on ${outcome.exceeded}`;
  }
  return outcome.ok ? null : `it exited with ${outcome.exit_code}`;
}
