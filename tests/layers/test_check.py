"""The checkout keeps to its layers, and the check would notice if it did not."""

import tempfile
import unittest
from pathlib import Path

import check


def faults_of(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return list(check.faults(Path(folder)))


def crate(folder, *needs):
    name = folder.replace("/", "-")
    lines = "".join(f"{need}.workspace = true\n" for need in needs)
    return {
        f"{folder}/Cargo.toml": f'[package]\nname = "{name}"\n[dependencies]\n{lines}'
    }


def modules(**sources):
    files = {
        f"vmm/src/{name.replace('__', '/')}.rs": text for name, text in sources.items()
    }
    return crate("vmm") | files


class Layers(unittest.TestCase):
    def test_this_checkout_has_no_upward_use_and_no_cycle(self):
        self.assertEqual(list(check.faults(Path(__file__).resolve().parents[2])), [])

    def test_an_upward_use_or_a_crate_in_no_layer_is_a_fault(self):
        files = (
            crate("vmm")
            | crate("snapshot", "vmm")
            | crate("tools/cli", "vmm")
            | crate("new")
        )
        expected = [
            "new is in no layer",
            "snapshot uses vmm, which is not below it",
            "tools/cli uses vmm, which is inside the monitor",
        ]
        self.assertEqual(faults_of(files), expected)

    def test_a_cycle_is_found_however_its_paths_are_written(self):
        for sources in [
            {"a": "use crate::b::B;", "b": "fn f() { crate::a::g() }"},
            {
                "a": "use crate::{b::{self, B}, c};",
                "b": "use super::a::A as X;",
                "c": "",
            },
            {"lib": "pub use a::A;", "a": "use crate::b::B;", "b": "use crate::A;"},
            {"a__mod": "", "a__x": "use crate::b::B;", "b": "use crate::a::A;"},
            {
                "a__mod": "use x::X;",
                "a__x": "use super::y::Y;",
                "a__y": "use super::X;",
            },
        ]:
            [fault] = faults_of(modules(**sources))
            self.assertIn("cycle", fault)

    def test_comments_tests_and_a_parents_own_items_make_no_cycle(self):
        quiet = '// crate::a::A\nconst S: &str = "crate::a";\n#[cfg(test)]\nmod t { use crate::a; }'
        files = modules(
            a__mod="use x::X; use crate::b::B;", a__x="use super::A;", b=quiet
        )
        self.assertEqual(faults_of(files), [])


if __name__ == "__main__":
    unittest.main()
