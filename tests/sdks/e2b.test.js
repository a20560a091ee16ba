// E2B's JavaScript packages, against the gateway that the environment names.

import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Sandbox as Interpreter } from '@e2b/code-interpreter';
import { CommandExitError, Sandbox } from 'e2b';

// Without these, the packages would go to E2B's own service.
assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/);
assert.equal(process.env.E2B_SANDBOX_URL, process.env.E2B_API_URL);

const patient = { timeoutMs: 3_600_000, requestTimeoutMs: 600_000 };

test('commands, files, a watch and a pause', async () => {
  const box = await Sandbox.create({ envs: { GREETING: 'hello' }, ...patient });
  assert.equal((await box.commands.run('echo $GREETING')).stdout, 'hello\n');
  await assert.rejects(box.commands.run('exit 3'), CommandExitError);

  let report;
  const seen = new Promise((resolve) => (report = resolve));
  const watcher = await box.files.watchDir('.', report, { timeoutMs: 0 });
  await box.files.write('notes', 'é');
  assert.equal((await seen).name, 'notes');
  await watcher.stop();
  await box.files.write('empty', '');
  assert.equal(await box.files.read('empty'), '');
  assert.equal((await box.files.getInfo('notes')).size, 2);

  await box.pause();
  assert.equal(await box.isRunning(), false);
  const again = await Sandbox.connect(box.sandboxId, patient);
  assert.equal(await (await fetch(await again.downloadUrl('notes'))).text(), 'é');
  await again.kill();
  assert.equal(await box.isRunning(), false);
});

test('cells', async () => {
  const box = await Interpreter.create('base', patient);
  await box.runCode('x = 6', patient);
  const ran = await box.runCode('print(x); x * 7', patient);
  assert.deepEqual([ran.logs.stdout, ran.text], [['6\n'], '42']);
  await box.kill();
});
