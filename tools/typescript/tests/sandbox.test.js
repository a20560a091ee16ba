// A Linux sandbox of the default image, through a gateway. Guest calls are few, since CI emulates.

import assert from "node:assert/strict";
import fs from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { after, before, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import {
  CallFailed,
  Conflict,
  NotFound,
  NoWinner,
  RolledBack,
  Sandbox,
  Unauthorized,
} from "coppice-vm";

for (const name of ["COPPICE_URL", "COPPICE_API_KEY"]) {
  assert.ok(process.env[name], `these tests need a gateway: set ${name}`);
}

const NOTE = "/tmp/a note & more";

describe("a sandbox", { timeout: 1_800_000 }, () => {
  /** @type {Sandbox} */
  let box;

  before(async () => {
    box = await Sandbox.create({ labels: { made_by: "tests" }, ttlMs: 3_600_000 });
  });
  after(() => box?.delete());

  test("is listed, and outlives a handle that only connected to it", async () => {
    const visitor = await Sandbox.connect(box.id);
    await visitor[Symbol.asyncDispose]();
    const info = (await Sandbox.list()).find((info) => info.id === box.id);
    assert.deepEqual(info?.labels, { made_by: "tests" });
    assert.ok(info?.expiresInMs);
    assert.equal((await Sandbox.list({ labels: { made_by: "others" } })).length, 0);
    assert.ok(((await box.setTtl(7_200_000)).expiresInMs ?? 0) > 3_600_000);
  });

  test("is not reached with a wrong key", async () => {
    await assert.rejects(Sandbox.connect(box.id, { apiKey: "wrong" }), Unauthorized);
  });

  test("runs a string in the shell, and an array as it is", async () => {
    const options = { env: { TREE_NAME: "oak" }, cwd: "/etc", stdin: "é" };
    assert.equal((await box.run("echo $TREE_NAME $PWD; cat", options)).stdout, "oak /etc\né");
    assert.equal((await box.run(["echo", "$PWD"])).stdout, "$PWD\n");
  });

  test("throws for a call that timed out, if asked to check", async () => {
    await assert.rejects(
      box.run(["sleep", "999"], { timeoutMs: 500, check: true }),
      (error) => error instanceof CallFailed && error.result.timedOut,
    );
  });

  test("runs a cell", async () => {
    assert.equal((await box.runCode("6 * 7")).value, "42");
  });

  test("keeps a file's bytes, and undoes a failed atomic call", async () => {
    const bytes = Buffer.from([0, 255, 13, 10]);
    await box.writeFile(NOTE, bytes);
    const result = await box.run(`rm '${NOTE}'; exit 3`, { atomic: true });
    assert.deepEqual([result.ok, result.exitCode, result.rolledBack], [false, 3, true]);
    assert.deepEqual(await box.readFile(NOTE), bytes);
  });

  test("kills a call that is aborted", async () => {
    const controller = new AbortController();
    const call = box.run(["sleep", "9999"], { signal: controller.signal });
    await sleep(500);
    controller.abort();
    await assert.rejects(call, { name: "AbortError" });
    // A suspend needs the sandbox to itself.
    await box.suspend();
    assert.equal((await box.info()).state, "suspended");
  });

  test("forks, and rolls back to a checkpoint in its tree", async () => {
    const saved = await box.checkpoint();
    await box.writeFile("/tmp/later", "ash");
    const [fork] = await box.fork(1, { ttlMs: 3_600_000 });
    assert.equal((await box.rollback(saved)).snapshot, saved.id);
    await assert.rejects(box.readFile("/tmp/later"), NotFound);
    assert.equal(await fork.readText("/tmp/later"), "ash");
    assert.ok((await box.tree()).snapshots.some((snapshot) => snapshot.id === saved.id));
    await fork[Symbol.asyncDispose]();
    await assert.rejects(fork.info(), NotFound);
  });

  test("undoes an inner transaction whose call failed, and keeps the outer", async () => {
    const outer = await box.transaction(async (tx) => {
      await tx.writeFile(NOTE, "kept");
      return box.transaction((inner) => inner.run(`rm '${NOTE}'; false`));
    });
    assert.equal(outer.rolledBack, false);
    assert.equal(outer.value.rolledBack, true);
    assert.ok(outer.value.failure instanceof CallFailed);
    assert.equal(await box.readText(NOTE), "kept");
  });

  test("copies folders both ways, with excludes, a .gitignore and a mirror", async (t) => {
    const root = fs.mkdtempSync(join(tmpdir(), "coppice-"));
    t.after(() => fs.rmSync(root, { recursive: true }));
    for (const path of ["a", "b.o", "secret", "old/gone", ".git/b.o"]) {
      fs.mkdirSync(dirname(join(root, path)), { recursive: true });
      fs.writeFileSync(join(root, path), path, { mode: 0o750 });
    }
    fs.writeFileSync(join(root, ".gitignore"), "\ufeff*.o\r\n");
    const options = { exclude: ["secret"], gitignore: true, mirror: true };
    await box.writeFile("/srv/repo/stale", "");
    await box.upload(root, "/srv/repo", options);
    const names = (await box.listFiles("/srv/repo")).map((file) => file.name);
    assert.deepEqual(names, [".git", ".gitignore", "a", "old"]);
    assert.equal((await box.stat("/srv/repo/.git/b.o")).mode, 0o750);

    await box.remove("/srv/repo/old", { recursive: true });
    await box.run("echo new >a; chmod 4750 a; ln -s /etc link", { cwd: "/srv/repo", check: true });
    await box.download("/srv/repo", root, options);
    assert.deepEqual(fs.readdirSync(root), [".git", ".gitignore", "a", "b.o", "link", "secret"]);
    assert.equal(fs.readlinkSync(join(root, "link")), "/etc");
    assert.equal(fs.statSync(join(root, "a")).mode & 0o7777, 0o750);
    await box.upload(join(root, "a"), "/srv/one/a");
    await box.download("/srv/one/a", join(root, "two/a"));
    assert.equal(fs.readFileSync(join(root, "two/a"), "utf8"), "new\n");
  });

  test("throws for a transaction with check, and still has what its process printed", async () => {
    const block = async () => {
      assert.ok((await box.run("exit 1", { okExitCodes: [1] })).ok);
      await assert.rejects(box.spawn("echo why", { name: "web", waitPort: 80 }), /why/);
      await box.run("false");
    };
    await assert.rejects(box.transaction(block, { check: true }), RolledBack);
    assert.equal((await box.logs("web")).undoneStdout, "why\n");
  });

  test("leaves no fork of a best-of that has no winner, or that throws", async () => {
    const before = (await Sandbox.list()).length;
    await assert.rejects(
      box.bestOf([false, null], (_, score) => score),
      NoWinner,
    );
    await assert.rejects(
      box.bestOf([1], () => Promise.reject(new RangeError())),
      RangeError,
    );
    assert.equal((await Sandbox.list()).length, before);
  });

  test("undoes a transaction that throws, and refuses another beside it", async () => {
    const first = box.transaction(async (tx) => {
      await tx.writeFile("/tmp/undone", "");
      throw new RangeError();
    });
    await assert.rejects(
      box.transaction(() => {}),
      Conflict,
    );
    await assert.rejects(first, RangeError);
    await assert.rejects(box.readFile("/tmp/undone"), NotFound);
  });
});
