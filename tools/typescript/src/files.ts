/** A sandbox's files. */

import { randomBytes } from "node:crypto";
import fs from "node:fs";
import { dirname } from "node:path";
import { pipeline } from "node:stream/promises";
import { pack, unpack } from "./archive.js";
import type { Gateway } from "./gateway.js";
import type { Selection } from "./selection.js";
import { type FileInfo, fromWire, query, route, type Wire } from "./wire.js";

export const LONGEST_READ = 256 << 20;

export interface FileOptions {
  /** By default the image's. */
  user?: string;
  signal?: AbortSignal;
}

interface ReadOptions extends FileOptions {
  /** In bytes, and by default 256 MiB. A larger file throws `TooLarge`. */
  limit?: number;
}

interface WriteOptions extends FileOptions {
  /** Such as 0o755. By default an old file keeps its mode, and a new one has 0o644. */
  mode?: number;
}

interface RemoveOptions extends FileOptions {
  /** A folder goes with all that it holds. */
  recursive?: boolean;
}

export interface CopyOptions extends FileOptions, Selection {
  /** Delete from the copy what the source lacks, but for what is left out and every .git. */
  mirror?: boolean;
}

export class Files {
  constructor(
    protected readonly gateway: Gateway,
    readonly id: string,
  ) {}

  async readFile(path: string, options: ReadOptions = {}): Promise<Buffer> {
    const { user, signal, limit = LONGEST_READ } = options;
    return this.gateway.bytes("GET", this.#files({ path, user }), { signal, limit });
  }

  /** A file's contents, decoded as UTF-8. */
  async readText(path: string, options: ReadOptions = {}): Promise<string> {
    return (await this.readFile(path, options)).toString();
  }

  /** Replaces a file once all of it has arrived, and creates the folders above it. */
  async writeFile(
    path: string,
    data: string | Uint8Array,
    options: WriteOptions = {},
  ): Promise<void> {
    const { user, signal, mode } = options;
    const target = this.#files({ path, user, mode: mode?.toString(8) });
    await this.gateway.bytes("PUT", target, { body: data, signal });
  }

  /** What a folder holds, by name. */
  async listFiles(path = ".", { user, signal }: FileOptions = {}): Promise<FileInfo[]> {
    const target = this.#files({ path, user }, "list");
    const { files } = await this.gateway.json<Wire["Files"]>("GET", target, undefined, signal);
    return files.map(fromWire);
  }

  /** Describes a file, a folder, or a link itself. */
  async stat(path: string, { user, signal }: FileOptions = {}): Promise<FileInfo> {
    const target = this.#files({ path, user }, "stat");
    return fromWire(await this.gateway.json<Wire["FileInfo"]>("GET", target, undefined, signal));
  }

  /** Removes a file, a link or an empty folder. */
  async remove(path: string, { user, signal, recursive }: RemoveOptions = {}): Promise<void> {
    await this.gateway.bytes("DELETE", this.#files({ path, user, recursive }), { signal });
  }

  /** Copies a file or folder of this host to `path`. A folder there is added to. */
  async upload(source: string, path: string, options: CopyOptions = {}): Promise<void> {
    const { user, signal, exclude, gitignore, mirror } = options;
    const found = fs.statSync(source);
    const spared = mirror ? { exclude, gitignore, mirror } : {};
    const isFolder = found.isDirectory();
    const fields = isFolder
      ? { format: "tar", ...spared }
      : { mode: (found.mode & 0o777).toString(8) };
    const body = isFolder ? pack(source, options) : fs.createReadStream(source);
    await this.gateway.bytes("PUT", this.#files({ path, user, ...fields }), { body, signal });
  }

  /** Copies a file or folder to `destination` on this host. The links in it may point anywhere. */
  async download(path: string, destination: string, options: CopyOptions = {}): Promise<void> {
    const { user, signal, exclude, gitignore, mirror } = options;
    let found = await this.stat(path, options);
    if (found.kind === "link") {
      // With a slash, a link to a folder is followed.
      found = await this.stat(`${path}/`, options).catch(() => ({ ...found, mode: 0o644 }));
    }
    if (found.kind !== "folder") {
      return this.#downloadFile(this.#files({ path, user }), destination, found.mode, signal);
    }
    const target = this.#files({ path, user, format: "tar", exclude, gitignore });
    const deleteTheRest = await this.gateway.exchange("GET", target, { signal }, (reply) =>
      unpack(reply, destination, options),
    );
    if (mirror) {
      deleteTheRest();
    }
  }

  protected route(...rest: string[]): string {
    return route("sandboxes", this.id, ...rest);
  }

  protected post<T>(action: string, body: object, signal?: AbortSignal): Promise<T> {
    return this.gateway.json("POST", this.route(action), body, signal);
  }

  /** It takes its name only once it is whole. */
  async #downloadFile(target: string, destination: string, mode: number, signal?: AbortSignal) {
    const scratch = `${destination}.${randomBytes(8).toString("hex")}`;
    fs.mkdirSync(dirname(destination), { recursive: true });
    try {
      await this.gateway.exchange("GET", target, { signal }, (reply) =>
        pipeline(reply, fs.createWriteStream(scratch, { flags: "wx", mode: mode & 0o777 })),
      );
      fs.renameSync(scratch, destination);
    } finally {
      fs.rmSync(scratch, { force: true });
    }
  }

  #files(fields: Parameters<typeof query>[0], ...rest: string[]): string {
    return this.route("files", ...rest) + query(fields);
  }
}
