/** Best of N: a fork for each candidate, and the sandbox goes on as the best. */

import { CoppiceError, NoWinner } from "./errors.js";
import type { Result } from "./results.js";
import type { Sandbox } from "./sandbox.js";

/** This SDK holds no lease. So the forks expire, unless this process lives on to renew them. */
const FORK_TTL_MS = 300_000;

/** Higher is better. Null, false and a result that is not `ok` cannot win. */
export type Score = Result | number | boolean | null | undefined;
export type Attempt<C> = (fork: Sandbox, candidate: C) => Score | Promise<Score>;

export interface Best<C> {
  winner: C;
  index: number;
  /** What each attempt returned or threw. */
  outcomes: (Score | CoppiceError)[];
}

export async function bestOf<C>(
  sandbox: Sandbox,
  candidates: readonly C[],
  attempt: Attempt<C>,
): Promise<Best<C>> {
  const forks = await sandbox.fork(candidates.length, { ephemeral: true, ttlMs: FORK_TTL_MS });
  const renew = () => Promise.allSettled(forks.map((fork) => fork.setTtl(FORK_TTL_MS)));
  const renewals = setInterval(renew, FORK_TTL_MS / 5);
  const outcomeIn = async (fork: Sandbox, index: number) => {
    try {
      return await attempt(fork, candidates[index] as C);
    } catch (error) {
      if (error instanceof CoppiceError) {
        return error;
      }
      throw error;
    }
  };
  try {
    const outcomes = await Promise.all(forks.map(outcomeIn));
    const scores = outcomes.map(score);
    const index = scores.indexOf(Math.max(...scores.filter((one) => !Number.isNaN(one))));
    if (index < 0) {
      throw new NoWinner(outcomes);
    }
    await sandbox.adopt(forks[index] as Sandbox);
    return { winner: candidates[index] as C, index, outcomes };
  } finally {
    clearInterval(renewals);
    await Promise.allSettled(forks.map((fork) => fork.delete()));
  }
}

/** NaN for one that cannot win. */
function score(outcome: Score | CoppiceError): number {
  if (typeof outcome === "number") {
    return outcome;
  }
  const isResult = outcome instanceof Object && !(outcome instanceof CoppiceError);
  return outcome === true || (isResult && outcome.ok) ? 1 : Number.NaN;
}
