"""y-tal's f-k migration, for peers.py: `python ytal_fk.py CAPTURE`. Prints the best time in seconds."""

import sys
import timeit

import tal

capture = tal.io.read_capture(sys.argv[1])
print(min(timeit.repeat(lambda: tal.reconstruct.fk.solve(capture), number=1, repeat=2)))
