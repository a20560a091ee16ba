/** What can go wrong. Each of the API's error codes has a class. */

import type { Result } from "./results.js";

/** The base of all that follow. */
export class CoppiceError extends Error {
  override name = this.constructor.name;
}

/** The request is wrong, or the guest refused it, as for an unknown user or folder. */
export class BadRequest extends CoppiceError {}

/** The gateway does not know the API key. */
export class Unauthorized extends CoppiceError {}

/** The gateway does not allow that, as for a network beyond the tenant's allowance. */
export class Forbidden extends CoppiceError {}

/** There is no such sandbox, snapshot, image or file. */
export class NotFound extends CoppiceError {}

/** The name is taken, or another task has a transaction open. */
export class Conflict extends CoppiceError {}

/** The sandbox cannot do that now. If its guest has stopped, a rollback revives it. */
export class WrongState extends CoppiceError {}

/** The sandbox was rolled back under the call. */
export class InterruptedByRollback extends CoppiceError {}

/** A crash took the sandbox back to an earlier state. Its next request works. */
export class StateLost extends CoppiceError {}

/** The call was given up before it ended. */
export class Cancelled extends CoppiceError {}

/** One of the monitor's budgets is used up, or the gateway's rate limit. */
export class OverBudget extends CoppiceError {
  /** For a rate limit, how long to wait. The request was not carried out. */
  retryAfterMs: number | undefined;
}

/** The monitor's host lacks or refused something. */
export class InternalError extends CoppiceError {}

/** The guest did not start, or sent what it should not have. */
export class GuestFailed extends CoppiceError {}

/** The gateway cannot be reached, or went away during the request. */
export class MonitorUnavailable extends CoppiceError {}

/** The gateway answered, but it is draining or its monitor is not there. */
export class Unavailable extends MonitorUnavailable {}

/** What the guest sent is over the `limit`. */
export class TooLarge extends CoppiceError {}

/** A transaction with `check` was undone. Its `cause` is the first thing that failed. */
export class RolledBack extends CoppiceError {}

/** Every attempt of a `bestOf` failed. `outcomes` has what each returned or threw. */
export class NoWinner extends CoppiceError {
  constructor(readonly outcomes: unknown[]) {
    const cause = outcomes.find((outcome) => outcome instanceof Error);
    super(`all ${outcomes.length} attempts failed, and the sandbox is unchanged`, { cause });
  }
}

/** A call with `check` did not succeed. */
export class CallFailed extends CoppiceError {
  constructor(readonly result: Result) {
    const undone = result.rolledBack ? " and was rolled back" : "";
    const said = result.stderr.trim().slice(-2000);
    super(`the call failed${undone}: ${result.reason}\n${said}`.trim());
  }
}
