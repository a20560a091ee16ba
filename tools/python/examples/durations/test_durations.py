import unittest

from durations import seconds


class Seconds(unittest.TestCase):
    def test_one_unit(self) -> None:
        self.assertEqual(seconds("2m"), 120)

    def test_two_units(self) -> None:
        self.assertEqual(seconds("1h30m"), 5400)

    def test_three_units(self) -> None:
        self.assertEqual(seconds("1h1m1s"), 3661)

    def test_nothing_is_refused(self) -> None:
        self.assertRaises(ValueError, seconds, "")

    def test_trailing_junk_is_refused(self) -> None:
        self.assertRaises(ValueError, seconds, "5s or so")
