/** Linux microVM sandboxes that can be checkpointed, rolled back and forked. */

export * from "./errors.js";
export type { CopyOptions, FileOptions } from "./files.js";
export type { GatewayOptions } from "./gateway.js";
export type { CodeOptions, RunOptions, SpawnOptions } from "./guest.js";
export type { CodeResult, Result } from "./results.js";
export type {
  CheckpointOptions,
  CreateOptions,
  DiffOptions,
  ForkOptions,
  ListOptions,
  Tree,
} from "./sandbox.js";
export { Sandbox } from "./sandbox.js";
export type { Best, Score } from "./search.js";
export type { Transaction, TransactionResult } from "./transaction.js";
export type {
  Change,
  Checkpoint,
  Display,
  FileInfo,
  Logs,
  Rollback,
  SandboxInfo,
  Snapshot,
} from "./wire.js";
