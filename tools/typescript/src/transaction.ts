/** A block of calls that is kept or undone as one. */

import { AsyncLocalStorage } from "node:async_hooks";
import { Conflict } from "./errors.js";
import { Guest } from "./guest.js";
import { route, type Wire } from "./wire.js";

/** The transactions whose blocks the running code is inside. */
const enclosing = new AsyncLocalStorage<Transaction[]>();

export interface TransactionResult<T> {
  /** What the block returned. */
  value: T;
  rolledBack: boolean;
  /** The first thing that went wrong. For a call that failed, it is a `CallFailed`. */
  failure: unknown;
}

export class Transaction extends Guest {
  #failure: unknown;

  /** Has it undone at its end. */
  fail(why?: unknown): void {
    this.#failure ??= why ?? new Error("the transaction was given up");
  }

  static async perform<T>(
    transaction: Transaction,
    block: (transaction: Transaction) => T | Promise<T>,
  ): Promise<TransactionResult<T>> {
    const open = transaction.open;
    const around = enclosing.getStore() ?? [];
    if (!open.every((other) => around.includes(other))) {
      throw new Conflict(
        "another task has a transaction open on this sandbox, and one's rollback would undo the other's work: give each a fork",
      );
    }
    open.push(transaction);
    try {
      return await enclosing.run([...around, transaction], () => transaction.#attempt(block));
    } finally {
      open.splice(open.indexOf(transaction), 1);
    }
  }

  async #attempt<T>(
    block: (transaction: Transaction) => T | Promise<T>,
  ): Promise<TransactionResult<T>> {
    const start = await this.post<Wire["Checkpoint"]>("checkpoint", { aside: true });
    try {
      const value = await block(this);
      return { value, rolledBack: this.#failure !== undefined, failure: this.#failure };
    } catch (error) {
      this.fail(error);
      throw error;
    } finally {
      if (this.#failure !== undefined) {
        const body: Wire["RollbackRequest"] = { snapshot: start.id, aside: true };
        await this.gateway.cleanUp("POST", this.route("rollback"), body);
      }
      await this.gateway.remove(route("snapshots", start.id));
    }
  }
}
