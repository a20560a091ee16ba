/** Folders as tar streams. What comes from a guest is hostile. */

import fs from "node:fs";
import { dirname, join, posix } from "node:path";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import * as tar from "tar";
import { GuestFailed } from "./errors.js";
import { Filter, type Selection, sweep } from "./selection.js";

/** What a folder holds. Links stay links, and sockets, pipes and devices are left out. */
export function pack(folder: string, selection: Selection): Readable {
  const filter = new Filter(folder, selection);
  const isWanted = (path: string, status: fs.Stats | tar.ReadEntry) => {
    const found = status as fs.Stats;
    const isCopied = found.isFile() || found.isDirectory() || found.isSymbolicLink();
    return isCopied && (path === "." || !filter.leavesOut(path.slice(2), found.isDirectory()));
  };
  const archive = new tar.Pack({ cwd: fs.realpathSync(folder), strict: true, filter: isWanted });
  return Readable.from(archive.add(".").end(), { objectMode: false });
}

/**
 * Makes `destination` hold what the archive's one folder holds. Returns what carries out a mirror's
 * deletions, for once the archive is known to be whole.
 */
export async function unpack(
  archive: Readable,
  destination: string,
  selection: Selection,
): Promise<() => void> {
  fs.mkdirSync(destination, { recursive: true });
  const root = fs.realpathSync(destination);
  // The guest is asked to leave out what is excluded, and is not trusted to.
  const filter = new Filter(root, { exclude: selection.exclude });
  const arrived = new Set<string>();
  const links = new Map<string, string>();
  const isWanted = (name: string, found: fs.Stats | tar.ReadEntry) => {
    const entry = found as tar.ReadEntry;
    const path = posix.normalize(name.replace(/^[^/]*\/?/, "")).replace(/\/$/, "");
    const isFolder = entry.type === "Directory";
    if (path === "." || path.split("/")[0] === ".." || filter.leavesOut(path, isFolder)) {
      return false;
    }
    arrived.add(path);
    entry.mode = (entry.mode ?? 0) & 0o777;
    if (entry.type === "SymbolicLink") {
      links.set(path, entry.linkpath ?? "");
    }
    return isFolder || entry.type === "File";
  };
  const options = { cwd: root, strip: 1, strict: true, preserveOwner: false, filter: isWanted };
  await pipeline(archive, new tar.UnpackSync({ ...options, brotli: false, zstd: false }));
  // Last, so that nothing is written through one.
  for (const [path, target] of links) {
    const place = join(root, path);
    if (fs.realpathSync(dirname(place)) !== dirname(place)) {
      throw new GuestFailed(`the guest's archive has ${JSON.stringify(path)} behind a link`);
    }
    fs.rmSync(place, { force: true });
    fs.symlinkSync(target, place);
  }
  return () => sweep(root, "", arrived, new Filter(root, selection));
}
