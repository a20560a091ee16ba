"""The cluster's first process."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

from . import layout, machine, relay
from .control import ControlPlane
from .kubelet import Kubelet
from .layout import Settings

TICK = 0.3


def main(folder: Path) -> None:
    os.umask(0o022)
    settings = Settings.load(folder)
    machine.make_network()
    control = ControlPlane(folder, settings)
    kubelet = Kubelet(folder, settings)
    relay.start(settings.listeners["gateway"], kubelet.gateways, layout.GATEWAY_PORT)
    relay.start(
        settings.listeners["apiserver"], lambda: [layout.API_SERVER], layout.API_PORT
    )
    relay.start(
        settings.listeners["registry"], lambda: [layout.REGISTRY], layout.REGISTRY_PORT
    )
    last_trouble = ""
    while True:
        control.tend()
        kubelet.tend()
        try:
            kubelet.synchronize()
            control.start_controllers()
        except OSError as error:
            if str(error) != last_trouble:
                print(error, flush=True)
            last_trouble = str(error)
        time.sleep(TICK)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
