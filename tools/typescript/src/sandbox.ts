/** A sandbox: its life, and its moves on the tree. */

import { RolledBack } from "./errors.js";
import { LONGEST_READ } from "./files.js";
import { Gateway, type GatewayOptions } from "./gateway.js";
import { Guest } from "./guest.js";
import { type Attempt, type Best, bestOf } from "./search.js";
import type { Selection } from "./selection.js";
import { Transaction, type TransactionResult } from "./transaction.js";
import {
  type Camel,
  type Change,
  type Checkpoint,
  fromWire,
  query,
  type Rollback,
  route,
  type SandboxInfo,
  type Snapshot,
  toWire,
  type Wire,
} from "./wire.js";

// This SDK holds no lease, and a gateway refuses whatever names its host's files or devices.
type Unused = "lease" | "mounts" | "taps" | "vsock_path" | "vsock_paths";
type CreateFields = Omit<Wire["CreateRequest"], Unused>;
type ForkFields = Omit<Wire["ForkRequest"], Unused | "count">;
type CheckpointFields = Omit<Wire["CheckpointRequest"], Unused | "aside">;

export interface CreateOptions extends Camel<CreateFields>, GatewayOptions {}
export type ForkOptions = Camel<ForkFields>;
export type CheckpointOptions = Camel<CheckpointFields>;

/** A sandbox or a snapshot, or its id or name. */
type Named = { id: string } | string;

export interface DiffOptions extends Selection {
  /** The folder to compare. */
  path?: string;
}

export interface ListOptions extends GatewayOptions {
  /** Only those with all these labels. Null stands for any value. */
  labels?: Record<string, string | null>;
}

/** All of a monitor's snapshots and sandboxes, oldest first. Each snapshot names its `parent`. */
export interface Tree {
  snapshots: Snapshot[];
  sandboxes: SandboxInfo[];
}

/** A Linux microVM. Get one from `create`, `connect` or `fork`. */
export class Sandbox extends Guest implements AsyncDisposable {
  readonly #owned: boolean;

  private constructor(gateway: Gateway, id: string, { owned }: { owned: boolean }) {
    super(gateway, id, []);
    this.#owned = owned;
  }

  /** Makes one from an image or a snapshot. It stays until it is deleted, or `ttlMs` passes. */
  static async create(options: CreateOptions = {}): Promise<Sandbox> {
    const { url, apiKey, ...fields } = options;
    const gateway = new Gateway({ url, apiKey });
    const body = toWire<CreateFields>(fields);
    const made = await gateway.json<Wire["Sandbox"]>("POST", route("sandboxes"), body);
    return new Sandbox(gateway, made.id, { owned: true });
  }

  /** Finds one by its id or name. `await using` does not delete this one. */
  static async connect(id: string, options: GatewayOptions = {}): Promise<Sandbox> {
    const gateway = new Gateway(options);
    const found = await gateway.json<Wire["Sandbox"]>("GET", route("sandboxes", id));
    return new Sandbox(gateway, found.id, { owned: false });
  }

  /** Describes every sandbox, oldest first. */
  static async list(options: ListOptions = {}): Promise<SandboxInfo[]> {
    const labels = Object.entries(options.labels ?? {});
    const wanted = labels.map(([key, value]) => (value === null ? key : `${key}=${value}`));
    return listSandboxes(new Gateway(options), wanted);
  }

  /** Describes it as it is now. */
  async info(): Promise<SandboxInfo> {
    return fromWire(await this.gateway.json<Wire["Sandbox"]>("GET", this.route()));
  }

  /** Has it expire this long from now, or with null never. */
  async setTtl(ttlMs: number | null): Promise<SandboxInfo> {
    const body: Wire["UpdateRequest"] = ttlMs === null ? { keep: true } : { ttl_ms: ttlMs };
    return fromWire(await this.gateway.json<Wire["Sandbox"]>("PATCH", this.route(), body));
  }

  /** Ends it, if it still exists. */
  async delete(): Promise<void> {
    await this.gateway.remove(this.route());
  }

  /** Deletes it, if it came from `create` or `fork`. */
  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#owned) {
      await this.delete();
    }
  }

  /** Takes a snapshot of its memory, disk and processes. */
  async checkpoint(options: CheckpointOptions = {}): Promise<Checkpoint> {
    const body = toWire<CheckpointFields>(options);
    return fromWire(await this.post<Wire["Checkpoint"]>("checkpoint", body));
  }

  /** Goes to any snapshot; by default to the last that it took or went to. */
  async rollback(snapshot?: Named): Promise<Rollback> {
    const body: Wire["RollbackRequest"] = { snapshot: idOf(snapshot) };
    return fromWire(await this.post<Wire["Rollback"]>("rollback", body));
  }

  /** Makes `count` copies that go on from here, or none. Each has a life of its own. */
  fork(count?: 1, options?: ForkOptions): Promise<[Sandbox]>;
  fork(count: number, options?: ForkOptions): Promise<Sandbox[]>;
  async fork(count = 1, options: ForkOptions = {}): Promise<Sandbox[]> {
    const body: Wire["ForkRequest"] = { ...toWire<ForkFields>(options), count };
    const { sandboxes } = await this.post<Wire["Fork"]>("fork", body);
    return sandboxes.map((id) => new Sandbox(this.gateway, id, { owned: true }));
  }

  /** Goes on as `fork` is now, with its own id, name and ports. The fork stays. */
  async adopt(fork: Named): Promise<void> {
    await this.post("adopt", { fork: idOf(fork) });
  }

  /**
   * Tries each candidate in a fork of its own, all at once, and adopts the best, or of equals the
   * first. If none can win, this throws `NoWinner`. No fork is left, whatever fails.
   */
  bestOf<C>(candidates: readonly C[], attempt: Attempt<C>): Promise<Best<C>> {
    return bestOf(this, candidates, attempt);
  }

  /** Its files that differ from a snapshot's or a sandbox's; by default its last checkpoint's. */
  async diff(since?: Named, options: DiffOptions = {}): Promise<Change[]> {
    const body = { ...options, from: idOf(since), to: this.id };
    const { changes } = await this.gateway.json<Wire["Diff"]>("POST", route("diff"), body);
    return changes.map(fromWire);
  }

  /** The same as a patch for `git apply`: by default of where calls start, less what git ignores. */
  async patch(since?: Named, options: DiffOptions = {}): Promise<string> {
    const path = options.path ?? ".";
    const body = JSON.stringify({ ...options, path, from: idOf(since), to: this.id });
    const patch = await this.gateway.bytes("POST", route("patch"), { body, limit: LONGEST_READ });
    return patch.toString();
  }

  /**
   * Runs a block, and rolls the sandbox back at its end if it threw or any call in it failed. With
   * `check`, a rollback for a failed call throws `RolledBack`.
   */
  async transaction<T>(
    block: (transaction: Transaction) => T | Promise<T>,
    { check = false } = {},
  ): Promise<TransactionResult<T>> {
    const transaction = new Transaction(this.gateway, this.id, this.open);
    const result = await Transaction.perform(transaction, block);
    if (check && result.rolledBack) {
      const why = `the transaction was rolled back: ${result.failure}`;
      throw new RolledBack(why, { cause: result.failure });
    }
    return result;
  }

  /** Gives its VM back. The next call wakes it. */
  async suspend(): Promise<void> {
    await this.gateway.bytes("POST", this.route("suspend"));
  }

  /** Every snapshot and sandbox of its monitor. */
  async tree(): Promise<Tree> {
    const { snapshots } = await this.gateway.json<Wire["Snapshots"]>("GET", route("snapshots"));
    return { snapshots: snapshots.map(fromWire), sandboxes: await listSandboxes(this.gateway) };
  }
}

function idOf(thing?: Named): string | undefined {
  return typeof thing === "string" ? thing : thing?.id;
}

async function listSandboxes(gateway: Gateway, label: string[] = []): Promise<SandboxInfo[]> {
  const target = route("sandboxes") + query({ label });
  const { sandboxes } = await gateway.json<Wire["Sandboxes"]>("GET", target);
  return sandboxes.map(fromWire);
}
