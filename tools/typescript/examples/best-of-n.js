// Tries three patches side by side, keeps the one that passes, and writes it to fix.patch.

import fs from "node:fs";
import { fileURLToPath } from "node:url";
import { Sandbox } from "coppice-vm";

const samples = fileURLToPath(new URL("../../python/examples", import.meta.url));

const box = await Sandbox.create({ cwd: "/work" });
try {
  await box.upload(`${samples}/durations`, ".", { gitignore: true });
  const start = await box.checkpoint();
  console.log("passes before:", (await box.run("pytest")).ok);

  const best = await box.bestOf(fs.readdirSync(`${samples}/patches`), (fork, name) => {
    const stdin = fs.readFileSync(`${samples}/patches/${name}`, "utf8");
    return fork.run("git apply && pytest", { stdin });
  });
  console.log("the winner:", best.winner);
  fs.writeFileSync("fix.patch", await box.patch(start));
} finally {
  await box.delete();
}
