// Templates and volumes, with E2B's JavaScript package and the gateway that the environment names.

import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Sandbox, Template, Volume } from 'e2b';

// Without these, the package would go to E2B's own service.
assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/);
assert.equal(process.env.E2B_SANDBOX_URL, process.env.E2B_API_URL);
assert.equal(process.env.E2B_VOLUME_API_URL, process.env.E2B_API_URL);

const patient = { timeoutMs: 3_600_000, requestTimeoutMs: 600_000 };

test('a template copies its file to a volume', async () => {
  const template = Template().fromBaseImage().setWorkdir('/srv/js').copy('package.json', '.');
  await Template.build(template, 'js');
  const volume = await Volume.create('js');
  const box = await Sandbox.create('js', { volumeMounts: { '/out': volume }, ...patient });
  await box.commands.run('cp package.json /out');
  await box.kill();
  assert.ok(JSON.parse(await volume.readFile('/package.json')).private);
  assert.ok(await Volume.destroy('js'));
  assert.ok(await Sandbox.deleteSnapshot('js'));
});
