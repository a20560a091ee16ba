"""A retry loop with atomic calls: each attempt starts clean, whatever the last one broke."""

from coppice_vm import Sandbox

# What a model might try, one after another, to sort a file and drop its duplicates.
ATTEMPTS = [
    "sort -u names >names",  # The shell empties the file before sort reads it.
    "mv names unsorted && sort --dedupe unsorted >names",  # There is no such option.
    "sort -u -o names names",
]
CHECK = 'test "$(echo $(cat names))" = "ash hazel oak"'

with Sandbox.create() as box:
    box.write_file("names", "oak\nash\noak\nhazel\n")
    for attempt in ATTEMPTS:
        result = box.run(f"{attempt} && {CHECK}", atomic=True, timeout=60)
        print("undone:" if result.rolled_back else "kept:  ", attempt)
        if result.ok:
            break
    print(box.read_text("names").split())
