"""The client of the `pyrecracker` package, as published, takes the probe through its whole life.

Its VMManager is left out: that runs sudo, and changes the host's network.
"""

import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from pyrecracker import client_types as types
from pyrecracker.client import FirecrackerClient

PROGRAMS = Path(__file__).resolve().parents[2] / "target" / "release"
PATIENCE_SECONDS = 120


class Pyrecracker(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        signal.alarm(PATIENCE_SECONDS)

    def start(self, name):
        socket = self.folder / name
        command = [PROGRAMS / "coppice-vmm", "--api-sock", socket]
        pipe = subprocess.PIPE
        monitor = subprocess.Popen(
            command, cwd=self.folder, stdin=pipe, stdout=pipe, text=True
        )
        self.enterContext(monitor)
        self.addCleanup(monitor.kill)
        while not socket.exists():
            self.assertIsNone(monitor.poll())
            time.sleep(0.01)
        return monitor, FirecrackerClient(str(socket))

    def ask(self, monitor, command):
        print(command, file=monitor.stdin, flush=True)
        return monitor.stdout.readline().strip()

    def test_it_configures_boots_pauses_saves_restores_and_stops_a_vm(self):
        (self.folder / "drive.img").write_bytes(bytes(4096))
        first, client = self.start("first.sock")
        client.put_machine_config(
            types.MachineConfiguration(mem_size_mib=32, vcpu_count=1)
        )
        client.put_boot_source(
            types.BootSource(str(PROGRAMS / "coppice-probe"), "console=ttyS0")
        )
        client.put_drives(
            types.Drive("root", is_root_device=True, path_on_host="drive.img")
        )
        client.put_actions(types.InstanceActionInfo(types.ActionType.INSTANCE_START))
        self.assertEqual(first.stdout.readline().strip(), "probe ready")
        self.ask(first, "dirty 500 1 7")
        self.assertEqual(self.ask(first, "write 1 42"), "ok")
        expected = int(self.ask(first, "sum"))

        client.patch_vm(types.VM(types.VMState.PAUSED))
        client.put_snapshot_create(types.SnapshotCreateParams("state", "memory"))
        client.patch_vm(types.VM(types.VMState.RESUMED))
        self.ask(first, "dirty 500 2 8")
        self.assertNotEqual(int(self.ask(first, "sum")), expected)

        second, client = self.start("second.sock")
        client.put_snapshot_load(
            types.SnapshotLoadParams("state", mem_file_path="memory")
        )
        client.patch_vm(types.VM(types.VMState.RESUMED))
        self.assertEqual(int(self.ask(second, "sum")), expected)
        self.assertEqual(self.ask(second, "read 1"), "42")

        # This is how it stops a VM: a key press, which the probe ignores, and then a signal.
        client.put_actions(types.InstanceActionInfo(types.ActionType.SEND_CTRL_ALT_DEL))
        for monitor in first, second:
            monitor.terminate()
            self.assertEqual(monitor.wait(), 0)


if __name__ == "__main__":
    unittest.main()
