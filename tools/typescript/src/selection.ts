/** Which of a folder's files take part in a copy, by git's rules, and what a mirror deletes. */

import fs from "node:fs";
import { join, posix } from "node:path";
import ignore, { type Ignore } from "ignore";

const GIT = ".git";

export interface Selection {
  /** What to leave out, each as a line of a .gitignore at the top of the folder. */
  exclude?: readonly string[];
  /** Also leave out what the folder's own .gitignore files say. */
  gitignore?: boolean;
}

/** Judges paths such as `a/b` below `root`. */
export class Filter {
  readonly #excludes: Ignore;
  readonly #rules = new Map<string, Ignore>();

  constructor(
    private readonly root: string,
    private readonly selection: Selection,
  ) {
    this.#excludes = rules((selection.exclude ?? []).map((line) => line.replace(/^\.\//, "/")));
  }

  leavesOut(path: string, isFolder: boolean): boolean {
    const names = path.split("/");
    const sources: [number, Ignore][] = [[0, this.#excludes]];
    // A line such as `logs` or `*.pack` is not about the repository's own files.
    if (this.selection.gitignore && !names.includes(GIT)) {
      for (let depth = names.length - 1; depth >= 0; depth--) {
        sources.push([depth, this.#of(names.slice(0, depth).join("/"))]);
      }
    }
    for (const [depth, source] of sources) {
      const verdict = source.test(names.slice(depth).join("/") + (isFolder ? "/" : ""));
      if (verdict.ignored || verdict.unignored) {
        return verdict.ignored;
      }
    }
    return false;
  }

  #of(folder: string): Ignore {
    let found = this.#rules.get(folder);
    if (!found) {
      const file = join(this.root, folder, ".gitignore");
      const isFile = fs.lstatSync(file, { throwIfNoEntry: false })?.isFile();
      found = rules(isFile ? fs.readFileSync(file, "utf8").split(/\r?\n/) : []);
      this.#rules.set(folder, found);
    }
    return found;
  }
}

function rules(lines: string[]): Ignore {
  return ignore({ ignoreCase: false, allowRelativePaths: true }).add(lines);
}

/** Deletes what a folder below `root` holds, but for what is `kept` or left out, and every .git. */
export function sweep(root: string, folder: string, kept: Set<string>, filter: Filter): void {
  const entries = fs.readdirSync(join(root, folder), { withFileTypes: true });
  // All are judged first, since one of them may be the .gitignore.
  const judged = entries.filter((entry) => {
    const path = posix.join(folder, entry.name);
    return entry.name !== GIT && !filter.leavesOut(path, entry.isDirectory());
  });
  for (const entry of judged) {
    const path = posix.join(folder, entry.name);
    const place = join(root, path);
    if (entry.isDirectory()) {
      sweep(root, path, kept, filter);
    }
    if (kept.has(path)) {
      continue;
    }
    if (!entry.isDirectory()) {
      fs.unlinkSync(place);
    } else if (fs.readdirSync(place).length === 0) {
      fs.rmdirSync(place);
    }
  }
}
