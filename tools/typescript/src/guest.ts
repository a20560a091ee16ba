/** Calls, cells and processes: what a sandbox and its transactions have in common. */

import { CallFailed } from "./errors.js";
import { Files } from "./files.js";
import type { Gateway } from "./gateway.js";
import { type CodeResult, callResult, codeResult, type Result } from "./results.js";
import type { Transaction } from "./transaction.js";
import { type Camel, fromWire, type Logs, toWire, type Wire } from "./wire.js";

/** No result has a count of pages, so none need wait for its rollback. */
const UNCOUNTED = { count_pages: false };

type RunFields = Pick<
  Wire["ExecRequest"],
  "atomic" | "cwd" | "env" | "ok_exit_codes" | "stdin" | "timeout_ms" | "user"
>;
type SpawnFields = Pick<
  Wire["ExecRequest"],
  "cwd" | "env" | "name" | "stdin" | "timeout_ms" | "user"
>;
type CodeFields = Omit<Wire["CodeRequest"], "code" | "count_pages">;

interface CallOptions {
  /** Throw `CallFailed` unless it succeeds. */
  check?: boolean;
  /** Aborting kills the call, and undoes it if it is atomic. */
  signal?: AbortSignal;
}

export interface RunOptions extends Camel<RunFields>, CallOptions {}
export interface CodeOptions extends Camel<CodeFields>, CallOptions {}

export interface SpawnOptions extends Camel<SpawnFields> {
  /** Resolve only once something listens on this port, and throw if the process ends first. */
  waitPort?: number;
}

export class Guest extends Files {
  constructor(
    gateway: Gateway,
    id: string,
    /** The sandbox's open transactions, the outermost first. */
    protected readonly open: Transaction[],
  ) {
    super(gateway, id);
  }

  /** Runs a string in the shell, or an array as a program and its arguments. */
  async run(command: string | readonly string[], options: RunOptions = {}): Promise<Result> {
    const { check, signal, ...fields } = options;
    const body: Wire["ExecRequest"] = {
      ...toWire<RunFields>(fields),
      ...program(command),
      ...UNCOUNTED,
    };
    const call = this.post<Wire["Outcome"]>("exec", body, signal);
    return this.#judge(call.then(callResult), check);
  }

  /** Runs a cell, in an interpreter whose state is checkpointed and forked with the rest. */
  async runCode(code: string, options: CodeOptions = {}): Promise<CodeResult> {
    const { check, signal, ...fields } = options;
    const body: Wire["CodeRequest"] = { ...toWire<CodeFields>(fields), code, ...UNCOUNTED };
    const call = this.post<Wire["CodeOutcome"]>("code", body, signal);
    return this.#judge(call.then(codeResult), check);
  }

  /** Starts a call in the background, and gives its id. A program that cannot start throws. */
  async spawn(command: string | readonly string[], options: SpawnOptions = {}): Promise<number> {
    const { waitPort, ...fields } = options;
    const body: Wire["ExecRequest"] = { ...toWire<SpawnFields>(fields), ...program(command) };
    const { id } = await this.post<Wire["Started"]>("processes", body);
    if (waitPort !== undefined) {
      await this.waitForPort(waitPort, { process: String(id) });
    }
    return id;
  }

  /** Waits until something listens on a TCP port, by default for 30 s, or throws `WrongState`. */
  async waitForPort(port: number, options: Camel<Wire["WaitRequest"]> = {}): Promise<void> {
    const body = JSON.stringify(toWire<Wire["WaitRequest"]>(options));
    await this.gateway.bytes("POST", this.route("ports", String(port), "wait"), { body });
  }

  /** What the process with this id or name has written, even if a rollback has undone it. */
  async logs(process: number | string): Promise<Logs> {
    const target = this.route("processes", String(process), "logs");
    const logs = await this.gateway.json<Wire["Logs"]>("GET", target);
    return { ...fromWire(logs), process: logs.process && fromWire(logs.process) };
  }

  /** Kills a process and all that it started, if they still run, and forgets it. */
  async kill(process: number | string): Promise<void> {
    await this.gateway.remove(this.route("processes", String(process)));
  }

  /** Awaits a call's end. The transaction that it began in hears if it fails. */
  async #judge<R extends Result>(call: Promise<R>, check = false): Promise<R> {
    const transaction = this.open.at(-1);
    const result = await call.catch((error: unknown) => {
      transaction?.fail(error);
      throw error;
    });
    if (!result.ok && !result.stopped) {
      const failure = new CallFailed(result);
      transaction?.fail(failure);
      if (check) {
        throw failure;
      }
    }
    return result;
  }
}

function program(command: string | readonly string[]): Wire["ExecRequest"] {
  return typeof command === "string" ? { command } : { argv: [...command] };
}
